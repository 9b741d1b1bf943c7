"""`search`, which looks for the settings that validate best."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sparkdl_sync.api.fitting import Fitting, Gang, listed_features
from sparkdl_sync.api.results import Run
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.columns.kinds import checked_label
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.config.space import Range, Space, space_of
from sparkdl_sync.config.sweep import MOST_RUNS
from sparkdl_sync.console import say
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.driver import searching, side_by_side
from sparkdl_sync.driver.gangs import GangSource, check_request, on_spark, with_gpus
from sparkdl_sync.driver.given_data import resolve_data
from sparkdl_sync.driver.table_copies import GivenData
from sparkdl_sync.driver.training_plan import memory_need
from sparkdl_sync.errors import RequirementError, UsageError
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.report import page
from sparkdl_sync.report import search as view
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.goals import Goals
from sparkdl_sync.runs.trials import folder_of
from sparkdl_sync.schedule.proposals import WINDOW
from sparkdl_sync.storage import Location, PathLike, locate
from sparkdl_sync.storage.replacing import write_unless_refused

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame
    from torch import nn

_OWN_PARTS = ("loss", "step", "metrics", "transform", "val_transform", "outputs", "allow")


@dataclass(frozen=True)
class Search:
    """A finished search. `table` has a row for each trial, and `settings` are the searched ones of the `best`."""

    path: str
    best: Run
    settings: dict[str, Any]
    table: pd.DataFrame = field(repr=False)


def search(
    recipe: PathLike | nn.Module | Callable[..., nn.Module],
    *,
    data: PathLike | DataFrame,
    out: PathLike,
    space: Mapping[str, Any],
    trials: int = 20,
    parallel: int | None = None,
    workers: int = 1,
    gpus_per_worker: int | None = None,
    master: str | None = None,
    **arguments: Any,
) -> Search:
    """Train `trials` runs with settings from a space, and stop the poor ones early. The same call resumes.

    Args:
        out: The folder for the trials' runs and the report.
        space: For each setting a list of choices, or a range as (low, high) or (low, high, "log").
        parallel: Trials at a time, up to four. By default as many as fit. The result does not depend on it.
        workers: For each trial.
        **arguments: Those of `fit`. `best` names the metric to search by, which by default is the recipe's or the loss.
    """
    import pandas as pd

    given = GivenData(
        data,
        arguments.pop("val_data", None),
        listed_features(arguments.pop("features", None)),
        checked_label(arguments.pop("label", None)),
        arguments.pop("weight", None),
    )
    own = {name: arguments.pop(name, None) for name in _OWN_PARTS}
    call = SearchCall.of(Fitting.of(recipe, own, arguments), space, locate(out), trials, parallel, workers)
    gangs = with_gpus(on_spark(master), gpus_per_worker, call.config.device)
    table, best = call.run(given, gangs, master)
    return Search(
        str(call.out), best, {name: table[call.number_of(best)][name] for name in call.space}, pd.DataFrame(table)
    )


@dataclass(frozen=True)
class SearchCall:
    """A search that has passed the checks which need no data."""

    fitting: Fitting
    config: RunConfig
    space: Space
    out: Location
    trials: int
    parallel: int | None
    workers: int

    @classmethod
    def of(
        cls, fitting: Fitting, given: Mapping[str, Any], out: Location, trials: int, parallel: int | None, workers: int
    ) -> SearchCall:
        for name, number in (("trials", trials), ("parallel", 1 if parallel is None else parallel)):
            if not isinstance(number, numbers.Integral) or not 1 <= number <= MOST_RUNS:
                raise UsageError(f"{name} is {number!r}; use a whole number from 1 to {MOST_RUNS:,}.")
        space = space_of(given)
        searching.stored_search(out)
        out.require_writable()
        first = folder_of(out, 0)
        fitting = fitting.with_earlier_runs(first)
        config = fitting.unbuilt(first)
        fitting = fitting.changed({"best": config.best if config.best_metric else "val_loss"})
        config = fitting.unbuilt(first)
        Goals(config).check()
        check_request(workers, config.backend)
        if config.is_of_transformers and "model" in space:
            raise UsageError("A text model decides how the data is prepared. Search each model by itself.")
        for name, values in space.items():
            if name in fitting.settings:
                raise UsageError(f"{name} is both searched and set. Leave one of them out.")
            for value in values[:2] if isinstance(values, Range) else values:
                fitting.changed({name: value}).unbuilt(first)
        return cls(fitting, config, space, out, trials, parallel, workers)

    @functools.cached_property
    def request(self) -> Request:
        """The gangs of all the trials that may train at once."""
        slots = self.workers * min(self.parallel or 2, WINDOW, self.trials)
        recipe = recipe_of(self.config)
        footprint = recipe.footprint(self.config, {}, None)
        return Request(slots, slots, self.config.device, memory_need(recipe, self.config), footprint=footprint)

    def number_of(self, run: Run) -> int:
        return int(run.path.rpartition("-")[2])

    def run(self, given: GivenData, gangs: GangSource, master: str | None) -> tuple[list[dict[str, Any]], Run]:
        """Give the table's rows and the best run."""
        folder = RunFolder(self.out)
        self.out.make_private_folder()
        with lease.hold(folder.leases), contextlib.ExitStack() as stack:
            holder = RunFolder(self.out / ".data")
            config, parts = self.fitting.configured(holder)
            config, dataset = resolve_data(
                config, self.fitting.described(given, parts), holder, stack, master, self.request.workers
            )
            columns = flatten(
                {"data": config.data.model_dump(include={"image_column", "label_column"}, exclude_none=True)}
            )
            shared = self.fitting.changed(columns)
            definition = {
                "space": self.space,
                "data": open_dataset(dataset, config.data, folder_of(self.out, 0))[1].fingerprint,
            }
            found = searching.Trials(
                self.out, config, self.space, definition | self.config.result_settings(), self.trials
            )

            def train(settings: Mapping[str, Any], trial: RunFolder, source: GangSource) -> Run:
                fitting = shared.changed(settings)
                config, parts = fitting.configured(trial)
                gang = Gang(source, min(self.workers, config.lane_count))
                chosen = [name for name in self.fitting.changed(settings).chosen if not name.startswith("data.")]
                return fitting.result(trial, fitting.train(config, parts, dataset, trial, gang, chosen))

            error = None
            if members := found.unfinished(train):
                error = side_by_side.train_all(members, self.request, self.workers, self.parallel, gangs, WINDOW)
            best = found.winner()
            table = view.rows(found.proposed, found.outcomes)
            text = view.page(
                self.out.name, view.cells(table, list(self.space), found.metric), found.outcomes, found.metric, best
            )
            write_unless_refused(self.out / "sweep.html", page.PAGE, text.encode(errors="replace"))
            if error:
                raise error
            if best is None:
                raise RequirementError(f"No trial has a model. {self.out / 'sweep.html'} says how each has ended.")
            say(f"Trial {best} is the best, with {found.metric} {table[best][found.metric]:.4g}.")
            winner = folder_of(self.out, best)
            if not callable(self.fitting.recipe):
                return table, Run(str(winner.root))
            # This trains nothing. It checks that the user's code is still the winner's, and gives the run its parts.
            return table, train(found.proposed[best].settings, winner, gangs)
