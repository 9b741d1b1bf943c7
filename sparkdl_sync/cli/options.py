"""The options that several commands share, and the types of options' values."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Mapping

_AMOUNT = re.compile(r"\s*(?P<number>\d*\.?\d+(?:e-?\d+)?)\s*(?P<unit>[a-z]*)(?:/s)?\s*")


def add_master(parser: ArgumentParser) -> None:
    """Add --master, for a command that starts Spark."""
    parser.add_argument("--master", metavar="URL", help="a Spark master (default: spark-submit's, or embedded)")


def add_json(parser: ArgumentParser) -> None:
    """Add --json, which `print_result` obeys."""
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_workers(parser: ArgumentParser) -> None:
    """Add --workers, for a command that runs one gang."""
    parser.add_argument("--workers", type=int, metavar="N", help="Spark tasks (default: as many as fit)")


def add_device(parser: ArgumentParser) -> None:
    """Add --device, for a command that has no recipe to say it."""
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")


def add_columns(parser: ArgumentParser) -> None:
    """Add the options that name a table's columns."""
    parser.add_argument("--image-column", metavar="NAME", help="of a table or a list, where that is not clear")
    parser.add_argument("--label-column", metavar="NAME", help="likewise")


def at_least(least: int) -> Callable[[str], int]:
    """Make the type of a whole number that is `least` or more."""

    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ArgumentTypeError(f"'{text}' is not a whole number, {least} or more")
        return int(text)

    return whole_number


def amount(units: Mapping[str, float], example: str) -> Callable[[str], float]:
    """Make the type of a positive number with a unit. `units` gives the factor of each."""

    def parsed(text: str) -> float:
        match = _AMOUNT.fullmatch(text.lower())
        if not match or match["unit"] not in units or not 0 < float(match["number"]) < 1e15:
            raise ArgumentTypeError(f"'{text}' is not an amount above 0, such as {example}")
        return float(match["number"]) * units[match["unit"]]

    return parsed
