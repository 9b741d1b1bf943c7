"""Trains a user's model on rows of numbers, without Spark."""

import pyarrow as pa

from sparkdl_sync.api import fitting, own_model
from sparkdl_sync.api.results import Run
from sparkdl_sync.dataset import encoding_files, vocabulary
from sparkdl_sync.dataset.manifest import DataFile, Manifest, Split, Table
from sparkdl_sync.dataset.typed import Feature, Label, Typed
from sparkdl_sync.dataset.writing import typed_writer
from sparkdl_sync.dataset.writing.table_writer import write_files
from sparkdl_sync.driver.training import train
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from tests.support import plain_processes


def write_table(folder, features, labels):
    """Both splits hold all the rows."""
    labels, splits = labels.double().reshape(len(labels), -1), {}
    for name in ("train", "val"):
        paths = [f"{name}/part-00000.parquet"] * len(labels)
        rows = pa.RecordBatch.from_pydict({"file": paths, "features": features.tolist(), "label": labels.tolist()})
        (written,) = write_files(locate(folder), (), [rows])
        file = DataFile.model_validate_json(written["file"][0].as_py())
        splits[name] = Split(rows=len(labels), class_rows=(), files=(file,))
    table = Table(
        features=("x",),
        width=features.shape[1],
        label="y",
        label_width=labels.shape[1],
        label_range=(labels.min().item(), labels.max().item()),
        whole_labels=bool((labels == labels.round()).all()),
    )
    facts = {"fingerprint": folder.name, "seed": 0, "classes": (), "source": "a table", "skipped": 0}
    Manifest(**facts, typical_side=0, side_range=(0, 0), table=table, splits=splits).write(locate(folder))
    return folder


def write_typed_table(folder, sizes, shops, prices):
    """Write what Spark would for `tabular`: a number, a category of the ids 0 to 2, a label of numbers and weights."""
    number = Feature(name="size", column="size", stored="size", kind="numbers", type="float64", quantiles=((-3, 3),))
    category = {"kind": "category", "type": "int64", "size": 4, "file": "vocabulary-1.parquet"}
    label = Label(column="price", kind="numbers", is_whole=False, means=(prices.mean(),), deviations=(prices.std(),))
    features = (number, Feature(name="shop", column="shop", stored="shop", **category))
    typed = Typed(layout="table", features=features, label=label, weight="w")
    encoding_files.write(locate(folder), {"vocabulary-1.parquet": vocabulary.dumps(pa.array([0, 1, 2]))})
    splits = {}
    for name in ("train", "val"):
        places = {"file": [f"{name}/part-00000.parquet"] * len(prices), "order": list(range(len(prices)))}
        values = {"size": sizes, "shop": shops, "label": prices, "weight": shops + 0.5}
        (written,) = typed_writer.write_files(locate(folder), typed, (), [pa.RecordBatch.from_pydict(places | values)])
        file = DataFile.model_validate_json(written["file"][0].as_py())
        splits[name] = Split(rows=len(prices), class_rows=(), files=(file,))
    facts = {"fingerprint": folder.name, "seed": 0, "classes": (), "skipped": 0, "typical_side": 0}
    Manifest(**facts, side_range=(0, 0), typed=typed, splits=splits).write(locate(folder))
    return folder


def write_named_table(folder, label=None, **columns):
    """Write what Spark would for a dict of features, each given as a tensor. Both splits hold all the rows."""
    features = tuple(
        Feature(name=name, column=name, stored=name, kind="numbers", type=str(x.dtype)[6:], shape=x.shape[1:])
        for name, x in columns.items()
    )
    described = None
    if label is not None:
        facts = {"is_integer": not label.is_floating_point(), "range": (label.min().item(), label.max().item())}
        described = Label(column="y", kind="numbers", shape=label.shape[1:], is_whole=facts["is_integer"], **facts)
        columns["label"] = label
    typed = Typed(layout="named", features=features, label=described)
    values = {name: (x.flatten(1) if x.ndim > 1 else x).tolist() for name, x in columns.items()}
    count = len(next(iter(values.values())))
    splits = {}
    for name in ("train", "val"):
        places = {"file": [f"{name}/part-00000.parquet"] * count, "order": list(range(count))}
        (written,) = typed_writer.write_files(locate(folder), typed, (), [pa.RecordBatch.from_pydict(places | values)])
        splits[name] = Split(
            rows=count, class_rows=(), files=(DataFile.model_validate_json(written["file"][0].as_py()),)
        )
    facts = {"fingerprint": folder.name, "seed": 0, "classes": (), "skipped": 0, "typical_side": 0}
    Manifest(**facts, side_range=(0, 0), typed=typed, splits=splits).write(locate(folder))
    return folder


def fit_locally(model, table, run, parts=None, workers=1, gangs=plain_processes, **settings):
    settings = fitting._spelt_out({"device": "cpu"} | settings)
    config, parts = own_model.configured(model, dict(parts or {}), settings, RunFolder(locate(run)))
    train(config, locate(table), locate(run), workers, gangs, parts=parts, given=list(settings))
    return Run(run, {"model": parts.model, "transform": parts.scoring_transform})
