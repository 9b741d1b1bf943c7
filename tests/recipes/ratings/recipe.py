"""A recipe from outside the package: a rating is the dot product of a user's vector and an item's."""

from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.recipes.features import named_features
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.recipes.registry import register

WIDTH = 8


class DotProduct(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.users = nn.Embedding(sizes["user"], WIDTH)
        self.items = nn.Embedding(sizes["item"], WIDTH)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1, keepdim=True)


@register
class Ratings(Recipe):
    kind = "ratings"

    def features(self, config, selection):
        if len(selection.features) != 2:
            raise sds.UsageError("Give two features: the column of the users, and that of the items.")
        user, item = map(sds.Category, selection.features)
        return named_features(selection, "named", {"user": user, "item": item})

    def make_model(self, architecture, spec):
        return DotProduct(spec.schema.sizes)
