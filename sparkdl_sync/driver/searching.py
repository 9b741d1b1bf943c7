"""Proposes a search's trials in turn, and trains them side by side."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.config.space import Space
from sparkdl_sync.console import say, some
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.side_by_side import Member
from sparkdl_sync.errors import DivergedError, RequirementError, RunStoppedError, UsageError
from sparkdl_sync.formats.migrations.versions import read_versioned
from sparkdl_sync.runs import trials
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.goals import Goals
from sparkdl_sync.runs.listing import SEARCH
from sparkdl_sync.runs.trials import Outcome, Proposal, SearchFile
from sparkdl_sync.schedule import proposals
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import json_with

# Trains one trial, with these settings besides those that all share.
TrainTrial = Callable[[Mapping[str, Any], RunFolder, GangSource], object]


def stored_search(out: Location) -> SearchFile | None:
    """Read a search's file. Refuse a folder that holds anything else."""
    if out.is_dir() and (out / SEARCH).exists() and json_with("definition")(out / SEARCH):
        return SearchFile.model_validate(read_versioned(out / SEARCH, trials.FORMAT_VERSION))
    if out.exists() and (not out.is_dir() or any(not entry.name.startswith(".") for entry in out.list())):
        raise UsageError(f"{out} holds something else than a search. Give a new folder.")
    return None


class Trials:
    """The trials of a search whose folder this process holds. `config` has the settings that they share."""

    def __init__(self, out: Location, config: RunConfig, space: Space, definition: dict[str, Any], count: int) -> None:
        self._out = out
        self._space = space
        self._seed = config.seed
        self.count = count
        self.metric = str(config.best_metric)
        self._sign = -1 if Goals(config).higher_is_better(self.metric) else 1
        self._file = _continued(stored_search(out), definition, out)
        self._changed = threading.Condition()
        self._has_failed = False
        self.outcomes = [trials.outcome_of(trials.folder_of(out, number)) for number in range(count)]
        self._store(self._file)

    @property
    def proposed(self) -> list[Proposal]:
        return self._file.trials[: self.count]

    def unfinished(self, train: TrainTrial) -> list[Member]:
        numbers = [number for number, outcome in enumerate(self.outcomes) if not outcome.is_final]
        folders = [trials.folder_of(self._out, number) for number in numbers]
        return [
            Member(f"trial {number}", folder, functools.partial(self._train, number, folder, train))
            for number, folder in zip(numbers, folders, strict=True)
        ]

    def winner(self) -> int | None:
        """Give the best trial that has a model, and the earliest of equals. Once all have ended, it is stored."""
        values = {n: self._result(each).value for n, each in enumerate(self.outcomes) if each.has_model}
        best = min(values, key=values.__getitem__, default=None)
        if best is not None and all(outcome.is_final for outcome in self.outcomes):
            self._store(self._file.changed(best=trials.folder_of(self._out, best).root.name))
        return best

    def _train(self, number: int, folder: RunFolder, train: TrainTrial, gangs: GangSource) -> None:
        try:
            proposal = self._proposal(number)
            say(
                ", ".join(
                    f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
                    for name, value in proposal.values.items()
                )
            )
            train(proposal.settings, folder, gangs)
        except (DivergedError, RequirementError) as error:
            say(str(error))
        finally:
            with self._changed:
                self.outcomes[number] = trials.outcome_of(folder)
                self._has_failed |= not self.outcomes[number].is_final
                self._changed.notify_all()

    def _proposal(self, number: int) -> Proposal:
        """Wait for what the trial may know of. It is stored before it is launched."""
        known = max(0, number - proposals.WINDOW + 1)

        def is_ready() -> bool:
            return len(self._file.trials) >= number and all(each.is_final for each in self.outcomes[:known])

        with self._changed:
            self._changed.wait_for(lambda: self._has_failed or is_ready())
            if self._has_failed:
                raise RunStoppedError("It waits for an earlier trial, which has not finished.")
            if len(self._file.trials) == number:
                results = list(map(self._result, self.outcomes[:known]))
                values = proposals.next_values(
                    self._space, self._seed, [each.values for each in self._file.trials], results
                )
                hurdles = [(part, self._sign * value) for part, value in proposals.hurdles(results)]
                self._store(self._file.changed(trials=[*self._file.trials, Proposal(values=values, hurdles=hurdles)]))
                self._changed.notify_all()
            return self._file.trials[number]

    def _result(self, outcome: Outcome) -> proposals.Result:
        def signed(value: float) -> float:
            return self._sign * value if math.isfinite(value) else math.inf

        curve = [(part, signed(metrics[self.metric])) for part, metrics in outcome.curve]
        return proposals.Result(signed(outcome.value(self.metric)), curve if outcome.metrics else [])

    def _store(self, file: SearchFile) -> None:
        self._file = file
        (self._out / SEARCH).write_json(file.model_dump(mode="json"))


def _continued(stored: SearchFile | None, definition: dict[str, Any], out: Location) -> SearchFile:
    new = SearchFile.model_validate_json(SearchFile(definition=definition).model_dump_json())
    if stored is None or not any(trials.folder_of(out, n).is_started() for n in range(len(stored.trials))):
        return new
    if changed := [name for name, value in new.definition.items() if stored.definition.get(name, value) != value]:
        raise UsageError(
            f"{out} holds a search with other {some(changed)}. Repeat the first call, or give a new folder."
        )
    return stored
