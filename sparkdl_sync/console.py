"""Messages and progress on standard error: a bar on a terminal, plain lines in a log."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Sequence
from contextvars import ContextVar
from types import TracebackType

from tqdm import tqdm

NAMES_SHOWN = 5
# Beside the control characters: Unicode's line breaks, the marks that reverse text, and undecodable bytes.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_SECONDS = 15.0
_SHARED_LOG_SECONDS = 60.0
# Where threads work side by side, each sets this. Its lines then begin with it, and it draws no bars.
speaker: ContextVar[str] = ContextVar("speaker", default="")


def printable(text: str) -> str:
    """Escape control characters, so that a file or class name cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def one_line(text: str) -> str:
    """Escape line breaks and tabs too, for a user's text that stands in a sentence or a table."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def say(message: str) -> None:
    """Write a line to standard error, above any progress bar."""
    tqdm.write(printable(speaker.get() + message), file=sys.stderr)
    sys.stderr.flush()


def count(number: int, noun: str, plural: str | None = None) -> str:
    """Write a number with its noun, as in "1 worker" or "1,024 workers"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"


def some(names: Sequence[str], most: int = NAMES_SHOWN) -> str:
    """List the first few names on one line, and count the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return one_line(", ".join(names[:most])) + rest


class Progress:
    """Shows how far a piece of work is, its rate and the time left."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._first = done
        self._started = self._logged = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and not speaker.get():
            self._bar = tqdm(
                desc=title,
                total=total,
                initial=done,
                unit=f" {unit}",
                leave=False,
                dynamic_ncols=True,
                smoothing=0.05,
                bar_format="{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}",
            )

    def update(self, done: int, note: str = "") -> None:
        """Show that `done` units are complete. A log gets a line only now and then."""
        now = time.monotonic()
        interval = _SHARED_LOG_SECONDS if speaker.get() else _LOG_SECONDS
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)
        elif now - self._logged >= interval and done > self._first:
            self._logged = now
            rate = (done - self._first) / (now - self._started)
            parts = [
                f"{self._title}: {done:,} of {self._total:,} {self._unit}",
                f"{rate:,.{0 if rate >= 100 else 1}f} {self._unit}/s",
                f"{tqdm.format_interval((self._total - done) / rate)} left",
                note,
            ]
            say(", ".join(filter(None, parts)))

    def close(self) -> None:
        """Remove the bar."""
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.close()
