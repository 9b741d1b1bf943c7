"""review.json: what the final model confuses on the validation split, and its worst mistakes."""

from __future__ import annotations

import base64
import io
from collections import Counter
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from sparkdl_sync.data.dataset.manifest import Manifest
from sparkdl_sync.data.dataset.reader import SplitReader
from sparkdl_sync.data.images.decode import decode_image
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.outputs import IGNORED
from sparkdl_sync.tasks.spec import TaskSpec

FORMAT_VERSION = 1
_MISTAKES_SHOWN = 18
_THUMBNAIL_SIDE = 160


def review(dataset: Location, manifest: Manifest, spec: TaskSpec, predictions: Tensor, step: int) -> dict[str, Any]:
    """Give the file's content. `predictions` has each row's label, its predicted class and that one's probability."""
    labels, predicted = predictions[:, :2].long().cpu().numpy().T
    probabilities = predictions[:, 2].cpu().numpy()
    is_counted = labels != IGNORED
    confusion = Counter(zip(labels[is_counted].tolist(), predicted[is_counted].tolist(), strict=True))
    wrong = np.flatnonzero(is_counted & (labels != predicted))
    surest_first = wrong[np.argsort(-probabilities[wrong], kind="stable")].tolist()
    worst = [] if manifest.table else surest_first[:_MISTAKES_SHOWN]
    thumbnails = _thumbnails(dataset, manifest, worst)
    return {
        "format_version": FORMAT_VERSION,
        "step": step,
        "classes": list(spec.class_names or spec.classes),
        "confusion": [[*pair, count] for pair, count in sorted(confusion.items())],
        "worst": [
            {"label": int(labels[i]), "prediction": int(predicted[i]), "probability": float(probabilities[i])}
            | thumbnails[i]
            for i in worst
        ],
    }


def _thumbnails(dataset: Location, manifest: Manifest, samples: list[int]) -> dict[int, dict[str, str]]:
    columns = ["image"] if manifest.foreign else ["image", "id"]
    folder = manifest.folder(dataset, "val")
    reader = SplitReader(folder, manifest.splits["val"], columns, memory_bytes=2**30, foreign=manifest.foreign)
    rows = reader.rows_at(samples)
    ids = rows.get("id") or [f"row {sample}" for sample in samples]
    thumbnails = {}
    for sample, name, stored in zip(samples, ids, rows["image"], strict=True):
        image = Image.fromarray(decode_image(stored, exif_orientation=manifest.exif_orientation))
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=85)
        thumbnails[sample] = {"id": name, "jpeg": base64.b64encode(buffer.getvalue()).decode()}
    return thumbnails
