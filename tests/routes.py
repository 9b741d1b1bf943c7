"""Seeded tables with every kind of single value, and the files that people save them as."""

import csv
import datetime
import gzip
import io
import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq

import sparkdl_sync as sds
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.storage import locate

BIG = 2**60  # Doubles cannot tell these ids from their neighbours.
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "zip": pa.string(),
        "icd": pa.string(),
        "city": pa.string(),
        "smoker": pa.string(),
        "open": pa.bool_(),
        "shop_id": pa.int64(),
        "visits": pa.int64(),
        "kg": pa.float64(),
        "income": pa.float64(),
        "day": pa.date32(),
        "seen": pa.timestamp("us", "UTC"),
        "note": pa.string(),
        "y": pa.float64(),
    }
)


def made_table(seed, rows=300):
    """Each column but the first and the last has a few nulls."""
    draw = random.Random(seed)

    def row(number):
        cells = {
            "zip": draw.choice(["01234", "80203", "00501"]),
            "icd": draw.choice(["250.00", "250.0", "V45.81", "12E3"]),
            "city": draw.choice(["Zürich", "São Paulo", "Paris, Nord", 'The "Rock"']),
            "smoker": draw.choice(["True", "False", "Unknown"]),
            "open": draw.random() < 0.5,
            "shop_id": BIG + draw.randrange(4),
            "visits": draw.randrange(-5, 3000),
            "kg": round(draw.uniform(0, 9), 3),
            "income": round(draw.uniform(-2000, 90_000), 2),
            "day": datetime.date(2024, 1, 1) + datetime.timedelta(draw.randrange(400)),
            "seen": datetime.datetime.fromtimestamp(1_700_000_040 + 60 * draw.randrange(10**6), datetime.UTC),
            "note": f"line {number}\nand {draw.random()}",
        }
        y = (
            400 * (cells["zip"] == "01234")
            + 300 * (cells["icd"] == "250.00")
            + 50 * cells["kg"]
            + 9 * cells["seen"].hour
        )
        holes = {name: None for name in cells if draw.random() < 0.04}
        return {"id": f"{number:05}", **cells, **holes, "y": round(y, 1)}

    return pa.Table.from_pylist(list(map(row, range(rows))), SCHEMA)


def plainly(name, value):
    """Spell a cell as a program would."""
    return value.strftime("%Y-%m-%d %H:%M") if name == "seen" else str(value)


def as_strings(table, spell=plainly):
    columns = table.to_pydict().items()
    return {name: [None if cell is None else spell(name, cell) for cell in cells] for name, cells in columns}


def csv_text(columns, delimiter=",", null=""):
    text = io.StringIO()
    rows = ([null if cell is None else cell for cell in row] for row in zip(*columns.values(), strict=True))
    csv.writer(text, delimiter=delimiter).writerows([list(columns), *rows])
    return text.getvalue()


def as_pandas(table):
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)


def written(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


def csv_files(table, folder):
    text = csv_text(as_strings(table))
    for number, start in enumerate(range(0, len(table), 110)):
        written(folder / "parts" / f"part-{number}.csv", csv_text(as_strings(table.slice(start, 110))))
    return {
        "CSV": written(folder / "table.csv", text),
        "gzip": written(folder / "table.csv.gz", gzip.compress(text.encode())),
        "parts": folder / "parts",
    }


def typed_files(table, folder):
    pq.write_table(table, folder / "table.parquet")
    pyarrow.orc.write_table(table, folder / "table.orc")
    lines = "".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist())
    return {
        "Parquet": folder / "table.parquet",
        "ORC": folder / "table.orc",
        "JSON": written(folder / "t.jsonl", lines),
    }


def trained(data, run, **settings):
    return sds.fit("tabular", data=data, label="y", run=run, **{"epochs": 3, "exact": True, "device": "cpu"} | settings)


def fingerprint_of(dataset):
    return read_manifest(locate(dataset)).fingerprint
