"""Turns a sweep's file and options into the settings of each of its runs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sparkdl_sync.config import resolve
from sparkdl_sync.config.schema import Count, RunConfig, Section, flatten
from sparkdl_sync.errors import UsageError
from sparkdl_sync.resources import shipped

MOST_RUNS = 1000


class _Described(Section):
    seeds: Count = 1
    cases: dict[str | int, dict[str, Any] | None] = {}  # noqa: RUF012
    vary: dict[str, list[Any]] = {}  # noqa: RUF012


@dataclass(frozen=True)
class Case:
    name: str
    configs: list[RunConfig]  # one for each seed

    @property
    def folder(self) -> str:
        """A name that any file system takes."""
        return re.sub(r"[^A-Za-z0-9=.+-]+", "_", self.name).strip("_.")[:200] or "case"


def built_in() -> dict[str, Path]:
    """The recipes, and the sweeps."""
    return resolve.built_in_recipes() | {path.stem: path for path in (shipped("conf") / "sweeps").glob("*.yaml")}


def cases(recipe: str, fixed: Mapping[str, Any], varied: Sequence[str], seeds: int | None) -> list[Case]:
    """Every named case with every combination of the varied values. `varied` has words such as `key=a,b`."""
    tree = resolve.read_tree(recipe, built_in())
    described = _described(tree.pop("sweep", None) or {}, recipe)
    common = resolve.overridden(resolve.settings_in(tree, recipe), dict(fixed))
    grid = described.vary | dict(map(_values, varied))
    seeds = seeds or described.seeds
    if "seed" in grid:
        raise UsageError("Give the number of seeds with --seeds; they count up from seed.")
    if not 0 < (runs := max(1, len(described.cases)) * math.prod(map(len, grid.values())) * seeds) <= MOST_RUNS:
        raise UsageError(f"This sweep has {runs:,} runs; give it from 1 to {MOST_RUNS:,}.")
    found = []
    for (title, own), values in itertools.product(
        (described.cases or {"": {}}).items(), itertools.product(*grid.values())
    ):
        chosen = dict(zip(grid, values, strict=True))
        name = " ".join([str(title), *(f"{key}={value}" for key, value in chosen.items())]).strip() or "all"
        settings = resolve.overridden(common, flatten(own or {}) | chosen)
        try:
            first = resolve.validate(settings).seed
            found.append(Case(name, [resolve.validate(settings | {"seed": first + n}) for n in range(seeds)]))
        except UsageError as error:
            raise UsageError(f"In the case '{name}': {error}") from None
    folders: dict[str, Case] = {}
    for case in found:
        if (other := folders.setdefault(case.folder.lower(), case)) is not case:
            raise UsageError(f"The cases '{other.name}' and '{case.name}' would share a folder. Rename or drop one.")
    return found


def _described(tree: object, recipe: str) -> _Described:
    try:
        return _Described.model_validate(tree)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(
            f"{recipe}: {'.'.join(map(str, ['sweep', *problem['loc']]))} is not valid: {problem['msg']}. A sweep has "
            "seeds (a number), cases (names with their settings) and vary (settings with lists of values)."
        ) from None


def _values(word: str) -> tuple[str, list[Any]]:
    key, _, listed = word.partition("=")
    if not key or not listed:
        raise UsageError(f"--vary {word} has no values. Write it like --vary batch_size=128,1024.")
    if listed.startswith("["):
        return key, list(resolve.parse_pairs([word])[key])
    return key, [resolve.parse_pairs([f"{key}={value.strip()}"])[key] for value in listed.split(",")]
