"""The model of the recipe `tabular`: an ensemble of perceptrons that share nearly all their weights.

It is TabM in its "mini" form (Gorishniy et al., arXiv 2410.24210), with a piecewise-linear embedding of each number
(arXiv 2203.05556). The paper's 32 members of 512 units are cut to a size that trains in minutes on two cores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sparkdl_sync.columns.encoder import Padded
from sparkdl_sync.columns.ranks import BINS
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.columns.time import NUMBERS_OF_A_TIME

_MEMBERS = 8
_UNITS = 256
_LAYERS = 2
_DROPOUT = 0.1
_EMBEDDING = 16
# In a wide table, each column's embedding shrinks until all of them come to about this.
_MOST_INPUTS = 2048
# Past this many values, a step updates only the rows of a category's table that it has touched.
_MOST_DENSE_ROWS = 10_000


class NumberEmbeddings(nn.Module):
    """Gives each number a straight line through its ranks, and a learnt bend at each of its quantiles."""

    def __init__(self, numbers: int, width: int) -> None:
        super().__init__()
        bound = width**-0.5
        self.slope = nn.Parameter(torch.empty(numbers, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(numbers, width).uniform_(-bound, bound))
        self.missing = nn.Parameter(torch.empty(numbers, width).uniform_(-bound, bound))
        self.bends = nn.Parameter(torch.zeros(numbers, BINS, width))

    def forward(self, ranks: Tensor) -> Tensor:
        is_missing = ranks.isnan().unsqueeze(2)
        ranks = ranks.nan_to_num(0.5).unsqueeze(2)
        standardised = (ranks - 0.5) * math.sqrt(12)
        bins_filled = (ranks * BINS - torch.arange(BINS, device=ranks.device)).clamp(0, 1)
        bent = torch.einsum("rnb,nbw->rnw", bins_filled, self.bends)
        return (standardised * self.slope + self.bias + is_missing * self.missing + bent).flatten(1)


class TabM(nn.Module):
    """In training it gives members x rows x outputs, and otherwise the members' mean.

    With `is_softmax`, that mean is of their probabilities, and comes as logits again.
    """

    def __init__(self, numbers: int, categories: Sequence[int], outputs: int, *, is_softmax: bool) -> None:
        super().__init__()
        columns = numbers + len(categories)
        width = max(2, min(_EMBEDDING, _MOST_INPUTS // columns))
        self.is_softmax = is_softmax
        self.numbers = NumberEmbeddings(numbers, width) if numbers else None
        self.categories = nn.ModuleList(_category_table(size, width) for size in categories)
        # The members differ in how much they make of each column, and in their last layer.
        self.scales = nn.Parameter(torch.randn(_MEMBERS, 1, columns).repeat_interleave(width, 2))
        layers: list[nn.Module] = []
        for inputs in [columns * width] + [_UNITS] * (_LAYERS - 1):
            layers += [nn.Linear(inputs, _UNITS), nn.ReLU(), nn.Dropout(_DROPOUT)]
        self.body = nn.Sequential(*layers)
        bound = _UNITS**-0.5
        self.head_weight = nn.Parameter(torch.empty(_MEMBERS, _UNITS, outputs).uniform_(-bound, bound))
        self.head_bias = nn.Parameter(torch.zeros(_MEMBERS, 1, outputs))

    @classmethod
    def for_table(cls, schema: Schema, outputs: int, *, is_softmax: bool) -> TabM:
        """Make the model for a dataset's columns."""
        numbers = [feature for feature in schema.features if feature.kind != "category"]
        count = sum(NUMBERS_OF_A_TIME if feature.kind == "time" else feature.width for feature in numbers)
        return cls(count, list(schema.sizes.values()), outputs, is_softmax=is_softmax)

    def forward(self, ranks: Tensor | None, categories: Sequence[Tensor | Padded]) -> Tensor:
        embedded = [self.numbers(ranks)] if self.numbers else []
        embedded += [_looked_up(table, ids) for table, ids in zip(self.categories, categories, strict=True)]
        hidden = self.body(torch.cat(embedded, 1) * self.scales)
        members = torch.baddbmm(self.head_bias, hidden, self.head_weight)
        if self.training:
            return members
        return members.log_softmax(2).logsumexp(0) if self.is_softmax else members.mean(0)


def _category_table(size: int, width: int) -> nn.Embedding:
    table = nn.Embedding(size, width, sparse=size > _MOST_DENSE_ROWS)
    # Among many values each is rare, and its row must not start as noise that few steps could undo.
    nn.init.normal_(table.weight, std=size**-0.5)
    return table


def _looked_up(table: nn.Module, ids: Tensor | Padded) -> Tensor:
    """Embed a category, or average the embeddings of a list of them."""
    if isinstance(ids, Tensor):
        return torch.as_tensor(table(ids))
    mask = ids.mask.unsqueeze(2)
    return torch.as_tensor((table(ids.values) * mask).sum(1) / mask.sum(1).clamp(min=1))
