"""Finds a table's conversations, and applies the template to all of them before any training."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from sparkdl_sync.columns.chat import USUAL_COLUMNS, Message, conversations
from sparkdl_sync.columns.chat_template import Example, Template, TemplateError, template_of
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.console import count, one_line, say, some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.partitions import Batches
from sparkdl_sync.sources.table import Table

_SHOWN_CHARACTERS = 300
_ROWS = "rows"
_CUT = "cut"
_UNSCORED = "unscored"
_MOST_FAULTS = 100


def chat_column(table: Table, named: Sequence[str]) -> str:
    """Give the column that was named, or else the only one with a usual name."""
    if len(named) > 1:
        raise UsageError(f"finetune-chat takes one column, not {some(named)}. Join them with concat_ws first.")
    likely = named or list(filter(table.has, USUAL_COLUMNS))
    if len(likely) != 1:
        raise UsageError(
            f"Cannot tell which column has the prompts or the messages: the table has {some(table.names, 30)}. "
            "Name it with data.features, or with features= in Python."
        )
    return str(table.field(likely[0]).name)


def check(table: Table, schema: Schema, files: Mapping[str, bytes], max_tokens: int) -> None:
    """Refuse the rows that the template cannot take, and count those that are cut."""
    binding = table.bound(schema)

    def tally(batches: Batches) -> Counter[str]:
        template = template_of(files)
        counts: Counter[str] = Counter()
        for batch in batches:
            rows, problems = schema.read(binding(batch))
            for row, (messages, response) in enumerate(conversations(rows)):
                if row not in problems and len(counts) < _MOST_FAULTS:
                    counts.update(_findings(template, messages, response, max_tokens))
        return counts

    counts = table.partitions.select(binding.selected).reduced(tally, lambda parts: sum(parts, Counter()))
    rows, cut, unscored = (counts.pop(name, 0) for name in (_ROWS, _CUT, _UNSCORED))
    for fault, times in counts.most_common(1):
        fix = "Drop or mend those rows."
        if times == rows and not schema.label and "nothing to score" in fault:
            fix = "Name the column of the responses with data.label_column, or with label= in Python."
        raise UsageError(f"In {times:,} of {count(rows, 'row')} of {schema.features[0].source}, {fault}. {fix}")
    limit = template_of(files).limit(max_tokens)
    remedy = "Raise text.max_tokens." if limit == max_tokens else "The model takes no more."
    if 2 * unscored > rows:
        raise UsageError(
            f"In {unscored:,} of {count(rows, 'row')}, no response starts within {limit:,} tokens. {remedy}"
        )
    if cut:
        lost = f" In {unscored:,} no response is left, so they have nothing to score." if unscored else ""
        say(f"{cut:,} of {count(rows, 'row')} are cut at {limit:,} tokens.{lost} {remedy}")


def _findings(template: Template, messages: list[Message], response: str | None, max_tokens: int) -> list[str]:
    try:
        examples = template.examples(messages, response, max_tokens)
    except TemplateError as error:
        return [_ROWS, str(error)]
    holds = {
        _ROWS: True,
        _CUT: any(example.is_cut for example in examples),
        _UNSCORED: not any(any(example.is_scored) for example in examples),
    }
    return [name for name, is_so in holds.items() if is_so]


def masked(template: Template, example: Example) -> str:
    """Write an example on one line, with its scored tokens in double brackets."""
    parts = []
    for is_scored, run in itertools.groupby(zip(example.ids, example.is_scored, strict=True), lambda pair: pair[1]):
        text = template.text([token for token, _ in run], with_special_tokens=True)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"[[{text}]]" if is_scored else text)
    return one_line("".join(parts[:4]))
