"""The files of an exported model. Its card is written last, and so marks a whole export."""

from __future__ import annotations

from sparkdl_sync.storage import Location

CARD = "model.json"
WEIGHTS = "model.safetensors"
OBJECTS = "module.pt"
ONNX_PRODUCER = "sparkdl-sync"


def has_model(folder: Location) -> bool:
    """Tell whether a folder holds a whole export."""
    return (folder / CARD).exists() and (folder / WEIGHTS).exists()
