"""Writes a trained model, and reads it back."""

from __future__ import annotations

import copy
from typing import Any

import safetensors.torch
from torch import nn

from sparkdl_sync.config.schema import Image, RunConfig
from sparkdl_sync.console import say, some
from sparkdl_sync.data.dataset.manifest import Table
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.task import Task
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import model_card
from sparkdl_sync.runs.definition import changed_code
from sparkdl_sync.runs.model_card import Exported
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks import stored_objects
from sparkdl_sync.tasks.images import models
from sparkdl_sync.tasks.own.signature import scoring_code
from sparkdl_sync.tasks.subject import Parts, Subject


def export_model(folder: Location, task: Task, state: TrainState) -> None:
    for name, content in task.export_files(state.weights()).items():
        (folder / name).write(content)
    model_card.write_card(folder, task.describe() | {"step": state.step, "metrics": state.metrics})


def read_exported(folder: Location, objects: dict[str, Any] | None = None) -> Exported:
    """`objects` stand in for a user's stored ones."""
    card = model_card.read_card(folder)
    file = folder / model_card.OBJECTS
    if card["library"] == "custom" and not objects:
        if not file.exists():
            raise UsageError(f"The model in {folder} could not be stored whole. Give it: sds.load(run, model=...).")
        objects = stored_objects.loads(file.read())
    if objects and card.get("code"):
        _warn_of_changed_code(card, objects)
    return Exported(card, (folder / model_card.WEIGHTS).read(), objects or {})


def _warn_of_changed_code(card: dict[str, Any], objects: dict[str, Any]) -> None:
    """A user's classes are stored by name, so the weights get whatever code has that name now."""
    now = scoring_code(objects["model"], objects.get("transform"))
    if changed := changed_code(card["python"], card["code"], now):
        say(
            f"Warning: the code of {some(changed)} has changed since the model was trained, so its predictions may "
            "be wrong and its metrics no longer hold. Restore the code, or train again in a new run folder."
        )


def build_model(exported: Exported) -> nn.Module:
    """On the CPU and in evaluation mode."""
    card = exported.card
    if card["library"] == "custom":
        model: nn.Module = copy.deepcopy(exported.objects["model"])
    else:
        model = models.build(card["architecture"], card["library"], len(card["classes"]), card["preprocessing"]["size"])
    try:
        model.load_state_dict(safetensors.torch.load(exported.weights))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise UsageError(
            f"{model_card.WEIGHTS} is damaged, or is not this model's ({' '.join(str(error).split())[:200]}). "
            "If damaged, delete it and repeat the train command, which exports it again."
        ) from None
    return model.eval()


def subject_of(exported: Exported) -> Subject:
    card = exported.card
    steps = exported.card["preprocessing"]
    parts = None
    if card["library"] == "custom":
        if steps["transform"] and exported.objects.get("transform") is None:
            raise UsageError(
                "The model was trained with a transform. Give it too: sds.load(run, model=..., transform=...)."
            )
        loss = nn.BCELoss() if card["probabilities_out"] else None
        parts = Parts(
            exported.objects["model"], loss, transform=exported.objects.get("transform"), kind=card["outputs"]
        )
    table = Table(**steps["table"]) if "table" in steps else None
    return Subject(
        card["classes"],
        card["class_names"],
        steps.get("exif_orientation", True),
        (),
        table,
        card["named_labels"],
        parts,
    )


def config_of(exported: Exported) -> RunConfig:
    """As much of the run's settings as feeding the model needs."""
    steps = exported.card["preprocessing"]
    if "table" in steps:
        return RunConfig()
    image = {key: steps[key] for key in ("size", "interpolation", "mean", "std")}
    return RunConfig(model="small-resnet", image=Image(crop_fraction=steps["centre_crop_fraction"], **image))
