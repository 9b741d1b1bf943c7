"""A table means the same however it was saved, in training and in scoring. None of this needs Spark."""

import datetime
import unicodedata

import numpy as np
import pandas as pd
import pytest

from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.driver import given_tables
from sparkdl_sync.sources import partitions
from sparkdl_sync.sources.survey import checked_against
from sparkdl_sync.sources.table import from_pandas
from sparkdl_sync.storage import locate
from tests import routes
from tests.routes import as_strings, csv_text, fingerprint_of, plainly, written
from tests.support import weights_of
from tests.tables import no_spark, write_frame

TEXTS = ("city", "smoker", "open")


def spelt(**by_column):
    return lambda name, value: by_column[name](value) if name in by_column else plainly(name, value)


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def serial(day):
    return str((day - datetime.date(1899, 12, 30)).days) if day.day % 3 else str(day)


def in_paris(moment):
    return f"{moment + datetime.timedelta(hours=2):%Y-%m-%dT%H:%M:%S}+02:00"


FORMS = {
    "tabs in UTF-16": lambda t: csv_text(as_strings(t), "\t").encode("utf-16"),
    "Windows-1252": lambda t: csv_text(as_strings(t), ";").encode("cp1252"),
    "German": lambda t: csv_text(
        as_strings(t, spelt(kg=german, income=german, visits=german, y=german, day="{:%d.%m.%Y}".format)), ";"
    ),
    "American": lambda t: csv_text(
        as_strings(
            t,
            spelt(
                income=lambda x: f"${x:,}" if x > 0 else f"(${-x:,})",
                visits="{:,}".format,
                day="{:%-m/%-d/%y}".format,
                seen="{:%m/%d/%Y %I:%M %p}".format,
            ),
        )
    ),
    "month names": lambda t: csv_text(as_strings(t, spelt(day="{:%d %b %Y}".format, seen=in_paris))),
    "serials": lambda t: csv_text(as_strings(t, spelt(day=serial))),
    "NA for null": lambda t: csv_text(as_strings(t), null="NA"),
    "capitals": lambda t: csv_text(as_strings(t, spelt(**dict.fromkeys(TEXTS, lambda x: str(x).upper())))),
    "spaces": lambda t: csv_text(as_strings(t, lambda name, x: f" {plainly(name, x)} ")),
    "separate accents": lambda t: unicodedata.normalize("NFD", csv_text(as_strings(t))),
    "floats for whole numbers": lambda t: csv_text(as_strings(t, spelt(visits="{}.0".format, shop_id="{}.0".format))),
    "a header in capitals": lambda t: csv_text({name.upper(): cells for name, cells in as_strings(t).items()}),
    "a title and empty rows": lambda t: "Patients\n\n" + csv_text(as_strings(t)) + "," * 13 + "\n\n",
    "other order": lambda t: csv_text(dict(reversed(as_strings(t.take(np.arange(len(t))[::-1])).items()))),
}


def dataset_of(data, folder):
    return write_frame(folder, data, "tabular", label="y", val_data=None)


def scored(run, file):
    table = given_tables.open_table(file, ["y"], no_spark, keep_notes=True)
    return run.transform(table.partitions.table.to_pandas())


@pytest.fixture(scope="module")
def table():
    return routes.made_table(0)


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    return routes.trained(routes.as_pandas(table), tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def expected(run, table):
    return run.transform(routes.as_pandas(table)).prediction.to_numpy()


@pytest.mark.parametrize("seed", range(5))
def test_every_route_gives_one_fingerprint_whatever_the_batches(seed, tmp_path, monkeypatch):
    table = routes.made_table(seed)
    typed = fingerprint_of(dataset_of(routes.as_pandas(table), tmp_path / "typed"))
    monkeypatch.setattr(partitions, "_ROWS_IN_A_BATCH", 17 + seed)
    others = routes.csv_files(table, tmp_path) | {"strings": pd.DataFrame(as_strings(table))}
    for name, data in others.items():
        assert fingerprint_of(dataset_of(data, tmp_path / f"of {name}")) == typed, name
    changed = routes.as_pandas(table).replace({"icd": {"250.0": "250.00"}})
    assert fingerprint_of(dataset_of(changed, tmp_path / "changed")) != typed


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_trains_the_clean_tables_model_and_scores_with_it(form, table, run, expected, tmp_path):
    file = written(tmp_path / "table.csv", FORMS[form](table))
    again = routes.trained(file, tmp_path / "run")
    assert weights_of(again) == weights_of(run)
    in_order = scored(again, file).rename(columns=str.lower).sort_values("id")
    np.testing.assert_allclose(in_order.prediction, expected, rtol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_is_scored_as_the_clean_table_or_the_row_says_why_not(form, table, run, expected, tmp_path):
    rows = scored(run, written(tmp_path / "table.csv", FORMS[form](table))).rename(columns=str.lower).sort_values("id")
    is_refused = rows.error.notna().to_numpy()
    assert is_refused.any() == (form in ("German", "American"))
    assert rows.error.dropna().str.contains("which may (?:be|have)").all()
    np.testing.assert_allclose(rows.prediction[~is_refused], expected[~is_refused], rtol=1e-6)


@pytest.mark.parametrize(("trained_on", "given"), [("German", "American"), ("American", "German")])
def test_a_file_that_contradicts_the_models_rule_has_no_cell_misread(trained_on, given, table, expected, tmp_path):
    run = routes.trained(written(tmp_path / "train.csv", FORMS[trained_on](table)), tmp_path / "run")
    rows = scored(run, written(tmp_path / "new.csv", FORMS[given](table))).sort_values("id")
    is_scored = rows.error.isna().to_numpy()
    assert is_scored.any()
    np.testing.assert_allclose(rows.prediction[is_scored], expected[is_scored], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("id,y\n  7,a\n8,  b\n", [["  7", "8"], ["a", "  b"]]),
        ('id, y\n7, "a, b"\n8, c\n', [["7", "8"], ["a, b", "c"]]),
        ('id,y\n7, "a, b"\n8, c\n', [["7", "8"], ["a, b", " c"]]),
        ('id,y\n7,"She said, ""yes"""\n8,  c\n', [["7", "8"], ['She said, "yes"', "  c"]]),
        ('"id, old",y\n7,a\n8,  c\n', [["7", "8"], ["a", "  c"]]),
        ("id,y\n" + "7,a\n" * 300 + '8, "b"\n', [["7"] * 300 + ["8"], ["a"] * 300 + ["b"]]),
    ],
    ids=["indented", "a spaced header", "a spaced quote", "dialogue", "a comma in a title", "a late spaced quote"],
)
def test_spaces_before_an_unquoted_cell_are_kept_unless_the_header_has_them(text, cells, tmp_path):
    table = given_tables.open_table(written(tmp_path / "table.csv", text), ["y"], no_spark, keep_notes=True)
    assert list(table.partitions.table.to_pydict().values()) == cells


def test_a_row_scores_as_it_does_alone_and_keeps_its_cells(table, run, expected):
    strings = pd.DataFrame(as_strings(table))
    for number in range(25):
        row = strings.iloc[[number]]
        alone = run.transform(row)
        assert alone.prediction.item() == pytest.approx(expected[number], rel=1e-6)
        pd.testing.assert_frame_equal(alone[row.columns], row)


def test_an_unreadable_value_gives_its_row_an_error_and_the_others_are_counted(table, run, capsys):
    rows = pd.DataFrame(as_strings(table.drop_null().slice(0, 5)))
    rows.loc[0, "kg"] = "abc"
    rows.loc[1, "day"] = "next week"
    rows.loc[2, ["kg", "city"]] = ["n/a", "Oslo"]
    rows.loc[3, ["zip", "city"]] = [None, "Rome"]
    result = run.transform(rows)
    assert result.error.tolist()[:2] == [
        "kg holds 'abc', which is not a number",
        "day holds 'next week', which is not a date",
    ]
    assert result.prediction.isna().tolist() == [True, True, False, False, False]
    said = capsys.readouterr().err.splitlines()
    assert said == ["Values that are missing: 1 in kg, 1 in zip.", "Values that are unseen: 2 in city."]


def test_codes_that_pandas_took_for_numbers_are_not_scored_as_unseen(table, run):
    rows = routes.as_pandas(table.drop_null().slice(0, 3))
    assert run.transform(rows.assign(zip=rows.zip.astype(int))).error.str.contains("zip .* has lost any zeros").all()
    assert run.transform(rows.assign(shop_id=float(routes.BIG))).error.str.contains("lost its last digits").all()


@pytest.fixture(scope="module")
def loans():
    numbers = np.arange(300)
    return pd.DataFrame(
        {
            "zip": [f"{n % 3 * 6000 + 1234:05d}" for n in numbers],
            "rate": [f"{n % 40 / 2 + 3}%" for n in numbers],
            "price": numbers * 37 % 5000,
            "owner": np.where(numbers % 5 < 2, "yes", "no"),
            "day": [f"2023-07-{n % 28 + 1:02d}" for n in numbers],
            "y": numbers % 3 + numbers % 5 / 7,
        }
    )


@pytest.fixture(scope="module")
def run_on_loans(loans, tmp_path_factory):
    return routes.trained(loans, tmp_path_factory.mktemp("loans"))


@pytest.mark.parametrize(
    ("column", "respelt"),
    [
        ("zip", lambda code: code.lstrip("0")),
        ("owner", lambda answer: answer == "yes"),
        ("owner", lambda answer: int(answer == "yes")),
        ("rate", lambda rate: float(rate[:-1]) / 100),
    ],
)
def test_a_spelling_that_can_mean_only_one_value_scores_as_that(column, respelt, loans, run_on_loans):
    rows = run_on_loans.transform(loans.assign(**{column: loans[column].map(respelt)}))
    np.testing.assert_allclose(rows.prediction, run_on_loans.transform(loans).prediction, rtol=1e-6)


@pytest.mark.parametrize(
    ("column", "cell", "reason"),
    [
        ("rate", "12.5", "lacks the %"),
        ("rate", 12.5, "lacks the %"),
        ("price", "1.098", "may be 1.098 or 1098"),
        ("day", "23-07-21", "may have the year first or last"),
    ],
)
def test_a_spelling_that_may_mean_another_value_is_an_error(column, cell, reason, loans, run_on_loans):
    assert reason in run_on_loans.transform(loans[:1].assign(**{column: cell})).error[0]


def test_a_packed_column_keeps_the_rule_of_numbers_that_come_beside_texts(loans, tmp_path):
    schema = read_manifest(locate(write_frame(tmp_path, loans, features=["rate", "price"], label="y"))).schema
    table = from_pandas(loans[:1].assign(rate=12.5, price="37"))
    checked = checked_against(schema, table)
    assert "lacks the %" in checked.read(table.cells(checked))[1][0]
