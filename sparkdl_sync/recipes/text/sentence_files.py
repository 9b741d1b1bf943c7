"""Reads the files in which sentence-transformers says how a model prepares a text and pools its tokens."""

from __future__ import annotations

import base64
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from sparkdl_sync.console import say
from sparkdl_sync.extras import required
from sparkdl_sync.recipes.text.pooled import ACTIVATIONS, POOLS, Dense, Pooling

_WHOLE_MODEL = "config_sentence_transformers.json"
# Early releases have a flag for each mode, in the order of `POOLS`.
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


def settings(source: str, name: str) -> Any:
    """Read one of an opened model's JSON files. One that it lacks is empty."""
    file = _file(source, name)
    return json.loads(Path(file).read_bytes()) if file else {}


def encoder_settings(source: str) -> Any:
    """Early releases named this file after the architecture."""
    kind = settings(source, "config.json").get("model_type", "bert")
    return settings(source, "sentence_bert_config.json") or settings(source, f"sentence_{kind}_config.json")


def add_preparation(source: str, backend: Any) -> None:
    """Let a tokenizer do what sentence-transformers does to a text first."""
    if not settings(source, "modules.json"):
        return
    normalizers = required("tokenizers").normalizers
    steps = [normalizers.Strip()]
    if prompt := _prompt(source):
        say(f"Each text gets the model's default prompt, {prompt!r}.")
        steps.insert(0, normalizers.Prepend(prompt))
    if encoder_settings(source).get("do_lower_case"):
        steps.append(normalizers.Lowercase())
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)


def pooling(source: str, tokenizer: Any) -> Pooling | None:
    """Read how a model makes one vector of its tokens, if it says."""
    found = None
    for module in settings(source, "modules.json"):
        kind = module["type"].rpartition(".")[2]
        config = settings(source, f"{module['path']}/config.json") if kind in ("Pooling", "Dense") else {}
        if kind == "Pooling":
            found = _pooling(source, config, tokenizer)
        elif found and kind == "Normalize":
            found = found.changed(steps=(*found.steps, None))
        elif found and kind == "Dense" and (dense := _dense(source, module["path"], config)):
            found = found.changed(steps=(*found.steps, dense))
        elif kind != "Transformer":
            return Pooling(unsupported=(kind,))
    return found


def _pooling(source: str, config: dict[str, Any], tokenizer: Any) -> Pooling:
    flagged = [mode for mode, flag in zip(POOLS, _FLAGS, strict=True) if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    prompt_tokens = 0
    if not config.get("include_prompt", True) and (prompt := _prompt(source)):
        ids = tokenizer(prompt).input_ids
        prompt_tokens = len(ids) - (ids[-1] in tokenizer.all_special_ids)
    return Pooling(
        modes=tuple(modes),
        prompt_tokens=prompt_tokens,
        width=settings(source, _WHOLE_MODEL).get("truncate_dim"),
        unsupported=tuple(mode for mode in modes if mode not in POOLS),
    )


def _dense(source: str, folder: str, config: dict[str, Any]) -> Dense | None:
    """Give None for a layer that is more than a linear one of the pooled vector, with a usual activation."""
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    names = {config.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
    if activation not in ACTIVATIONS or config.get("use_residual") or names != {"sentence_embedding"}:
        return None
    if file := _file(source, f"{folder}/model.safetensors"):
        stored = safetensors.torch.load_file(file)
    else:
        stored = torch.load(_file(source, f"{folder}/pytorch_model.bin"), "cpu", weights_only=True)
    weights = {name.removeprefix("linear."): tensor.float().contiguous() for name, tensor in stored.items()}
    return Dense(activation=activation, weights=base64.b64encode(safetensors.torch.save(weights)).decode())


def _prompt(source: str) -> str | None:
    model = settings(source, _WHOLE_MODEL)
    prompt: str | None = (model.get("prompts") or {}).get(model.get("default_prompt_name"))
    return prompt


def _file(source: str, name: str) -> Any:
    return required("transformers").utils.cached_file(source, name, _raise_exceptions_for_missing_entries=False)
