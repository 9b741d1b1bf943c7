"""The model of the recipe `finetune-text`: Hugging Face's own classifier on top of an encoder."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import required
from sparkdl_sync.recipes.text.packing import can_pack, packing
from sparkdl_sync.recipes.text.pretrained import kept_file
from sparkdl_sync.storage import Location

_TEXTS_IN_A_GROUP = 8


def build(architecture: bytes, tokenizer: bytes, outputs: int) -> nn.Module:
    """Make a model with new weights. A stored config names only a class of the library, and never any code."""
    transformers = required("transformers")
    described = json.loads(architecture)
    for key in ("id2label", "label2id", "problem_type", "dtype", "torch_dtype", "attn_implementation", "auto_map"):
        described.pop(key, None)
    if described.get("pad_token_id") is None:
        described["pad_token_id"] = json.loads(tokenizer)["padding"]["pad_id"]
    # BigBird would make this change itself, for good, at whichever batch of short texts a worker first meets.
    if described.get("attention_type") == "block_sparse":
        described["attention_type"] = "original_full"
    config = transformers.AutoConfig.for_model(**described | {"num_labels": outputs})
    model: Any = transformers.AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
    # A step sees a few hundred of the words, and those are often half of the weights.
    model.get_input_embeddings().sparse = True
    built: nn.Module = model
    return built


def load_encoder(model: Any, file: Location) -> None:
    """Give a new model its pretrained encoder. The head stays as it was drawn."""
    try:
        model.base_model.load_state_dict(safetensors.torch.load(file.read()), strict=False)
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise UsageError(f"{file} is damaged ({str(error)[:200]}). Delete it, and it is fetched again.") from None


def packs_texts(architecture: bytes, tokenizer: bytes, folder: Location) -> bool:
    """Decide for all of a run's workers whether a CPU packs its texts. The answer is kept in `folder`."""
    # Another release of the library may call its layers otherwise.
    file = kept_file(folder, "packing", architecture, required("transformers").__version__)
    if not file.exists():
        with torch.device("meta"):
            model = build(architecture, tokenizer, outputs=2)
        file.write_json({"packs": can_pack(model)})
    return bool(file.read_json()["packs"])


def forward(model: nn.Module, inputs: Mapping[str, Tensor], packs: bool | None = None) -> Tensor:
    """Give the logits. Dropout's masks depend on whether texts are packed, so training says that. Scoring need not."""
    mask = inputs["attention_mask"]
    if mask.is_cpu and (can_pack(model) if packs is None else packs) and mask[:, 0].all():
        with packing(model, mask):
            logits: Tensor = model(**inputs).logits
        return logits
    return by_length(lambda group: model(**group).logits, inputs)


def by_length(apply: Callable[[Mapping[str, Tensor]], Tensor], inputs: Mapping[str, Tensor]) -> Tensor:
    """Apply a function to texts. A CPU pays for every padded token, so there they go in groups of about one length."""
    mask = inputs["attention_mask"]
    if not mask.is_cpu:
        return apply(inputs)
    order = mask.sum(1).argsort(stable=True)
    groups = []
    for rows in order.split(_TEXTS_IN_A_GROUP):
        used = mask[rows].any(0) if mask[rows].any() else slice(None)
        groups.append(apply({name: tensor[rows][:, used] for name, tensor in inputs.items()}))
    return torch.cat(groups)[order.argsort()]
