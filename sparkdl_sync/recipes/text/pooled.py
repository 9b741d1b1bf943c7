"""A pretrained text encoder that gives one vector for each text, as sentence-transformers does."""

from __future__ import annotations

import json
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.extras import required


class Pooled(nn.Module):
    """Takes the first token's vector or the mean of all, and may scale it to a length of 1."""

    def __init__(self, encoder: nn.Module, *, takes_first: bool, is_normalised: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.takes_first = takes_first
        self.is_normalised = is_normalised

    @classmethod
    def with_new_weights(cls, architecture: bytes, pooling: dict[str, Any]) -> Pooled:
        """Make the model from a config, which names only a class of the library."""
        transformers = required("transformers")
        config = transformers.AutoConfig.for_model(**json.loads(architecture))
        return cls(transformers.AutoModel.from_config(config, trust_remote_code=False).float(), **pooling)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        pool = _first_token if self.takes_first else mean_of_tokens
        pooled = pool(tokens, attention_mask)
        return functional.normalize(pooled) if self.is_normalised else pooled


def mean_of_tokens(vectors: Tensor, mask: Tensor) -> Tensor:
    """Average rows x tokens x values over the tokens that are not padding."""
    weights = mask.unsqueeze(2)
    return (vectors * weights).sum(1) / weights.sum(1).clamp(min=1)


def _first_token(vectors: Tensor, mask: Tensor) -> Tensor:
    """Take each row's first token that is not padding."""
    return vectors.take_along_dim(mask.argmax(1).view(-1, 1, 1), dim=1).squeeze(1)
