"""The folder of vocabularies and tokenizers, which a dataset, a model and a saved stage may each have."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location

FOLDER = "encoding"
# For a model of text, this describes the architecture.
TRANSFORMER = "transformer.json"
# For a language model, this has the settings of its LoRA.
ADAPTER = "adapter.json"
NAME = r"vocabulary-\d+\.parquet|tokenizer-\d+\.json|transformer\.json|chat\.json|adapter\.json"


def write(root: Location, files: Mapping[str, bytes]) -> None:
    """Write files, by name."""
    for name, content in files.items():
        (root / FOLDER / name).write(content)


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    """Give each file's SHA-256."""
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def read(root: Location, names: Iterable[str]) -> dict[str, bytes]:
    """Read files, by name."""
    files = {}
    for name in names:
        if not re.fullmatch(NAME, name) or not (root / FOLDER / name).exists():
            raise UsageError(f"{root / FOLDER} lacks {name}. Copy all of {root} again.")
        files[name] = (root / FOLDER / name).read()
    return files


def read_checked(root: Location, expected: Mapping[str, str]) -> dict[str, bytes]:
    """Read the files that have these digests. Another vocabulary would give wrong predictions without any error."""
    files = read(root, expected)
    for name, digest in digests(files).items():
        if digest != expected[name]:
            raise UsageError(f"{root / FOLDER / name} is not the one that the model was trained with. Restore it.")
    return files
