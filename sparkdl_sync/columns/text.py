"""Text, which a model gets as tokens. The stored tokenizer says where a text is cut and how it is padded."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Cells, Column, Inheritance, Names, Reading, text_bytes
from sparkdl_sync.columns.declared import Declared, require_count
from sparkdl_sync.columns.encoder import Encoder, Loading, OnnxInput, Port, Rows
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import required

if TYPE_CHECKING:
    from torch import Tensor

TOKENIZER = "tokenizer-0.json"  # the encoding file of the first feature
_INPUTS = ("input_ids", "attention_mask")
_USUAL_CHARACTERS_IN_A_TOKEN = 6


@dataclass(frozen=True)
class Text(Declared):
    """A column of text. The model gets a dict of `input_ids` and `attention_mask`.

    `tokenizer` is a Hugging Face model's name or folder. A text is cut after `max_tokens`, or at that model's
    own limit. It is padded on the right, except for XLNet.
    """

    tokenizer: str
    max_tokens: int = 256

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokenizer", os.fspath(self.tokenizer))
        require_count("max_tokens", self.max_tokens)

    def described(self, names: Names, number: int, profile: Profile) -> Column:
        return TextColumn(**names, file=f"tokenizer-{number}.json")


class StringColumn(Column):
    """It stores one string for each row."""

    def fields(self) -> list[pa.Field]:
        return [pa.field(self.stored, pa.string())]

    def row_bytes(self, staged: pa.Array) -> NDArray[np.int64]:
        return text_bytes(staged) + 4


class TextColumn(StringColumn):
    """A null is an empty text."""

    kind: str = "text"

    def read(self, cells: Cells) -> Reading:
        given = cells[self.source]
        self.require(arrays.is_text(given.type) or arrays.is_numeric(given.type), given.type, "text")
        return Reading(given.cast(pa.string()).fill_null(""), {})

    def remarks(self, cells: Cells, files: Mapping[str, bytes]) -> dict[tuple[str, str], int]:
        encoder = _encoder(self.stored, files[str(self.file)])
        # A token takes at least a byte, apart from the few that mark a text's ends.
        texts = self.read(cells).values
        long = texts.filter(pa.array(text_bytes(texts) > encoder.limit // 2)).to_pylist()
        cut = sum(bool(encoder.tokens(text).overflowing) for text in long)
        return {(self.source, f"cut at {encoder.limit} tokens"): cut}

    def following(self, old: Self, inheritance: Inheritance) -> tuple[Self, dict[str, bytes]]:
        """The tokens are the earlier model's, and only where a text is cut may change."""
        content = inheritance.old_files[str(old.file)]
        theirs = json.loads(content)
        ours = json.loads(inheritance.files[str(self.file)])
        is_users_choice = bool(inheritance.tables)  # A recipe's tokenizer goes with its model's name.
        if is_users_choice and theirs["model"].get("vocab") != ours["model"].get("vocab"):
            raise UsageError(f"The earlier model read {self.source} with another tokenizer. Give sds.Text that one.")
        if theirs["truncation"] != ours["truncation"]:
            content = json.dumps(theirs | {"truncation": ours["truncation"]}).encode()
        return self.changed(size=old.size), {str(self.file): content}

    def encoder(self, loading: Loading) -> Encoder:
        return _encoder(self.stored, loading.files[str(self.file)])

    def onnx_input(self, name: str, loading: Loading, example: Rows) -> OnnxInput:
        """A text comes as its tokens, because ONNX Runtime has no tokenizer of its own."""
        is_only_text = sum(file.startswith("tokenizer") for file in loading.files) == 1
        prefix = "" if is_only_text else f"{name}_"
        encoder = self.encoder(loading)
        return OnnxInput(
            [Port(prefix + part, "int64", ("rows", f"{prefix}tokens")) for part in _INPUTS],
            lambda rows: [tensor.numpy() for tensor in encoder.collate(rows).values()],
            lambda *tensors: dict(zip(_INPUTS, tensors, strict=True)),
        )


class _TextEncoder(Encoder):
    rows_at_once = 32

    def __init__(self, stored: str, file: bytes) -> None:
        self._tokenizer = required("tokenizers").Tokenizer.from_str(file.decode())
        self.limit = int(self._tokenizer.truncation["max_length"])
        self.columns = (stored,)

    def tokens(self, text: str) -> Any:
        """Tokenize only as much of a long text as gives twice the tokens that are kept."""
        characters = 3 * _USUAL_CHARACTERS_IN_A_TOKEN * self.limit
        keeps_start = self._tokenizer.truncation["direction"] == "right"
        while len(text) > characters:
            # `encode_batch` would start a pool of threads on the cores that compute.
            encoded = self._tokenizer.encode(text[:characters] if keeps_start else text[-characters:])
            if len(encoded.overflowing) > 1:
                return encoded
            characters *= 4
        return self._tokenizer.encode(text)

    def collate(self, rows: Rows) -> dict[str, Tensor]:
        import torch

        encoded = list(map(self.tokens, rows[self.columns[0]].to_pylist()))
        longest = max(1, *map(len, encoded))
        padding = self._tokenizer.padding
        for text in encoded:
            text.pad(longest, direction=padding["direction"], pad_id=padding["pad_id"])
        return {
            "input_ids": torch.tensor([text.ids for text in encoded]),
            "attention_mask": torch.tensor([text.attention_mask for text in encoded]),
        }

    def lengths(self, rows: Rows) -> list[NDArray[np.int64]]:
        return [np.array([len(self.tokens(text)) for text in rows[self.columns[0]].to_pylist()])]


@functools.lru_cache(maxsize=8)
def _encoder(stored: str, file: bytes) -> _TextEncoder:
    return _TextEncoder(stored, file)
