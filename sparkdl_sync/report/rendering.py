"""Renders the files of `templates`. Every value is escaped, so a name from a user's data stays text."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from sparkdl_sync.resources import PACKAGE

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, **values: Any) -> str:
    """Fill in the template of that name."""
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> Environment:
    import jinja2  # Commands such as `status` import this module and render nothing.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PACKAGE / "report" / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["formatted"] = format
    return environment
