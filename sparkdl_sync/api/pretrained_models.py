"""A pretrained model that is used as it is."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import PathLike

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Pretrained:
    """A pretrained model of images or of text, which gives embeddings with no training. It is fetched at once.

    Args:
        name: A timm model, such as `resnet18.a1_in1k`; or a Hugging Face model of text, by its name or its folder.
        column: The column of the images or the texts, where that is not clear.
        weights: A file of a timm model's weights, in place of the hub's.
    """

    def __init__(self, name: PathLike, *, column: str | None = None, weights: PathLike | None = None) -> None:
        from sparkdl_sync.recipes.untrained import fetch

        self._column = column
        self._exported = fetch(os.fspath(name), None if weights is None else os.fspath(weights))

    def transform(self, frame: DataFrame, output: str = "embedding") -> DataFrame:
        """Add the vector `embedding`, and `error`, to a DataFrame."""
        from sparkdl_sync.driver.scored_tables import transform

        if output != "embedding":
            raise UsageError('A model with no training gives only output="embedding". To predict, train it with fit.')
        embedded: DataFrame = transform(frame, self._exported, [self._column] if self._column else None)
        return embedded
