"""Lays texts end to end within a transformer's layers, so that a CPU computes no padding.

A mask keeps each text to itself, and positions were added before those layers, so the logits stay the same.
The classifier reads only each text's first token, so the last layer's feed-forward part gets only those.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.engine.randomness import kept_randomness

# Attention costs the square of a line's length, and longer lines are filled more evenly.
_TOKENS_IN_A_LINE = 64
# In the trial, rounding gives a relative difference of under 1e-6, and texts that affect each other over 0.1.
_TOLERANCE = 1e-4
_CAN_PACK: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
_HEEDS_PADDING: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def places(lengths: Sequence[int]) -> tuple[list[tuple[int, int]], int]:
    """Give each text's line and its start in it, and the longest line. The longest texts go to the emptiest lines."""
    lines = ceil_div(sum(lengths), max(_TOKENS_IN_A_LINE, *lengths))
    filled = [0] * lines
    found = {}
    for text in sorted(range(len(lengths)), key=lambda text: -lengths[text]):
        line = filled.index(min(filled))
        found[text] = (line, filled[line])
        filled[line] += lengths[text]
    return [found[text] for text in range(len(lengths))], max(filled)


@contextlib.contextmanager
def packing(model: Any, mask: Tensor) -> Iterator[None]:
    """Within the block, pack the tokens that are real in `mask`. Every text must begin with one."""
    is_real = mask.bool()
    lengths = is_real.sum(1).tolist()
    starts, width = places(lengths)
    firsts = [line * width + start for line, start in starts]
    slots = torch.cat([torch.arange(first, first + length) for first, length in zip(firsts, lengths, strict=True)])
    lines = 1 + max(line for line, _ in starts)
    owners = torch.full((lines * width,), -1).index_copy(0, slots, is_real.nonzero()[:, 0]).view(lines, 1, width)
    is_hidden = owners.unsqueeze(3) != owners.unsqueeze(2)

    def pack(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        tokens = arguments[0][is_real]
        packed = tokens.new_zeros(lines * width, tokens.shape[1]).index_copy(0, slots, tokens).view(lines, width, -1)
        bias = tokens.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        return (packed, *arguments[1:]), keywords | {"attention_mask": bias}

    def keep_firsts(_: nn.Module, __: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
        return output[0].flatten(0, 1)[firsts].unsqueeze(1), *output[1:]

    layers = model.base_model.encoder
    with (
        layers.register_forward_pre_hook(pack, with_kwargs=True),
        layers.layer[-1].attention.register_forward_hook(keep_firsts),
    ):
        yield


def can_pack(model: Any) -> bool:
    """Try, once, whether models of this architecture give the same when texts are packed. Its weights are not read."""
    if model not in _CAN_PACK:
        try:
            is_like_bert = hasattr(model.base_model.encoder, "layer")
            _CAN_PACK[model] = is_like_bert and _difference(_stand_in(model)) < _TOLERANCE
        except Exception:  # Its layers are called otherwise than BERT's.
            _CAN_PACK[model] = False
    return _CAN_PACK[model]


def heeds_padding(model: Any) -> bool:
    """Try, once, whether padding changes what models of this architecture give, as a convolution over tokens does."""
    if model not in _HEEDS_PADDING:
        try:
            _HEEDS_PADDING[model] = not _effect_of_padding(_stand_in(model)) < _TOLERANCE
        except Exception:  # It cannot be made shallow, so nothing is known.
            _HEEDS_PADDING[model] = True
    return _HEEDS_PADDING[model]


@torch.no_grad()
def _effect_of_padding(model: Any) -> float:
    """Give how much padding changes a text's vectors or its logits, relative to those."""
    config = model.config
    ids = torch.tensor([[4, 5, 6, config.eos_token_id if config.is_encoder_decoder else 7]])
    sides = (5, 0) if getattr(config, "summary_type", None) == "last" else (0, 5)
    mask = functional.pad(torch.ones_like(ids), sides)
    padded = {"input_ids": functional.pad(ids, sides, value=max(config.pad_token_id, 0)), "attention_mask": mask}
    effects = []
    for part in [model] if config.is_encoder_decoder else [model, model.base_model]:
        with torch.autocast("cpu", enabled=False):
            alone = part(input_ids=ids, attention_mask=torch.ones_like(ids))[0]
            beside = part(**padded)[0]
        beside = beside[mask.bool()] if beside.ndim == 3 else beside
        effects.append((beside - alone).norm() / alone.norm())
    return float(torch.stack(effects).max())


@torch.no_grad()
def _stand_in(model: Any) -> Any:
    """Make a shallow model of the same kind. The library's own first weights are so small that they hide a leak."""
    config = copy.deepcopy(model.config)
    depth = config.num_hidden_layers
    config.num_hidden_layers = min(depth, 2)
    for name, value in vars(config).items():
        if isinstance(value, list) and len(value) == depth:  # It has a setting for each layer.
            setattr(config, name, value[:2])
    config.vocab_size = max(config.pad_token_id + 1, config.eos_token_id + 1 if config.is_encoder_decoder else 0, 8)
    with kept_randomness():
        shallow = type(model)(config).float().eval()
    generator = torch.Generator().manual_seed(0)
    for weights in shallow.parameters():
        if weights.ndim > 1 and weights.requires_grad:  # A frozen table holds sines of positions.
            weights.normal_(0, weights[0].numel() ** -0.5, generator=generator)
    return shallow


@torch.no_grad()
def _difference(model: Any) -> float:
    """Give how much packing changes the results of a few texts, relative to those."""
    mask = torch.ones(3, 6, dtype=torch.int64).tril(2)
    inputs = {"input_ids": (torch.arange(18).view(3, 6) % 4 + 4) * mask, "attention_mask": mask}
    with torch.autocast("cpu", enabled=False):
        expected = _results(model, inputs)
        with packing(model, mask):
            packed = _results(model, inputs)
    return float((packed - expected).norm() / expected.norm())


def _results(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Give the first tokens' vectors beside the logits."""
    return torch.cat([model.base_model(**inputs).last_hidden_state[:, 0], model(**inputs).logits], 1)
