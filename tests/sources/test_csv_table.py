"""A table gives the same values however it was saved, or an error that names the cause."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.csv_table import read_csv
from sparkdl_sync.storage import locate

HEADER = "city,income,age,status\n"
BODY = "Zürich,1234.5,34,good\nOslo,,29,bad\nBern,-12.75,43,good\n"
TABLE = {
    "city": ["Zürich", "Oslo", "Bern"],
    "income": [1234.5, None, -12.75],
    "age": [34, 29, 43],
    "status": ["good", "bad", "good"],
}
SAME_TABLE = {
    "plain": HEADER + BODY,
    "Windows-1252": (HEADER + BODY).replace("\n", "\r\n").encode("cp1252"),
    "UTF-16 with tabs": (HEADER + BODY).replace(",", "\t").encode("utf-16"),
    "a byte-order mark": "\ufeff" + HEADER + BODY,
    "old Mac lines": (HEADER + BODY).replace("\n", "\r"),
    "separate accents": HEADER + BODY.replace("ü", "u\u0308"),
    "spaces": (HEADER + BODY).replace(",", " , "),
    "German": (HEADER + BODY).replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands": HEADER + BODY.replace("1234.5", '"1,234.5"'),
    "brackets": HEADER + BODY.replace("-12.75", "(12.75)"),
    "a word for missing": HEADER + BODY.replace(",,", ",N/A,"),
    "a title": "status,,,\n,,,\nExported,2024-01-01,,\n" + HEADER + BODY,
    "units": HEADER + ",EUR,years,\n" + BODY,
    "totals": HEADER + BODY + "Total,1221.75,106,\n",
    "empty cells and rows": (HEADER + BODY).replace("\n", ",\n") + ",,,,\n\n",
}


def read(content, folder, column="status"):
    file = folder / "table.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_csv(locate(file), column).to_pydict()


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_gives_the_same_table(form, tmp_path):
    assert read(SAME_TABLE[form], tmp_path) == TABLE


@pytest.mark.parametrize(
    "dates", [("31/01/2024", "02/03/2024"), ("1/31/2024", "3/2/2024"), ("31 Jan 2024", "2 Mar 2024")]
)
def test_dates_are_read_in_the_one_order_that_fits_them_all(dates, tmp_path):
    table = read("day,status\n" + "".join(f"{date},good\n" for date in dates), tmp_path)
    assert table["day"] == ["2024-01-31 00:00:00", "2024-03-02 00:00:00"]


def test_codes_keep_their_zeros_and_long_ids_their_digits(tmp_path):
    table = read("zip,id,card,status\n01234,9007199254740993,12345678901234567890,NA\n", tmp_path)
    assert table == {"zip": ["01234"], "id": [9007199254740993], "card": ["12345678901234567890"], "status": ["NA"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows below a header"),
        (HEADER, "no rows below a header"),
        (HEADER + BODY + "Rome,1", "Line 5 of .* has 2 cells, and the header has 4"),
        (HEADER + "Paris, Nord,1,2,good\n", "Line 2 of .* has 5 cells"),
        (HEADER + '"Rome,1,2,good\n' + BODY, "Is a quote left open"),
        ("a,A,status\n1,2,good\n", "two columns called A"),
        ("day,status\n01/02/2024,good\n", "01/02/2024 may have the day or the month first"),
    ],
    ids=range(7),
)
def test_a_broken_or_ambiguous_file_is_refused(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(content, tmp_path)


ROWS = st.lists(
    st.tuples(
        st.text(',;|"\t\n é猫', max_size=6).map(lambda text: f"a{text}z"),
        st.floats(allow_nan=False, allow_infinity=False),
        st.integers(-(10**17), 10**17),
    ),
    min_size=1,
    max_size=6,
)


@given(rows=ROWS, delimiter=st.sampled_from(",\t|"), quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_pythons_writer_saves_is_read_back(rows, delimiter, quoting, tmp_path_factory):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("note", "x", "n"), *rows])
    assert list(zip(*read(text.getvalue(), tmp_path_factory.getbasetemp(), "n").values(), strict=True)) == rows
