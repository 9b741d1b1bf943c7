"""How the driver's memory grows with the number of files that `predict` embeds."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.prepare import make_source, peaks_of
from deploy.sparkless import train_locally, write_dataset
from sparkdl_sync.resources import PACKAGE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        dataset = write_dataset(PACKAGE / "sample", folder / "data")
        train_locally(dataset, folder / "run", 1, max_steps=2, image={"size": 16})
        for images in options.images:
            make_source(folder / f"source-{images}", images, "folders")
            words = ["predict", "run", f"source-{images}", f"out-{images}", "--output", "embedding"]
            print(json.dumps({"images": images, **peaks_of(words, folder)}), flush=True)


if __name__ == "__main__":
    main()
