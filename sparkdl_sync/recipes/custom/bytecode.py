"""Reduces a function's code to what it does, whatever its lines, comments and surroundings are.

Bytecode is used because a function's source may be missing, or may have been edited since it was imported.
"""

from __future__ import annotations

import bisect
import dis
import hashlib
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

# Where these stand depends on line breaks, on nesting, or on whether a name was imported in the same file or cell.
_WITHOUT_EFFECT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "COPY_FREE_VARS", "RESUME", "NOT_TAKEN"}
_OTHER_NAMES = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_DEREF": "LOAD_GLOBAL"}
# From Python 3.13, two of these are joined into one instruction if they are on the same line.
_ON_A_LOCAL = re.compile(r"(?:LOAD|STORE)_FAST")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Code(NamedTuple):
    digest: str
    outer_names: list[str]  # the variables that it may read from outside
    words: set[str]  # the attributes and strings that it names


def read_code(code: CodeType) -> Code:
    """Describe a function's code, with that of the functions within it."""
    operations = list(_operations(code))
    digest = hashlib.sha256(ascii(operations).encode()).hexdigest()[:16]
    outer_names = [str(argument) for name, argument in operations if name == "LOAD_GLOBAL"]
    words = {argument for name, argument in operations if name != "LOAD_GLOBAL" and isinstance(argument, str)}
    return Code(digest, list(dict.fromkeys(outer_names)), words)


def _operations(code: CodeType) -> Iterator[tuple[str, object]]:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _WITHOUT_EFFECT]
    offsets = [each.offset for each in instructions for _ in _ON_A_LOCAL.findall(each.opname) or [each]]
    yield "PARAMETERS", code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for each in instructions:
        if names := _ON_A_LOCAL.findall(each.opname):
            yield from zip(names, each.argval if len(names) > 1 else [each.argval], strict=True)
        elif each.opcode in _JUMPS:
            yield each.opname, bisect.bisect_left(offsets, each.argval)
        elif each.opname == "KW_NAMES":  # Python 3.11 does not look its argument up.
            yield each.opname, code.co_consts[each.arg or 0]
        elif isinstance(each.argval, CodeType):
            yield from _operations(each.argval)
        elif isinstance(each.argval, frozenset):  # The order of a set differs between processes.
            yield each.opname, sorted(map(ascii, each.argval))
        else:
            yield _OTHER_NAMES.get(each.opname, each.opname), each.argval
