"""Finds the id whose rows must stay in one split: one within which the label never changes, as within a customer.

A model can learn such an id by heart, or know it again by the features, and would then seem better than it is.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns.hashing import Hashes
from sparkdl_sync.dataset.holdout import Groups
from sparkdl_sync.schedule import shards
from sparkdl_sync.sources.other_columns import NO_KEY, is_named_like_an_id, words_of

_GROUPS_KEPT = 1024
_TOTALS = {"rows": "sum", "least_label": "min", "most_label": "max", "least_input": "min", "most_input": "max"}
# If the label had nothing to do with a column, it must be due to change within so many of its values.
_LEAST_EXPECTED = 8
# This part of those changes may be there all the same, since labels have mistakes.
_TOLERATED = 0.1
# The rows cannot tell an id from a category that decides the label and comes again in new data. An id has more values:
# in all, by whether it is a feature and is named like an id; and for each class, by whether it is named so.
_LEAST_VALUES = {(False, True): 10, (False, False): 21, (True, True): 21, (True, False): 61}
_LEAST_FOR_A_CLASS = {True: 2, False: 10}
_CATEGORY_WORDS = frozenset("category code postcode sku type zip zipcode".split())


@dataclass(frozen=True)
class Sample:
    """The values of a column that have the least keys, each with what all of its rows show. Its size is bounded."""

    groups: pa.Table
    rows: int  # of the whole column, with those that have no value

    @classmethod
    def of(cls, keys: Hashes, labels: Hashes, inputs: Hashes, earlier: Sample | None = None) -> Sample:
        """Add rows, by the hashes of their value, their label and all their features."""
        wanted = keys != NO_KEY
        if earlier and not earlier.is_whole:
            wanted &= keys <= earlier["key"][-1]
        labels = labels[wanted]
        inputs = inputs[wanted]
        columns = [keys[wanted], np.ones(len(labels), np.int64), labels, labels, inputs, inputs]
        added = cls(pa.table(columns, names=["key", *_TOTALS]), len(keys))
        return cls.merged([added, earlier] if earlier else [added])

    @classmethod
    def merged(cls, samples: Sequence[Sample]) -> Sample:
        rows = pa.concat_tables([sample.groups for sample in samples])
        groups = rows.group_by("key", use_threads=False).aggregate(list(_TOTALS.items()))
        groups = groups.select(["key", *map("_".join, _TOTALS.items())]).rename_columns(rows.column_names)
        least = np.argsort(groups["key"].to_numpy())[:_GROUPS_KEPT]
        return cls(groups.take(least), sum(sample.rows for sample in samples))

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self.groups[name].to_numpy())

    @property
    def is_whole(self) -> bool:
        return len(self.groups) < _GROUPS_KEPT

    @property
    def distinct(self) -> float:
        """The number of the column's values: exact up to a thousand, and then within a few percent."""
        return len(self.groups) if self.is_whole else (_GROUPS_KEPT - 1) * 2**64 / int(self["key"][-1])

    @property
    def tied_rows(self) -> float:
        """About how many rows have the value of an earlier one."""
        return (float(self["rows"].mean()) - 1) * self.distinct

    @property
    def share_with_one_label(self) -> float:
        """About what part of all the rows have a value within which the label stays the same."""
        has_one_label = self["least_label"] == self["most_label"]
        return float((self["rows"] * has_one_label).mean()) * self.distinct / self.rows

    def fixes_the_label(self) -> bool:
        """Tell whether the label stays the same within a value, where by chance it would often change."""
        is_mixed = self["least_label"] != self["most_label"]
        if is_mixed.all():
            return False
        # A rare label is nearly constant within anything.
        labels = Counter(self["least_label"][~is_mixed].tolist())
        commonest = max(labels.values()) / labels.total()
        # A value whose rows are all copies of one shows nothing.
        is_evidence = is_mixed | (self["least_input"] != self["most_input"])
        expected = (1 - commonest ** (self["rows"][is_evidence] - 1)).sum()
        return bool(expected >= _LEAST_EXPECTED and is_mixed.sum() <= _TOLERATED * expected)


def find_id(samples: Mapping[str, Sample], features: Collection[str], classes: float) -> str | None:
    """Give the id that ties the most rows together, if any column is one. A regression has one class."""

    def is_id(name: str) -> bool:
        is_named = is_named_like_an_id(name)
        if name in features and not is_named and not _CATEGORY_WORDS.isdisjoint(words_of(name)):
            return False
        least = max(_LEAST_VALUES[name in features, is_named], _LEAST_FOR_A_CLASS[is_named] * classes)
        sample = samples[name]
        if sample.distinct < least or not sample.fixes_the_label():
            return False
        # An amount that is mostly 0 or missing may decide the label where it is not, and its values come again.
        return is_named or name not in features or sample.share_with_one_label >= 0.5

    ids = sorted(filter(is_id, samples), key=lambda name: (not is_named_like_an_id(name), name.casefold()))
    most = max((samples[name].tied_rows for name in ids), default=0)
    # The counts are estimates, so those that are close count as equal.
    return next((name for name in ids if samples[name].tied_rows >= 0.9 * most), None)


def announcement(column: str, otherwise: str) -> str:
    """Say what is done about an id. `otherwise` is what a user gives to split in another way."""
    return (
        f"Rows with the same {column} have the same label, so they stay in one split, and the metrics are those for "
        f"an unseen {column}. To split otherwise, give {otherwise}."
    )


def held_out(keys: Hashes, labels: Iterable[object], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Hold out a fraction of each class's groups. Rows with the same key are a group."""
    distinct, group_of = np.unique(keys, return_inverse=True)
    classes = _classes_of_groups(group_of, np.array(list(map(str, labels)), object), len(distinct))
    return np.array(shards.held_out(list(map(str, distinct.tolist())), classes, fraction, seed), bool)[group_of]


def _classes_of_groups(group_of: NDArray[np.intp], labels: NDArray[np.object_], groups: int) -> list[str]:
    """Give each group's label. Several labels are a class of their own, so that none loses its last training row."""
    classes = np.empty(groups, object)
    classes[group_of] = labels
    further_labels = defaultdict(set)
    for row in np.flatnonzero(classes[group_of] != labels):
        further_labels[group_of[row]].add(labels[row])
    for group, further in further_labels.items():
        classes[group] = "\0".join(sorted({classes[group], *further}))
    return list(classes)


def rule_for(sample: Sample, fraction: float, seed: int, *, by_class: bool) -> Groups:
    """Decide which groups are held out."""
    if not sample.is_whole:
        return Groups(fraction=fraction, seed=seed)
    # A stand-in such as "guest" may have more rows than are to be held out in all.
    may_validate = sample["rows"] <= 2 * fraction * sample["rows"].sum()
    keys = sample["key"][may_validate]
    labels = sample["least_label"][may_validate] if by_class else np.zeros(len(keys))
    chosen = keys[held_out(keys, labels, fraction, seed)]
    return Groups(fraction=fraction, seed=seed, counted=tuple(sample["key"].tolist()), held_out=tuple(chosen.tolist()))
