"""ImageNet's development kit. Its ground truth holds the kit's own ids, which only meta.mat turns into classes."""

from __future__ import annotations

import io
import struct
import zlib

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.tree import Tree

NAME = "the devkit"
_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_META = "meta.mat"
_MAX_META_BYTES = 16 * 2**20
_COMPRESSED = 15


def is_there(tree: Tree) -> bool:
    """Tell whether the source has the kit."""
    return bool(tree.named(_TRUTH) and tree.named(_META))


def validation_labels(tree: Tree) -> dict[int, str]:
    """Give each validation image's class by the image's number, from 1."""
    file = tree.named(_TRUTH)[0]
    classes = {str(number): wnid for number, wnid, _ in _synsets(tree)}
    ids = tree.text(file).split()
    if unknown := [word for word in ids if word not in classes]:
        raise UsageError(
            f"{file.path} has '{unknown[0][:40]}', which is not a class's id in {_META}. "
            "Use the devkit's own file, whose ids run from 1 to 1000."
        )
    return {number: classes[word] for number, word in enumerate(ids, 1)}


def names(tree: Tree) -> dict[str, str]:
    """Give each class's readable name, if the source has the kit."""
    return {wnid: words for _, wnid, words in _synsets(tree)} if is_there(tree) else {}


def _synsets(tree: Tree) -> list[tuple[int, str, str]]:
    """List each class's number, WordNet id and name. Only the leaves of the hierarchy are classes."""
    from scipy.io import loadmat

    file = tree.named(_META)[0]
    raw = tree.read(file, _MAX_META_BYTES)
    try:
        _require_small(raw)
        synsets = loadmat(io.BytesIO(raw), squeeze_me=True, variable_names=["synsets"])["synsets"].ravel()
        return [(int(s["ILSVRC2012_ID"]), str(s["WNID"]), str(s["words"])) for s in synsets if not s["num_children"]]
    except Exception as error:  # scipy raises many types on a damaged file.
        raise UsageError(f"{file.path} is not the devkit's list of classes ({error}). Download it again.") from None


def _require_small(raw: bytes) -> None:
    """Refuse a MATLAB file that unpacks past the limit, which scipy would not do."""
    position = 128
    room = _MAX_META_BYTES
    while position + 8 <= len(raw):
        kind, size = struct.unpack_from("<II", raw, position)
        if kind == _COMPRESSED:
            room -= len(zlib.decompressobj().decompress(raw[position + 8 : position + 8 + size], room))
            if room <= 0:
                raise ValueError(f"it unpacks past the limit of {_MAX_META_BYTES:,} bytes")
        position += 8 + size
