"""The arrays that Petastorm's ndarray codecs store, read within limits and without pickles."""

from __future__ import annotations

import io
import math
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

_MAX_BYTES = 2**29


def is_array(raw: bytes) -> bool:
    """Recognise numpy's .npy format, alone or zipped as Petastorm does it."""
    return raw.startswith(b"\x93NUMPY") or (raw.startswith(b"PK\3\4") and raw[30:37] == b"arr.npy")


def load(raw: bytes) -> NDArray[Any]:
    """Read a stored array."""
    if raw.startswith(b"\x93NUMPY"):
        return _read(io.BytesIO(raw))
    with zipfile.ZipFile(io.BytesIO(raw)) as archive, archive.open("arr.npy") as member:
        if archive.getinfo("arr.npy").compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("the array is not compressed as numpy does it")
        return _read(member)


def pixels(raw: bytes) -> NDArray[np.uint8]:
    """Read an array as height x width x 3 pixels. It raises ValueError for an array that is no image."""
    array = load(raw)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or not array.size or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"an array of the shape {array.shape} is no image")
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) + 128) // 257
    elif array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.round(array * 255)
    elif array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255:
        raise ValueError(f"an array of {array.dtype} must hold whole numbers up to 255, or fractions up to 1")
    planes = np.atleast_3d(array.astype(np.uint8))
    return np.ascontiguousarray(planes.repeat(3, 2) if planes.shape[2] == 1 else planes[:, :, :3])


def _read(stream: IO[bytes]) -> NDArray[Any]:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, kind = read_header(stream)
    if math.prod(shape) * kind.itemsize > _MAX_BYTES:
        raise ValueError(f"the array is past the limit of {_MAX_BYTES:,} bytes")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
