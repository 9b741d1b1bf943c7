"""Writes and reads safetensors one tensor at a time. The library would hold a whole file, or needs a local one."""

from __future__ import annotations

import functools
import io
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch import Tensor

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.engine.deferred import Deferred, Source, in_memory_order, real
from sparkdl_sync.storage import Location

# Up to this size a file is read in one request, and a state is copied rather than written from where it lies.
SMALL_BYTES = 256 * 2**20
# Up to this size tensors are not deferred. On the first deferred one, torch takes over half a second for imports.
_PLAIN_BYTES = 64 * 2**20
_PIECE_BYTES = 8 * 2**20
_MOST_HEADER_BYTES = 100_000_000
# In the order of a file's tensors, which keeps each one aligned.
_TYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


class DamagedError(Exception):
    """A file is not whole safetensors."""


def pieces(tensors: Mapping[str, Tensor]) -> Iterator[bytes]:
    """Give the bytes that the library would write."""
    names = sorted(tensors, key=lambda name: (list(_CODES).index(tensors[name].dtype), name))
    header = {}
    end = 0
    for name in names:
        tensor = tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text = text.ljust(ceil_div(len(text), 8) * 8)
    yield len(text).to_bytes(8, "little") + text
    for name in filter(lambda name: tensors[name].numel(), names):
        for piece in in_memory_order(real(tensors[name]).contiguous()).view(torch.uint8).split(_PIECE_BYTES):
            yield piece.cpu().numpy().tobytes()


def write(file: Location, tensors: Mapping[str, Tensor]) -> str:
    """Write tensors, and give the file's digest."""
    return file.write_pieces(functools.partial(pieces, tensors))


def read(file: Location) -> dict[str, Tensor]:
    """Give a file's tensors. Each of a large file's is read when it is used."""
    info = file.info()
    return parsed(file.read()) if info is None or info.size <= SMALL_BYTES else _deferred(file.open)


def parsed(content: bytes) -> dict[str, Tensor]:
    """Give the tensors of a file's bytes, as `read` does."""
    tensors = _deferred(functools.partial(io.BytesIO, content))
    return tensors if len(content) > _PLAIN_BYTES else {name: real(tensor) for name, tensor in tensors.items()}


def _deferred(opener: Callable[[], BinaryIO]) -> dict[str, Tensor]:
    with opener() as stream:
        size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        length = int.from_bytes(stream.read(8), "little")
        if length > min(size - 8, _MOST_HEADER_BYTES):
            raise DamagedError("it has no header")
        text = stream.read(length)
    try:
        entries = {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}
        stored = [_Stored.of(name, entry, opener, range(8 + length, size)) for name, entry in entries.items()]
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise DamagedError(f"its header is wrong: {str(error)[:100]}") from None
    return {each.name: Deferred.of(each, each.like, torch.device("cpu")) for each in stored}


@dataclass
class _Stored(Source):
    name: str
    like: Tensor
    opener: Callable[[], BinaryIO]
    start: int

    @classmethod
    def of(cls, name: str, entry: Mapping[str, Any], opener: Callable[[], BinaryIO], data: range) -> _Stored:
        like = torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="meta")
        start, end = entry["data_offsets"]
        if start < 0 or len(data[start:end]) != like.nbytes:
            raise DamagedError(f"it is cut short, at {name}")
        return cls(name, like, opener, data.start + start)

    def read(self) -> Tensor:
        tensor = torch.empty(self.like.shape, dtype=self.like.dtype, device="cpu")
        with self.opener() as stream:
            stream.seek(self.start)
            for piece in tensor.view(-1).view(torch.uint8).split(_PIECE_BYTES) if tensor.numel() else ():
                piece.numpy().data[:] = stream.read(len(piece))
        return tensor
