"""Finds the settings that a user gave and that have no effect. Those that ask for another result are refused."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.errors import UsageError

# Why settings are idle, by the starts of their names.
Reasons = Mapping[str | tuple[str, ...], str]
# These only place or watch the work.
_OF_PLACEMENT = ("cuda_graph", "loader.", "image.decoder", "noise_every", "budget.")


class Circumstances(NamedTuple):
    """What is known of a run besides its settings."""

    peak_rate: float  # at the largest batch
    is_table: bool = False
    is_prepared: bool = False  # whether the user gave a dataset from `prepare`
    has_named_classes: bool = True
    predicts_classes: bool = True
    has_begun: bool = False  # It can then go on only with the settings that it has.


class _Rule(NamedTuple):
    starts: str | tuple[str, ...]  # of the settings' names
    is_idle: bool
    reason: str
    # The setting that chooses the method which these tune. Whoever gave that too gets the method that they asked for.
    switch: str | None = None
    is_harmless: bool = False  # whether the run is still the one that was asked for


def idle_settings(config: RunConfig, given: Collection[str], known: Circumstances, of_recipe: Reasons) -> Iterator[str]:
    """Give a sentence for each group of the `given` settings that does nothing, or refuse it."""
    values = flatten(config.model_dump())
    # Turning off what is off anyway surprises nobody.
    remaining = [name for name in given if values.get(name, True) not in (None, False, (), "none", "auto")]
    is_task_met = config.data.task == ("classification" if known.predicts_classes else "regression")
    own_rules = [_Rule(starts, True, reason) for starts, reason in of_recipe.items()]
    for rule in (*own_rules, *_rules(config, known)):
        names = [name for name in remaining if name.startswith(rule.starts)]
        if not (rule.is_idle and names):
            continue
        remaining = [name for name in remaining if name not in names]
        unmet = [
            name for name in names if not name.startswith(_OF_PLACEMENT) and not (name == "data.task" and is_task_met)
        ]
        if unmet and not (rule.is_harmless or rule.switch in given or known.has_begun):
            raise UsageError(f"{_sentence(unmet, rule)} Change that, or leave {' and '.join(unmet)} out.")
        yield _sentence(names, rule)


def _sentence(names: list[str], rule: _Rule) -> str:
    return f"{' and '.join(names)} {'has' if len(names) == 1 else 'have'} no effect, because {rule.reason}."


def _rules(config: RunConfig, known: Circumstances) -> Iterator[_Rule]:
    yield from _schedule_rules(config, known)
    yield from _optimizer_rules(config)
    yield from _image_rules(config, known)
    yield _Rule("balance", not known.has_named_classes, "the label is not one named class. Give classes as strings")
    # What differs from the dataset's columns has been refused when it was opened.
    of_columns = ("data.", "features=", "label=")
    yield _Rule(of_columns, known.is_prepared, "the dataset is prepared, with its own columns", is_harmless=True)
    yield _Rule("compression_rank", config.compression != "powersgd", "compression is not powersgd", "compression")
    yield _Rule("growth.max_batch", not config.growth.enabled, "batch_size is not auto", "batch_size")
    yield _Rule("noise_every", config.growth.enabled, "batch_size=auto measures the noise in every step")
    yield _Rule(
        "noise_every",
        not config.can_measure_noise,
        "measuring the noise takes two micro-batches in a step, and neither PowerSGD nor local steps",
    )
    yield _Rule("cuda_graph", config.shard == "all", "shard=all fetches weights during a pass")
    yield _Rule(("budget.gpu_hours", "cuda_graph"), config.device == "cpu", "device is cpu")


def _schedule_rules(config: RunConfig, known: Circumstances) -> Iterator[_Rule]:
    lr = config.lr
    start = lr.base if lr.warmup_from is None else lr.warmup_from
    by_epochs = ("lr.warmup_epochs", "lr.warmup_from")
    yield _Rule(by_epochs, lr.warmup_steps > 0, "lr.warmup_steps sets the warmup", "lr.warmup_steps")
    yield _Rule("lr.warmup", lr.warmup == "none", "the warmup is turned off", "lr.warmup")
    yield _Rule("lr.warmup", not (lr.warmup_epochs or lr.warmup_steps), "lr.warmup_epochs is 0", "lr.warmup_epochs")
    is_flat = known.peak_rate <= start and not lr.warmup_steps
    flat = f"the warmup would start at {start:g}, and the peak is {known.peak_rate:g}. Set lr.warmup_from=0"
    # A rate that scales with the batch is meant to need no warmup at the base batch.
    yield _Rule("lr.warmup_epochs", is_flat and lr.scaling == "none", flat, "lr.scaling")
    yield _Rule("lr.warmup", is_flat, flat, is_harmless=True)
    yield _Rule("lr.base_batch", lr.scaling == "none" and not config.growth.enabled, "lr.scaling is none", "lr.scaling")
    yield _Rule("lr.power", lr.decay != "polynomial", "lr.decay is not polynomial", "lr.decay")
    yield _Rule("lr.decay_", lr.decay != "steps", f"lr.decay is {lr.decay}", "lr.decay")
    # More epochs would carry the same run on to these.
    is_never_reached = all(epoch >= config.epochs for epoch in lr.decay_epochs)
    yield _Rule("lr.decay_epochs", is_never_reached, f"the run ends at epochs={config.epochs}", is_harmless=True)
    never_drops = is_never_reached and not lr.decay_fractions
    yield _Rule("lr.decay_factor", never_drops, "the rate never drops", is_harmless=bool(lr.decay_epochs))


def _optimizer_rules(config: RunConfig) -> Iterator[_Rule]:
    name = config.optimizer.name
    tuned = {
        "momentum": ("sgd", "lars", "muon"),
        "nesterov": ("sgd", "muon"),
        "adamw_lr": ("muon",),
        "trust": ("lars",),
    }
    for setting, optimizers in tuned.items():
        yield _Rule(f"optimizer.{setting}", name not in optimizers, f"the optimizer is {name}", "optimizer.name")
    yield _Rule("optimizer.nesterov", not config.optimizer.momentum, "optimizer.momentum is 0", "optimizer.momentum")


def _image_rules(config: RunConfig, known: Circumstances) -> Iterator[_Rule]:
    image = config.image
    yield _Rule(("image.", "loader.processes"), known.is_table, "the data has no images", is_harmless=True)
    augmentations = ("image.flip", "image.shift", "image.randaugment", "image.erase")
    yield _Rule(augmentations, not image.augment, "image.augment is false")
    yield _Rule("image.plain_epochs", not image.augment, "image.augment is false", is_harmless=True)
    plain = f"the run ends within image.plain_epochs={image.plain_epochs}"
    yield _Rule(augmentations, config.epochs <= image.plain_epochs, plain, "image.plain_epochs")
    yield _Rule("image.crop_fraction", not image.centre_crop, "image.centre_crop is false", "image.centre_crop")
    yield _Rule("image.shift", image.pipeline != "small", "image.pipeline is not small", "image.pipeline")
    yield _Rule(("image.decoder", "loader.processes"), image.pipeline != "photo", "image.pipeline is not photo")
