"""The model of `finetune-chat`: the library's own, with any adapters from peft."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sparkdl_sync.columns.chat_template import CHAT, ChatFile
from sparkdl_sync.config.schema import Lora
from sparkdl_sync.console import one_line
from sparkdl_sync.engine import tensor_files
from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import quiet_transformers, required
from sparkdl_sync.formats.encoding_files import ADAPTER, TRANSFORMER
from sparkdl_sync.recipes.chat.packing import attend_by_row
from sparkdl_sync.storage import Location
from sparkdl_sync.torch_private import undrawn_matrices

_NOT_OF_THE_ARCHITECTURE = {"dtype", "torch_dtype", "attn_implementation", "auto_map"}


def build(files: Mapping[str, bytes], *, is_blank: bool = False) -> Any:
    """Make a model with new weights, in float32. A stored config names only a class of the library.

    The matrices of a blank one, but for its adapters, take no memory until they are loaded.
    """
    transformers = required("transformers")
    chat = ChatFile.model_validate_json(files[CHAT])
    described = {
        key: value for key, value in json.loads(files[TRANSFORMER]).items() if key not in _NOT_OF_THE_ARCHITECTURE
    }
    with quiet_transformers(), undrawn_matrices() if is_blank else contextlib.nullcontext():
        config = transformers.AutoConfig.for_model(**described)
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False).float()
    # The pretrained model's settings for sampling are left behind, so that the export too is greedy by default.
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=list(chat.stop_ids), pad_token_id=chat.stop_ids[0], do_sample=False, repetition_penalty=1.0
    )
    return _with_adapters(model, Lora.model_validate_json(files[ADAPTER])) if ADAPTER in files else model


def for_training(files: Mapping[str, bytes], *, recomputes: bool, is_blank: bool = False) -> nn.Module:
    model = build(files, is_blank=is_blank)
    with quiet_transformers():
        attend_by_row(plain(model))
    if recomputes:
        # The library has renamed this method.
        enable = getattr(plain(model), "activation_checkpointing_enable", None)
        (enable or plain(model).gradient_checkpointing_enable)({"use_reentrant": False})
    built: nn.Module = model
    return built


def _with_adapters(model: nn.Module, lora: Lora) -> Any:
    peft = required("peft")
    assert lora.rank is not None
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=list(lora.layers) or "all-linear",
    )
    names = {name.rpartition(".")[2] for name, layer in model.named_modules() if _is_matrix(layer)}
    names -= {name for name, layer in model.named_children() if _is_matrix(layer)}  # the output layer
    if unknown := [name for name in lora.layers if name not in names]:
        raise UsageError(f"lora.layers names {unknown[0]}, and the model's are {', '.join(sorted(names))}.")
    with warnings.catch_warnings(action="ignore"):  # It says that it has allowed for GPT-2's transposed layers.
        return peft.get_peft_model(model, config)


def _is_matrix(layer: nn.Module) -> bool:
    return isinstance(layer, (nn.Linear, required("transformers").Conv1D))


def plain(model: Any) -> Any:
    """Give the library's model within one that has adapters. Its layers still apply them."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@torch.no_grad()
def load_pretrained(model: nn.Module, file: Location) -> None:
    """Give a new model its pretrained weights. Any adapters stay as they were drawn."""
    own = {name.replace(".base_layer.", "."): tensor for name, tensor in plain(model).state_dict().items()}
    try:
        for name, tensor in tensor_files.read(file).items():
            own[name].copy_(tensor)
    except (tensor_files.DamagedError, RuntimeError, KeyError) as error:
        raise UsageError(f"{file} is damaged ({one_line(str(error))}). Delete it, and it is fetched again.") from None
