"""review.json: what the final model confuses on the validation split, and its worst mistakes."""

from __future__ import annotations

import base64
import io
from collections import Counter
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from sparkdl_sync.data.dataset.reader import SplitReader
from sparkdl_sync.data.images.decode import decode_image
from sparkdl_sync.engine.task import IGNORED
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.worker.jobs import TrainingJob

FORMAT_VERSION = 1
_WORST = 18
_SIDE = 160


def review(job: TrainingJob, verdicts: Tensor, step: int) -> dict[str, Any]:
    labels, predictions, probabilities = verdicts.cpu().numpy().T
    counts = labels != IGNORED
    pairs = Counter(zip(labels[counts].astype(int).tolist(), predictions[counts].astype(int).tolist(), strict=True))
    wrong = np.flatnonzero(counts & (labels != predictions))
    worst = wrong[np.argsort(-probabilities[wrong], kind="stable")[: 0 if job.manifest.table else _WORST]].tolist()
    pictures = _pictures(job, sorted(worst))
    return {
        "format_version": FORMAT_VERSION,
        "step": step,
        "classes": list(job.subject.class_names or job.subject.classes),
        "confusion": [[*pair, number] for pair, number in sorted(pairs.items())],
        "worst": [
            {"label": int(labels[i]), "prediction": int(predictions[i]), "probability": float(probabilities[i])}
            | pictures[i]
            for i in worst
        ],
    }


def _pictures(job: TrainingJob, samples: list[int]) -> dict[int, dict[str, str]]:
    manifest = job.manifest
    found = {}
    columns = ["image"] if manifest.foreign else ["image", "id"]
    reader = SplitReader(
        manifest.folder(job.dataset, "val"), manifest.splits["val"], columns, 2**30, foreign=manifest.foreign
    )
    ends = np.cumsum(manifest.splits["val"].group_rows)
    for sample in samples:
        rows = reader.rows(MicroBatch(0, 0, 0, np.array([sample]), (int(np.searchsorted(ends, sample, "right")),)))
        image = Image.fromarray(decode_image(rows["image"][0], exif_orientation=manifest.exif_orientation))
        buffer = io.BytesIO()
        image.thumbnail((_SIDE, _SIDE))
        image.save(buffer, "JPEG", quality=85)
        found[sample] = {
            "id": rows.get("id", [f"row {sample}"])[0],
            "jpeg": base64.b64encode(buffer.getvalue()).decode(),
        }
    return found
