"""The model of the recipe `finetune-text`: Hugging Face's own classifier on top of an encoder."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparkdl_sync.engine import tensor_files
from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import required
from sparkdl_sync.recipes.text.packing import can_pack, heeds_padding, packing
from sparkdl_sync.recipes.text.pooled import Pooling
from sparkdl_sync.recipes.text.pretrained import POOLING, kept_file
from sparkdl_sync.storage import Location

_TEXTS_IN_A_GROUP = 8
_NOT_OF_THE_ENCODER = {
    *("id2label", "label2id", "problem_type", "dtype", "torch_dtype", "attn_implementation", "auto_map"),
    POOLING,
}


class Batching(NamedTuple):
    """How texts of different lengths share a pass."""

    packs: bool  # whether a CPU lays them end to end
    heeds_padding: bool = False  # A text then goes only with those of its own length.


def build(architecture: bytes, tokenizer: bytes, outputs: int) -> nn.Module:
    """Make a model with new weights. A stored config names only a class of the library, and never any code."""
    transformers = required("transformers")
    config = config_of(architecture, tokenizer, num_labels=outputs)
    model: Any = transformers.AutoModelForSequenceClassification.from_config(config, trust_remote_code=False)
    # A step sees a few hundred of the words, and those are often half of the weights.
    model.get_input_embeddings().sparse = True
    built: nn.Module = model
    return built


def config_of(architecture: bytes, tokenizer: bytes, **changes: Any) -> Any:
    """Give the library's config for a stored architecture."""
    described = {key: value for key, value in json.loads(architecture).items() if key not in _NOT_OF_THE_ENCODER}
    if described.get("pad_token_id") is None:
        described["pad_token_id"] = json.loads(tokenizer)["padding"]["pad_id"]
    # BigBird would make this change itself, for good, at whichever batch of short texts a worker first meets.
    if described.get("attention_type") == "block_sparse":
        described["attention_type"] = "original_full"
    return required("transformers").AutoConfig.for_model(**described | changes)


def pooling_of(architecture: bytes) -> Pooling | None:
    """Give the pooling of a sentence encoder, or None for another model."""
    described = json.loads(architecture).get(POOLING)
    return Pooling.model_validate(described) if described else None


def load_encoder(model: Any, file: Location) -> dict[str, Tensor]:
    """Give a new model its pretrained encoder, and return all the weights. The head stays as it was drawn."""
    try:
        weights = tensor_files.read(file)
        model.base_model.load_state_dict(weights, strict=False)
    except (tensor_files.DamagedError, RuntimeError) as error:
        raise UsageError(f"{file} is damaged ({str(error)[:200]}). Delete it, and it is fetched again.") from None
    return weights


def batching_for_run(architecture: bytes, tokenizer: bytes, folder: Location) -> Batching:
    """Decide for all of a run's workers how texts share a pass. The answer is kept in `folder`."""
    # Another release of the library may call its layers otherwise.
    file = kept_file(folder, "packing", architecture, required("transformers").__version__)
    if not file.exists():
        with torch.device("meta"):
            model = build(architecture, tokenizer, outputs=2)
        file.write_json({"packs": can_pack(model), "heeds_padding": heeds_padding(model)})
    return Batching(**file.read_json())


def forward(model: nn.Module, inputs: Mapping[str, Tensor], batching: Batching | None = None) -> Tensor:
    """Give the logits. Dropout's masks depend on how texts share a pass, so training says that. Scoring need not."""
    mask = inputs["attention_mask"]
    packs, never_pads = batching or (mask.is_cpu and can_pack(model), heeds_padding(model))
    if mask.is_cpu and packs and not never_pads and mask[:, 0].all():
        with packing(model, mask):
            logits: Tensor = model(**inputs).logits
        return logits
    return by_length(lambda group: model(**group).logits, inputs, never_pads=never_pads)


def by_length(
    apply: Callable[[Mapping[str, Tensor]], Tensor], inputs: Mapping[str, Tensor], *, never_pads: bool
) -> Tensor:
    """Apply a function to texts. A CPU pays for every padded token, so there they go in groups of about one length."""
    mask = inputs["attention_mask"]
    if not (mask.is_cpu or never_pads):
        return apply(inputs)
    lengths, order = mask.sum(1).sort(stable=True)
    sizes = lengths.unique_consecutive(return_counts=True)[1].tolist() if never_pads else _TEXTS_IN_A_GROUP
    groups = []
    for rows in order.split(sizes):
        # A text without tokens is a single pad, as it is alone.
        used = mask[rows].any(0) if mask[rows].any() else slice(1 if never_pads else None)
        groups.append(apply({name: tensor[rows][:, used] for name, tensor in inputs.items()}))
    return torch.cat(groups)[order.argsort()]
