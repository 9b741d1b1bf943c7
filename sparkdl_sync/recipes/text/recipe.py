"""The recipe `finetune-text`: a Hugging Face encoder on a column of text."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sparkdl_sync.columns.declared import column_of
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.columns.text import TOKENIZER, Text
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.recipes import init_from
from sparkdl_sync.recipes.features import Features, named_features
from sparkdl_sync.recipes.recipe import Architecture, Forward, Recipe, Training
from sparkdl_sync.recipes.selection import Selection
from sparkdl_sync.recipes.text.columns import text_column
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.start_weights import StartWeights, pretrained_copy
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from sparkdl_sync.engine.worker import Worker
    from sparkdl_sync.recipes.text.model import Batching

# An encoder of the size of BERT, with its moments, its best weights, a checkpoint in flight and a forward pass.
_MODEL_MB = 4096


@dataclass(frozen=True)
class TextRecipe(Recipe):
    batching: Batching | None = None  # The driver decides it for a training.

    kind = "text"
    description = "the recipe finetune-text"
    library = "transformers"
    own_settings = ("text.",)
    files = (TRANSFORMER,)
    keeps_float32 = False
    trusts_model = True

    def model_mb(self, config: RunConfig, *, cuda: bool) -> float:
        return _MODEL_MB

    def features(self, config: RunConfig, selection: Selection) -> Features:
        named = list(map(column_of, selection.sources.values()))
        column = text_column(selection.table, named, selection.others, "data.features, or with features= in Python")
        return named_features(selection, "single", {"text": Text(column, config.model, config.text.max_tokens)})

    def takes(self, schema: Schema) -> bool:
        return schema.layout == "single" and schema.image is None and not schema.is_chat

    def fetch_files(self, config: RunConfig, folder: Location) -> dict[str, bytes]:
        from sparkdl_sync.recipes.text import pretrained

        return {
            TOKENIZER: pretrained.tokenizer(config.model, config.text.max_tokens, folder),
            TRANSFORMER: pretrained.architecture(config.model, folder),
        }

    def start_weights(self, config: RunConfig, run: RunFolder) -> StartWeights | None:
        if config.init_from or init_from.has_checkpoint(run):
            return super().start_weights(config, run)
        return StartWeights(pretrained_copy(config, run), ())

    def fetch_weights(self, config: RunConfig, weights: StartWeights) -> None:
        if not weights.file.exists():
            from sparkdl_sync.recipes.text import pretrained

            pretrained.fetch_weights(config.model, weights.file)

    @contextlib.contextmanager
    def for_workers(self, spec: TaskSpec, run: RunFolder) -> Iterator[tuple[Recipe, TaskSpec]]:
        from sparkdl_sync.recipes.text.model import batching_for_run

        batching = batching_for_run(spec.files[TRANSFORMER], spec.files[spec.schema.files[0]], run.data)
        yield TextRecipe(batching._replace(heeds_padding=False) if spec.keeps_former_defaults else batching), spec

    def make_model(self, architecture: Architecture, spec: TaskSpec) -> nn.Module:
        from sparkdl_sync.recipes.text.model import build

        return build(spec.files[TRANSFORMER], spec.files[spec.schema.files[0]], spec.output_count)

    def forward(self, spec: TaskSpec) -> Forward:
        from sparkdl_sync.recipes.text.model import forward

        return functools.partial(forward, batching=self.batching)

    def initialise(self, model: nn.Module, training: Training, worker: Worker) -> None:
        from sparkdl_sync.recipes.text import head
        from sparkdl_sync.recipes.text.model import load_encoder

        if not training.start_weights or training.config.init_from:
            super().initialise(model, training, worker)
        elif remark := head.load(model, load_encoder(model, training.start_weights.file), training.spec):
            worker.notify(remark)

    def traced_forward(self, spec: TaskSpec) -> Forward:
        """Neither packing texts nor grouping them by their length can be traced."""
        return super().forward(spec)

    def embedder(self, model: Any, spec: TaskSpec, layer: str | None) -> Callable[[Any], Tensor]:
        """A sentence encoder embeds as it did before it was trained."""
        from sparkdl_sync.recipes.embeddings import Embedder
        from sparkdl_sync.recipes.text.model import by_length, pooling_of
        from sparkdl_sync.recipes.text.packing import heeds_padding
        from sparkdl_sync.recipes.text.pooled import Pooled

        pooling = pooling_of(spec.files[TRANSFORMER]) if layer is None else None
        embed = Pooled(model.base_model, pooling) if pooling else Embedder(model, self.traced_forward(spec), layer)
        return functools.partial(by_length, embed, never_pads=heeds_padding(model))
