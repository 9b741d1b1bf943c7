"""The dataset that `fit` makes of a table of numbers."""

from collections import Counter

import pandas as pd
import pytest

from tests.support import manifest_of
from tests.tables import numbers_in, write_frame

XOR = [(a, b, a ^ b) for a in (0, 1) for b in (0, 1)]

pytestmark = pytest.mark.usefixtures("without_spark")


def test_the_columns_whose_integers_float32_would_merge_are_named(tmp_path, capsys):
    top = 2**24
    rows = [(top + k, top - k, [-top - k], [0.5, top + k], top + k + 0.5, k % 2) for k in range(40)]
    names = ["id", "exact", "tokens", "vector", "price"]
    write_frame(tmp_path, pd.DataFrame(rows, columns=[*names, "label"]), features=names)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert "whole numbers above 16,777,216 in id, tokens, vector. " in warning


def test_a_tenth_of_each_much_repeated_row_validates(tmp_path, capsys):
    frame = pd.DataFrame(XOR * 1000, columns=["a", "b", "label"])
    dataset = write_frame(tmp_path, frame, features=["a", "b"], val_data=None)
    assert Counter(numbers_in(dataset, "val")) == dict.fromkeys(XOR, 100)
    assert Counter(numbers_in(dataset, "train")) == dict.fromkeys(XOR, 900)
    assert set(numbers_in(dataset, "train")[:64]) == set(XOR), "the copies of a row lie together"
    assert "4 distinct rows in 4,000" in capsys.readouterr().err


def test_rows_with_few_copies_stay_in_one_split_beside_a_much_repeated_one(tmp_path):
    rows = [(x, "rare") for x in range(1, 301)] * 2 + [(0, "common")] * 10_010
    dataset = write_frame(tmp_path, pd.DataFrame(rows, columns=["x", "label"]), features=["x"], val_data=None)
    train, val = (Counter(x for x, _ in numbers_in(dataset, split)) for split in ("train", "val"))
    assert (train[0], val[0]) == (9009, 1001)
    assert train.keys() & val.keys() == {0}
    assert train + val == Counter(x for x, _ in rows)
    assert 15 <= len(val) - 1 <= 45
    assert manifest_of(dataset)["splits"]["val"]["class_rows"] == [1001, val.total() - 1001]
