"""Has Petastorm itself describe a split, through its materialize_dataset."""

from __future__ import annotations

from contextlib import AbstractContextManager

import numpy as np
from petastorm.codecs import CompressedImageCodec
from petastorm.etl.dataset_metadata import materialize_dataset
from petastorm.unischema import Unischema, UnischemaField
from pyspark import SparkContext
from pyspark.sql import SparkSession

from sparkdl_sync.storage import Location


def materialized(
    context: SparkContext, folder: Location, shape: tuple[int | None, ...]
) -> AbstractContextManager[object]:
    """Give a block after which `folder` has Petastorm's metadata.

    We write the rows ourselves inside the block, because Petastorm's codec would encode the images again.
    """
    fields = [
        UnischemaField("id", np.str_, (), None, False),
        UnischemaField("image", np.uint8, shape, CompressedImageCodec("jpeg", 95), False),
        UnischemaField("label", np.int64, (), None, False),
    ]
    url = f"{folder.scheme}://{folder.authority}{folder.path}"
    block: AbstractContextManager[object] = materialize_dataset(SparkSession(context), url, Unischema("Images", fields))
    return block
