"""Turns words into a command's arguments, and arguments back into words."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

from sparkdl_sync import __version__
from sparkdl_sync.cli.commands import SUMMARIES, module_of
from sparkdl_sync.errors import UsageError, did_you_mean


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if match := re.search(r"invalid choice: '(.*?)' \(choose from (.*)\)", message):
            message += "." + did_you_mean(match[1], re.findall(r"[\w-]+", match[2]))
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command's name and its arguments. The result's `command` is that command's module."""
    parser = _Parser(prog="sparkdl-sync", description="Synchronous distributed deep learning on Spark.")
    parser.add_argument("--version", action="version", version=f"sparkdl-sync {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in SUMMARIES.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if name in words:  # The other commands' modules are not imported.
            subparser.set_defaults(command=module_of(name), actions=subparser._actions)
            module_of(name).add_options(subparser)
    if not words or words[0] not in SUMMARIES:
        return parser.parse_args(words or ["--help"])
    return _parse_arguments(words[0], subparsers.choices[words[0]], words[1:])


def to_words(arguments: argparse.Namespace) -> list[str]:
    """Give the words that would be parsed into these arguments, without the command's name."""
    words = []
    for action in arguments.actions:
        value = getattr(arguments, action.dest, action.default)
        if action.option_strings and value == action.default:
            continue
        for item in value if isinstance(value, list) else [value]:
            words += action.option_strings[:1]
            if item is not True:  # A switch takes no value.
                words.append(str(item))
    return [*words, "--", *arguments.passed_on] if getattr(arguments, "passed_on", None) else words


def _parse_arguments(name: str, parser: _Parser, words: Sequence[str]) -> argparse.Namespace:
    actions = parser.get_default("actions")
    if any(action.nargs == argparse.REMAINDER for action in actions):
        # The last words belong to another program, whose options are not known here.
        return parser.parse_args(words)
    if parser.get_default("passed_on") is not None and "--" in words:
        end = words.index("--")
        parser.set_defaults(passed_on=list(words[end + 1 :]))
        words = words[:end]
    known = [option for action in actions for option in action.option_strings]
    for word in words:
        option = word.partition("=")[0]
        if option.startswith("--") and option != "--" and option not in known:
            raise UsageError(f"{name} has no option {option}.{_hint(name, option, known)}")
    # Settings may stand before, between or after the options.
    return parser.parse_intermixed_args(words)


def _hint(name: str, option: str, known: Sequence[str]) -> str:
    setting = option.removeprefix("--").replace("-", "_")
    nearest_option = did_you_mean(option, known)
    is_common_setting = bool(did_you_mean(setting, ["epochs", "batch_size", "seed"]))
    if name == "train" and (is_common_setting or not nearest_option):
        return f" Settings are written as key=value, such as {setting}=VALUE."
    if name == "run" and not nearest_option:
        return f" The script's own arguments go last, after --, as in: -- {option} VALUE"
    return nearest_option or f" See: sparkdl-sync {name} --help"
