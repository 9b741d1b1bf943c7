"""The loss of `finetune-chat`: the cross-entropy of the responses' tokens, as a mean over a whole step's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.columns.chat import conversations
from sparkdl_sync.columns.chat_template import Example, Template
from sparkdl_sync.columns.encoder import Encoder, Rows
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.engine.autograd_graph import WithoutPasses
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.task import Loss, Step
from sparkdl_sync.recipes.chat import packing
from sparkdl_sync.recipes.chat.model import plain

# A total and its weight are both divided by this, so that their scale suits float16 and exact sums.
_USUAL_TOKENS_IN_A_ROW = 64
_LOGITS_AT_ONCE = 2**24


class PackingEncoder(Encoder):
    """Lays a micro-batch's examples end to end. `targets` are the tokens that follow the scored `places`."""

    def __init__(self, schema: Schema, template: Template, max_tokens: int) -> None:
        self.columns = schema.arrow_schema().names
        self._template = template
        self._max_tokens = max_tokens

    def collate(self, rows: Rows) -> dict[str, Any]:
        tokens: list[int] = []
        places: list[int] = []
        targets: list[int] = []
        lengths = []
        for example in self._examples(rows):
            scored = [place for place, is_scored in enumerate(example.is_scored[1:]) if is_scored]
            if scored:
                places += [len(tokens) + place for place in scored]
                targets += [example.ids[place + 1] for place in scored]
                lengths.append(scored[-1] + 1)
                tokens += example.ids[: lengths[-1]]
        numbers = {"tokens": tokens, "places": places, "targets": targets}
        return {name: torch.tensor(own, dtype=torch.int64) for name, own in numbers.items()} | {"lengths": lengths}

    def _examples(self, rows: Rows) -> Iterator[Example]:
        for messages, response in conversations(rows):
            yield from self._template.examples(messages, response, self._max_tokens)


class ChatStep(Step):
    weighs_rows = True

    def __init__(self, label_smoothing: float) -> None:
        self._smoothing = label_smoothing
        self._packs: bool | None = None

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        inputs = batch.inputs
        weight = inputs["tokens"].new_full((), len(inputs["targets"])) / _USUAL_TOKENS_IN_A_ROW
        if not inputs["lengths"]:
            return Loss(torch.zeros_like(weight), weight)
        language_model = plain(model)
        outputs, hidden = self._decoded(language_model, inputs["tokens"], inputs["lengths"])
        of_decoder = set(language_model.get_decoder().modules())
        head = {
            f"{path}.{name}".lstrip("."): parameter
            for path, layer in language_model.named_modules()
            for name, parameter in layer.named_parameters(recurse=False)
            if layer not in of_decoder and parameter.requires_grad
        }
        smoothing = self._smoothing if model.training else 0

        def loss_of(some: Tensor, targets: Tensor, weights: list[Tensor]) -> Tensor:
            logits = packing.logits_of(language_model, outputs, some, dict(zip(head, weights, strict=True)))
            return functional.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=smoothing)

        size = max(1, _LOGITS_AT_ONCE // len(language_model.get_input_embeddings().weight))
        scored = hidden[inputs["places"]]
        if torch.is_grad_enabled():
            total = _InChunks.apply(loss_of, size, inputs["targets"], scored, *head.values())
        else:
            chunks = zip(scored.split(size), inputs["targets"].split(size), strict=True)
            total = sum(loss_of(some, targets, list(head.values())) for some, targets in chunks)
        return Loss(total / _USUAL_TOKENS_IN_A_ROW, weight)

    def _decoded(self, model: Any, tokens: Tensor, lengths: list[int]) -> tuple[Any, Tensor]:
        """Give an output of the decoder, and the hidden state of every token."""
        if self._packs is None:
            self._packs = packing.keeps_rows_apart(model)
        packs = [lengths] if self._packs else [[length] for length in lengths]
        pieces = zip(packs, tokens.split(list(map(sum, packs))), strict=True)
        outputs = [packing.hidden_states(model, own, input_ids=piece[None]) for own, piece in pieces]
        return outputs[0], torch.cat([each.last_hidden_state[0] for each in outputs])


class _InChunks(WithoutPasses):
    """Takes each chunk's gradient as soon as its loss, so that logits are neither kept nor computed again."""

    @staticmethod
    def forward(
        context: Any, loss_of: Callable[..., Tensor], size: int, targets: Tensor, hidden: Tensor, *weights: Tensor
    ) -> Tensor:
        # The parameters' own hooks must see only their whole gradients.
        copies = [each.detach().requires_grad_() for each in weights]
        total = hidden.new_zeros((), dtype=torch.float32)
        of_hidden = []
        for some, own_targets in zip(hidden.split(size), targets.split(size), strict=True):
            chunk = some.detach().requires_grad_()
            with torch.enable_grad():
                loss = loss_of(chunk, own_targets, copies)
            loss.backward()
            total += loss
            of_hidden.append(chunk.grad)
        context.gradients = [torch.cat(of_hidden), *(each.grad for each in copies)]
        return total

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return None, None, None, *(each if each is None else each.mul_(factor) for each in gradients)
