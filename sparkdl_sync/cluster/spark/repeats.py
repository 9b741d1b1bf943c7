"""Spreads the copies of a table's much repeated rows over its splits and its files.

A row's split and place follow from its hash, which keeps duplicates together and so out of each other's validation.
But a row that is a large part of the table would then be wholly held out, or never, and would fill whole batches.
"""

from __future__ import annotations

from pyspark.sql import DataFrame
from pyspark.sql import functions as f

from sparkdl_sync.console import count, say

HELD_OUT_OF = 10
_FEW_DISTINCT = 100
_COPIES_IN_A_CHUNK = 10_000
_ROWS_IN_A_TASK = 500_000


def least_spread_copies(rows: int, distinct: int) -> int:
    """Give the number of copies from which a row counts as much repeated.

    That is a thousandth of the table, but from 5 to 100. In a table of a few patterns, any repeated row counts.
    """
    if distinct <= _FEW_DISTINCT and rows >= 4 * distinct:
        return 2
    return min(max(rows // 1000, 5), 100)


def spread(rows: DataFrame, total: int, *, hold_out: bool) -> DataFrame | None:
    """Give each copy an `order` of its own, and a `split` if `hold_out`. The result is None if no row needs that."""
    counted = rows.groupBy("order", "split").agg(f.count("*").alias("copies"))
    distinct, most = counted.agg(f.count("*"), f.max("copies")).collect()[0]
    least = least_spread_copies(total, distinct)
    if most < least:
        return None
    if hold_out:
        say(
            f"Rows are much repeated ({count(distinct, 'distinct row')} in {total:,}, one of them {most:,} times), "
            "so a tenth of their copies validate and the rest train. To validate on unseen rows, give val_data."
        )
    each = _with_copy_numbers(rows, total)
    copies = f.col("copies")
    is_spread = copies >= least
    if hold_out:
        # The hash rounds a tenth up or down, so that a tenth of all the rows validates. One copy always trains.
        tenth = f.floor((copies + f.pmod("order", f.lit(HELD_OUT_OF))) / HELD_OUT_OF)
        split = f.when(f.col("copy") < f.least(tenth, copies - 1), "val").otherwise("train")
        each = each.withColumn("split", f.when(is_spread, split).otherwise(f.col("split")))
    order = f.when(is_spread, f.xxhash64("order", "copy")).otherwise(f.col("order"))
    return each.withColumn("order", order).select(*rows.columns)


def _with_copy_numbers(rows: DataFrame, total: int) -> DataFrame:
    """Add to each row its number of `copies`, and which `copy` it is, from 0.

    A window would send all the copies of a row to one task. So they are counted, and then made again in chunks.
    """
    copies = f.col("copies")
    patterns = rows.groupBy(*rows.columns).agg(f.count("*").alias("copies"))
    chunks = patterns.withColumn("first", f.explode(f.sequence(f.lit(0), copies - 1, f.lit(_COPIES_IN_A_CHUNK))))
    # A stated number of partitions keeps Spark from merging them: they are small only until they are exploded.
    chunks = chunks.repartition(total // _ROWS_IN_A_TASK + 1, "order", "first")
    last = f.least(f.col("first") + _COPIES_IN_A_CHUNK, copies) - 1
    return chunks.withColumn("copy", f.explode(f.sequence("first", last)))
