"""The recipes for images: a built-in architecture from scratch, and a timm model whole or in its last layer."""

from __future__ import annotations

import importlib.resources
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparkdl_sync.columns.image import Image
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.idle import Reasons
from sparkdl_sync.config.schema import SOURCE_FILES, RunConfig
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import ModelCard
from sparkdl_sync.recipes import init_from
from sparkdl_sync.recipes.features import Features, named_features
from sparkdl_sync.recipes.recipe import Architecture, Recipe, Setup, Training, image_settings
from sparkdl_sync.recipes.selection import Selection
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.start_weights import StartWeights, pretrained_copy
from sparkdl_sync.sources import image_columns
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.spec import TaskSpec

if TYPE_CHECKING:
    import torch
    from torch import nn

    from sparkdl_sync.engine.task import Task
    from sparkdl_sync.engine.worker import Worker

# Past this, the activations of a small model leave the processor's cache, and a pass is no quicker for each image.
_MOST_PIXELS_IN_A_PASS = 2**17
_TYPICAL_CLASSES = 1000
# What a float32 forward pass keeps for the backward pass, for one image of 224 pixels.
_ACTIVATION_MB = {
    "small-resnet": 20,
    "small-convnet": 14,
    "resnet18": 22,
    "resnet34": 32,
    "resnet50": 83,
    "resnet101": 122,
    "resnet152": 171,
}


class ImageRecipe(Recipe):
    kind = "images"
    description = "a recipe for images"
    own_settings: Sequence[str] = ("cuda_graph",)
    reads_images = True
    keeps_float32 = False
    channels_last = True
    trusts_model = True

    def __init__(self, library: str = "torchvision") -> None:
        self.library = library

    def variant(self, config: RunConfig) -> Recipe:
        if config.is_pretrained:
            return LastLayerRecipe("timm") if config.finetune.mode == "head" else FinetuneRecipe("timm")
        return ImageRecipe(SOURCE_FILES.get(config.model, self.library))

    def completed(self, config: RunConfig, schema: Schema) -> dict[str, Any]:
        return image_settings(config, schema, is_small=False)

    def model_mb(self, config: RunConfig, *, cuda: bool) -> float:
        return activation_mb(config, cuda=cuda)

    def features(self, config: RunConfig, selection: Selection) -> Features:
        if isinstance(selection.features, Mapping):
            if [type(source) for source in selection.sources.values()] != [Image]:
                raise UsageError(
                    "This recipe trains on images alone. For a dict of features, give a model of your own."
                )
            return named_features(selection, "single", selection.sources)
        if image_columns.number_columns(selection.table.partitions.schema, selection.features):
            raise UsageError("This recipe trains on images. For columns of numbers, use tabular or your own model.")
        return one_image(config, selection)

    def takes(self, schema: Schema) -> bool:
        return schema.is_one_image

    def spec_without_data(self) -> TaskSpec:
        return TaskSpec.for_images(range(_TYPICAL_CLASSES))

    def make_model(self, architecture: Architecture, spec: TaskSpec) -> nn.Module:
        from sparkdl_sync.recipes.images import models

        return models.build(architecture.name, architecture.library, spec.output_count, architecture.image.shape)

    def task(self, config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()) -> Task:
        from sparkdl_sync.engine.optim import built_in
        from sparkdl_sync.recipes.images.models import channels_last, head_of

        task = super().task(config, spec, device, label_map)
        has_body_rate = config.finetune.mode == "full"
        return replace(
            task,
            make_model=lambda: channels_last(task.make_model()),
            make_optimizer=lambda model: built_in.build(model, config, head_of(model) if has_body_rate else ""),
            is_static=spec.schema.is_image_classes,
            micro_batches_in_a_pass=_micro_batches_in_a_pass(config) if device.type == "cpu" else 1,
        )

    def initialise(self, model: nn.Module, training: Training, worker: Worker) -> None:
        from sparkdl_sync.recipes.images.models import head_of

        if training.start_weights:
            init_from.load(model, training, worker, head_of(model))

    def source_files(self, config: RunConfig) -> Mapping[str, bytes]:
        name = SOURCE_FILES.get(config.model)
        return {name: (importlib.resources.files(__package__) / name).read_bytes()} if name else {}

    def for_scoring(self, model: nn.Module, card: ModelCard) -> nn.Module:
        from sparkdl_sync.recipes.images.models import with_batch_norms_folded

        if card.embedding and card.embedding.layer:  # Folding drops named layers.
            return model
        return with_batch_norms_folded(model, card.preprocessing.image_settings().shape)


class FinetuneRecipe(ImageRecipe):
    own_settings: Sequence[str] = ("cuda_graph", "finetune.weights", "finetune.body_lr")
    copies_images = True

    def completed(self, config: RunConfig, schema: Schema) -> dict[str, Any]:
        from sparkdl_sync.recipes.images import pretrained

        return super().completed(config, schema) | pretrained.preprocessing(config)

    def start_weights(self, config: RunConfig, run: RunFolder) -> StartWeights:
        """The run keeps a copy, and needs it to the end."""
        copy = pretrained_copy(config, run)
        if init_from.has_checkpoint(run) and copy.exists():
            return StartWeights(copy, ())
        if config.init_from:
            found = init_from.find(config)
            return StartWeights(copy, found.classes, found.file)
        return StartWeights(copy, (), locate(config.finetune.weights) if config.finetune.weights else None)

    def fetch_weights(self, config: RunConfig, weights: StartWeights) -> None:
        """Until the first checkpoint, a file of weights is read anew."""
        if not weights.file.exists() or (weights.source and weights.source.exists()):
            from sparkdl_sync.recipes.images import pretrained

            pretrained.fetch(config.model, weights.source, weights.file)


class LastLayerRecipe(FinetuneRecipe):
    own_settings = ("cuda_graph", "finetune.weights")
    can_be_planned = False

    def idle_settings(self, config: RunConfig, spec: TaskSpec) -> Reasons:
        of_each_epoch = ("image.shift", "image.decoder", "image.plain_epochs")
        return {**super().idle_settings(config, spec), of_each_epoch: "the features are computed only once"}

    def title(self, config: RunConfig) -> str:
        return f"the last layer of {config.model}"

    def set_up(self, training: Training, worker: Worker) -> Setup:
        from sparkdl_sync.recipes.images.last_layer import FeatureExtractor, LastLayer

        assert training.start_weights is not None
        config = training.config
        device = worker.processor.device
        task = self.task(config, training.spec, device)
        layer = LastLayer(config, task, training.start_weights, training.spec)
        extractor = FeatureExtractor(training, task, layer.model, worker)
        features = extractor.features(training.run.data, training.start_weights.file)
        return Setup(*layer.on_features(features, training.manifest, device), layer.whole_weights)

    def initialise(self, model: nn.Module, training: Training, worker: Worker) -> None:
        """The layer is made with its weights."""


def one_image(config: RunConfig, selection: Selection) -> Features:
    """Take the column of images that was named, or else the only one."""
    named = next(iter(selection.sources), None) or config.data.image_column
    column = named or image_columns.image_column(selection.table.partitions.schema, "the table", "data.image_column")
    return named_features(selection, "single", {"image": Image(column)})


def activation_mb(config: RunConfig, *, cuda: bool) -> float:
    """Estimate what a pass over a micro-batch of images keeps on the host. An unknown model counts as ResNet-50."""
    image_mb = _ACTIVATION_MB.get(config.model, _ACTIVATION_MB["resnet50"])
    return 0 if cuda else image_mb * config.micro_batch * math.prod(config.image.shape) / 224**2


def _micro_batches_in_a_pass(config: RunConfig) -> int:
    """On a CPU, each convolution has a fixed cost, which is a tenth of a small model's pass over 32 images."""
    if config.model not in SOURCE_FILES or not config.may_merge or config.image.pipeline != "small":
        return 1
    return max(1, _MOST_PIXELS_IN_A_PASS // (config.micro_batch * math.prod(config.image.shape)))
