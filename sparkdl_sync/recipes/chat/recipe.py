"""The recipe `finetune-chat`: a Hugging Face decoder on prompts and responses, or on conversations."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparkdl_sync.columns.chat import MESSAGES, ChatColumn, ResponseColumn, conversations
from sparkdl_sync.columns.chat_template import CHAT, ChatFile, template_of
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.declared import column_of
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import Schema, names_of, names_of_label
from sparkdl_sync.columns.text import TOKENIZER
from sparkdl_sync.config.idle import Reasons
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import count
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.encoding_files import ADAPTER, TRANSFORMER
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.recipes import init_from, origins
from sparkdl_sync.recipes.chat import rows
from sparkdl_sync.recipes.features import Features
from sparkdl_sync.recipes.recipe import Architecture, Recipe, Setup, Training
from sparkdl_sync.recipes.selection import Selection
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.start_weights import StartWeights, pretrained_copy
from sparkdl_sync.schedule.footprint import Footprint
from sparkdl_sync.sources.table import Table
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec

if TYPE_CHECKING:
    import torch
    from torch import nn

    from sparkdl_sync.engine.task import Task
    from sparkdl_sync.engine.worker import Worker

# The library, and on CPUs a pass of the default model over long rows.
_LIBRARY_MB = 1024
_PASS_MB = 3072
_RATE = 1e-4
_RATE_OF_ADAPTERS = 1e-3


class ChatRecipe(Recipe):
    kind = "chat"
    description = "the recipe finetune-chat"
    library = "transformers"
    own_settings = ("text.", "lora.", "activation_checkpointing")
    files = (TRANSFORMER, CHAT)
    may_lack_label = True
    keeps_float32 = False

    def completed(self, config: RunConfig, schema: Schema) -> dict[str, Any]:
        rate = {"lr.base": _RATE_OF_ADAPTERS if config.lora.rank else _RATE}
        return super().completed(config, schema) | ({} if "base" in config.lr.model_fields_set else rate)

    def idle_settings(self, config: RunConfig, spec: TaskSpec) -> Reasons:
        reasons: Reasons = {("data.task", "data.label_separator"): "a response is text"}
        without_adapters: Reasons = {} if config.lora.rank else {"lora.": "lora.rank is not set"}
        return {**super().idle_settings(config, spec), **reasons, **without_adapters}

    def model_mb(self, config: RunConfig, *, cuda: bool) -> float:
        return _LIBRARY_MB + (0 if cuda else _PASS_MB)

    def footprint(self, config: RunConfig, files: Mapping[str, bytes], parts: OwnParts | None) -> Footprint | None:
        import torch

        from sparkdl_sync.engine.sharding.choice import footprint_of
        from sparkdl_sync.recipes.chat.model import build

        # A driver without internet may get the files later, from its dataset.
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(UsageError):
            files = files or self.fetch_files(config, locate(folder))
        if not files:
            return None
        with torch.device("meta"):
            return footprint_of(build({**files, **_adapter_file(config)}), config)

    def features(self, config: RunConfig, selection: Selection) -> Features:
        if selection.weight:
            raise UsageError("finetune-chat weighs every token alike. Leave the rows' weights out.")
        if selection.table.has("tools"):
            raise UsageError("The column tools would not reach the model. Put them in a system message, and drop it.")
        source = rows.chat_column(selection.table, list(map(column_of, selection.sources.values())))
        profiles = {name: Profile(selection.table.field(name).type) for name in (source, selection.label) if name}
        return Features("single", [ChatColumn(**names_of(MESSAGES, source, 0), file=TOKENIZER)], profiles)

    def label(self, config: RunConfig, source: str, profile: Profile) -> Column:
        return ResponseColumn(**names_of_label(source))

    def takes(self, schema: Schema) -> bool:
        return schema.is_chat

    def fetch_files(self, config: RunConfig, folder: Location) -> dict[str, bytes]:
        from sparkdl_sync.recipes.chat import pretrained

        return pretrained.files(config.model, folder)

    def check_rows(self, config: RunConfig, table: Table, schema: Schema, files: Mapping[str, bytes]) -> None:
        rows.check(table, schema, files, config.text.max_tokens)

    def start_weights(self, config: RunConfig, run: RunFolder) -> StartWeights | None:
        if init_from.has_checkpoint(run):
            return None
        if not config.init_from:
            return StartWeights(pretrained_copy(config, run), ())
        weights = init_from.find(config)
        origin = origins.at(locate(config.init_from))
        if origin and origin.files.get(ADAPTER) != _adapter_file(config).get(ADAPTER):
            theirs = origin.files.get(ADAPTER, b"none").decode()
            raise UsageError(f"init_from={config.init_from} has other settings of lora: {theirs}. Give the same.")
        return weights

    def fetch_weights(self, config: RunConfig, weights: StartWeights) -> None:
        if not weights.file.exists():
            from sparkdl_sync.recipes.chat import pretrained

            pretrained.fetch_weights(config.model, weights.file)

    def tried(self, config: RunConfig, spec: TaskSpec, dataset: Location, manifest: Manifest) -> TaskSpec:
        if (prepared_for := ChatFile.model_validate_json(spec.files[CHAT]).model) != config.model:
            raise UsageError(f"{dataset} was prepared for model={prepared_for}. Give that, or prepare it anew.")
        if config.compile:
            raise UsageError("compile=true needs inputs of one shape, and conversations differ. Leave it out.")
        return replace(spec, files={**spec.files, **_adapter_file(config)})

    def title(self, config: RunConfig) -> str:
        return f"adapters of rank {config.lora.rank} for {config.model}" if config.lora.rank else config.model

    def remarks(self, training: Training) -> Iterator[str]:
        names = training.spec.schema.arrow_schema().names
        first = SplitReader(training.dataset, training.manifest, "train", names).rows_at([0])
        template = template_of(training.spec.files)
        example, *_ = template.examples(*conversations(first)[0], training.config.text.max_tokens)
        yield f"It learns what stands in double brackets: {rows.masked(template, example)}"
        yield f"It validates on {count(training.manifest.splits['val'].rows, 'row')}."

    def make_model(self, architecture: Architecture, spec: TaskSpec) -> nn.Module:
        from sparkdl_sync.recipes.chat.model import build

        model: nn.Module = build(spec.files)
        return model

    def stored_model(self, exported: Exported) -> nn.Module:
        from sparkdl_sync.recipes.chat.model import build

        model: nn.Module = build(exported.files, is_blank=True)
        return model

    def task(self, config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()) -> Task:
        from sparkdl_sync.dataset.loader import Loader
        from sparkdl_sync.engine.optim import built_in
        from sparkdl_sync.engine.task import Task
        from sparkdl_sync.recipes.chat.model import for_training
        from sparkdl_sync.recipes.chat.step import ChatStep, PackingEncoder

        return Task(
            make_model=lambda: for_training(spec.files, recomputes=config.activation_checkpointing),
            make_optimizer=lambda model: built_in.build(model, config),
            loader=Loader(PackingEncoder(spec.schema, template_of(spec.files), config.text.max_tokens)),
            step=ChatStep(config.label_smoothing),
        )

    def set_up(self, training: Training, worker: Worker) -> Setup:
        from sparkdl_sync.recipes.chat.model import for_training

        setup = super().set_up(training, worker)
        recomputes = training.config.activation_checkpointing
        blank = functools.partial(for_training, training.spec.files, recomputes=recomputes, is_blank=True)
        return setup._replace(task=replace(setup.task, make_model=blank))

    def initialise(self, model: nn.Module, training: Training, worker: Worker) -> None:
        from sparkdl_sync.recipes.chat.model import load_pretrained

        if not training.start_weights:
            raise UsageError("The run's checkpoints have all been lost. Repeat the command, and it starts anew.")
        if not training.config.init_from:
            load_pretrained(model, training.start_weights.file)
        else:
            super().initialise(model, training, worker)


def _adapter_file(config: RunConfig) -> dict[str, bytes]:
    return {ADAPTER: config.lora.model_dump_json().encode()} if config.lora.rank else {}
