"""Names the settings that a user gave and that have no effect on the run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from sparkdl_sync.config.schema import RunConfig, flatten

# Why settings are idle, by the starts of their names.
Reasons = Mapping[str | tuple[str, ...], str]


class Circumstances(NamedTuple):
    """What is known of a run besides its settings."""

    peak_rate: float  # at the largest batch
    is_table: bool = False
    is_prepared: bool = False  # whether the user gave a dataset from `prepare`
    has_named_classes: bool = True


# The starts of some settings' names, whether they are idle, and why.
_Rule = tuple[str | tuple[str, ...], bool, str]


def idle_settings(config: RunConfig, given: Collection[str], known: Circumstances, of_recipe: Reasons) -> Iterator[str]:
    """Give a sentence for each group of the `given` settings that does nothing."""
    values = flatten(config.model_dump())
    # Turning off what is off anyway surprises nobody.
    remaining = [name for name in given if values.get(name, True) not in (None, False, (), "none")]
    own_rules = [(starts, True, reason) for starts, reason in of_recipe.items()]
    for starts, is_idle, reason in (*own_rules, *_rules(config, known)):
        names = [name for name in remaining if name.startswith(starts)]
        if is_idle and names:
            remaining = [name for name in remaining if name not in names]
            yield f"{' and '.join(names)} {'has' if len(names) == 1 else 'have'} no effect, because {reason}."


def _rules(config: RunConfig, known: Circumstances) -> Iterator[_Rule]:
    yield from _schedule_rules(config, known)
    yield from _optimizer_rules(config)
    yield from _image_rules(config, known)
    yield ("balance",), not known.has_named_classes, "the label is a number. Give it as a string to weigh its classes"
    yield ("data.", "features=", "label="), known.is_prepared, "the dataset is prepared, with its own columns"
    yield ("compression_rank",), config.compression != "powersgd", "compression is not powersgd"
    yield ("growth.max_batch",), not config.growth.enabled, "batch_size is not auto"
    yield ("noise_every",), config.growth.enabled, "batch_size=auto measures the noise in every step"
    yield (
        ("noise_every",),
        not config.can_measure_noise,
        "measuring the noise takes two micro-batches in a step, and neither PowerSGD nor local steps",
    )
    yield ("budget.gpu_hours", "cuda_graph"), config.device == "cpu", "device is cpu"


def _schedule_rules(config: RunConfig, known: Circumstances) -> Iterator[_Rule]:
    lr = config.lr
    start = lr.base if lr.warmup_from is None else lr.warmup_from
    by_epochs = ("lr.warmup_epochs", "lr.warmup_from")
    yield by_epochs, lr.warmup_steps > 0, "lr.warmup_steps sets the warmup"
    yield ("lr.warmup",), lr.warmup == "none" or not (lr.warmup_epochs or lr.warmup_steps), "the warmup is turned off"
    yield (
        ("lr.warmup",),
        known.peak_rate <= start and not lr.warmup_steps,
        f"the warmup would start at {start:g}, and the peak is {known.peak_rate:g}. Set lr.warmup_from=0",
    )
    yield ("lr.base_batch",), lr.scaling == "none" and not config.growth.enabled, "lr.scaling is none"
    yield ("lr.power",), lr.decay != "polynomial", "lr.decay is not polynomial"
    yield ("lr.decay_",), lr.decay != "steps", f"lr.decay is {lr.decay}"
    is_never_reached = all(epoch >= config.epochs for epoch in lr.decay_epochs)
    yield ("lr.decay_epochs",), is_never_reached, f"the run ends at epochs={config.epochs}"
    yield ("lr.decay_factor",), is_never_reached and not lr.decay_fractions, "the rate never drops"


def _optimizer_rules(config: RunConfig) -> Iterator[_Rule]:
    name = config.optimizer.name
    yield ("optimizer.momentum",), name not in ("sgd", "lars", "muon"), f"the optimizer is {name}"
    yield ("optimizer.nesterov",), name not in ("sgd", "muon"), f"the optimizer is {name}"
    yield ("optimizer.nesterov",), not config.optimizer.momentum, "optimizer.momentum is 0"
    yield ("optimizer.adamw_lr",), name != "muon", f"the optimizer is {name}"
    yield ("optimizer.trust",), name != "lars", f"the optimizer is {name}"


def _image_rules(config: RunConfig, known: Circumstances) -> Iterator[_Rule]:
    image = config.image
    yield ("image.", "loader.processes"), known.is_table, "the data has no images"
    augmentations = ("image.flip", "image.shift", "image.randaugment", "image.erase")
    yield (*augmentations, "image.plain_epochs"), not image.augment, "image.augment is false"
    is_all_plain = config.epochs <= image.plain_epochs
    yield augmentations, is_all_plain, f"the run ends within image.plain_epochs={image.plain_epochs}"
    yield ("image.crop_fraction",), not image.centre_crop, "image.centre_crop is false"
    yield ("image.shift",), image.pipeline != "small", "image.pipeline is not small"
    yield ("image.decoder", "loader.processes"), image.pipeline != "photo", "image.pipeline is not photo"
