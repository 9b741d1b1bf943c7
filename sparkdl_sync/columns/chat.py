"""Prompts, conversations and responses, for a language model. A conversation is stored as JSON."""

from __future__ import annotations

import json
import re
from typing import Any

import pyarrow as pa

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Cells, Reading
from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.columns.spelling import shown
from sparkdl_sync.columns.text import StringColumn

Message = dict[str, Any]
MESSAGES = "messages"  # the feature's name
USUAL_COLUMNS = ("messages", "prompt")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_JSON_MESSAGES = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)


class ChatColumn(StringColumn):
    """A cell is a list of messages, which a CSV file has as JSON. Any other text is one message from the user."""

    kind: str = "chat"

    @property
    def has_remarks(self) -> bool:
        return False

    def read(self, cells: Cells) -> Reading:
        given = cells[self.source]
        is_listed = arrays.is_list(given.type)
        is_text = arrays.is_text(given.type) or arrays.is_numeric(given.type)
        self.require(is_listed or is_text, given.type, "text, or lists of messages")
        texts = []
        problems = {}
        for row, cell in enumerate((given if is_listed else given.cast(pa.string())).to_pylist()):
            try:
                texts.append(json.dumps(_messages(cell), ensure_ascii=False, default=str))
            except ValueError as fault:
                texts.append("[]")
                problems[row] = f"{self.source} {fault}"
        return Reading(pa.array(texts, pa.string()), problems)

    def made_up(self, rows: int) -> Rows:
        return {self.stored: self.read({self.source: pa.array(f"Count to {row}." for row in range(rows))}).values}


class ResponseColumn(StringColumn):
    """What the assistant answers. A word such as None is an answer like any other."""

    kind: str = "response"

    def read(self, cells: Cells) -> Reading:
        given = cells[self.source]
        self.require(arrays.is_scalar(given.type), given.type, "text")
        texts = given.cast(pa.string()).fill_null("")
        blank = [row for row, text in enumerate(texts.to_pylist()) if not text.strip()]
        return Reading(texts, dict.fromkeys(blank, f"{self.source} is null"))


def conversations(rows: Rows) -> list[tuple[list[Message], str | None]]:
    """Give each stored row's messages, and its response if that is a column of its own."""
    messages = list(map(json.loads, rows[MESSAGES].to_pylist()))
    responses = rows["label"].to_pylist() if "label" in rows else [None] * len(messages)
    return list(zip(messages, responses, strict=True))


def asked(messages: list[Message]) -> list[Message]:
    """Leave out a last response, which is the one to be written."""
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _messages(cell: Any) -> list[Message]:
    if not (cell.strip() if isinstance(cell, str) else cell):
        raise ValueError("is empty")
    if isinstance(cell, str):
        if not _JSON_MESSAGES.match(cell):
            return [{"role": "user", "content": cell}]
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise ValueError("has messages that are not valid JSON, such as json.dumps writes") from None
    elif any(_has_typed_arguments(message) for message in map(_message, cell)):
        # One schema for all rows has changed their order and their types.
        raise ValueError("has the arguments of tools as fields, and needs each conversation as a text of JSON")
    return list(map(_message, cell))


def _message(given: Any) -> Message:
    """Arrow gives a map as pairs, and a struct with a null for each field that only other rows have."""
    is_map = isinstance(given, list) and all(isinstance(pair, tuple) for pair in given)
    fields = dict(given) if is_map or isinstance(given, dict) else {}
    message = {key: fields[key] for key in sorted(fields) if fields[key] is not None}
    if "tool_calls" in message:
        message.setdefault("content", "")
    if "role" not in message or not isinstance(message.get("content"), str):
        raise ValueError("has a message that lacks a role, or one plain text as its content")
    if message["role"] not in _ROLES:
        raise ValueError(f"has the role {shown(str(message['role']))}, which is none of {', '.join(_ROLES)}")
    return message


def _has_typed_arguments(message: Message) -> bool:
    calls = message.get("tool_calls", [])
    functions = [call.get("function") or call for call in calls if isinstance(call, dict)]
    return any(isinstance(each, dict) and isinstance(each.get("arguments"), (dict, list)) for each in functions)
