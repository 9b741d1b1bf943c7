"""review.json: how the exported model does on the validation split, class by class or row by row."""

from __future__ import annotations

import base64
import io
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sparkdl_sync.columns.schema import ID
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.engine.evaluation import Evaluation
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.images.decode import decode_image
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks import metrics
from sparkdl_sync.tasks.supervised import SAMPLE

FORMAT_VERSION = 1
_MISTAKES_SHOWN = 18
_THUMBNAIL_SIDE = 160
_POINTS = 400


class _Sample(NamedTuple):
    """Rows of the validation split that count."""

    rows: NDArray[np.int64]
    labels: NDArray[np.int64]
    predictions: NDArray[np.int64]
    confidences: metrics.Floats
    weights: metrics.Floats


def review(
    dataset: Location, manifest: Manifest, outputs: Outputs, evaluation: Evaluation, step: int
) -> dict[str, Any] | None:
    """Give the file's content. Some kinds of output have nothing to show."""
    content = {"format_version": FORMAT_VERSION, "step": step, "classes": outputs.names, "confusion": [], "worst": []}
    if outputs.classes:
        content["by_class"] = evaluation.counts.T.tolist()
    if SAMPLE not in evaluation.sample:
        return content if outputs.classes or manifest.schema.layout == "table" else None
    sampled = evaluation.sample[SAMPLE].double().numpy()
    rows = np.flatnonzero(sampled[:, -1] > 0)
    if outputs.are_numbers:
        return content | {"pairs": sampled[rows[:_POINTS], :2].tolist()}
    if len(sampled) < manifest.splits["val"].rows:
        content["sampled_rows"] = len(sampled)
    labels, predictions, confidences, weights = sampled[rows].T
    compared = _Sample(rows, labels.astype(int), predictions.astype(int), confidences, weights)
    confusion = Counter(zip(compared.labels.tolist(), compared.predictions.tolist(), strict=True))
    content["confusion"] = [[*pair, count] for pair, count in sorted(confusion.items())]
    if len(outputs.classes) == 2:
        content["positive"] = outputs.positive_index
        content["roc"] = _roc_points(compared, outputs.positive_index)
    if manifest.schema.is_image_classes:
        content["worst"] = _worst(dataset, manifest, compared)
    return content


def _roc_points(compared: _Sample, positive: int | None) -> list[list[float]]:
    scores = np.where(compared.predictions == positive, compared.confidences, 1 - compared.confidences)
    curve = metrics.roc_curve(scores, compared.labels == positive, compared.weights)
    if curve is None:
        return []
    points = np.stack(curve, 1)
    shown: list[list[float]] = points[np.unique(np.linspace(0, len(points) - 1, _POINTS).round().astype(int))].tolist()
    return shown


def _worst(dataset: Location, manifest: Manifest, compared: _Sample) -> list[dict[str, Any]]:
    wrong = np.flatnonzero(compared.labels != compared.predictions)
    if not len(wrong):
        return []
    surest = wrong[np.argsort(-compared.confidences[wrong], kind="stable")][:_MISTAKES_SHOWN]
    thumbnails = _thumbnails(dataset, manifest, compared.rows[surest].tolist())
    return [
        {
            "label": int(compared.labels[i]),
            "prediction": int(compared.predictions[i]),
            "probability": float(compared.confidences[i]),
        }
        | thumbnails[int(compared.rows[i])]
        for i in surest
    ]


def _thumbnails(dataset: Location, manifest: Manifest, samples: list[int]) -> dict[int, dict[str, str]]:
    column = manifest.schema.image
    assert column is not None
    reader = SplitReader(dataset, manifest, "val", [column.stored, *([ID] if manifest.schema.has_ids else [])])
    rows = reader.rows_at(samples)
    ids = rows[ID].to_pylist() if ID in rows else [f"row {sample}" for sample in samples]
    thumbnails = {}
    for sample, name, stored in zip(samples, ids, rows[column.stored], strict=True):
        image = Image.fromarray(decode_image(stored, exif_orientation=column.exif_orientation))
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=85)
        thumbnails[sample] = {"id": name, "jpeg": base64.b64encode(buffer.getvalue()).decode()}
    return thumbnails
