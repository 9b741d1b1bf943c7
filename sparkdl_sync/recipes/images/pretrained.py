"""The driver's side of fine-tuning: a timm model's preprocessing, and its weights. Executors have no internet."""

from __future__ import annotations

import io
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import say
from sparkdl_sync.engine import tensor_files
from sparkdl_sync.errors import UsageError, did_you_mean, first_line
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.storage import Location


def preprocessing(config: RunConfig) -> dict[str, Any]:
    """Give the model's own `image` settings by dotted name, except those that the user has set."""
    name = config.model
    if not timm.is_model(name):
        hint = did_you_mean(name.partition(".")[0], timm.list_models())
        raise UsageError(f"timm has no model '{name}'.{hint} timm.list_models(pretrained=True) lists them.")
    try:
        known: Any = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise UsageError(f"timm has no weights '{name}'. It has: {', '.join(tags[:10])}.") from None
    known = known or timm.models.PretrainedCfg()
    if known.fixed_input_size and config.image.size not in (None, known.input_size[1]):
        raise UsageError(f"{name} takes only {known.input_size[1]} pixels. Leave image.size out.")
    own = {
        "size": known.input_size[1],
        "crop_fraction": min(known.crop_pct or 0.875, 1),
        "interpolation": "bilinear" if known.interpolation == "bilinear" else "bicubic",
        "mean": known.mean,
        "std": known.std,
    }
    return {f"image.{key}": value for key, value in own.items() if key not in config.image.model_fields_set}


def fetch(model: str, file: Location | None, target: Location) -> None:
    """Keep the weights of a file, or else of the hub, where every worker can read them."""
    tensor_files.write(target, read_weights(model, file))


def read_weights(model: str, file: Location | None) -> dict[str, Tensor]:
    """Give the weights of a file, or else of the hub."""
    say(f"Reading the weights of {model} from {file}." if file else f"Fetching the weights of {model}.")
    return _from_file(file) if file else _from_hub(model)


def _from_hub(name: str) -> dict[str, Tensor]:
    try:
        return dict(timm.create_model(name, pretrained=True).state_dict())
    except Exception as error:  # The hub's client raises many types.
        raise UsageError(
            f"Could not fetch the weights of {name}: {first_line(error)}\n"
            "Download them on a machine that reaches Hugging Face, and set finetune.weights=FILE."
        ) from None


def _from_file(file: Location) -> dict[str, Tensor]:
    if not file.exists() or file.is_dir():
        raise UsageError(f"finetune.weights={file} is not a file.{file.suggestion()}")
    if len(parts := Checkpoints(file.parent).files_with(file)) > 1:
        return {name: tensor for part in parts for name, tensor in tensor_files.read(part).items()}
    data = file.read()
    loaded: Any
    try:
        loaded = (
            safetensors.torch.load(data)
            if data[8:9] == b"{"
            else torch.load(io.BytesIO(data), "cpu", weights_only=True)
        )
        loaded = next((loaded[key] for key in ("state_dict", "model") if isinstance(loaded.get(key), dict)), loaded)
        return {name.removeprefix("module."): tensor for name, tensor in loaded.items() if isinstance(tensor, Tensor)}
    except Exception as error:
        raise UsageError(
            f"{file} is not a state dict of plain tensors ({type(error).__name__}). Save it with safetensors."
        ) from None
