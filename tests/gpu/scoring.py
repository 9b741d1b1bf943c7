"""Scores rows on a device, as an executor that has one does."""

import pyarrow as pa
import torch

from sparkdl_sync.serving.predictor import Predictor


def values_on(device, model, **columns):
    """Give each row's probabilities, outputs or embedding, or None. `model` is a run or an `sds.Pretrained`."""
    predictor = Predictor(model._exported, torch.device(device), loading_threads=2)
    return predictor({name: pa.array(cells) for name, cells in columns.items()})["values"].to_pylist()
