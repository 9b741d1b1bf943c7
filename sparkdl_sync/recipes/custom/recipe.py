"""The recipe for a user's own model, with any loss, step, optimizer and transform."""

from __future__ import annotations

import contextlib
import functools
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.encoder import Loading, Transforms
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.idle import Reasons
from sparkdl_sync.config.schema import CUSTOM, Image, RunConfig
from sparkdl_sync.console import count, some
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import model_files
from sparkdl_sync.formats.model_card import Exported, ModelCard
from sparkdl_sync.recipes import labels
from sparkdl_sync.recipes.custom.columns import joined_features
from sparkdl_sync.recipes.features import Features, named_features
from sparkdl_sync.recipes.images.recipe import activation_mb, one_image
from sparkdl_sync.recipes.recipe import Architecture, Forward, Recipe, Setup, Training
from sparkdl_sync.recipes.selection import Selection
from sparkdl_sync.runs.definition import Definition
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.schedule.footprint import Footprint
from sparkdl_sync.sources import image_columns
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec

if TYPE_CHECKING:
    import torch
    from torch import nn

    from sparkdl_sync.engine.task import Task
    from sparkdl_sync.engine.worker import Worker

_FIRST_PARAMETERS = re.compile(r"first-parameters-[0-9a-f]{8}\.safetensors")
_AUGMENTATIONS = {"flip", "shift", "randaugment", "erase"}


@dataclass(frozen=True)
class CustomRecipe(Recipe):
    first_parameters: Location | None = None  # of a large model, which travels without them

    kind = CUSTOM
    library = CUSTOM
    reads_images = True
    copies_images = True
    needs_labels = True
    takes_declared_label = True
    can_be_planned = False

    def completed(self, config: RunConfig, schema: Schema) -> dict[str, Any]:
        """Images are augmented only in the ways that the settings ask for."""
        completed = super().completed(config, schema)
        given = config.image.model_fields_set
        if "augment" in given:
            return completed
        is_asked_for = any(getattr(config.image, name) for name in given & _AUGMENTATIONS)
        unshifted = {"image.shift": 0} if is_asked_for and "shift" not in given else {}
        return completed | unshifted | {"image.augment": is_asked_for}

    def idle_settings(self, config: RunConfig, spec: TaskSpec) -> Reasons:
        parts = _parts(spec)
        reasons = dict(super().idle_settings(config, spec))
        reasons["data.task"] = "your model's outputs decide that"
        reasons["cuda_graph"] = "your own model is never replayed from a graph"
        if parts.optimizer or parts.model_optimizer:
            reasons["optimizer."] = "you gave an optimizer of your own"
        if parts.transform and spec.schema.image:
            reasons["image.", "loader.processes"] = "your transform prepares the images"
        return reasons

    def definition(self, parts: OwnParts | None) -> Definition:
        if parts is None:
            return Definition()
        from sparkdl_sync.recipes.custom.identity.starting_point import definition_of

        return definition_of(parts)

    def model_mb(self, config: RunConfig, *, cuda: bool) -> float:
        return activation_mb(config, cuda=cuda)

    def footprint(self, config: RunConfig, files: Mapping[str, bytes], parts: OwnParts | None) -> Footprint | None:
        from sparkdl_sync.engine.sharding.choice import footprint_of

        return footprint_of(parts.model, config) if parts else None

    def features(self, config: RunConfig, selection: Selection) -> Features:
        if isinstance(selection.features, Mapping):
            return named_features(selection, "named", selection.sources)
        numbers = image_columns.number_columns(selection.table.partitions.schema, selection.features)
        if not numbers:
            return one_image(config, selection)
        features = named_features(selection, "named", {name: name for name in numbers})
        return features if len(selection.needs.arguments) > 1 else joined_features(features, selection, config.data)

    def label(self, config: RunConfig, source: str, profile: Profile) -> Column:
        return labels.label_by_type(source, profile, config.data)

    def takes(self, schema: Schema) -> bool:
        return True

    def tried(self, config: RunConfig, spec: TaskSpec, dataset: Location, manifest: Manifest) -> TaskSpec:
        """Try the user's parts on a few rows."""
        has_step = _parts(spec).step is not None
        if not has_step and not spec.has_label:
            raise UsageError("The table has no column 'label' to predict. Name the label with label=, or give a step=.")
        if has_step and spec.has_weights:
            raise UsageError("weight= weighs a loss of outputs and labels. Give your step the weights as a feature.")
        from sparkdl_sync.recipes.custom import trial

        return trial.tried(config, spec, dataset, manifest)

    def title(self, config: RunConfig) -> str:
        return "your model"

    def remarks(self, training: Training) -> Iterator[str]:
        spec = training.spec
        has_step = _parts(spec).step is not None
        if has_step:
            rows = count(training.manifest.splits["val"].rows, spec.schema.unit)
            yield f"The step gets micro-batches of {training.config.micro_batch}, and is validated on {rows}."
        if not has_step or spec.outputs.are_explained:
            yield from super().remarks(training)
        if spec.outputs.kind == "binary" and spec.schema.classes:
            yield f"The model's output stands for {some(spec.classes[1:])}, whose label is 1."

    @contextlib.contextmanager
    def for_workers(self, spec: TaskSpec, run: RunFolder) -> Iterator[tuple[Recipe, TaskSpec]]:
        """Keep the first parameters of a large model in the run."""
        from sparkdl_sync.recipes.custom import large_models

        parts = _parts(spec)
        if not large_models.is_large(parts.model):
            yield self, spec
            return
        for left in run.data.list():
            if _FIRST_PARAMETERS.fullmatch(left.name):  # A driver that was killed has left it.
                (run.data / left.name).remove()
        file = run.data / f"first-parameters-{uuid.uuid4().hex[:8]}.safetensors"
        large_models.save_parameters(parts.model, file)
        try:
            yield CustomRecipe(file), replace(spec, own=replace(parts, model=large_models.hollowed(parts.model)))
        finally:
            with contextlib.suppress(OSError):  # How the run ended matters more.
                file.remove()

    def make_model(self, architecture: Architecture, spec: TaskSpec) -> nn.Module:
        from sparkdl_sync.recipes.custom.large_models import with_room

        return with_room(_parts(spec).model)

    def forward(self, spec: TaskSpec) -> Forward:
        from sparkdl_sync.recipes.custom.forward import apply_model

        return functools.partial(apply_model, spec.call)

    def loading(self, spec: TaskSpec, image: Image, device: torch.device) -> Loading:
        parts = _parts(spec)
        return Loading(device, spec.files, image, Transforms(parts.transform, parts.scoring_transform))

    def task(self, config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()) -> Task:
        from sparkdl_sync.engine.by_part import dropouts
        from sparkdl_sync.recipes.custom.single_rows import DoublingStep

        parts = _parts(spec)
        task = super().task(config, spec, device, label_map or spec.label_map)
        # A GPU's dropout draws other masks for a part of a tensor than for a whole one.
        may_merge = device.type == "cpu" or not dropouts(parts.model)
        return replace(
            task,
            step=DoublingStep(task.step) if spec.call.needs_two_rows else task.step,
            make_optimizer=lambda model: parts.optimizer_for(model) or task.make_optimizer(model),
            micro_batches_in_a_pass=max(1, spec.merged_rows // config.micro_batch) if may_merge else 1,
            kept_in_eval=parts.kept_in_eval,
            derived_buffers=spec.derived_buffers,
        )

    def set_up(self, training: Training, worker: Worker) -> Setup:
        config = training.config
        is_float32_unasked = config.precision == "auto" and not config.exact
        if worker.processor.is_cuda and training.spec.schema.is_one_image and is_float32_unasked:
            worker.notify(
                "Your model computes in float32. On a GPU, precision=bfloat16 is usually much faster for images."
            )
        return super().set_up(training, worker)

    def initialise(self, model: nn.Module, training: Training, worker: Worker) -> None:
        from sparkdl_sync.recipes.custom import large_models

        if self.first_parameters:
            large_models.load_parameters(model, self.first_parameters)
        super().initialise(model, training, worker)

    def card_fields(self, spec: TaskSpec) -> dict[str, Any]:
        return {"own_loss": spec.has_own_loss, "computation": spec.scoring}

    def read_objects(
        self, folder: Location, card: ModelCard, files: Mapping[str, bytes], given: dict[str, Any] | None
    ) -> dict[str, Any]:
        """A user's classes are stored by name, so the weights get whatever code has that name now."""
        from sparkdl_sync.formats import stored_objects
        from sparkdl_sync.recipes.custom.identity.scoring import require_same_scoring

        file = folder / model_files.OBJECTS
        if not given and not file.exists():
            also = ", transform=..." if card.preprocessing.transform else ""
            raise UsageError(
                f"The model in {folder} could not be stored whole. Give it: sds.load(run, model=...{also})."
            )
        objects: dict[str, Any] = given or stored_objects.loads(file.read())
        require_same_scoring(card, files, objects["model"], objects.get("transform"), is_given=bool(given))
        return objects

    def stored_spec(self, exported: Exported) -> TaskSpec:
        """A user's loss and metrics are not stored, so it has the usual ones."""
        transform = exported.objects.get("transform")
        if exported.card.preprocessing.transform and transform is None:
            raise UsageError(
                "The model was trained with a transform. Give it too: sds.load(run, model=..., transform=...)."
            )
        return replace(super().stored_spec(exported), own=OwnParts(exported.objects["model"], transform=transform))

    def stored_model(self, exported: Exported) -> nn.Module:
        """It can be had without its transform."""
        from sparkdl_sync.recipes.custom.large_models import with_room

        return with_room(exported.objects["model"])


def _parts(spec: TaskSpec) -> OwnParts:
    if spec.own is None:
        raise UsageError("This recipe is for a model of your own. Give the model to sds.fit, in Python.")
    return spec.own
