"""The check's one file of results. Each part, in its turn, adds to it whatever it has finished."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_text())) if file.exists() else {}


def update(file: Path, **parts: Any) -> None:
    """Replace some parts. A kill at any moment leaves a whole file."""
    draft = file.with_name(f".{file.name}")
    draft.write_text(json.dumps(read(file) | parts, indent=2))
    draft.replace(file)
