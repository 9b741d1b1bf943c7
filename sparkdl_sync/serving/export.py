"""Writes a trained model with its card, and rebuilds it from those."""

from __future__ import annotations

import copy
import importlib.resources
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sparkdl_sync.columns.encoder import Loading, Transforms
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.schema import SOURCE_FILES, Image, RunConfig
from sparkdl_sync.console import say, some
from sparkdl_sync.engine.state import RunProgress
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files, model_card, model_files, stored_objects
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.formats.model_card import Exported, ModelCard, Preprocessing
from sparkdl_sync.images.pipelines import crop_fraction
from sparkdl_sync.recipes.build import model_for_rows
from sparkdl_sync.recipes.custom.signature import scoring_code
from sparkdl_sync.recipes.images import models
from sparkdl_sync.recipes.text.pooled import Pooled
from sparkdl_sync.runs.definition import PYTHON, changed_code, with_stored_names
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec


def export_model(
    folder: Location, config: RunConfig, spec: TaskSpec, weights: dict[str, Tensor], progress: RunProgress
) -> None:
    """Write a model's files. The card comes last, and so marks a whole export."""
    (folder / model_files.WEIGHTS).write(safetensors.torch.save(weights))
    if source := SOURCE_FILES.get(config.model):
        (folder / source).write((importlib.resources.files(models.__package__) / source).read_bytes())
    encoding_files.write(folder, spec.files)
    own = spec.own
    # A step's outputs need not be those of the label's classes.
    classes = () if spec.output_kind == "unexplained" else tuple(spec.classes)
    card = ModelCard(
        architecture=config.model,
        library=models.library_of(config),
        outputs=spec.output_kind,
        classes=classes,
        class_names=tuple(spec.class_names or classes) if classes else (),
        schema=spec.schema,
        preprocessing=preprocessing_of(spec.schema, config.image, has_transform=bool(own and own.scoring_transform)),
        files=encoding_files.digests(spec.files),
        step=progress.step,
        metrics=progress.metrics,
        probabilities_out=spec.gives_probabilities,
        own_loss=spec.has_own_loss,
        loss_use=spec.loss_use,
        call=spec.call,
        step_use=spec.step_use,
        python=PYTHON if own else None,
        code=with_stored_names(spec.code),
    )
    model_card.write_card(folder, card)


def preprocessing_of(schema: Schema, settings: Image, *, has_transform: bool) -> Preprocessing:
    if schema.image is None:
        return Preprocessing(transform=has_transform)
    return Preprocessing(
        transform=has_transform,
        exif_orientation=schema.image.exif_orientation,
        centre_crop_fraction=crop_fraction(settings) if settings.centre_crop else None,
        size=settings.size or settings.shape[0],
        **settings.model_dump(include={"interpolation", "mean", "std"}),
    )


def read_exported(folder: Location, objects: dict[str, Any] | None = None) -> Exported:
    """Read a model's files. `objects` stand in for a user's stored model and transform."""
    card = model_card.read_card(folder)
    file = folder / model_files.OBJECTS
    if card.library == "custom" and not objects:
        if not file.exists():
            raise UsageError(f"The model in {folder} could not be stored whole. Give it: sds.load(run, model=...).")
        objects = stored_objects.loads(file.read())
    if objects and card.code:
        _warn_of_changed_code(card, objects)
    files = encoding_files.read_checked(folder, card.files)
    return Exported(card, (folder / model_files.WEIGHTS).read(), objects or {}, files)


def build_model(exported: Exported) -> nn.Module:
    """Rebuild an exported model, on the CPU and in evaluation mode."""
    card = exported.card
    spec = _spec_without_objects(exported)
    if card.library == "custom":
        model: nn.Module = copy.deepcopy(exported.objects["model"])
    elif card.pooling is not None:
        model = Pooled.with_new_weights(exported.files[TRANSFORMER], card.pooling)
    elif spec.domain == "images":
        model = models.build(
            card.architecture, card.library, spec.output_count, card.preprocessing.image_settings().shape
        )
    else:
        model = model_for_rows(spec)
    try:
        model.load_state_dict(safetensors.torch.load(exported.weights))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise UsageError(
            f"{model_files.WEIGHTS} is damaged, or is not this model's ({' '.join(str(error).split())[:200]}). "
            "If damaged, delete it and repeat the train command, which exports it again."
        ) from None
    return model.eval()


def loading_of(exported: Exported, device: torch.device) -> Loading:
    """Give what the encoders of an exported model need, as they had it in training."""
    settings = exported.card.preprocessing.image_settings()
    transforms = Transforms(evaluation=_transform_of(exported))
    return Loading(device, exported.files, settings, transforms, channels_last=exported.card.library != "custom")


def spec_of(exported: Exported) -> TaskSpec:
    """Describe an exported model's task. A user's loss and metrics are not stored, so it has the usual ones."""
    spec = _spec_without_objects(exported)
    if exported.card.library != "custom":
        return spec
    return replace(spec, own=OwnParts(exported.objects["model"], transform=_transform_of(exported)))


def _spec_without_objects(exported: Exported) -> TaskSpec:
    card = exported.card
    return TaskSpec(
        card.schema,
        classes=card.classes or card.schema.classes,
        class_names=card.class_names,
        files=exported.files,
        output_kind=card.outputs,
        gives_probabilities=card.probabilities_out,
        loss_use=card.loss_use,
        call=card.call,
        step_use=card.step_use,
    )


def _transform_of(exported: Exported) -> Any:
    transform = exported.objects.get("transform")
    if exported.card.preprocessing.transform and transform is None:
        raise UsageError(
            "The model was trained with a transform. Give it too: sds.load(run, model=..., transform=...)."
        )
    return transform


def _warn_of_changed_code(card: ModelCard, objects: dict[str, Any]) -> None:
    """A user's classes are stored by name, so the weights get whatever code has that name now."""
    now = scoring_code(objects["model"], objects.get("transform"))
    if changed := changed_code(card.python or "", card.code, now):
        say(
            f"Warning: the code of {some(changed)} has changed since the model was trained, so its predictions may "
            "be wrong and its metrics no longer hold. Restore the code, or train again in a new run folder."
        )
