"""Turns a conversation into tokens by a model's own chat template, and finds the tokens of its responses."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

from sparkdl_sync.columns.chat import Message, asked
from sparkdl_sync.columns.text import TOKENIZER
from sparkdl_sync.console import one_line
from sparkdl_sync.extras import required
from sparkdl_sync.record import Record

CHAT = "chat.json"  # an encoding file, beside the tokenizer's
# Some templates write today's date, on which a result must not depend.
_TODAY = date(2025, 1, 1)
_MOST_CHARACTERS_IN_A_TOKEN = 64


class TemplateError(ValueError):
    """A template cannot be applied to some messages. The text says why, as a clause."""


class ChatFile(Record):
    """What a language model needs besides its weights, its architecture and its tokenizer's own file."""

    model: str
    template: str
    special_tokens: dict[str, str]
    end_token: str  # with which the template ends a response
    stop_ids: tuple[int, ...]  # that token's, and any others at which the model stops
    positions: int | None  # the most tokens that the model takes


class Example(NamedTuple):
    ids: list[int]
    is_scored: list[bool]  # for each token, whether the model learns to write it
    is_cut: bool


def rendered(tokenizer: Any, messages: Sequence[Message], *, as_prompt: bool) -> str:
    """Apply a tokenizer's template. A prompt ends with the start of the assistant's turn."""
    try:
        text: str = tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=as_prompt, strftime_now=_TODAY.strftime
        )
    except Exception as error:  # A template may raise anything.
        raise TemplateError(f"the chat template refuses the messages ({one_line(str(error))})") from None
    return text


def _is_scored(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") not in (0, "0"))


class Template:
    def __init__(self, chat: bytes, tokenizer: bytes) -> None:
        self.facts = ChatFile.model_validate_json(chat)
        self._backend = required("tokenizers").Tokenizer.from_str(tokenizer.decode())
        self.tokenizer = required("transformers").PreTrainedTokenizerFast(
            tokenizer_object=self._backend,
            chat_template=self.facts.template,
            model_input_names=["input_ids", "attention_mask"],
            **self.facts.special_tokens,
        )

    def prompt(self, messages: list[Message]) -> list[int]:
        """Give the tokens from which the model goes on."""
        return list(self._encoded(rendered(self.tokenizer, asked(messages), as_prompt=True)).ids)

    def limit(self, max_tokens: int) -> int:
        """Give the tokens after which a conversation is cut."""
        return min(max_tokens, self.facts.positions or max_tokens)

    def text(self, ids: Sequence[int], *, with_special_tokens: bool = False) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=not with_special_tokens))

    def examples(self, messages: Sequence[Message], response: str | None, max_tokens: int) -> list[Example]:
        """Score a row's `response`, or without one each of the assistant's messages.

        Responses share an example, unless the template writes a turn otherwise once later ones follow it.
        """
        limit = self.limit(max_tokens)
        if response is not None:
            if messages[-1]["role"] == "assistant":
                raise TemplateError("the messages end with a response, and the label is another")
            turns = [len(messages)]
            messages = [*messages, {"role": "assistant", "content": response}]
        else:
            turns = [number for number, message in enumerate(messages) if number and _is_scored(message)]
        if not turns:
            raise TemplateError("no message is a response of the assistant, so there is nothing to score")
        texts: list[tuple[str, list[range]]] = []  # each with the characters of its responses
        for turn in turns:
            text, start = self._up_to_end_token(messages[: turn + 1])
            earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
            texts.append((text, [*earlier, range(start, len(text))]))
            if len(text) > _MOST_CHARACTERS_IN_A_TOKEN * limit:
                break
        return [self._example(text, spans, limit) for text, spans in texts]

    def _up_to_end_token(self, messages: Sequence[Message]) -> tuple[str, int]:
        """Give the text up to the end of the last response, and where that response starts."""
        prompt = rendered(self.tokenizer, messages[:-1], as_prompt=True)
        text = rendered(self.tokenizer, messages, as_prompt=False)
        if not text.startswith(prompt):
            raise TemplateError("the chat template does not write a response after the prompt that it writes for it")
        if messages[-1].get("tool_calls"):
            plain = {key: value for key, value in messages[-1].items() if key != "tool_calls"}
            if rendered(self.tokenizer, [*messages[:-1], plain], as_prompt=False) == text:
                raise TemplateError("the chat template leaves tool_calls out")
        end = text.rfind(self.facts.end_token, len(prompt))
        return text.rstrip() if end < 0 else text[:end] + self.facts.end_token, len(prompt)

    def _example(self, text: str, spans: list[range], limit: int) -> Example:
        encoded = self._encoded(text[: _MOST_CHARACTERS_IN_A_TOKEN * limit + 1])
        is_scored = [
            any(start < span.stop and stop > span.start for span in spans) for start, stop in encoded.offsets[:limit]
        ]
        return Example(encoded.ids[:limit], is_scored, len(encoded) > limit)

    def _encoded(self, text: str) -> Any:
        return self._backend.encode(text, add_special_tokens=False)


def template_of(files: Mapping[str, bytes]) -> Template:
    return _template(files[CHAT], files[TOKENIZER])


_template = functools.lru_cache(maxsize=4)(Template)
