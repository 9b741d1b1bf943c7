"""Runs a language model on rows that lie end to end, and its output layer apart from the rest."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import heeds_longest_row, required

_BY_ROW = "sparkdl_sync_by_row"


def hidden_states(model: Any, lengths: Sequence[int], **tokens: Tensor) -> Any:
    """Apply all but the output layer. The library keeps rows apart where their positions start again."""
    device = next(iter(tokens.values())).device
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    by_row = {"row_lengths": tuple(lengths)} if model.config._attn_implementation == _BY_ROW else {}
    return model.get_decoder()(**tokens, position_ids=positions, use_cache=False, **by_row)


def logits_of(model: Any, outputs: Any, hidden: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """Apply the model's own last steps to some of its decoder's `outputs`, with `weights` in place of their namesakes.

    Some models scale or cap their logits, so the whole model is called, while its decoder only hands `hidden` over.
    """
    decoder = model.get_decoder()
    decoder.forward = lambda *_, **__: type(outputs)(last_hidden_state=hidden[None])
    try:
        options = {"inputs_embeds": hidden[None], "use_cache": False}
        logits: Tensor = torch.func.functional_call(model, dict(weights), kwargs=options, tie_weights=False).logits[0]
        return logits
    finally:
        del decoder.forward


@torch.no_grad()
def require_output_layer(name: str, model: Any) -> None:
    """Refuse a model that is not causal, or whose logits `logits_of` would not give."""
    tokens = torch.arange(3, 9)[None]
    logits = model.eval()(input_ids=tokens, use_cache=False).logits[0]
    later_changed = model(input_ids=tokens + (tokens > 5), use_cache=False).logits[0]
    if not torch.allclose(logits[:3].float(), later_changed[:3].float(), atol=1e-6 + 4 * _rounding(logits)):
        raise UsageError(f"{name} looks at later tokens, and finetune-chat needs a decoder, such as a Llama.")
    outputs = hidden_states(model, [tokens.numel()], input_ids=tokens)
    hidden = outputs.get("last_hidden_state")
    if hidden is None or (logits_of(model, outputs, hidden[0], {}) - logits).abs().max() > 4 * _rounding(logits):
        raise UsageError(f"The output layer of {name} cannot be run by itself. Train it with a step of your own.")


def _rounding(values: Tensor) -> float:
    return torch.finfo(values.dtype).eps * float(values.abs().max())


def keeps_rows_apart(model: Any) -> bool:
    """Tell whether a row that follows another is as it is alone. In a recurrent or a convolutional layer it is not."""
    if heeds_longest_row(model.config):
        return False
    was_training = model.training
    model.eval()
    table = model.get_input_embeddings()
    with torch.enable_grad(), torch.autocast(table.weight.device.type, enabled=False):
        embedded = table(torch.arange(3, 13, device=table.weight.device))[None].detach().requires_grad_()
        second = hidden_states(model, [5, 5], inputs_embeds=embedded).last_hidden_state[0, 5:]
        (pull,) = torch.autograd.grad(second[:, 0].sum(), embedded)
        alone = hidden_states(model, [5], inputs_embeds=embedded[:, 5:]).last_hidden_state[0]
    model.train(was_training)
    return not pull[0, :5].any() and bool((second - alone).abs().max() <= 0.01 * alone.abs().max())


def attend_by_row(model: Any) -> None:
    """Let attention cost what it does for each row alone. The library's would mask most of one large square."""
    if model.config._attn_implementation != "sdpa":
        return
    transformers = required("transformers")
    whole = transformers.AttentionInterface()["sdpa"]

    def attend(layer: Any, *tensors: Any, row_lengths: Sequence[int] = (), **options: Any) -> Any:
        if len(row_lengths) < 2:
            return whole(layer, *tensors, **options)
        *heads, mask = tensors if len(tensors) == 4 else (*tensors, options.pop("attention_mask"))
        rows = zip(*(each.split(list(row_lengths), 2) for each in heads), strict=True)
        spans = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(row_lengths)]))
        masks = (None if mask is None else mask[..., span, span] for span in spans)
        return torch.cat([whole(layer, *row, own, **options)[0] for row, own in zip(rows, masks, strict=True)], 1), None

    transformers.AttentionInterface.register(_BY_ROW, attend)
    transformers.AttentionMaskInterface.register(_BY_ROW, transformers.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(_BY_ROW)
