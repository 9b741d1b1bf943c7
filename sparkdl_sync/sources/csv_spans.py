"""Finds the encodings of CSV files, and cuts large ones between rows. Tasks read the bytes; the driver adds up."""

from __future__ import annotations

import codecs
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.csv_header import Header
from sparkdl_sync.sources.csv_text import Span, is_gzip, split_lines, split_rows
from sparkdl_sync.storage import Location
from sparkdl_sync.text import can_decode, choose_encoding, possible_encodings

Map = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


class Scan(NamedTuple):
    """What a span of whole lines holds."""

    span: Span
    encodings: list[str]  # those in which it is valid
    lines: int = 0
    has_quote: bool = False
    has_nul: bool = False


class ScannedFile(NamedTuple):
    """A file's encoding, and its spans in order."""

    file: Location
    encoding: str
    scans: list[Scan]


class _Quotes(NamedTuple):
    """Where a span's first row starts, and how the span ends, for one state at its start."""

    first_row: tuple[int, int] | None  # the bytes and the lines before it
    ends_in_quotes: bool


def scan_files(files: Sequence[Location], span_bytes: int, map_: Map) -> list[ScannedFile]:
    """Read the files once, in spans of about `span_bytes`."""
    starts = map_(_first_bytes_and_size, files)
    jobs = []
    for number, (file, (start, size)) in enumerate(zip(files, starts, strict=True)):
        encodings = possible_encodings(start)
        if is_gzip(file) or "utf_16" in encodings or size <= span_bytes:
            spans = [Span(file)]
        else:
            spans = [Span(file, offset, min(offset + span_bytes, size)) for offset in range(0, size, span_bytes)]
        jobs += [(number, span, encodings, size) for span in spans]
    scans = defaultdict(list)
    for (number, *_), scan in zip(jobs, map_(_scan, [job[1:] for job in jobs]), strict=True):
        scans[number].append(scan)
    return [_scanned_file(file, starts[number][0], scans[number]) for number, file in enumerate(files)]


def cut_between_rows(scanned: ScannedFile, header: Header, map_: Map) -> list[Span]:
    """Give spans that cover the file and each start with a row."""
    scans = scanned.scans
    if len(scans) == 1:
        return [Span(scanned.file)]
    quoted = [scan.span for scan in scans if scan.has_quote]
    followed = dict(zip(quoted, map_(partial(_follow_quotes, header), quoted), strict=True)) if quoted else {}
    without_quotes = (_Quotes((0, 0), False), _Quotes(None, True))
    starts = []
    line = 1
    in_quotes = False
    for scan in scans:
        if_outside, if_inside = followed.get(scan.span, without_quotes)
        first_row, in_quotes = if_inside if in_quotes else if_outside
        if first_row is not None:
            starts.append((scan.span.start + first_row[0], line + first_row[1]))
        line += scan.lines
    stops = [*(start for start, _ in starts[1:]), scans[-1].span.stop]
    spans = [Span(scanned.file, start, stop, line) for (start, line), stop in zip(starts, stops, strict=True)]
    return [span for span in spans if span.start != span.stop]


def _first_bytes_and_size(file: Location) -> tuple[bytes, int]:
    info = file.info()
    if info is None or info.is_dir:
        raise UsageError(f"There is no file {file}.{file.suggestion()}")
    return next(Span(file).blocks(), b"")[:2], info.size


def _scanned_file(file: Location, start: bytes, scans: list[Scan]) -> ScannedFile:
    encoding = choose_encoding(start, lambda encoding: all(encoding in scan.encodings for scan in scans), file)
    # The reader drops NULs, which can change what a quote or a line end means. Such a file is not cut.
    if any(scan.has_nul for scan in scans):
        return ScannedFile(file, encoding, [Scan(Span(file), [encoding])])
    return ScannedFile(file, encoding, [scan for scan in scans if scan.span.start != scan.span.stop])


def _scan(job: tuple[Span, list[str], int]) -> Scan:
    span, encodings, size = job
    if span.stop is None:
        valid = (encoding for encoding in encodings if can_decode(span.blocks(), encoding))
        return Scan(span, list(islice(valid, 1)))
    span = Span(span.file, _next_line_start(span.file, span.start, size), _next_line_start(span.file, span.stop, size))
    raw = b"".join(span.blocks())
    lines = raw.count(b"\n") + raw.count(b"\r") - raw.count(b"\r\n")
    return Scan(span, [encoding for encoding in encodings if can_decode([raw], encoding)], lines, b'"' in raw, 0 in raw)


def _next_line_start(file: Location, offset: int, size: int) -> int:
    """Give the first offset, from `offset` on, at which a line starts or the file ends."""
    if offset in (0, size):
        return offset
    texts = codecs.iterdecode(Span(file, offset - 1, size).blocks(), "latin_1")
    return offset - 1 + len(next(split_lines(texts, file)))


def _follow_quotes(header: Header, span: Span) -> tuple[_Quotes, _Quotes]:
    """Read a span as if it started outside a quoted cell, and as if it started inside one."""
    # In Latin-1 a character is a byte, and quotes, delimiters and line ends are what they are in the true encoding.
    lines = list(span.lines("latin_1"))
    if span.start == 0:
        lines[0] = lines[0].removeprefix(codecs.BOM_UTF8.decode("latin_1"))

    def row_starts(opening: str) -> tuple[int | None, bool]:
        # A line after the span starts a row exactly if the span ends outside quotes.
        extended = chain([opening + lines[0]], lines[1:], [""])
        rows = split_rows(extended, header.delimiter, span.file, first_line=0, strict=False)
        starts = (line for line, _ in rows)
        first_two = list(islice(starts, 2))
        last = deque(chain(first_two, starts), maxlen=1)[0]
        return first_two[1] if len(first_two) > 1 else None, last != len(lines)

    _, ends_in_quotes = row_starts("")
    if_outside = _Quotes((0, 0), ends_in_quotes)
    second_row, ends_in_quotes = row_starts('"')
    first_row = None if second_row is None else (sum(map(len, lines[:second_row])), second_row)
    return if_outside, _Quotes(first_row, ends_in_quotes)
