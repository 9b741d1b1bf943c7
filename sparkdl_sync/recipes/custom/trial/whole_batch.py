"""Makes sure that a step's micro-batches add up to the gradient of one pass over the whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkdl_sync.console import some
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.randomness import seed_generators
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.identity.recording import folded, folded_gradient, rounding_of
from sparkdl_sync.recipes.custom.trial.crossings import Crossings
from sparkdl_sync.recipes.custom.trial.probe import Fault, Finding, Probe, next_draws
from sparkdl_sync.recipes.custom.trial.steady import steady
from sparkdl_sync.torch_private import map_tensors

_MOST_ROWS_SEARCHED = 256
_LEAST_ROWS = 4
# In a large model, rounding moves some activations across the kink of a ReLU.
_SMALL_MODEL = 10**6
_TOLERANCES = {"small": 1e-4, "large": 3e-3}


class _Pass(NamedTuple):
    """What the user's own code gave for some rows."""

    gradient: Tensor  # folded
    rows: int
    weight: float  # that it returned, or that its cross-entropy divided by; or else its rows
    compares_rows: bool
    slip: tuple[list[int], list[int]] | None
    draws: bool  # in a way that makes two passes unlike

    @property
    def counts(self) -> bool:
        return self.weight > 0 and bool(self.gradient.isfinite().all())


def find_rows_that_count(probe: Probe) -> None:
    """Move the probe on to rows that have something to learn, or refuse if all that it sees are masked."""
    count = len(probe.sample)
    searched = min(probe.rows_read, _MOST_ROWS_SEARCHED)
    others = (
        range(max(0, min(start, searched - count)), min(start + count, searched)) for start in range(0, searched, count)
    )
    for number, rows in enumerate([probe.sample, *others]):
        probe.number = number  # A step may skip some batches by their numbers.
        with steady(probe.model(training=True)) as model, torch.no_grad():
            total, weight, _ = probe.plain_task(weighs_rows=True).step(model, probe.plain_batch(rows))
        if (weight is None or weight > 0) and not total.isnan():
            probe.sample = list(rows)
            return
    has_texts = any(feature.kind == "text" for feature in probe.spec.schema.features)
    raise UsageError(
        f"The loss is NaN, or has no target that is not masked, on all of the first {searched} rows. "
        + ("If the targets come late in the texts, raise max_tokens in sds.Text." if has_texts else "Check its inputs.")
    )


def padding_faults(probe: Probe) -> Iterator[Finding]:
    """Compare the shortest rows by themselves with the same rows as they are padded beside the longest."""
    padded = [each for each in probe.spec.schema.features if each.is_ragged or each.kind == "text"]
    short = probe.sample[: min(3, len(probe.sample) - 1)]
    if not padded or len(short) < 2:
        return
    beside = probe.plain_batch([*short, probe.sample[-1]])
    inputs, targets = map_tensors(
        lambda tensor: tensor[:-1] if tensor.shape[:1] == (beside.size,) and not tensor.is_sparse else tensor,
        (beside.inputs, beside.targets),
    )
    try:
        alone = _passed(probe, probe.plain_batch(short))
        wide = _passed(probe, replace(beside, inputs=inputs, targets=targets, size=len(short)))
    except Exception:  # Its inputs are of a kind whose rows cannot be taken apart.
        return
    if alone.counts and not alone.draws and not _fits(probe, wide, [alone], [1]):
        masks = [f"{each.name}_mask" if each.is_ragged else "attention_mask" for each in padded]
        yield Fault(
            f"The rows of {some([each.source for each in padded])} differ in length, and the loss changes with their "
            f"padding. In a dict of features, let forward or the step take {some(masks)}, and leave the padding out "
            "of the inputs and of the targets.",
            "padding",
        )


def weighing_faults(probe: Probe) -> Iterator[Finding]:
    """Note what the loss is a mean over. If nothing makes its parts add up, say what would."""
    rows = probe.sample
    use = probe.spec.loss_use
    whole = _passed(probe, probe.plain_batch(rows))
    if whole.slip:
        yield Fault(
            f"The loss compares the shapes {whole.slip[0]} and {whole.slip[1]}, which sets every row's output against "
            "every row's target. Give both one shape, as with squeeze(1)."
        )
        return
    # A power of two divides without rounding.
    weighed = replace(use, weighs_rows=True, weight_of_a_row=2.0 ** round(math.log2(whole.weight / whole.rows)))
    is_weighed = use.weighs_rows or whole.weight != whole.rows
    probe.note(loss_use=weighed if is_weighed else use)
    if len(rows) < _LEAST_ROWS:
        return
    cut = max(2, len(rows) * 3 // 7)
    parts = [_passed(probe, probe.plain_batch(some_rows)) for some_rows in (rows[:cut], rows[cut:])]
    if _fits(probe, whole, parts, [part.weight / (sum(each.weight for each in parts) or 1) for part in parts]):
        return
    # Without the watch on cross-entropy, only a weight that is returned is left.
    with steady(probe.model(training=True)) as model, torch.no_grad():
        returns_weight = probe.plain_task(weighs_rows=False).step(model, probe.plain_batch(rows)).weight is not None
    if not returns_weight and _fits(probe, whole, parts, [part.rows / whole.rows for part in parts]):
        probe.note(loss_use=replace(use, weighs_rows=False))
    elif not returns_weight and _fits(probe, whole, parts, [1, 1]):
        probe.note(loss_use=replace(use, weighs_rows=False, sum_factor=_sum_factor(probe)))
    elif whole.draws:
        yield "The loss draws random numbers for its rows in a way that hides whether it is a mean over them."
    elif probe.config.largest_batch > probe.config.micro_batch or probe.spec.has_weights:
        # If its cross-entropy's weight does not fit, it has further terms.
        yield from _unsplittable(probe, whole, parts, may_be_one_mean=returns_weight or whole.weight == whole.rows)


def _sum_factor(probe: Probe) -> int | None:
    if not probe.spec.keeps_former_defaults:
        return probe.config.batch_size
    return 1 if getattr(probe.parts.loss, "reduction", "") == "sum" else None


def _unsplittable(probe: Probe, whole: _Pass, parts: Sequence[_Pass], *, may_be_one_mean: bool) -> Iterator[Finding]:
    config = probe.config
    own = probe.parts
    name = "micro_batch_loss"
    if probe.spec.has_weights:
        yield Fault("weight= needs a loss that is a mean over its rows. Give a step the weights as a feature.", name)
        return
    compares_rows = all(each.compares_rows for each in (whole, *parts))
    if compares_rows and own.has_micro_batch:
        return  # It sees the rows that its author chose.
    one_pass = f"The whole batch's gradient takes one pass, with micro_batch={config.batch_size}."
    if may_be_one_mean and not compares_rows and _is_weighted_mean(probe, whole, parts):
        yield Fault(
            "The loss is a mean over something else than its rows, such as tokens, so its micro-batches would not add "
            "up. Return what it divides by, such as mask.sum(), as in "
            f'{{"loss": loss, "weight": count}}. Or else set micro_batch={config.batch_size}.',
            name,
        )
        return
    reason = f"The loss is not one mean, so no weight makes its micro-batches add up. {one_pass}"
    if compares_rows:
        reason = f"The loss compares rows with each other. {one_pass} To compare fewer, set a smaller micro_batch."
    is_left_to_us = not (own.has_micro_batch or name in own.allow or probe.spec.keeps_former_defaults)
    if is_left_to_us and not config.growth.enabled:
        probe.note(one_pass_reason=reason if compares_rows else f'{reason} To average them, give allow="{name}".')
    else:
        yield Fault(reason, name)


def _is_weighted_mean(probe: Probe, whole: _Pass, parts: Sequence[_Pass]) -> bool:
    """Tell whether any two shares that add up to 1 give the whole gradient."""
    first, second = parts
    if not (first.counts and second.counts):
        return True
    apart = first.gradient - second.gradient
    share = float((whole.gradient - second.gradient) @ apart / (apart @ apart))
    return 0 <= share <= 1 and _fits(probe, whole, parts, [share, 1 - share], strictness=10)


def _fits(probe: Probe, whole: _Pass, parts: Sequence[_Pass], shares: Sequence[float], strictness: float = 1) -> bool:
    model = probe.parts.model
    is_small = sum(parameter.numel() for parameter in model.parameters()) <= _SMALL_MODEL
    tolerance = max(_TOLERANCES["small" if is_small else "large"] / strictness, rounding_of(model))
    terms = torch.stack([share * part.gradient for share, part in zip(shares, parts, strict=True)])
    return bool((terms.sum(0) - whole.gradient).norm() <= tolerance * terms.norm(dim=1).sum())


def _passed(probe: Probe, batch: Batch) -> _Pass:
    step: Callable[..., Any] = probe.plain_task(weighs_rows=True, weight_of_a_row=1).step
    seed_generators(0)
    untouched = next_draws()
    seed_generators(0)
    with steady(probe.model(training=True)) as model:
        with Crossings(batch.size) as crossings:
            total, weight, _ = step(model, batch)
        gradient = folded_gradient(model, total) if total.requires_grad else folded([])
    divisor = batch.size if weight is None else float(weight)
    draws = next_draws() != untouched
    return _Pass(gradient / (divisor or 1), batch.size, divisor, crossings.has_pairs, crossings.slip, draws)
