"""A CSV table gives the same cells however it was saved or cut, or an error that names the line."""

import csv
import gzip
import io
import pickle
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources import csv_notes, csv_reader
from sparkdl_sync.sources.csv_reader import is_csv, open_csv
from sparkdl_sync.storage import locate

HEADER = "city,income,age,status\n"
BODY = "Zürich,1234.5,34,good\nOslo,,29,bad\nBern,-12.75,43,good\n"
TABLE = {
    "city": ["Zürich", "Oslo", "Bern"],
    "income": ["1234.5", None, "-12.75"],
    "age": ["34", "29", "43"],
    "status": ["good", "bad", "good"],
}
SAME_TABLE = {
    "plain": HEADER + BODY,
    "no last line end": HEADER + BODY.rstrip(),
    "Windows-1252": (HEADER + BODY).replace("\n", "\r\n").encode("cp1252"),
    "UTF-16 with tabs": (HEADER + BODY).replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": (HEADER + BODY).replace("\n", "\r\n").encode("utf-16-le"),
    "a byte-order mark": '\ufeff"city"' + HEADER[4:] + BODY,
    "old Mac lines": (HEADER + BODY).replace("\n", "\r"),
    "spaces": (HEADER + BODY).replace(",", ", "),
    "bars": (HEADER + BODY).replace(",", "|"),
    "Excel's sep": "sep=;\n" + (HEADER + BODY).replace(",", ";"),
    "a title": "status,,,\n,,,\nExported,2024-01-01,,\n" + HEADER + BODY,
    "units": HEADER + ",EUR,years,\n" + BODY,
    "one unit": HEADER + ",EUR,,\n" + BODY,
    "totals": HEADER + BODY + "Total,1221.75,106,\n\n",
    "empty cells and rows": (HEADER + BODY).replace("\n", ",\n") + ",,,,\n\n",
}
SIZES = pytest.mark.parametrize("piece_bytes", [1, 17, 2**20])


def pickled_map(function, items):
    return [pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(item))) for item in items]


def opened(folder, *contents, known=("Status",), piece_bytes=2**20, keep_notes=False, suffix=".csv"):
    files = [folder / f"part-{number}{suffix}" for number in range(len(contents))]
    for file, content in zip(files, contents, strict=True):
        raw = content if isinstance(content, bytes) else content.encode()
        file.write_bytes(gzip.compress(raw) if suffix.endswith(".gz") else raw)
    with mock.patch.object(csv_reader, "PIECE_BYTES", piece_bytes):
        return open_csv(list(map(locate, files)), known, pickled_map, keep_notes=keep_notes)


def read(folder, *contents, **options):
    table = opened(folder, *contents, **options)
    batches = [batch for piece in table.pieces for batch in pickle.loads(pickle.dumps(piece))()]
    return pa.Table.from_batches(batches, table.schema).to_pydict()


def test_a_table_is_known_by_its_name():
    assert list(map(is_csv, ["a.csv", "A.TSV.gz", "a.gz", "a.csv.crc"])) == [True, True, False, False]


@SIZES
@pytest.mark.parametrize("suffix", [".csv", ".csv.gz"])
@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_gives_the_same_table(form, suffix, piece_bytes, tmp_path):
    assert read(tmp_path, SAME_TABLE[form], suffix=suffix, piece_bytes=piece_bytes) == TABLE


def test_cells_stay_as_they_are_and_titles_are_tidied(tmp_path):
    table = read(tmp_path, 'zip ,e\u0301,status\n01234,u\u0308 ,NA\n12E3," a\r\nb",5" nail\n')
    assert table == {"zip": ["01234", "12E3"], "é": ["u\u0308 ", " a\r\nb"], "status": ["NA", '5" nail']}


def test_semicolons_hint_at_a_decimal_comma(tmp_path):
    assert [opened(tmp_path, f"a{mark}status\n1{mark}b\n").decimal_mark for mark in ";,\t"] == [",", ".", "."]


@SIZES
def test_the_last_line_decides_the_encoding_and_keeps_an_untitled_column(piece_bytes, tmp_path):
    table = read(tmp_path, "status,,\nÃ©,,\nb,,\né,,x\n".encode("cp1252"), piece_bytes=piece_bytes)
    assert table == {"status": ["Ã©", "b", "é"], "_c2": [None, None, "x"]}


@SIZES
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows below a header"),
        (HEADER, "no rows below a header"),
        (HEADER + BODY + "Rome,1", "Line 5 of .* has 2 cells, and the header has 4"),
        (HEADER + '"a\r\n\r\nb",1,2,good\r\n\rRome,1', "Line 6 of .* has 2 cells"),
        (HEADER + "Paris, Nord,1,2,good\n", "Line 2 of .* has 5 cells"),
        (HEADER + BODY + '"Rome,1,2,good\n' + BODY, "Line 5 of .* Is a quote left open"),
        ('"' + HEADER + BODY, "Line 1 of .* Is a quote left open"),
        ("a,A,status\n1,2,good\n", "two columns called A"),
        ('text\tstatus\na\tgood\n"b\tbad\nc\tgood\nd"\tbad\n', "quote on line 3 of .* joins 3 lines"),
        (HEADER.encode() + b"\x81,1,2,good\n", "not text in UTF-8"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_refused(content, message, piece_bytes, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content, piece_bytes=piece_bytes)


def test_a_gzip_file_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress((HEADER + BODY).encode())[:-12])
    with pytest.raises(UsageError, match="not a whole gzip file"):
        open_csv([locate(tmp_path / "a.csv.gz")], [], pickled_map, keep_notes=True)


def test_prose_over_two_lines_is_one_cell(tmp_path):
    assert read(tmp_path, 'text,status\n"Hello, Ann\nbye",good\n')["text"] == ["Hello, Ann\nbye"]


def test_parts_are_matched_by_name(tmp_path):
    table = read(tmp_path, "", "a,status\n1,good\n", "a,status\n", "STATUS;A;\nbad;2;\n")
    assert table == {"a": ["1", "2"], "status": ["good", "bad"]}
    with pytest.raises(UsageError, match=r"part-1.csv has columns that .*part-0.csv lacks: b\."):
        read(tmp_path, "a,status\n1,good\n", "a,b,status\n1,2,good\n")


@SIZES
def test_each_part_may_have_its_own_units_and_totals(piece_bytes, tmp_path):
    part = HEADER + ",EUR,years,\n" + BODY + "Total,1221.75,106,\n"
    assert read(tmp_path, part, part, piece_bytes=piece_bytes)["city"] == TABLE["city"] * 2


def test_what_is_passed_over_is_said_with_its_line(tmp_path):
    with mock.patch.object(csv_notes, "say") as say:
        read(tmp_path, HEADER + ",EUR,years,\n" + BODY + "Sum:,,106,\n")
    assert [call.args[0] for call in say.call_args_list] == [
        "Passed over the row of units on line 2 of part-0.csv.",
        "Passed over the row of totals on line 6 of part-0.csv.",
    ]


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "Rome,unknown,30,good\n" + BODY,
        HEADER + "Rome,NA,NA,good\n" + BODY,
        "text,age,status\na,secret,good\nb,1,bad\nc,2,bad\nd,3,good\n",
        HEADER + BODY + "Total,12,30,good\n",
        "text,status\na,0\nb,1\nc,0\nTotal,1\n",
        "text,status\na,good\nb,bad\nc,bad\nTotal,good\n",
    ],
    ids=range(6),
)
def test_an_ordinary_first_or_last_row_is_trained_on(content, tmp_path):
    assert len(read(tmp_path, content)["status"]) == 4


@SIZES
def test_scoring_keeps_every_row(piece_bytes, tmp_path):
    options = {"keep_notes": True, "piece_bytes": piece_bytes}
    table = read(tmp_path, HEADER + ",EUR,years,\n" + BODY + ",,,\nTotal,1221.75,106,\n", **options)
    assert table["age"] == ["years", "34", "29", "43", "106"]
    table = read(tmp_path, 'status\nyes, sir; no\n\n\nTotal\n""\n\n\n', **options)
    assert table == {"status": ["yes, sir; no", None, None, "Total", None]}


def test_a_large_file_is_read_in_several_pieces_of_bounded_batches(tmp_path):
    table = opened(tmp_path, "a,status\n" + '"x\ny",good\n' * 50_000, piece_bytes=200_000)
    sizes = [[batch.num_rows for batch in piece()] for piece in table.pieces]
    assert len(sizes) == 3
    assert sum(map(sum, sizes)) == 50_000
    assert max(map(max, sizes)) == 16_384


# A cell's first line holds no delimiter, so the lines of a row never each look like a whole one.
CELLS = (
    st.just("") | st.text(',;|"\t\r\n é猫', max_size=5).map(lambda text: f"a\nb\n{text}") | st.text('"é猫', max_size=3)
)
ROWS = st.lists(st.tuples(CELLS, CELLS, st.integers().map(str)), min_size=1, max_size=8)


@given(
    rows=ROWS,
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    piece_bytes=st.integers(1, 60),
    cut=st.integers(0, 8),
)
def test_what_pythons_writer_saves_is_read_back(rows, delimiter, quoting, piece_bytes, cut, tmp_path_factory):
    def saved(some):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("x", "y", "n"), *some])
        return text.getvalue()

    folder = tmp_path_factory.getbasetemp()
    expected = {name: [row[place] or None for row in rows] for place, name in enumerate("xyn")}
    options = {"known": ["n"], "piece_bytes": piece_bytes, "keep_notes": True}
    assert read(folder, saved(rows), **options) == expected
    assert read(folder, saved(rows), suffix=".csv.gz", **options) == expected
    assert read(folder, saved(rows[:cut]), saved(rows[cut:]), **options) == expected


@given(rows=st.lists(st.tuples(*[st.text('a ,;"', max_size=6)] * 2), min_size=1), delimiter=st.sampled_from(",;\t"))
def test_no_cell_changes_the_spaces_of_another(rows, delimiter, tmp_path_factory):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("x", "n", "y"), *((x, "1", y) for x, y in rows)])
    table = read(tmp_path_factory.getbasetemp(), text.getvalue(), known=["n"], keep_notes=True)
    assert list(zip(table["x"], table["y"], strict=True)) == [(x or None, y or None) for x, y in rows]


@given(body=st.text('a,,""\n\n\r ', max_size=30), piece_bytes=st.integers(1, 12), header=st.sampled_from(["x,n", "n"]))
def test_any_text_gives_one_result_wherever_it_is_cut(body, piece_bytes, header, tmp_path_factory):
    def outcome(size):
        try:
            folder = tmp_path_factory.getbasetemp()
            return read(folder, f"{header}\n{body}", known=["n"], piece_bytes=size, keep_notes=True)
        except UsageError as error:
            return str(error)

    assert outcome(piece_bytes) == outcome(2**20)
