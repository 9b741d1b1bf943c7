"""`fit`, which brings what a user holds, a model or a recipe and some data, into the form that training takes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from sparkdl_sync.api import own_model
from sparkdl_sync.api.results import LatestRun, Run
from sparkdl_sync.columns.declared import Source
from sparkdl_sync.columns.kinds import checked, checked_label
from sparkdl_sync.config.resolve import given_settings, resolve, unchecked
from sparkdl_sync.config.schema import CUSTOM, RunConfig, flatten
from sparkdl_sync.console import say
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.driver import earlier_runs
from sparkdl_sync.driver.gangs import GangSource, on_spark, with_gpus
from sparkdl_sync.driver.given_data import resolve_data
from sparkdl_sync.driver.table_copies import GivenData
from sparkdl_sync.driver.training import running_users_code, train
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import model_files
from sparkdl_sync.recipes import init_from
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, PathLike, locate
from sparkdl_sync.tasks.spec import OwnParts

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from torch import nn


def fit(
    recipe: PathLike | nn.Module | Callable[..., nn.Module],
    *,
    data: PathLike | DataFrame,
    run: PathLike,
    workers: int | None = None,
    min_workers: int | None = None,
    gpus_per_worker: int | None = None,
    master: str | None = None,
    features: str | Sequence[str] | Mapping[str, Source] | None = None,
    label: Source | None = None,
    weight: str | None = None,
    val_data: PathLike | DataFrame | None = None,
    loss: Callable[..., Any] | str | None = None,
    step: Callable[..., Any] | None = None,
    metrics: Mapping[str, Callable[..., Any]] | Sequence[str | Callable[..., Any]] | None = None,
    transform: Callable[..., Any] | None = None,
    val_transform: Callable[..., Any] | None = None,
    outputs: str | None = None,
    allow: str | Sequence[str] | None = None,
    **settings: Any,
) -> Run:
    """Train a model, or resume from the newest checkpoint if `run` holds an unfinished training.

    Args:
        recipe: A built-in recipe's name or a YAML file; or your own module, or a function that makes one.
            A function that takes `sizes` is told how many rows each feature's embedding needs.
        data: A dataset or a table: a DataFrame, Parquet, ORC, CSV, JSON Lines or a name in Spark's catalog.
            For `finetune` or your own model, also any source of `prepare`.
        run: The folder for the status, checkpoints and model.
        workers: How many Spark tasks train. The result does not depend on it.
        min_workers: The fewest to train on while there is no room for all. By default the first gang must be
            whole, and one worker is enough after a loss.
        gpus_per_worker: Under dynamic allocation, the GPUs that each worker holds for the length of this call.
        master: A Spark master, used if no Spark is running. By default Spark runs embedded.
        features: The column of images; or numeric, array and vector columns, which are joined into one tensor;
            or a dict that gives each argument of `forward` a column, a `Category`, a `Text` or an `Image`.
        label: The label's column, by its name or declared as a feature is.
        weight: The column of the rows' weights, in the loss and the built-in metrics.
        val_data: A table to validate on. By default a tenth of `data` is held out, up to about a million rows.
        loss: A function of (outputs, labels) that gives the batch's mean. By default cross-entropy or squared error.
            For `tabular` it is a name: "poisson", "tweedie" or "quantile".
        step: In place of `loss`, a function of (model, batch) that gives the batch's mean loss, or a dict of `loss`
            and other values to log. Its `weight` is what the loss is a mean over, if not rows.
            The batch is a dict by feature. A LightningModule brings its own step.
        metrics: Names of built-in metrics, and more such functions. Each is computed on the whole validation split.
        transform: From a PIL image to a tensor, or from one batch of features to another.
        val_transform: For validation and scoring, where it differs.
        outputs: What your model gives, where running it does not tell: "logits", "probabilities",
            "log_probabilities" or "values".
        allow: What the trial of your parts would refuse, and is meant: "micro_batch_loss", "padding",
            "row_mixing" or "state".
        **settings: Changes to the recipe, such as `epochs=5` or `lr={"warmup": "none"}`. `lr` may be a number, and
            `optimizer` may be a built-in one's name, or a function from parameters to an optimizer.

    Raises:
        RunStoppedError: A budget was spent or a stop was requested. The same call resumes the run.
    """
    own = {
        "loss": loss,
        "step": step,
        "metrics": metrics,
        "transform": transform,
        "val_transform": val_transform,
        "outputs": outputs,
        "allow": allow,
    }
    given_data = GivenData(data, val_data, listed_features(features), checked_label(label), weight)
    folder = RunFolder(locate(run))
    fitting = Fitting.of(recipe, own, settings).with_earlier_runs(folder)
    config, parts = fitting.configured(folder)
    gangs = with_gpus(on_spark(master), gpus_per_worker, config.device)
    with contextlib.ExitStack() as stack:
        config, dataset = resolve_data(config, fitting.described(given_data, parts), folder, stack, master, workers)
        chosen = fitting.chosen + [f"{name}=" for name in ("features", "label", "weight") if getattr(given_data, name)]
        parts = fitting.train(config, parts, dataset, folder, Gang(gangs, workers, min_workers), chosen)
    return fitting.result(folder, parts)


class Gang(NamedTuple):
    source: GangSource
    workers: int | None
    least: int | None = None


@dataclass(frozen=True)
class Fitting:
    """A recipe or a model, with a user's other parts by their arguments' names, and the dotted settings."""

    recipe: Any
    own: dict[str, Any]
    settings: dict[str, Any]

    @classmethod
    def of(cls, recipe: Any, own: Mapping[str, Any], settings: Mapping[str, Any]) -> Fitting:
        own = dict(own)
        settings = dict(settings)
        own["optimizer"] = settings.pop("optimizer") if callable(settings.get("optimizer")) else None
        own_metrics, built_in_metrics = _split_metrics(own.get("metrics"))
        own["metrics"] = own_metrics or None
        if built_in_metrics:
            settings["metrics"] = built_in_metrics
        if isinstance(own.get("loss"), str) and not callable(recipe):
            settings["tabular.loss"] = own.pop("loss")
        given = {name: value for name, value in own.items() if value is not None}
        if isinstance(recipe, (str, os.PathLike)):
            if given:
                raise UsageError(
                    f"{next(iter(given))}= goes with a model of your own. Give that in place of the recipe."
                )
            recipe = os.fspath(recipe)
        elif not callable(recipe):
            raise UsageError(
                f"fit needs a recipe's name, a YAML file, a module or a factory, not a {type(recipe).__name__}."
            )
        return cls(recipe, given, _spelt_out(settings))

    @property
    def chosen(self) -> list[str]:
        """The names of the settings that the user chose."""
        return list(self.settings) if callable(self.recipe) else given_settings(self.recipe, self.settings)

    def changed(self, settings: Mapping[str, Any]) -> Fitting:
        return replace(self, settings=self.settings | _spelt_out(dict(settings)))

    def with_earlier_runs(self, folder: RunFolder) -> Fitting:
        """Settle which runs `latest` means. Once this run has begun, that may be another than it gives now."""
        settings = dict(self.settings)
        for name, value in self.settings.items():
            if isinstance(value, LatestRun) and folder.is_started():
                settings[name] = earlier_runs.LATEST + value.folder
        written = settings if callable(self.recipe) else unchecked(self.recipe, settings)
        return replace(self, settings=settings | earlier_runs.resolved(written, folder))

    def unbuilt(self, folder: RunFolder) -> RunConfig:
        """Check the settings without building a user's model, which may add some."""
        if callable(self.recipe):
            return resolve(CUSTOM, own_model.with_micro_batch(self.settings, folder))
        return resolve(self.recipe, self.settings)

    def configured(self, folder: RunFolder) -> tuple[RunConfig, OwnParts | None]:
        """Give the run's settings, and any parts. A factory that needs the data's sizes gives none yet."""
        if callable(self.recipe):
            from sparkdl_sync.recipes.custom import trial

            if not trial.takes_sizes(self.recipe):
                with running_users_code:
                    return own_model.configured(self.recipe, self.own, self.settings, folder)
        return self.unbuilt(folder), None

    def described(self, data: GivenData, parts: OwnParts | None) -> GivenData:
        """Add what a user's model says about the data that it needs."""
        if not callable(self.recipe):
            return data
        return data._replace(needs=own_model.needs_of(parts, has_step="step" in self.own))

    def train(
        self,
        config: RunConfig,
        parts: OwnParts | None,
        dataset: Location,
        folder: RunFolder,
        gang: Gang,
        chosen: Sequence[str],
    ) -> OwnParts | None:
        """Train on a dataset, and give the user's parts."""
        if parts is None and callable(self.recipe):
            sizes = init_from.sizes(config, *open_dataset(dataset, config.data, folder), folder)
            settings = self.settings | flatten({"data": config.data.model_dump(exclude_unset=True)})
            with running_users_code:
                config, parts = own_model.configured(self.recipe, self.own, settings, folder, sizes)
        train(config, dataset, folder.root, gang.workers, gang.source, gang.least, parts, chosen)
        return parts

    def result(self, folder: RunFolder, parts: OwnParts | None) -> Run:
        return Run(str(folder.root)) if parts is None else _with_objects(folder, parts)


def listed_features(
    features: str | Sequence[str] | Mapping[str, Source] | None,
) -> Sequence[str] | Mapping[str, Source] | None:
    if isinstance(features, Mapping):
        return checked(features)
    names = [features] if isinstance(features, Source) else features
    if not all(isinstance(name, str) for name in names or ()):
        raise UsageError(
            'sds.Category, sds.Text and sds.Image go in a dict, as in features={"user": sds.Category("id")}.'
        )
    return names


def _split_metrics(metrics: Any) -> tuple[dict[str, Callable[..., Any]], list[str]]:
    """Tell a user's functions, by name, from the names of built-in metrics."""
    if isinstance(metrics, Mapping):
        return dict(metrics), []
    listed = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics or ())
    functions: dict[str, Callable[..., Any]] = {}
    for metric in listed:
        if isinstance(metric, str):
            continue
        name = getattr(metric, "__name__", None)
        if name is None or functions.setdefault(name, metric) is not metric:
            fault = f"Two metrics are called {name}" if name else f"A metric ({type(metric).__name__}) has no name"
            raise UsageError(f'{fault}. Name your metrics in a dict, as in metrics={{"top1": first, "top5": second}}.')
    return functions, [metric for metric in listed if isinstance(metric, str)]


def _spelt_out(settings: dict[str, Any]) -> dict[str, Any]:
    short = {"lr": ("lr.base", (int, float)), "optimizer": ("optimizer.name", (str,))}
    for name, (full, kinds) in short.items():
        if isinstance(settings.get(name), kinds):
            settings[full] = settings.pop(name)
    if type(settings.get("optimizer")).__module__.startswith("torch"):
        raise UsageError(
            "Each worker makes its own optimizer. Write optimizer=lambda p: torch.optim.AdamW(p, lr=1e-3)."
        )
    return flatten(settings)


def _with_objects(folder: RunFolder, parts: OwnParts) -> Run:
    from sparkdl_sync.formats import stored_objects
    from sparkdl_sync.recipes.custom import large_models

    objects: dict[str, Any] = {"model": large_models.hollowed(parts.model), "transform": parts.scoring_transform}
    try:
        if not (folder.model / model_files.OBJECTS).exists():
            (folder.model / model_files.OBJECTS).write(stored_objects.dumps(objects))
    except UsageError:
        also = ", transform=..." if parts.scoring_transform else ""
        say(f"The weights are saved. To use them later, give the model again: sds.load(run, model=...{also}).")
    run = Run(str(folder.root), objects)
    run._parts = replace(parts, model=objects["model"])
    return run
