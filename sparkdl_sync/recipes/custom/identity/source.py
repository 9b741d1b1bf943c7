"""Reads a function's source for what it does, whatever its names, comments, layout and file are."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType

from sparkdl_sync.formats.computation import digest

Function = ast.FunctionDef | ast.Lambda
# A name, and the attributes and constant keys that follow it.
Chain = tuple[ast.expr, ...]


def find(code: CodeType) -> Function | None:
    """Give a function's tree without its docstring and its printing, or None if its source is not to be had."""
    try:
        nodes = _functions("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError, IndexError):
        return None
    found = [node for node in nodes if _start_of(node) == (code.co_name, code.co_firstlineno)]
    return found[0] if len(found) == 1 else None


def digest_of(function: Function, library_name: Callable[[str], str | None]) -> str:
    """Number the variables in their order. `library_name` tells which stand for something of a library's."""
    numbers: dict[str, str] = {}

    def numbered(name: str) -> str:
        return numbers.setdefault(name, f"v{len(numbers)}")

    function = copy.deepcopy(function)
    for node in ast.walk(function):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
            node.attr = numbered(f"self.{node.attr}")
        elif isinstance(node, ast.Name):
            node.id = library_name(node.id) or numbered(node.id)
        elif isinstance(node, ast.arg):
            node.arg, node.annotation = numbered(node.arg), None
        elif isinstance(node, ast.FunctionDef):
            node.name, node.returns = numbered(node.name), None
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            node.names = list(map(numbered, node.names))
    return digest(ast.unparse(function))


def chains(node: ast.AST) -> Iterator[Chain]:
    """Give the longest expressions such as `config["loss"].cap`, each as its parts from the name outwards."""
    parts: list[ast.expr] = []
    while isinstance(node, ast.Attribute) or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
        parts.insert(0, node)
        node = node.value
    if isinstance(node, ast.Name):
        yield (node, *parts)
    for child in ast.iter_child_nodes(node):
        yield from chains(child)


class _WithoutRemarks(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        prints = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "print"
        return None if prints or isinstance(node.value, ast.Constant) else node


@functools.lru_cache(maxsize=16)
def _functions(text: str) -> list[Function]:
    return [node for node in ast.walk(_WithoutRemarks().visit(ast.parse(text))) if isinstance(node, Function)]


def _start_of(node: Function) -> tuple[str, int]:
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno
