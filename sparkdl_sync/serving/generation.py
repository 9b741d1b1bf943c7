"""Lets an exported language model write a response for each row, greedily and in batches."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import torch

from sparkdl_sync.columns.chat_template import TemplateError, template_of
from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.extras import heeds_longest_row, quiet_transformers
from sparkdl_sync.formats.model_card import USUAL_NEW_TOKENS, Exported
from sparkdl_sync.serving.export import build_model
from sparkdl_sync.text import storable

# Within so many rows, those of about one length share a batch.
_ROWS_IN_A_WINDOW = 1024
_ROWS_AT_ONCE = 32
_TOKENS_AT_ONCE = 16384


class Generator:
    """It stands where a `Predictor` does. A row's `prediction` is its response."""

    def __init__(self, exported: Exported, device: torch.device) -> None:
        self._card = exported.card
        self._device = device
        self._template = template_of(exported.files)
        self._new_tokens = exported.card.max_new_tokens or USUAL_NEW_TOKENS
        self._model: Any = build_model(exported).to(device)
        self._rows_at_once = 1 if heeds_longest_row(self._model.config) else _ROWS_AT_ONCE

    def __call__(self, cells: Cells, inputs: Schema | None = None) -> pa.Table:
        return pa.Table.from_batches(list(self.predict([cells], inputs)), self._card.results)

    def predict(self, batches: Iterable[Cells], inputs: Schema | None = None) -> Iterator[pa.RecordBatch]:
        """Yield the card's `results` for each row, in order."""
        (column,) = (inputs or self._card.inputs).features
        for cells in batches:
            for start in range(0, len(cells[column.source]), _ROWS_IN_A_WINDOW):
                stored, problems = column.read({column.source: cells[column.source].slice(start, _ROWS_IN_A_WINDOW)})
                yield self._results(stored.to_pylist(), problems)

    def _results(self, conversations: list[str], problems: dict[int, str]) -> pa.RecordBatch:
        prompts: dict[int, list[int]] = {}
        for row, stored in enumerate(conversations):
            if row in problems:
                continue
            try:
                prompts[row] = self._prompt(stored)
            except TemplateError as error:
                problems[row] = str(error)
        texts: dict[int, str] = {}
        for rows in self._batches(prompts):
            texts.update(zip(rows, self._responses([prompts[row] for row in rows]), strict=True))
        rows_of_results = [
            {"prediction": texts.get(row), "error": storable(problems[row]) if row in problems else None}
            for row in range(len(conversations))
        ]
        return pa.RecordBatch.from_pylist(rows_of_results, self._card.results)

    def _prompt(self, stored: str) -> list[int]:
        prompt = self._template.prompt(json.loads(stored))
        if self._room(prompt) < 1:
            raise TemplateError(f"the prompt has {len(prompt):,} tokens, which leaves the model no room to answer")
        return prompt

    def _room(self, prompt: list[int]) -> int:
        positions = self._template.facts.positions
        return min(self._new_tokens, positions - len(prompt)) if positions else self._new_tokens

    def _batches(self, prompts: dict[int, list[int]]) -> Iterator[list[int]]:
        longest_first = sorted(prompts, key=lambda row: -len(prompts[row]))
        for room, alike in itertools.groupby(longest_first, lambda row: self._room(prompts[row])):
            for row in alike:
                size = min(self._rows_at_once, _TOKENS_AT_ONCE // (len(prompts[row]) + room))
                yield [row, *itertools.islice(alike, max(0, size - 1))]  # noqa: B031

    def _responses(self, prompts: list[list[int]]) -> list[str]:
        stop_ids = self._template.facts.stop_ids
        longest = len(prompts[0])
        padded = [[stop_ids[0]] * (longest - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        with quiet_transformers():
            written = self._model.generate(
                input_ids=torch.tensor(padded, device=self._device),
                attention_mask=torch.tensor(mask, device=self._device),
                max_new_tokens=self._room(prompts[0]),
                use_cache=True,
            )
        return [
            self._template.text(list(itertools.takewhile(lambda token: token not in stop_ids, tokens)))
            for tokens in written[:, longest:].tolist()
        ]
