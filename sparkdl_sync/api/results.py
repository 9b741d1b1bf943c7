"""A stored run, as users see it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files
from sparkdl_sync.runs import events, listing
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import PathLike, locate

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame
    from torch import nn

    from sparkdl_sync.formats.model_card import Exported, ModelCard
    from sparkdl_sync.tasks.spec import OwnParts


class Run(os.PathLike[str]):
    """A view of a run folder, from `fit` or `load`. It can be given wherever its path can."""

    def __init__(self, path: PathLike, objects: dict[str, Any] | None = None) -> None:
        self._objects = objects
        self._parts: OwnParts | None = None  # A user's loss and metrics are known only to the `fit` that had them.
        self._folder = RunFolder(locate(path))
        self._folder.require_started()

    @property
    def path(self) -> str:
        return str(self._folder.root)

    @property
    def status(self) -> dict[str, Any]:
        """The content of status.json."""
        return self._folder.status()

    @property
    def metrics(self) -> dict[str, float]:
        """`train_loss`, `val_loss`, `val_count` and the others: the latest, or once exported those of the model."""
        # A model that is loaded stays, even if the run is trained further.
        return dict(self._exported.card.metrics if "_exported" in vars(self) else self.status["metrics"])

    @property
    def history(self) -> pd.DataFrame:
        """One row for each step: `step`, `epoch`, `lr`, `train_loss`; `noise_scale` and `val_*` where measured."""
        import pandas as pd

        rows = events.history(self._folder.events_file)
        return pd.DataFrame(rows, columns=None if rows else ["step", "epoch", "lr", "train_loss"])

    @property
    def importance(self) -> pd.Series:
        """For `tabular`, by column: how much `val_loss` rises when the column's values are shuffled among the rows."""
        import pandas as pd

        file = self._folder.review_file
        if not (rises := file.exists() and file.read_json().get("importance")):
            raise UsageError(
                f"{self.path} has no importance of columns. "
                "The recipe tabular measures it when it finishes, for a model of up to 300 inputs."
            )
        return pd.Series(rises, name="importance")

    @property
    def classes(self) -> list[str]:
        """The class of each of the model's outputs."""
        return list(self._card().outputs.classes)

    @functools.cached_property
    def vocabulary(self) -> dict[str, list[Any]]:
        """The values of each categorical feature, by index. Index 0 is for the unseen and null, and holds None."""
        card = self._card()
        return card.schema.vocabularies(encoding_files.read_checked(self._folder.model, card.files))

    @functools.cached_property
    def model(self) -> nn.Module:
        """The exported model, on the CPU and in evaluation mode."""
        from sparkdl_sync.recipes import origins
        from sparkdl_sync.serving.export import build_model

        return origins.with_mark(build_model(self._exported), self._exported)

    def transform(self, frame: DataFrame, output: str = "prediction", *, layer: str | None = None) -> DataFrame:
        """Add `prediction`, `error` and, for classes, the vector `probability` to a Spark or a pandas DataFrame.

        With `output="embedding"` it adds the vector `embedding`, and `error`. That is the input of the model's
        last layer, or the output of the module that `layer` names.
        """
        from sparkdl_sync.driver.prediction import with_output
        from sparkdl_sync.driver.scored_tables import transform

        scored: DataFrame = transform(frame, with_output(self._exported, output, layer), folder=self._folder.model)
        return scored

    def generate(self, frame: DataFrame, *, max_new_tokens: int = 256) -> DataFrame:
        """For `finetune-chat`, add each row's greedy response as `generated`, and `error`."""
        from sparkdl_sync.driver.prediction import with_new_tokens
        from sparkdl_sync.driver.scored_tables import transform

        exported = with_new_tokens(self._exported, max_new_tokens)
        scored: DataFrame = transform(frame, exported, folder=self._folder.model)
        return scored

    def export(self, out: PathLike, format: str | None = None, *, overwrite: bool = False) -> str:
        """Write the model for use elsewhere, check that against the run, and give its path.

        `format` is "onnx", "transformers", "adapter" or "mlflow". A name that ends in .onnx needs none.
        """
        from sparkdl_sync.driver.exporting import export

        return str(export(self._folder, locate(out), format, overwrite=overwrite, objects=self._objects)["out"])

    def evaluate(
        self, data: PathLike | DataFrame, *, workers: int | None = None, master: str | None = None
    ) -> dict[str, float]:
        """Measure the model on all of a table, or on a dataset's validation split."""
        from sparkdl_sync.driver.evaluation import evaluate
        from sparkdl_sync.driver.gangs import on_spark

        root = self._folder.root
        gangs = on_spark(master)
        return evaluate(root, data, "val", workers, gangs, master=master, exported=self._exported, parts=self._parts)

    def _card(self) -> ModelCard:
        from sparkdl_sync.formats.model_card import read_card  # Slow to import.

        return read_card(self._folder.model)

    @functools.cached_property
    def _exported(self) -> Exported:
        from sparkdl_sync.serving.export import read_exported

        return read_exported(self._folder.model, self._objects)

    def _repr_html_(self) -> str:
        from sparkdl_sync.report.notebook import run_html

        return run_html(self._folder)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        status = self.status
        return f"Run({self.path!r}, state={status['state']!r}, step={status['step']}, metrics={status['metrics']})"


class LatestRun(Run):
    """The run that `latest` has found below `folder`."""

    folder: str


def latest(folder: PathLike) -> Run | None:
    """Give the newest run below a folder that has a model and met its requirements, or None if there is none.

    Given to `fit`, it stands for what it meant when that run began, so a retry does the same.
    """
    found = listing.latest(locate(folder))
    if found is None:
        return None
    run = LatestRun(str(found))
    run.folder = str(locate(folder))
    return run


def load(
    run: PathLike,
    *,
    model: nn.Module | Callable[..., nn.Module] | None = None,
    transform: Callable[..., Any] | None = None,
) -> Run:
    """Open a run, finished or not. Neither Spark nor torch starts until its model is asked for.

    `model` and `transform` are needed only for your own, where they could not be stored.
    """
    if model is None:
        return Run(run)
    from sparkdl_sync.recipes.custom.large_models import hollowed
    from sparkdl_sync.recipes.custom.trial import made, own_copy, takes_sizes

    sizes = Run(run)._card().schema.sizes if takes_sizes(model) else {}
    return Run(run, {"model": hollowed(own_copy(made(model, 0, sizes))), "transform": transform})
