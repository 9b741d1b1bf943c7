"""How the time and memory of `train` and `predict` grow with the rows of a CSV file."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.prepare import peaks_of


def make_table(file: Path, rows: int) -> None:
    """A key, four numbers, a code with 50,000 values, a word, a date and a label."""
    random = np.random.default_rng(0)
    numbers = random.normal(size=(4, rows)).round(4)
    codes = pa.array([f"{code:05d}" for code in range(50_000)])
    columns = {
        "id": np.arange(rows),
        **dict(zip("abcd", numbers, strict=True)),
        "zip": codes.take(random.integers(len(codes), size=rows)),
        "city": pa.array(["Paris", "Lyon", "Nice, Alpes"]).take(random.integers(3, size=rows)),
        "day": np.datetime64("2020-01-01") + random.integers(1500, size=rows),
        "label": numbers[0] + numbers[1] * numbers[2] > 0,
    }
    pyarrow.csv.write_csv(pa.table(columns), file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            make_table(folder / "table.csv", rows)
            size = {"rows": rows, "file_mb": (folder / "table.csv").stat().st_size >> 20}
            for words in (
                ["train", "tabular", "max_steps=1", "--data", "table.csv", "--run", "run"],
                ["predict", "run", "table.csv", "out"],
            ):
                print(json.dumps({"command": words[0], **size, **peaks_of(words, folder)}), flush=True)


if __name__ == "__main__":
    main()
