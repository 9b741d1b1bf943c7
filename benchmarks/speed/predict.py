"""Images a second through ResNet-18 at 224 pixels, from a cached DataFrame of JPEG bytes, on two cores."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, types

import sparkdl_sync as sds
from benchmarks.speed.contest import Contest, flowers, photographs, rate, spark
from benchmarks.speed.plain_loop import MEAN, STD


def with_torchvision(weights: Path, classes: int) -> Callable[[DataFrame], DataFrame]:
    """Batch norms are folded, and torchvision's quickest transforms prepare the images."""

    def load() -> Callable[[Any], Any]:
        import safetensors.torch
        import torch
        import torchvision
        from torch.fx.experimental.optimization import fuse
        from torchvision.transforms import v2

        torch.set_num_threads(1)
        model = torchvision.models.resnet18(num_classes=classes)
        model.load_state_dict(safetensors.torch.load_file(weights))
        model = fuse(model.eval()).to(memory_format=torch.channels_last)
        crop = v2.Compose([v2.Resize(256), v2.CenterCrop(224)])

        def predict(cells: Any) -> Any:
            files = (torch.frombuffer(bytearray(cell), dtype=torch.uint8) for cell in cells)
            pixels = torch.stack([crop(torchvision.io.decode_image(file, "RGB")) for file in files])
            images = v2.functional.normalize(pixels / 255, MEAN, STD, inplace=True)
            with torch.inference_mode():
                return model(images.contiguous(memory_format=torch.channels_last)).softmax(1).numpy()

        return predict

    # No batch of 2 to 32 images is quicker.
    udf = predict_batch_udf(load, return_type=types.ArrayType(types.FloatType()), batch_size=8)
    return lambda frame: frame.withColumn("probability", udf("image"))


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    with spark():
        data = sds.prepare(photographs(folder / "photos", 20), folder / "data")
        run = sds.fit("imagenet-1h", data=data, run=folder / "run", model="resnet18", batch_size=32, max_steps=1)
    rows = [(file.read_bytes(),) for file in sorted(flowers().glob("*/*/*.jpg"))]

    def side(transform: Callable[[DataFrame], DataFrame]) -> float:
        """A session for each, so that neither's settings reach the other's Python workers."""
        with spark() as session:
            few, frame = (
                session.createDataFrame(session.sparkContext.parallelize(some, 2), "image binary").cache()
                for some in (rows[:32], rows)
            )

            def score(images: DataFrame) -> None:
                assert np.allclose([sum(row[0]) for row in transform(images).select("probability").collect()], 1, 0.01)

            frame.count()
            score(few)
            return rate(len(rows), lambda: score(frame))

    model = folder / "run" / "model" / "model.safetensors", len(data.classes)
    yield Contest("images/s", {"ours": lambda: side(run.transform), "baseline": lambda: side(with_torchvision(*model))})
