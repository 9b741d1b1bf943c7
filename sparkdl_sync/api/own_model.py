"""Makes the parts and the settings of a run from a user's own model. torch is imported only once one is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.schema import CUSTOM, RunConfig
from sparkdl_sync.console import say
from sparkdl_sync.driver.given_data import GivenData
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import identity
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.tasks.spec import OwnParts

# A step may compare an image with its mask, so it gets whole images as they are.
_STEP_DEFAULTS = {"image.augment": False, "image.crop_fraction": 1}
# Lightning keeps an optimizer's rate as it is.
_LIGHTNING_DEFAULTS: dict[str, Any] = {"lr.decay_fractions": ()}
_OF_A_LOSS = ("balance", "label_smoothing", "mixup", "cutmix")


def configured(
    model: Any,
    given: dict[str, Any],
    settings: dict[str, Any],
    folder: RunFolder,
    sizes: Mapping[str, int] | None = None,
) -> tuple[RunConfig, OwnParts]:
    """Build the model, and give the run's settings with it. `given` has the other parts, by their arguments' names."""
    from sparkdl_sync.tasks.own import trial
    from sparkdl_sync.tasks.own.signature import version_1_signature

    settings = with_micro_batch(settings)
    parts = _with_lightning(OwnParts(trial.built(model, resolve(CUSTOM, settings).seed, sizes), **given), folder)
    if parts.step:
        _check_step(parts, settings)
        settings = _STEP_DEFAULTS | (_LIGHTNING_DEFAULTS if parts.model_optimizer else {}) | settings
    if (rate := trial.own_rate(parts)) is not None:
        if "lr.base" in settings:
            raise UsageError("The optimizer has its own learning rate. Set it there, and leave lr out.")
        settings["lr.base"] = rate
    if settings.get("balance") and parts.loss is not None:
        raise UsageError("balance weighs only the default loss. Give your own loss its weights instead.")
    name = CUSTOM
    if folder.is_started() and folder.config().model.startswith(f"{CUSTOM}-"):
        name = f"{CUSTOM}-{version_1_signature(parts)}"
    return resolve(CUSTOM, settings | {"model": name}), parts


def with_micro_batch(settings: dict[str, Any]) -> dict[str, Any]:
    """Choose a micro-batch that divides any batch size."""
    batch = settings.get("batch_size")
    if not isinstance(batch, int) or batch < 1:
        return dict(settings)
    return {"micro_batch": max(size for size in range(1, min(batch, 32) + 1) if batch % size == 0)} | settings


def with_model_facts(given: GivenData, parts: OwnParts | None, *, has_step: bool) -> GivenData:
    """Add what the model says about the data that it needs. `parts` is None until a factory has had its sizes."""
    from sparkdl_sync.tasks.own import forward

    if has_step:
        given = given._replace(has_step=True, usual_label="unused")
    elif parts is None or parts.step:  # It is a LightningModule, or may turn out to be one.
        given = given._replace(has_step=parts is not None, usual_label="optional")
    if parts is None:
        return given
    return given._replace(
        model_arguments=forward.required_arguments(parts.model),
        model_has_embeddings=forward.has_embeddings(parts.model),
    )


def _with_lightning(parts: OwnParts, folder: RunFolder) -> OwnParts:
    """Let a LightningModule bring its step and its optimizer. A run that began without them goes on so."""
    from sparkdl_sync.tasks.own import lightning

    if parts.loss or parts.step or not lightning.has_training_step(parts.model):
        return parts
    if identity.has_begun_without_step(folder):
        return parts
    lightning.require_honoured(parts.model)
    if parts.optimizer:
        say("The model's configure_optimizers is not used, because you gave optimizer=.")
    model_optimizer = None if parts.optimizer else lightning.configured_optimizer
    return replace(parts, step=lightning.LightningStep(), model_optimizer=model_optimizer)


def _check_step(parts: OwnParts, settings: dict[str, Any]) -> None:
    if not callable(parts.step):
        raise UsageError(f"step is {parts.step!r}. Give a function of (model, batch); for a number, use max_steps.")
    if unused := [name for name in _OF_A_LOSS if settings.get(name)] + (["loss="] if parts.loss else []):
        raise UsageError(f"A step computes the loss itself, so {unused[0]} cannot apply. Do that in the step.")
