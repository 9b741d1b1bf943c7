"""Writes a trained model with its card, and rebuilds it from those."""

from __future__ import annotations

import copy
import importlib.resources
from dataclasses import asdict, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import SOURCE_FILES, RunConfig
from sparkdl_sync.console import say, some
from sparkdl_sync.dataset import encoding_files
from sparkdl_sync.dataset.manifest import Table
from sparkdl_sync.dataset.typed import TRANSFORMER
from sparkdl_sync.engine.state import RunProgress
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import model_card, stored_objects
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.images.encoder import ImageEncoder
from sparkdl_sync.recipes.build import build_encoder, encoder_for, model_for_rows
from sparkdl_sync.recipes.custom.signature import scoring_code
from sparkdl_sync.recipes.images import models
from sparkdl_sync.recipes.text.pooled import Pooled
from sparkdl_sync.runs.definition import PYTHON, changed_code, with_stored_names
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.card_columns import carried_columns, scored_columns, trained_columns
from sparkdl_sync.tasks.encoding import ExportableEncoder, Transforms
from sparkdl_sync.tasks.spec import LossUse, ModelCall, OwnParts, StepUse, TaskSpec


def export_model(
    folder: Location, config: RunConfig, spec: TaskSpec, weights: dict[str, Tensor], progress: RunProgress
) -> None:
    """Write a model's files. The card comes last, and so marks a whole export."""
    (folder / model_card.WEIGHTS).write(safetensors.torch.save(weights))
    if source := SOURCE_FILES.get(config.model):
        (folder / source).write((importlib.resources.files(models.__package__) / source).read_bytes())
    encoding_files.write(folder, spec.files)
    preprocessing = build_encoder(config, spec, torch.device("cpu")).describe()
    if spec.table:
        preprocessing["table"] = spec.table.model_dump()
    if spec.typed:
        preprocessing["columns"] = spec.typed.model_dump(exclude_none=True)
    card: dict[str, Any] = {
        "architecture": config.model,
        "library": models.library_of(config),
        "outputs": spec.output_kind,
        "classes": list(spec.classes),
        "class_names": list(spec.class_names or spec.classes),
        "named_labels": spec.named_labels,
        "preprocessing": preprocessing,
    }
    if spec.typed or spec.call.takes_integers or spec.output_kind not in ("classes", "binary", "regression"):
        card |= {"format_version": model_card.TYPED_VERSION, "files": encoding_files.digests(spec.files)}
    if spec.own and spec.own.step:
        card["step_use"] = asdict(spec.step_use)
        if spec.output_kind == "unexplained":  # The outputs are not those of the label's classes.
            card |= {"classes": [], "class_names": [], "label_classes": list(spec.classes)}
    if spec.own:
        card |= {
            "probabilities_out": spec.gives_probabilities,
            "own_loss": spec.has_own_loss,
            "loss_use": asdict(spec.loss_use),
            "call": {name: value for name, value in asdict(spec.call).items() if value is not None},
            "python": PYTHON,
            "code": with_stored_names(spec.code),
        }
    card["vocabularies"] = carried_columns(card, spec.typed)
    model_card.write_card(folder, card | {"step": progress.step, "metrics": progress.metrics})


def read_exported(folder: Location, objects: dict[str, Any] | None = None) -> Exported:
    """Read a model's files. `objects` stand in for a user's stored model and transform."""
    card = model_card.read_card(folder)
    file = folder / model_card.OBJECTS
    if card["library"] == "custom" and not objects:
        if not file.exists():
            raise UsageError(f"The model in {folder} could not be stored whole. Give it: sds.load(run, model=...).")
        objects = stored_objects.loads(file.read())
    if objects and card.get("code"):
        _warn_of_changed_code(card, objects)
    files = encoding_files.read_checked(folder, card.get("files", {}))
    return Exported(card, (folder / model_card.WEIGHTS).read(), objects or {}, files)


def build_model(exported: Exported) -> nn.Module:
    """Rebuild an exported model, on the CPU and in evaluation mode."""
    card = exported.card
    spec = _spec_without_objects(exported)
    if card["library"] == "custom":
        model: nn.Module = copy.deepcopy(exported.objects["model"])
    elif "pooling" in card:
        model = Pooled.with_new_weights(exported.files[TRANSFORMER], card["pooling"])
    elif spec.domain == "images":
        model = models.build(card["architecture"], card["library"], spec.output_count, card["preprocessing"]["size"])
    else:
        model = model_for_rows(spec)
    try:
        model.load_state_dict(safetensors.torch.load(exported.weights))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise UsageError(
            f"{model_card.WEIGHTS} is damaged, or is not this model's ({' '.join(str(error).split())[:200]}). "
            "If damaged, delete it and repeat the train command, which exports it again."
        ) from None
    return model.eval()


def encoder_of(exported: Exported, device: torch.device) -> ExportableEncoder:
    """Rebuild the encoder that an exported model was trained with."""
    spec = replace(spec_of(exported), typed=scored_columns(exported.card))
    transforms = Transforms(evaluation=_transform_of(exported))

    def images() -> ImageEncoder:
        preprocessing = exported.card["preprocessing"]
        return ImageEncoder.from_card(preprocessing, transforms, device, channels_last=spec.own is None)

    return encoder_for(spec, transforms, images, device)


def spec_of(exported: Exported) -> TaskSpec:
    """Describe an exported model's task. A user's loss and metrics are not stored, so it has the usual ones."""
    spec = _spec_without_objects(exported)
    if exported.card["library"] != "custom":
        return spec
    return replace(spec, own=OwnParts(exported.objects["model"], transform=_transform_of(exported)))


def _spec_without_objects(exported: Exported) -> TaskSpec:
    card = exported.card
    preprocessing = card["preprocessing"]
    return TaskSpec(
        classes=card.get("label_classes", card["classes"]),
        class_names=card["class_names"],
        named_labels=card["named_labels"],
        exif_orientation=preprocessing.get("exif_orientation", True),
        table=Table(**preprocessing["table"]) if "table" in preprocessing else None,
        typed=trained_columns(card),
        files=exported.files,
        output_kind=card["outputs"],
        gives_probabilities=card.get("probabilities_out", False),
        loss_use=LossUse(**card.get("loss_use", {})),
        call=ModelCall(**card.get("call", {})),
        step_use=StepUse(**card.get("step_use", {})),
    )


def _transform_of(exported: Exported) -> Any:
    transform = exported.objects.get("transform")
    if exported.card["preprocessing"]["transform"] and transform is None:
        raise UsageError(
            "The model was trained with a transform. Give it too: sds.load(run, model=..., transform=...)."
        )
    return transform


def _warn_of_changed_code(card: dict[str, Any], objects: dict[str, Any]) -> None:
    """A user's classes are stored by name, so the weights get whatever code has that name now."""
    now = scoring_code(objects["model"], objects.get("transform"))
    if changed := changed_code(card["python"], card["code"], now):
        say(
            f"Warning: the code of {some(changed)} has changed since the model was trained, so its predictions may "
            "be wrong and its metrics no longer hold. Restore the code, or train again in a new run folder."
        )
