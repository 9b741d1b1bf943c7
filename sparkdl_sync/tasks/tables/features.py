"""Turns one typed feature of a micro-batch into tensors. Training and scoring go through the same code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparkdl_sync.dataset import vocabulary
from sparkdl_sync.dataset.reader import Rows
from sparkdl_sync.dataset.typed import Feature
from sparkdl_sync.engine.task import Load
from sparkdl_sync.images.encoder import ImageEncoder
from sparkdl_sync.sources.image_cells import read_cell
from sparkdl_sync.sources.index.file import Unreadable
from sparkdl_sync.tasks.encoding import UnusableRowError

SECONDS_IN_A_DAY = 86_400
# A time gives itself, its month, its day of the month, its day of the week and its hour.
NUMBERS_OF_A_TIME = 5


class Padded(NamedTuple):
    """Sequences, filled up with zeros to the longest of their micro-batch."""

    values: Tensor
    mask: Tensor  # rows x steps; True where a step is real


class FeatureEncoder(ABC):
    """`collate` gives any nest of plain tensors, which is moved to the device before `finish`."""

    def __init__(self, feature: Feature) -> None:
        self.feature = feature
        self.fields = feature.fields()

    @abstractmethod
    def collate(self, rows: Rows) -> Any:
        """Make tensors of the stored columns of some rows."""

    def loader(self, samples: int, *, training: bool) -> Load:
        """Give the first stage of loading, for a split of this size."""
        return lambda planned, rows: self.collate(rows)

    def finish(self, loaded: Any, *, training: bool) -> Any:
        """Give what the model takes."""
        return loaded

    def load_cells(self, row: Mapping[str, Any]) -> Any:
        """Take the feature from one row that is to be scored."""
        return [row[field.name] for field in self.fields]

    def join(self, loaded: Sequence[Any]) -> Any:
        """Do as `collate`, with what `load_cells` gave for each row."""
        columns = zip(self.fields, zip(*loaded, strict=True), strict=True)
        # The cast also parses whole numbers, which come as text.
        return self.collate(
            {field.name: pa.array(cells, from_pandas=True).cast(field.type) for field, cells in columns}
        )

    def made_up(self) -> Any:
        """Give what `load_cells` might, for a row on which a sound model should work."""
        zero: Any = {"string": "", "bool": False}.get(self.feature.type, 0)
        if self.feature.kind == "sparse":
            return [[0], [0.0]]
        return [[zero] * self.feature.width if self.feature.shape else zero]


class Numbers(FeatureEncoder):
    """Numbers in their own type and shape."""

    def collate(self, rows: Rows) -> Tensor | Padded:
        column = rows[self.feature.stored]
        values = self._converted(column.flatten() if self.feature.shape else column)
        if not self.feature.shape:
            return torch.tensor(values)
        step_shape = [length or 1 for length in self.feature.shape[1:]]
        lengths = np.asarray(pc.list_value_length(column)) // int(np.prod(step_shape))
        # Layers such as LSTM refuse a batch that has no steps.
        mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        padded = np.zeros((*mask.shape, *step_shape), values.dtype)
        padded[mask] = values.reshape(-1, *step_shape)
        return Padded(torch.from_numpy(padded), torch.from_numpy(mask))

    def _converted(self, values: pa.Array) -> NDArray[Any]:
        return np.asarray(values.to_numpy(zero_copy_only=False))


class Categories(Numbers):
    """Indices in a vocabulary, with 0 for a value that is null or not in it."""

    def __init__(self, feature: Feature, file: bytes) -> None:
        import pandas as pd  # Slow to import.

        super().__init__(feature)
        self._index = pd.Index(vocabulary.loads(file).to_numpy(zero_copy_only=False))
        self._index.get_indexer(self._index[:1])  # This builds its hash table, before threads share it.

    def _converted(self, values: pa.Array) -> NDArray[np.int64]:
        indices = np.zeros(len(values), np.int64)
        is_given = values.is_valid().to_numpy(zero_copy_only=False)
        indices[is_given] = self._index.get_indexer(values.drop_null().to_numpy(zero_copy_only=False)) + 1
        return indices


class SparseVectors(FeatureEncoder):
    """A sparse COO tensor of rows x length."""

    def collate(self, rows: Rows) -> tuple[Tensor, Tensor, int]:
        indices, values = (rows[field.name] for field in self.fields)
        row_numbers = np.repeat(np.arange(len(indices)), pc.list_value_length(indices))
        places = np.stack([row_numbers, indices.flatten().to_numpy()])
        return torch.tensor(places, dtype=torch.int64), torch.tensor(values.flatten().to_numpy()), len(indices)

    def finish(self, loaded: tuple[Tensor, Tensor, int], *, training: bool) -> Tensor:
        places, values, rows = loaded
        return torch.sparse_coo_tensor(places, values, (rows, self.feature.width), check_invariants=False).coalesce()


class Ranks(FeatureEncoder):
    """For `tabular`: where each number lies among its quantiles, from 0 to 1. A missing one is NaN."""

    def __init__(self, feature: Feature) -> None:
        super().__init__(feature)
        self._scales = [rank_scale(quantiles) for quantiles in feature.quantiles or ()]

    def collate(self, rows: Rows) -> Tensor:
        column = rows[self.feature.stored]
        values = np.full((len(column), self.feature.width), np.nan)
        if self.feature.shape:
            is_given = column.is_valid().to_numpy(zero_copy_only=False)
            values[is_given] = column.flatten().to_numpy(zero_copy_only=False).reshape(-1, self.feature.width)
        else:
            values[:, 0] = column.to_numpy(zero_copy_only=False)
        ranks = [np.interp(numbers, *scale) for numbers, scale in zip(values.T, self._scales, strict=True)]
        parts = _calendar(values[:, 0]) if self.feature.kind == "time" else []
        joined = np.stack([*ranks, *parts], 1)
        joined[np.broadcast_to(np.isnan(values), joined.shape)] = np.nan
        return torch.tensor(joined, dtype=torch.float32)


def rank_scale(quantiles: Sequence[float]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Give the distinct quantiles and their ranks. A value that fills several has the mean of their ranks."""
    values, which = np.unique(quantiles, return_inverse=True)
    return values, np.bincount(which, np.linspace(0, 1, len(quantiles))) / np.bincount(which)


def _calendar(seconds: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    days, within_day = np.divmod(np.nan_to_num(seconds), SECONDS_IN_A_DAY)
    dates = days.astype(np.int64).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    weekdays = (days + 3) % 7  # 1970 began on a Thursday, and Monday is 0.
    return [
        months.astype(int) % 12 / 11,
        (dates - months).astype(int) / 30,
        weekdays / 6,
        within_day / SECONDS_IN_A_DAY,
    ]


class Texts(FeatureEncoder):
    """A dict of `input_ids` and `attention_mask`. The stored tokenizer cuts and pads."""

    def __init__(self, feature: Feature, file: bytes) -> None:
        from sparkdl_sync.recipes.text.extra import required

        super().__init__(feature)
        self._tokenizer = required("tokenizers").Tokenizer.from_str(file.decode())

    def collate(self, rows: Rows) -> dict[str, Tensor]:
        # `encode_batch` would start a pool of threads on the cores that compute.
        encoded = [self._tokenizer.encode(text) for text in rows[self.feature.stored].to_pylist()]
        longest = max(1, *map(len, encoded))
        padding = self._tokenizer.padding
        for text in encoded:
            text.pad(longest, direction=padding["direction"], pad_id=padding["pad_id"])
        return {
            "input_ids": torch.tensor([text.ids for text in encoded]),
            "attention_mask": torch.tensor([text.attention_mask for text in encoded]),
        }


class Images(FeatureEncoder):
    """Images as a model of images alone would get them."""

    def __init__(self, feature: Feature, encoder: ImageEncoder) -> None:
        super().__init__(feature)
        self._encoder = encoder

    def collate(self, rows: Rows) -> Any:
        return self.join([self._encoder.load_row(image) for image in rows[self.feature.stored]])

    def loader(self, samples: int, *, training: bool) -> Load:
        load = self._encoder.loader(samples, training=training)
        return lambda planned, rows: load(planned, {"image": rows[self.feature.stored]})

    def finish(self, loaded: Any, *, training: bool) -> Tensor:
        return self._encoder.finish(self._encoder.stage(loaded), training=training)

    def load_cells(self, row: Mapping[str, Any]) -> Any:
        image = read_cell(row[self.feature.stored])
        if isinstance(image, Unreadable):
            raise UnusableRowError(image.reason)
        return self._encoder.load_row(image)

    def join(self, loaded: Sequence[Any]) -> Any:
        return self._encoder.join_rows(loaded)

    def made_up(self) -> Any:
        return self._encoder.made_up_rows()[0]
