"""Writes a language model, or only its adapter, as a folder that `from_pretrained` loads, with its template."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from sparkdl_sync.columns.chat import asked
from sparkdl_sync.columns.chat_template import rendered, template_of
from sparkdl_sync.columns.column import Cells
from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import loaded_model, quiet_transformers, required
from sparkdl_sync.formats.encoding_files import ADAPTER
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.serving.export import build_model
from sparkdl_sync.serving.portable.checking import Written, checked_difference
from sparkdl_sync.serving.portable.transformers_folder import merged

_TOKENS_CHECKED = 64


@torch.no_grad()
def write(exported: Exported, cells: Cells, folder: Path, *, as_adapter: bool) -> Written:
    """Write the folder, and check the tokens and the logits that the library gets from it."""
    template = template_of(exported.files)
    (column,) = exported.card.inputs.features
    conversations = list(map(json.loads, column.read(cells).values.to_pylist()))
    prompts = [torch.tensor([template.prompt(messages)[:_TOKENS_CHECKED]]) for messages in conversations]
    model: Any = build_model(exported)
    expected = [model(input_ids=prompt).logits[0, -1] for prompt in prompts]
    remarks = []
    with quiet_transformers():
        template.tokenizer.save_pretrained(folder)
        if as_adapter:
            base = exported.card.architecture
            base = os.path.abspath(base) if os.path.isdir(base) else base
            loaded = _with_saved_adapter(model, base, folder)
            remarks.append(f"It needs its base, {base}.")
        else:
            (merged(model) if ADAPTER in exported.files else model).save_pretrained(folder)
            del model
            loaded = loaded_model(transformers.AutoModelForCausalLM, str(folder))
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    for messages in conversations:
        text = rendered(tokenizer, asked(messages), as_prompt=True)
        if tokenizer.encode(text, add_special_tokens=False) != template.prompt(messages):
            raise UsageError("transformers loads this tokenizer otherwise than it was stored. Use run.model.")
    got = (loaded.eval()(input_ids=prompt).logits[0, -1] for prompt in prompts)
    return Written(max(map(checked_difference, got, expected)), remarks)


def _with_saved_adapter(model: Any, base: str, folder: Path) -> Any:
    """Save the adapter, and load it again. A base in a local folder is read from there, since it may have changed."""
    model.active_peft_config.base_model_name_or_path = base
    model.save_pretrained(folder, save_embedding_layers=False)
    model.generation_config.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # peft leaves an empty form.
    is_local = os.path.isdir(base)
    plain = loaded_model(transformers.AutoModelForCausalLM, base, dtype=torch.float32) if is_local else model.unload()
    return required("peft").PeftModel.from_pretrained(plain, folder)
