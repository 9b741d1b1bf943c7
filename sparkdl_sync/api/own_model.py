"""Makes the parts and the settings of a run from a user's own model. torch is imported only once one is given."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.schema import CUSTOM, RunConfig
from sparkdl_sync.console import say, some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations import identities, runs
from sparkdl_sync.recipes.selection import ModelNeeds
from sparkdl_sync.runs import identity
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.schedule.passes import USUAL_MICRO_BATCH, usual_micro_batch
from sparkdl_sync.tasks.spec import OwnParts

# A step may compare an image with its mask, so it gets whole images as they are.
_STEP_DEFAULTS = {"image.crop_fraction": 1}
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
    from sparkdl_sync.recipes.custom import trial

    is_chosen_for_them = "micro_batch" not in settings
    settings = with_micro_batch(settings, folder)
    micro = settings.get("micro_batch", 0)
    if is_chosen_for_them and micro > USUAL_MICRO_BATCH and micro % USUAL_MICRO_BATCH:
        say(f"Using micro_batch={micro}, because batch_size is not a multiple of {USUAL_MICRO_BATCH}.")
    original = trial.made(model, resolve(CUSTOM, settings).seed, sizes)
    own = trial.own_copy(original, refuses_hooks=not identity.keeps_former_defaults(folder))
    parts = OwnParts(own, has_micro_batch=not is_chosen_for_them, original=weakref.ref(original), **given)
    parts = trial.checked_words(parts)
    parts = _with_modes(_with_lightning(parts, folder), folder)
    if parts.step:
        _check_step(parts, settings)
        settings = _STEP_DEFAULTS | (_LIGHTNING_DEFAULTS if parts.model_optimizer else {}) | settings
    if (rate := trial.own_rate(parts)) is not None:
        if "lr.base" in settings:
            raise UsageError("The optimizer has its own learning rate. Set it there, and leave lr out.")
        settings["lr.base"] = rate
    if settings.get("balance") and parts.loss is not None:
        raise UsageError("balance weighs only the default loss. Give your own loss its weights instead.")
    if identity.has_begun(folder):
        runs.require_same_hash(folder.root, parts)
        identities.require_same_kinds(folder.root / "identity.json", parts)
    return resolve(CUSTOM, settings | {"model": CUSTOM}), parts


def with_micro_batch(settings: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Choose the smallest micro-batch that divides the batch and is no smaller than usual. A run keeps its own.

    A smaller one would weaken batch norm, and a loss whose negatives are the other rows.
    """
    batch = settings["batch_size"] if "batch_size" in settings else resolve(CUSTOM, {}).batch_size
    if "micro_batch" in settings or not isinstance(batch, int) or batch < 1:
        return dict(settings)
    chosen = usual_micro_batch(batch)
    if identity.has_begun(folder) and (stored := folder.config()).batch_size == batch:
        was_chosen_for_them = chosen > USUAL_MICRO_BATCH or stored.micro_batch == batch
        chosen = stored.micro_batch if was_chosen_for_them else chosen
    return settings | {"micro_batch": chosen}


def needs_of(parts: OwnParts | None, *, has_step: bool) -> ModelNeeds:
    """Give what the model says about the data that it needs. `parts` is None until a factory has had its sizes."""
    from sparkdl_sync.recipes.custom import forward

    may_be_lightning = parts is None or parts.step is not None
    usual_label = "unused" if has_step else "optional" if may_be_lightning else "needed"
    if parts is None:
        return ModelNeeds(usual_label=usual_label)
    return ModelNeeds(forward.required_arguments(parts.model), forward.has_embeddings(parts.model), usual_label)


def _with_lightning(parts: OwnParts, folder: RunFolder) -> OwnParts:
    """Let a LightningModule bring its step and its optimizer, unless the run ignores them."""
    from sparkdl_sync.recipes.custom import lightning

    if parts.loss or parts.step or not lightning.has_training_step(parts.model):
        return parts
    if "training_step" in identity.ignored(folder):
        return parts
    lightning.require_honoured(parts.model)
    if parts.optimizer:
        say("The model's configure_optimizers is not used, because you gave optimizer=.")
    model_optimizer = None if parts.optimizer else lightning.configured_optimizer
    return replace(parts, step=lightning.training_step, model_optimizer=model_optimizer)


def _with_modes(parts: OwnParts, folder: RunFolder) -> OwnParts:
    """Keep the parts that were given in evaluation mode so, unless the run ignores that."""
    from sparkdl_sync.recipes.custom import lightning, modes

    kept = modes.given_in_eval(parts.model, is_lightning=parts.step is lightning.training_step)
    if not kept:
        return parts
    names = some(modes.outermost(kept))
    if "eval" in identity.ignored(folder):
        say(f"This run began with {names} in training mode, and goes on so. A new run would leave that in eval().")
        return parts
    say(f"Kept in evaluation mode, as given: {names}. To have it all train, call the model's train() first.")
    return replace(parts, kept_in_eval=kept)


def _check_step(parts: OwnParts, settings: dict[str, Any]) -> None:
    if not callable(parts.step):
        raise UsageError(f"step is {parts.step!r}. Give a function of (model, batch); for a number, use max_steps.")
    if unused := [name for name in _OF_A_LOSS if settings.get(name)] + (["loss="] if parts.loss else []):
        raise UsageError(f"A step computes the loss itself, so {unused[0]} cannot apply. Do that in the step.")
