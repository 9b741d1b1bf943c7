"""Registers every kind of column, and every way in which a user declares one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

# Importing a module registers its kinds.
from sparkdl_sync.columns import (  # noqa: F401
    category,
    chat,
    classes,
    image,
    mask,
    number,
    number_label,
    packed,
    sparse,
    text,
    time,
)
from sparkdl_sync.columns.column import KINDS, Column
from sparkdl_sync.columns.declared import DECLARATIONS, Source
from sparkdl_sync.errors import UsageError


def _of_its_kind(stored: Any) -> Any:
    if not isinstance(stored, Mapping):
        return stored
    if stored.get("kind") not in KINDS:
        raise UsageError(f"There is no kind of column '{stored.get('kind')}'. Import the module that defines it first.")
    return KINDS[stored["kind"]].model_validate(stored)


AnyColumn = Annotated[SerializeAsAny[Column], BeforeValidator(_of_its_kind)]


def to_plain(features: Mapping[str, Any]) -> dict[str, Any]:
    """Give a dict of features in JSON's types, so that a Spark ML stage can save it."""
    return {
        name: source if isinstance(source, str) else {"kind": type(source).__name__, **asdict(source)}
        for name, source in checked(features).items()
    }


def checked_label(label: Any) -> Source | None:
    """Check a label, which may have come from `to_plain`."""
    source = _declared(label)
    if source is None or isinstance(source, str) or getattr(source, "can_be_label", False):
        return source
    kinds = [f"sds.{name}" for name, kind in DECLARATIONS.items() if kind.can_be_label]
    raise UsageError(f"The label is {source!r}. Give {' or '.join(['the name of a column', *kinds])}.")


def _declared(given: Any) -> Source | None:
    if isinstance(given, Mapping) and given.get("kind") in DECLARATIONS:
        return DECLARATIONS[given["kind"]](**{key: value for key, value in given.items() if key != "kind"})
    return given  # type: ignore[no-any-return]


def checked(features: Mapping[str, Any]) -> dict[str, Source]:
    """Check a dict of features, which may have come from `to_plain`."""
    if not features:
        raise UsageError('features is empty. Name at least one, as in features={"x": "price"}.')
    sources = {}
    for name, given in features.items():
        source = _declared(given)
        if not isinstance(name, str) or not isinstance(source, Source):
            kinds = " or ".join(f"sds.{kind}" for kind in sorted(DECLARATIONS))
            raise UsageError(f"The feature {name!r} is {source!r}. Give a column's name, or {kinds}.")
        sources[name] = source
    return sources
