"""Makes one vector of a text's tokens, as a sentence-transformers model says."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.record import Record


class Dense(Record):
    activation: str  # a class of torch.nn
    weights: str  # a safetensors file, in base64


class Pooling(Record):
    """The steps after the encoder. Training changes only the encoder."""

    modes: tuple[str, ...] = ("mean",)  # Their vectors are joined.
    prompt_tokens: int = 0  # how many first tokens are left out
    steps: tuple[Dense | None, ...] = ()  # None scales the vector to a length of 1.
    width: int | None = None  # where the vector is cut
    unsupported: tuple[str, ...] = ()

    def require_supported(self) -> None:
        if self.unsupported:
            raise UsageError(f"The model embeds with {some(self.unsupported)}, which is not supported. Use another.")


class Pooled(nn.Module):
    """A Hugging Face encoder that gives one vector for each text."""

    def __init__(self, encoder: Any, pooling: Pooling) -> None:
        super().__init__()
        pooling.require_supported()
        self.encoder = encoder
        self.pooling = pooling
        self.steps = nn.ModuleDict({str(n): _dense(step) for n, step in enumerate(pooling.steps) if step})
        self.steps.to(encoder.device)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        tokens = self.encoder(**inputs).last_hidden_state
        mask = inputs["attention_mask"]
        positions = mask.cumsum(1) * mask
        positions = positions.where(positions > self.pooling.prompt_tokens, 0)
        vectors = torch.cat([POOLS[mode](tokens, positions) for mode in self.pooling.modes], 1)
        for number, step in enumerate(self.pooling.steps):
            vectors = self.steps[str(number)](vectors) if step else functional.normalize(vectors)
        return vectors[:, : self.pooling.width]


def _dense(step: Dense) -> nn.Module:
    weights = safetensors.torch.load(base64.b64decode(step.weights))
    outputs, inputs = weights["weight"].shape
    linear = nn.Linear(inputs, outputs, bias="bias" in weights, device="meta")
    linear.load_state_dict(weights, assign=True)
    return nn.Sequential(linear, ACTIVATIONS[step.activation]())


def mean_of_tokens(vectors: Tensor, weights: Tensor) -> Tensor:
    """Average rows x tokens x values. Padding has a weight of 0."""
    weights = weights.unsqueeze(2)
    return (vectors * weights).sum(1) / weights.sum(1).clamp(min=1)


def _token(vectors: Tensor, places: Tensor) -> Tensor:
    return vectors.take_along_dim(places.view(-1, 1, 1), dim=1).squeeze(1)


ACTIVATIONS = {each.__name__: each for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
# Each takes the tokens' vectors and their positions. Those count from 1, and are 0 where a token is left out.
POOLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda vectors, positions: _token(vectors, positions.sign().argmax(1)),
    "max": lambda vectors, positions: vectors.masked_fill(positions.unsqueeze(2) == 0, -1e9).amax(1),
    "mean": lambda vectors, positions: mean_of_tokens(vectors, positions.sign()),
    "mean_sqrt_len_tokens": lambda vectors, positions: (
        mean_of_tokens(vectors, positions.sign()) * positions.sign().sum(1, keepdim=True).sqrt()
    ),
    "weightedmean": mean_of_tokens,
    "lasttoken": lambda vectors, positions: _token(vectors, positions.argmax(1)),
}
