"""What a whole column is taken to mean."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.sources import partitions
from sparkdl_sync.storage import locate
from tests.support import stored_rows
from tests.tables import write_frame

ROWS = 600
X = np.random.default_rng(0).normal(size=ROWS)


def cycled(values):
    return [values[n % len(values)] for n in range(ROWS)]


def schema_for(folder, label=None, settings=(), **columns):
    table = pd.DataFrame({"x": X, "label": X if label is None else label} | columns)
    return read_manifest(locate(write_frame(folder, table, "tabular", settings))).schema


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("stock", cycled([f"{20000 + n}{'A' * (n % 20 == 0)}" for n in range(100)]), "category"),
        ("zip", cycled([f"{n:05}" for n in range(990, 1090)]), "category"),
        ("shop_id", cycled(range(100)), "category"),
        ("doors", cycled(["2", "4"] * 10 + ["more"]), "category"),
        ("price", cycled([f"${n}.45" for n in range(100)]), "number"),
        ("share", cycled([f"{n}.5%" for n in range(100)]), "number"),
        ("age", cycled([*map(str, range(99)), "unknown"]), "number"),
        ("day", range(ROWS), "number"),
        ("row", range(ROWS), None),
        ("uuid", [f"a{n:x}-f" for n in range(ROWS)], None),
        ("note", [f"note {n}" for n in range(ROWS)], None),
        ("born", cycled(["28/07/1984", "01/02/1990", "30000"]), "time"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tabular_reads_a_column_by_all_of_its_values(name, values, kind, tmp_path):
    kinds = {feature.name: feature.kind for feature in schema_for(tmp_path, **{name: values}).features}
    assert kinds.get(name) == kind


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["yes", "yes", "Yes", " no", "NO", "NO", "NA", ""], ("NO", "yes")),
        (["aB3x", "Ab3X", "ab3X"], ("Ab3X", "aB3x", "ab3X")),
        (list("abcdefghijklmnABC"), tuple("ABCabcdefghijklmn")),
        (["none", "1", "2"], ("1", "2", "none")),
        ([10.0, 9.0, None], ("9", "10")),
        ([f"{n:03}" for n in range(30)], tuple(f"{n:03}" for n in range(30))),
    ],
    ids=range(6),
)
def test_spellings_are_one_class_unless_they_are_codes(values, classes, tmp_path):
    assert schema_for(tmp_path, cycled(values)).classes == classes


def test_a_label_of_codes_is_no_regression(tmp_path):
    assert (
        len(schema_for(tmp_path, settings={"data.label_column": "product_id"}, product_id=cycled(range(50))).classes)
        == 50
    )
    assert schema_for(tmp_path, cycled(range(50))).classes == ()
    codes = cycled(range(1001, 4000, 101))
    with pytest.raises(sds.UsageError, match=r"30 whole values from 1001 to 3930.*data\.task=classification"):
        schema_for(tmp_path, codes)
    assert len(schema_for(tmp_path, codes, {"data.task": "classification"}).classes) == 30


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [f"name {n}" for n in range(ROWS)]}, "label is different in nearly every row"),
        ({"label": [*map(str, X[1:]), "twelve"]}, "holds 'twelve', which is no number"),
        ({"a": X, "A": X}, "two columns called a and A"),
        ({"day": cycled(["01/02/2024", "03/04/2024"])}, "'01/02/2024', which may have the day or the month first"),
        (
            {"day": cycled(["13/02/2024", "14/02/2024", "02/13/2024"])},
            "'02/13/2024', which does not have the day first",
        ),
    ],
    ids=range(5),
)
def test_a_table_with_no_one_meaning_is_refused_by_name(columns, message, tmp_path):
    with pytest.raises(sds.UsageError, match=message):
        schema_for(tmp_path, **columns)


def test_a_boolean_label_predicts_booleans_and_a_feature_may_be_called_error(tmp_path):
    table = pd.DataFrame({"error": X, "label": X > 0})
    run = sds.fit("tabular", data=table, run=tmp_path, epochs=8, lr=0.01)
    scored = run.transform(table)
    assert list(scored) == ["error", "label", "prediction", "probability", "model_error"]
    assert scored.prediction.dtype == bool
    assert (scored.prediction == table.label).mean() > 0.9
    with pytest.raises(sds.UsageError, match="already has a column Prediction"):
        run.transform(table.assign(Prediction=1))


def test_one_fraction_in_the_whole_column_keeps_it_from_being_cut(tmp_path):
    table = pd.DataFrame({"id": [*cycled([0.0, 1.0, 2.0])[1:], 1.5], "label": cycled([0, 1])})
    model = nn.Sequential(nn.Embedding(3, 2), nn.Flatten())
    with pytest.raises(sds.UsageError, match="features have fractions"):
        sds.fit(model, data=table, features=["id"], run=tmp_path / "cut")
    run = sds.fit(model, data=table[:-1], features=["id"], run=tmp_path / "whole", epochs=1)
    assert run.transform(table[-2:]).error.tolist() == [None, "a feature is not a whole number"]


class Mean(nn.Module):
    """It takes the padding for values."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(1, 1)

    def forward(self, steps):
        return self.out(steps.mean(1, keepdim=True))


def test_a_row_beside_a_longer_one_scores_as_it_does_alone(tmp_path):
    table = pd.DataFrame({"steps": [[1.0 + n] * (1 + n % 7) for n in range(60)], "label": X[:60]})
    run = sds.fit(Mean, data=table, features={"steps": "steps"}, run=tmp_path, epochs=1, lr=1e-6, allow="padding")
    alone = [run.model(torch.tensor([steps])).item() for steps in table.steps]
    assert run.transform(table).prediction.tolist() == pytest.approx(alone)


@settings(max_examples=25)
@given(copies=st.lists(st.integers(1, 40), min_size=1, max_size=8), batch=st.integers(1, 30))
def test_much_repeated_rows_are_spread_alike_whatever_the_batches(copies, batch, tmp_path_factory):
    values = [*range(100, 220), *(value for value, count in enumerate(copies) for _ in range(count))]
    table = pd.DataFrame({"x": values, "label": 0.5})
    splits = []
    for rows_in_a_batch in (batch, 10**6):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(partitions, "_ROWS_IN_A_BATCH", rows_in_a_batch)
            dataset = write_frame(tmp_path_factory.mktemp("copy"), table, features={"x": "x"}, val_data=None)
        splits.append([[row["x"] for row in stored_rows(dataset, split)] for split in ("train", "val")])
    assert splits[0] == splits[1]
    train, val = splits[0]
    assert sorted(train + val) == sorted(values)
    for value, count in enumerate(copies):
        assert val.count(value) in (0, count)


def test_too_many_different_words_among_numbers_are_refused(tmp_path):
    sizes = [f"about {'x' * n}" for n in range(1, 60)] + [f"some {'x' * n}" for n in range(1, 60)]
    table = pd.DataFrame({"size": [*sizes, *map(str, np.arange(3000) / 7)]}).assign(label=lambda t: t.index / 7)
    with pytest.raises(sds.UsageError, match="size has over 100 different values that are neither numbers nor dates"):
        write_frame(tmp_path, table, "tabular")
