"""Writes a trained model with its card, and rebuilds it from those."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl_sync.columns.encoder import Loading
from sparkdl_sync.config.schema import TABM, RunConfig
from sparkdl_sync.engine import tensor_files
from sparkdl_sync.engine.state import RunProgress
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files, model_card, model_files
from sparkdl_sync.formats.model_card import Exported, ModelCard, Preprocessing, WeightsFile
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.recipes.registry import recipe_named
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import TaskSpec

MOST_BYTES_HELD = 2**31


def export_model(
    folder: Location,
    recipe: Recipe,
    config: RunConfig,
    spec: TaskSpec,
    weights: dict[str, Tensor],
    progress: RunProgress,
) -> None:
    """Write a model's files. The card comes last, and so marks a whole export."""
    digest = tensor_files.write(folder / model_files.WEIGHTS, weights)
    for name, source in recipe.source_files(config).items():
        (folder / name).write(source)
    encoding_files.write(folder, spec.files)
    transforms = recipe.loading(spec, config.image, torch.device("cpu")).transforms
    card = ModelCard(
        kind=recipe.kind,
        architecture=config.model,
        library=recipe.library,
        outputs=spec.outputs,
        schema=spec.schema,
        preprocessing=Preprocessing.of(spec.schema, config.image, has_transform=transforms.evaluation is not None),
        tabular=config.tabular if config.model == TABM else None,
        files=encoding_files.digests(spec.files),
        weights=digest,
        step=progress.step,
        metrics=progress.metrics,
        loss_use=spec.loss_use,
        call=spec.call,
        step_use=spec.step_use,
        **recipe.card_fields(spec),
    )
    model_card.write_card(folder, card)


def read_exported(folder: Location, objects: dict[str, Any] | None = None) -> Exported:
    """Read a model's files. `objects` stand in for a user's stored model and transform."""
    card = model_card.read_card(folder)
    recipe = recipe_named(card.kind)
    files = encoding_files.read_checked(folder, card.files)
    objects = recipe.read_objects(folder, card, files, objects)
    return Exported(recipe, card, read_weights(folder, card), objects, files)


def read_weights(folder: Location, card: ModelCard) -> bytes | WeightsFile:
    """Read the weights of a card, unless they are very large."""
    file = folder / model_files.WEIGHTS
    if card.weights and (info := file.info()) and info.size > MOST_BYTES_HELD:
        return WeightsFile(file, info.size)
    content = file.read()
    _require_weights_of(card, file, hashlib.sha256(content).hexdigest())
    return content


def _require_weights_of(card: ModelCard, file: Location, digest: str) -> None:
    if card.weights not in (None, digest):
        raise UsageError(
            f"{file} is damaged, or is newer than the {model_files.CARD} that was read. If the run has trained on, "
            "load it again. Otherwise delete the file and repeat the train command, which exports it again."
        )


def build_model(exported: Exported) -> nn.Module:
    """Rebuild an exported model, on the CPU and in evaluation mode."""
    model = exported.recipe.stored_model(exported)
    stored = exported.weights
    try:
        model.load_state_dict(
            tensor_files.parsed(stored) if isinstance(stored, bytes) else tensor_files.read(stored.file)
        )
    except (tensor_files.DamagedError, RuntimeError) as error:
        raise UsageError(
            f"{model_files.WEIGHTS} is damaged, or is not this model's ({' '.join(str(error).split())[:200]}). "
            "If damaged, delete it and repeat the train command, which exports it again."
        ) from None
    if isinstance(stored, WeightsFile):
        _require_weights_of(exported.card, stored.file, stored.file.sha256())
    return model.eval()


def loading_of(exported: Exported, device: torch.device) -> Loading:
    """Give what the encoders of an exported model need, as they had it in training."""
    return exported.recipe.loading(spec_of(exported), exported.card.preprocessing.image_settings(), device)


def spec_of(exported: Exported) -> TaskSpec:
    """Describe an exported model's task."""
    return exported.recipe.stored_spec(exported)
