"""Writes Delta tables with the deltalake library, and the files by which other table formats are known."""

import json

import pyarrow as pa
from deltalake import write_deltalake

# The files that each format's specification puts beside the data, the data's folder, and Spark's way to read it.
OTHER_FORMATS = {
    "iceberg-by-path": ("metadata/v2.metadata.json", "data", 'spark.read.format("iceberg").load("{}")'),
    "iceberg-in-a-catalog": ("metadata/00002-6c4e.metadata.json", "data", 'spark.table("CATALOG.DATABASE.TABLE")'),
    "hudi": (".hoodie/hoodie.properties", "2024", 'spark.read.format("hudi").load("{}")'),
    "paimon": ("snapshot/snapshot-2", "bucket-0", 'spark.read.format("paimon").load("{}")'),
}


def overwritten_delta_table(folder, old, new, **options):
    write_deltalake(folder, pa.table(old), **options)
    write_deltalake(folder, pa.table(new), mode="overwrite", **options)
    return folder


def last_actions(table, kind):
    """Give the actions of one kind in a Delta table's newest commit."""
    lines = max((table / "_delta_log").glob("*.json")).read_text().splitlines()
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def commit(table, *actions):
    """Add a commit to the log, as Delta's protocol lays it out, for what deltalake reads but does not write."""
    version = len(list((table / "_delta_log").glob("*.json")))
    (table / f"_delta_log/{version:020d}.json").write_text("\n".join(map(json.dumps, actions)))


def removal(add):
    return {"remove": {"path": add["path"], "dataChange": True}}
