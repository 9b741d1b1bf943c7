"""Computes vocabularies and statistics from the training split, in ways that do not depend on its partitions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as f

from sparkdl_sync.cluster.spark import arrow_bytes
from sparkdl_sync.dataset.typed import Feature

BINS = 48
# Statistics come from the rows with the least hashes, which one task then reads in order.
_MOST_SAMPLED_ROWS = 100_000
_MOST_SAMPLED_VALUES = 5_000_000


class Summary:
    """The quantiles, the mean and the deviation of one number. One that is always missing has those of a constant."""

    def __init__(self, quantiles: Sequence[float] | None, mean: float | None, deviation: float | None) -> None:
        self.quantiles = tuple(quantiles or [0.0] * (BINS + 1))
        self.mean = mean or 0.0
        self.deviation = deviation or 1.0


def vocabularies(train: DataFrame, categories: Mapping[str, Feature]) -> dict[str, pa.Array]:
    """Give the values that each category has often enough. `categories` go by their columns in `train`."""
    if not categories:
        return {}
    entries = [_entries(key, feature, number) for number, (key, feature) in enumerate(categories.items())]
    counted = train.select(f.inline(f.concat(*entries))).where("value is not null").groupBy("feature", "value").count()
    least = f.array(*(f.lit(feature.min_count) for feature in categories.values()))
    kept = counted.where(f.col("count") >= least[f.col("feature")]).select("feature", "value")
    pieces = arrow_bytes.collect(kept)
    found = {}
    for number, (key, feature) in enumerate(categories.items()):
        own = [piece["value"].filter(pc.equal(piece["feature"], number)).cast(feature.type) for piece in pieces]
        found[key] = pa.chunked_array(own, pa.type_for_alias(feature.type)).combine_chunks()
    return found


def _entries(key: str, feature: Feature, number: int) -> Column:
    return f.transform(
        f.col(key) if feature.shape else f.array(key),
        lambda value: f.struct(f.lit(number).alias("feature"), value.cast("string").alias("value")),
    )


def summaries(train: DataFrame, widths: Mapping[str, int | None]) -> dict[str, list[Summary]]:
    """Summarise each position of some columns of doubles. A width of None stands for a single number."""
    if not widths:
        return {}
    total = sum(width or 1 for width in widths.values())
    joined = f.concat(*(_as_array(key, width) for key, width in widths.items()))
    rows = max(1000, min(_MOST_SAMPLED_ROWS, _MOST_SAMPLED_VALUES // total))
    sample = train.select("order", joined.alias("values")).orderBy("order").limit(rows)
    schema = "quantiles array<double>, mean double, deviation double"
    by_position = sample.select("values").coalesce(1).mapInArrow(_summarised, schema).collect()
    remaining = (Summary(*row) for row in by_position)
    return {key: [next(remaining) for _ in range(width or 1)] for key, width in widths.items()}


def _summarised(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Give a row for each position in the sample's arrays. Spark's own exact percentile is many times slower."""
    arrays = [batch["values"] for batch in batches]
    flat = np.concatenate([array.flatten().to_numpy(zero_copy_only=False) for array in arrays])
    positions = [values[~np.isnan(values)] for values in flat.reshape(sum(map(len, arrays)), -1).T]
    given = [values if len(values) else np.zeros(1) for values in positions]
    yield pa.RecordBatch.from_pydict(
        {
            "quantiles": [np.quantile(values, np.arange(BINS + 1) / BINS) for values in given],
            "mean": [values.mean() for values in given],
            # The deviation of a constant would be its rounding.
            "deviation": [values.std() if np.ptp(values) else 0.0 for values in given],
        }
    )


def _as_array(key: str, width: int | None) -> Column:
    if width is None:
        return f.array(key)
    return f.coalesce(f.col(key), f.array_repeat(f.lit(None).cast("double"), width))
