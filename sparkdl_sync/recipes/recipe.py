"""All that is particular to one kind of task. The driver imports this, so only methods import torch."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.encoder import Loading
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.idle import Reasons
from sparkdl_sync.config.schema import Image, RunConfig, Tabular
from sparkdl_sync.console import count, some
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import Exported, ModelCard
from sparkdl_sync.recipes import init_from, labels
from sparkdl_sync.recipes.features import Features, named_features
from sparkdl_sync.recipes.selection import Selection
from sparkdl_sync.runs.definition import Definition
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.start_weights import StartWeights
from sparkdl_sync.schedule.footprint import Footprint
from sparkdl_sync.sources.table import Table
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from sparkdl_sync.engine.feed import Feeds
    from sparkdl_sync.engine.task import Task
    from sparkdl_sync.engine.worker import Worker

# Applies a model to a batch's inputs.
Forward = Callable[["nn.Module", Any], Any]
_LARGEST_SMALL_IMAGE = 64
_WHY_IDLE = {
    "text.": "the recipe is neither finetune-text nor finetune-chat",
    "lora.": "the recipe is not finetune-chat",
    "activation_checkpointing": "the recipe is not finetune-chat",
    "data.categories": "the recipe is not tabular",
    "tabular.": "the recipe is not tabular",
    "finetune.weights": "finetune.mode is none. Use init_from",
    "finetune.body_lr": "finetune.mode is not full",
    "cuda_graph": "only models of images are replayed from a graph",
}


class Architecture(NamedTuple):
    """What a run's settings and a model's card both say of the model."""

    name: str  # the setting `model`
    library: str
    image: Image
    tabular: Tabular | None = None


@dataclass(frozen=True)
class Training:
    """What is known of a training when its workers start."""

    config: RunConfig
    dataset: Location
    manifest: Manifest
    spec: TaskSpec
    run: RunFolder
    start_weights: StartWeights | None


class Setup(NamedTuple):
    """What a worker trains, and how the trained weights become those that are exported."""

    task: Task
    feeds: Feeds
    exported_weights: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict


class Recipe:
    """A kind of task. By default it learns a table's label from named features, and needs only `make_model`."""

    kind: str  # its name in the registry, in the setting `domain` and in a model's card
    description = "this recipe"  # for messages
    library = "sparkdl-sync"  # where its models come from
    own_settings: Sequence[str] = ()  # those that it heeds, of the ones that most recipes ignore
    files: Sequence[str] = ()  # the encoding files that its model needs, besides those of the columns
    reads_images = False  # whether images with one class each are taken as a source of `prepare`
    copies_images = False  # whether a run prepares a copy of such a source, where it is not Parquet
    needs_labels = False  # whether a row without a label is refused, and not left out
    may_lack_label = False  # whether it has a label only where one is named
    takes_declared_label = False  # such as an `sds.Mask`
    can_be_planned = True  # whether `plan` can time it
    keeps_float32 = True  # with precision=auto; bfloat16 keeps under three digits of a raw number, so 2019 is 2016
    channels_last = False  # It is quicker for images, and `.view()` fails on it.
    trusts_model = False  # whether the model is known to ignore padding, to draw nothing and to raise on no row

    def __reduce__(self) -> tuple[Any, ...]:
        """Spark's own pickler does not know which modules `register` has marked to travel by value."""
        return _unpickled, (cloudpickle.dumps(type(self)),), vars(self)

    # Its settings.

    def variant(self, config: RunConfig) -> Recipe:
        """Give the recipe that serves these settings, where one kind has several."""
        return self

    def completed(self, config: RunConfig, schema: Schema) -> dict[str, Any]:
        """Give the settings that follow from the data, by dotted name. Small images keep their size."""
        is_small = schema.image is None or schema.image.sides[1] <= _LARGEST_SMALL_IMAGE
        return image_settings(config, schema, is_small=is_small)

    def batch_size(self, config: RunConfig, rows: int) -> int:
        """Give the batch for a training split of this size."""
        return config.batch_size

    def ema(self, config: RunConfig, schema: Schema, samples: int) -> float | None:
        """Give the decay of the weights' average, for a run that sees so many samples in all."""
        return config.ema

    def idle_settings(self, config: RunConfig, spec: TaskSpec) -> Reasons:
        """Say why some settings have no effect on this recipe."""
        return {start: reason for start, reason in _WHY_IDLE.items() if start not in self.own_settings}

    def definition(self, parts: OwnParts | None) -> Definition:
        """Describe what defines a run's result besides its settings and its data."""
        return Definition()

    def model_mb(self, config: RunConfig, *, cuda: bool) -> float:
        """Estimate the host memory that a worker needs beyond what a small model does, and any `footprint`."""
        return 0

    def footprint(self, config: RunConfig, files: Mapping[str, bytes], parts: OwnParts | None) -> Footprint | None:
        """Measure a model that may be too large for a worker. `files` are any encoding files that are at hand."""
        return None

    # Its schema, and what it fetches. Executors may have no internet, so the driver fetches.

    def features(self, config: RunConfig, selection: Selection) -> Features:
        """Decide how a table's columns reach the model."""
        return named_features(selection, "named", selection.sources or {name: name for name in selection.others})

    def label(self, config: RunConfig, source: str, profile: Profile) -> Column:
        return labels.label_by_values(source, profile, config.data)

    def takes(self, schema: Schema) -> bool:
        """Tell whether a dataset that is already written suits the model."""
        return schema.layout == "named"

    def fetch_files(self, config: RunConfig, folder: Location) -> dict[str, bytes]:
        """Give the encoding files that do not follow from the rows. `folder` keeps what is fetched."""
        return {}

    def check_rows(self, config: RunConfig, table: Table, schema: Schema, files: Mapping[str, bytes]) -> None:
        """Refuse rows that only the encoding files show to be unusable."""

    def start_weights(self, config: RunConfig, run: RunFolder) -> StartWeights | None:
        """Find the weights that a run's workers need. Nothing is fetched yet."""
        return init_from.find(config) if config.init_from and not init_from.has_checkpoint(run) else None

    def fetch_weights(self, config: RunConfig, weights: StartWeights) -> None:
        """Put the `start_weights` in place, if they are not there."""

    # Its task.

    def tried(self, config: RunConfig, spec: TaskSpec, dataset: Location, manifest: Manifest) -> TaskSpec:
        """Complete a task's spec on the driver, or refuse it."""
        label = spec.schema.label
        if label and label.kind == "class" and len(spec.classes) < 2 and not spec.schema.has_ids:
            raise UsageError(
                f"The label {label.source} is {spec.classes[0]} in every row, so there is nothing to learn."
            )
        return spec

    def spec_without_data(self) -> TaskSpec:
        """Describe a typical task, for a forecast."""
        raise UsageError("The size of this recipe's model follows from the table. Give it with --data.")

    def title(self, config: RunConfig) -> str:
        """Say what is trained."""
        return config.model

    def remarks(self, training: Training) -> Iterator[str]:
        """Say what is predicted."""
        spec = training.spec
        label = spec.schema.label
        if label is None or spec.schema.is_image_classes:
            return
        what = "a number" if label.width == 1 else f"{label.width:,} numbers"
        if spec.outputs.are_positions:
            what = "a class at each position"
        if spec.classes:
            how_many = "any" if spec.outputs.are_flags else "one"
            what = f"{how_many} of {count(len(spec.classes), 'class', 'classes')} ({some(spec.classes)})"
        rows = count(training.manifest.splits["val"].rows, "row")
        yield f"It predicts {label.source}, {what}, and validates on {rows}."

    @contextlib.contextmanager
    def for_workers(self, spec: TaskSpec, run: RunFolder) -> Iterator[tuple[Recipe, TaskSpec]]:
        """Give what is sent to a training's workers. The block lasts as long as they train."""
        yield self, spec

    def make_model(self, architecture: Architecture, spec: TaskSpec) -> nn.Module:
        """Make a model with new weights. It takes the features by name, and has `spec.output_count` outputs."""
        raise NotImplementedError(f"The recipe {self.kind} must define make_model.")

    def forward(self, spec: TaskSpec) -> Forward:
        """Choose how the model is applied to a batch's inputs."""
        from sparkdl_sync.engine.task import call_model

        return call_model

    def loading(self, spec: TaskSpec, image: Image, device: torch.device) -> Loading:
        """Give what the columns' encoders need, in training and in scoring."""
        return Loading(device, spec.files, image, channels_last=self.channels_last)

    def task(self, config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()) -> Task:
        """`label_map` turns a dataset's labels into indices of the spec's classes, where the two differ."""
        from sparkdl_sync.dataset.loader import Loader
        from sparkdl_sync.engine.optim import built_in
        from sparkdl_sync.engine.task import Task
        from sparkdl_sync.recipes.custom.objective import build_metrics, build_step, goal_of

        loading = self.loading(spec, config.image, device)
        loading = replace(loading, seed=config.seed, micro_batch=config.micro_batch, label_map=label_map)
        architecture = Architecture(config.model, self.library, config.image, config.tabular)
        return Task(
            make_model=functools.partial(self.make_model, architecture, spec),
            make_optimizer=lambda model: built_in.build(model, config, ""),
            loader=Loader.of(spec.schema, spec.call, loading),
            step=build_step(config, spec, device, self.forward(spec)),
            metrics=build_metrics(config, spec, device),
            goal=goal_of(config, spec),
        )

    def set_up(self, training: Training, worker: Worker) -> Setup:
        from sparkdl_sync.engine.feed import dataset_feeds

        task = self.task(training.config, training.spec, worker.processor.device)
        return Setup(task, dataset_feeds(training.dataset, training.manifest, task, training.config, worker.processor))

    def initialise(self, model: nn.Module, training: Training, worker: Worker) -> None:
        """Load the weights that a new run starts from. The first worker does, or with shard=all each for its own."""
        if training.start_weights:
            init_from.load(model, training, worker, head="")

    def importance(self, model: nn.Module, task: Task, training: Training, worker: Worker) -> dict[str, float]:
        """Measure how much each column matters to a trained model, for the run's review."""
        return {}

    # Its stored model, and its predictor.

    def card_fields(self, spec: TaskSpec) -> dict[str, Any]:
        """Give any fields of the model's card that only this recipe knows."""
        return {}

    def source_files(self, config: RunConfig) -> Mapping[str, bytes]:
        """Give any files to put beside the weights, for those who load them without this package."""
        return {}

    def read_objects(
        self, folder: Location, card: ModelCard, files: Mapping[str, bytes], given: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Give the Python objects that a stored model needs. `given` ones stand in for stored ones."""
        return {}

    def stored_spec(self, exported: Exported) -> TaskSpec:
        """Describe a stored model's task."""
        card = exported.card
        return TaskSpec(
            card.schema,
            card.outputs,
            files=exported.files,
            loss_use=card.loss_use,
            call=card.call,
            step_use=card.step_use,
        )

    def stored_model(self, exported: Exported) -> nn.Module:
        """Make the model that the stored weights fit."""
        card = exported.card
        architecture = Architecture(card.architecture, card.library, card.preprocessing.image_settings(), card.tabular)
        return self.make_model(architecture, self.stored_spec(exported))

    def scored_columns(self, table: Table) -> Sequence[str] | None:
        """Find the columns to score, where the model's card cannot know them."""
        return None

    def for_scoring(self, model: nn.Module, card: ModelCard) -> nn.Module:
        """Give a model with the same outputs, which may be quicker."""
        return model

    def traced_forward(self, spec: TaskSpec) -> Forward:
        """Give a `forward` that can be traced, for ONNX."""
        return self.forward(spec)

    def embedder(self, model: nn.Module, spec: TaskSpec, layer: str | None) -> Callable[[Any], Tensor]:
        """Give the function from a batch's inputs to each row's embedding."""
        from sparkdl_sync.recipes.embeddings import Embedder

        return Embedder(model, self.forward(spec), layer, outputs=spec.outputs if spec.own else None)


def image_settings(config: RunConfig, schema: Schema, *, is_small: bool) -> dict[str, Any]:
    """Choose the size and the pipeline of images, unless the settings do."""
    if not is_small and config.image.pipeline != "small":
        return {"image.size": config.image.size or 224}
    side = schema.image.sides[1] if schema.image else 0
    pipeline = config.image.pipeline if "pipeline" in config.image.model_fields_set else "small"
    return {"image.size": config.image.size or min(max(side, 8), _LARGEST_SMALL_IMAGE), "image.pipeline": pipeline}


def _unpickled(pickled_class: bytes) -> Any:
    return object.__new__(pickle.loads(pickled_class))
