"""The model of the recipe `tabular`: an ensemble of perceptrons that share nearly all their weights.

It is TabM in its "mini" form (Gorishniy et al., arXiv 2410.24210), with a piecewise-linear embedding of each number
(arXiv 2203.05556). The paper's 32 members of 512 units are cut to a size that trains in seconds on two cores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sparkdl_sync.columns.encoder import Padded
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.schema import Tabular
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.recipes.tabular.columns import rank_count

# In a wide table, each column's embedding shrinks until all of them come to about this.
_MOST_INPUTS = 2048
# Past this many values, a step updates only the rows of a category's table that it has touched.
_MOST_DENSE_ROWS = 10_000


class NumberEmbeddings(nn.Module):
    """Gives each number a straight line through its ranks, and a learnt bend at each of its quantiles."""

    def __init__(self, numbers: int, bins: int, width: int) -> None:
        super().__init__()
        bound = width**-0.5
        self.slope = nn.Parameter(torch.empty(numbers, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(numbers, width).uniform_(-bound, bound))
        self.missing = nn.Parameter(torch.empty(numbers, width).uniform_(-bound, bound))
        self.bends = nn.Parameter(torch.zeros(numbers, bins, width))

    def forward(self, ranks: Tensor) -> Tensor:
        is_missing = ranks.isnan().unsqueeze(2)
        ranks = ranks.nan_to_num(0.5).unsqueeze(2)
        standardised = (ranks - 0.5) * math.sqrt(12)
        bins = self.bends.shape[1]
        bins_filled = (ranks * bins - torch.arange(bins, device=ranks.device)).clamp_(0, 1)
        bent = torch.einsum("rnb,nbw->rnw", bins_filled, self.bends)
        return (standardised * self.slope + self.bias + is_missing * self.missing + bent).flatten(1)


class TabM(nn.Module):
    """In training it gives members x rows x outputs, and otherwise the members' mean.

    Where the outputs are logits or the logarithm of a number, that is the logarithm of the predictions' mean.
    """

    def __init__(self, schema: Schema, outputs: Outputs, output_count: int, settings: Tabular) -> None:
        super().__init__()
        numbers = rank_count(schema)
        columns = numbers + len(schema.sizes)
        embedding = max(2, min(settings.embedding, _MOST_INPUTS // columns))
        self.is_softmax = outputs.take_softmax
        self.is_logarithm = outputs.power is not None
        self.numbers = NumberEmbeddings(numbers, settings.bins, embedding) if numbers else None
        self.categories = nn.ModuleList(_category_table(size, embedding) for size in schema.sizes.values())
        # The members differ in how much they make of each column, and in their last layer.
        self.scales = nn.Parameter(torch.randn(settings.members, 1, columns).repeat_interleave(embedding, 2))
        layers: list[nn.Module] = []
        for inputs in [columns * embedding] + [settings.width] * (settings.depth - 1):
            layers += [nn.Linear(inputs, settings.width), nn.ReLU(), nn.Dropout(settings.dropout)]
        self.body = nn.Sequential(*layers)
        bound = settings.width**-0.5
        weights = torch.empty(settings.members, settings.width, output_count)
        self.head_weight = nn.Parameter(weights.uniform_(-bound, bound))
        self.head_bias = nn.Parameter(torch.zeros(settings.members, 1, output_count))

    def forward(self, ranks: Tensor | None, categories: Sequence[Tensor | Padded]) -> Tensor:
        embedded = [self.numbers(ranks)] if self.numbers else []
        embedded += [_looked_up(table, ids) for table, ids in zip(self.categories, categories, strict=True)]
        hidden = self.body(torch.cat(embedded, 1) * self.scales)
        members = torch.baddbmm(self.head_bias, hidden, self.head_weight)
        if self.training:
            return members
        if self.is_logarithm:
            return members.logsumexp(0) - math.log(len(self.scales))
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
