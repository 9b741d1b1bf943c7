"""Tables with a log, of whose files only some hold current rows."""

import json
import re
import shutil
import sys

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyspark.ml.linalg import VectorUDT

from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import locate
from tests.dataset.test_foreign import read_all
from tests.images import encoded, pixels
from tests.layouts import parquet, saved
from tests.support import stored_rows, write_dataset
from tests.table_logs import OTHER_FORMATS, commit, last_actions, overwritten_delta_table, removal

IMAGES = [encoded(pixels(number)) for number in range(40)]
# In a folder's name, these are escaped once on disk and twice in the log.
LABELS = ["dark & é", "light/50%+"] * 20
ROWS = {"image": IMAGES, "label": LABELS}
CURRENT = sorted(zip(IMAGES, LABELS, strict=True))


def overwritten(folder, **options):
    return overwritten_delta_table(folder / "table", ROWS | {"label": LABELS[::-1]}, ROWS, **options)


def trained_in_place(table):
    classes = open_dataset(locate(table))[1].classes
    return sorted((image, classes[label]) for split in ("train", "val") for image, label in read_all(table, split))


def prepared(table):
    dataset = write_dataset(table, table.parent / "dataset")
    classes = read_manifest(locate(dataset)).classes
    rows = stored_rows(dataset, "train") + stored_rows(dataset, "val")
    return sorted((row["image"], classes[row["label"]]) for row in rows)


both_readers = pytest.mark.parametrize("rows_of", [trained_in_place, prepared])


@both_readers
@pytest.mark.parametrize("partition_by", [None, "label"])
def test_an_overwritten_delta_table_gives_only_its_current_rows(rows_of, partition_by, tmp_path):
    assert rows_of(overwritten(tmp_path, partition_by=partition_by)) == CURRENT


def test_a_checkpoint_stands_for_the_commits_before_it_and_later_ones_count(tmp_path):
    table = overwritten(tmp_path)
    DeltaTable(table).create_checkpoint()
    write_deltalake(table, pa.table({"image": IMAGES[:2], "label": ["new"] * 2}), mode="append")
    DeltaTable(table).delete("label = 'dark & é'")
    (table / "_delta_log" / f"{0:020d}.json").unlink()
    expected = [(image, "light/50%+") for image in IMAGES[1::2]] + [(image, "new") for image in IMAGES[:2]]
    assert trained_in_place(table) == sorted(expected)


@both_readers
@pytest.mark.parametrize(
    "images", [IMAGES, [{"bytes": image, "path": None} for image in IMAGES]], ids=["bytes", "struct"]
)
def test_a_file_that_a_delete_rewrote_in_arrows_view_types_is_read(rows_of, images, tmp_path):
    write_deltalake(tmp_path / "table", pa.table(ROWS | {"image": images, "age": range(40)}))
    DeltaTable(tmp_path / "table").delete("age >= 30")
    assert rows_of(tmp_path / "table") == sorted(zip(IMAGES[:30], LABELS[:30], strict=True))


@both_readers
def test_partition_values_come_from_the_log_whatever_the_folders_are_called(rows_of, tmp_path):
    table = overwritten(tmp_path, partition_by="label")
    actions = []
    for prefix, add in zip(["x1", "Zq"], last_actions(table, "add"), strict=True):
        (file,) = table.glob(f"label=*/{add['path'].rpartition('/')[2]}")
        saved(table, {f"{prefix}/{file.name}": file.read_bytes()})
        actions += [removal(add), {"add": add | {"path": f"{prefix}/{file.name}"}}]
    commit(table, *actions)
    assert rows_of(table) == CURRENT


@both_readers
def test_deletion_vectors_are_refused_only_once_a_file_has_one(rows_of, tmp_path):
    table = overwritten(tmp_path, configuration={"delta.enableDeletionVectors": "true"})
    assert rows_of(table) == CURRENT
    (add,) = last_actions(table, "add")
    vector = {"storageType": "u", "pathOrInlineDv": "vBn[lx{q8@P<9BNH/isA", "offset": 1, "sizeInBytes": 36}
    commit(table, removal(add), {"add": add | {"deletionVector": vector | {"cardinality": 2}}})
    with pytest.raises(UsageError, match="deletion vectors") as raised:
        rows_of(table)
    assert str(raised.value).endswith(f'frame = spark.read.format("delta").load("{table}")')


def map_columns(table):
    shutil.rmtree(table)
    write_deltalake(table, pa.table(ROWS), configuration={"delta.columnMapping.mode": "name"})


def need_an_unknown_feature(table):
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    commit(table, {"protocol": protocol | {"readerFeatures": ["novelty"], "writerFeatures": ["novelty"]}})


def add_a_spark_ml_vector(table):
    first = (table / "_delta_log" / f"{0:020d}.json").read_text().splitlines()
    (metadata,) = [action["metaData"] for action in map(json.loads, first) if "metaData" in action]
    schema = json.loads(metadata["schemaString"])
    schema["fields"].append({"name": "vector", "type": VectorUDT().jsonValue(), "nullable": True, "metadata": {}})
    commit(table, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


def name_a_file_elsewhere(table):
    commit(table, {"add": last_actions(table, "add")[0] | {"path": f"file://{table.parent}/other.parquet"}})


def lose_the_current_file(table):
    (table / last_actions(table, "add")[0]["path"]).unlink()


def damage_the_log(table):
    (table / "_delta_log" / f"{1:020d}.json").write_text('{"add": {"pa')


def delete_every_row(table):
    DeltaTable(table).delete()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (map_columns, r'(?s)column mapping.*format\("delta"\)'),
        (need_an_unknown_feature, r'(?s)novelty.*format\("delta"\)'),
        (add_a_spark_ml_vector, r"type: 'udt'.*Read it with Spark's reader"),
        (name_a_file_elsewhere, r'(?s)outside its folder.*format\("delta"\)'),
        (damage_the_log, r'(?s)cannot read its log.*format\("delta"\)'),
        (lose_the_current_file, "lacks its file part-"),
        (delete_every_row, "no rows in its current version, 2"),
    ],
)
def test_a_delta_table_that_cannot_be_read_rightly_is_refused_with_the_reason(change, message, tmp_path):
    table = overwritten(tmp_path)
    change(table)
    with pytest.raises(UsageError, match=message):
        trained_in_place(table)


def test_without_deltalake_the_package_to_install_is_named(tmp_path, monkeypatch):
    table = overwritten(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match='pip install "deltalake'):
        trained_in_place(table)


@both_readers
def test_a_partition_of_a_delta_table_or_a_folder_around_one_is_refused(rows_of, tmp_path):
    columns = ROWS | {"year": [2024] * 40}
    table = overwritten_delta_table(tmp_path / "lake/table", columns, columns, partition_by="year")
    for folder in (table / "year=2024", table.parent):
        with pytest.raises(UsageError, match=re.escape(f"Give {table} itself")):
            rows_of(folder)


@both_readers
@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_table_formats_are_refused_with_the_line_to_type(rows_of, name, tmp_path):
    sign, data, line = OTHER_FORMATS[name]
    table = saved(tmp_path / "table", {sign: "{}", f"{data}/0.parquet": parquet(ROWS)})
    for folder in (table, table / data):
        with pytest.raises(UsageError) as raised:
            rows_of(folder)
        assert str(raised.value).endswith(f"frame = {line.format(table)}")
    assert rows_of(table / data / "0.parquet") == CURRENT


def test_a_streams_output_gives_only_the_files_that_it_committed(tmp_path):
    entry = json.dumps({"path": f"file://{tmp_path}/part-0.parquet", "action": "add"})
    files = {"part-0.parquet": parquet(ROWS), "part-1.parquet": parquet(ROWS), "_spark_metadata/0": f"v1\n{entry}"}
    assert trained_in_place(saved(tmp_path, files)) == CURRENT


def test_folders_that_only_share_a_name_with_a_log_make_no_table(tmp_path):
    files = {"0.parquet": parquet(ROWS), "metadata/notes.json": "{}", "snapshot/monday.txt": ""}
    assert trained_in_place(saved(tmp_path, files)) == CURRENT
