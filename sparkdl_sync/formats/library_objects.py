"""What the models of transformers, PEFT, sentence-transformers and Lightning hold besides modules.

Settings are stored as data. What would fetch code from a hub, or serves only training, is left out.
Stored files name the functions in `REBUILDERS`.
"""

from __future__ import annotations

import functools
import importlib
import pickle
import re
import types
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from sparkdl_sync.errors import UsageError

FUNCTIONS = ("torch.nn.functional", "torch._C._nn")
# Importing these only defines things.
IMPORTABLE = re.compile(
    r"transformers\.(models\.\w+\.(modeling|configuration|tokenization)_\w+|activations|pytorch_utils"
    r"|generation\.configuration_utils|tokenization_utils_tokenizers)"
    r"|peft\.(peft_model|tuners|utils)(\.\w+)*|sentence_transformers(\.[a-z]\w*)+|tokenizers(\.models)?"
)
# The classes that hold settings or a vocabulary, and their subclasses.
_SETTINGS = re.compile(
    r"transformers\..*\.(Pre[tT]rainedConfig|GenerationConfig|TokenizersBackend)|peft\..*Config"
    r"|tokenizers\.(Tokenizer|AddedToken|models\.Model)|sentence_transformers\..*\.(InputFormatter|\w*ModelCardData)"
    r"|torch\.torch_version\.TorchVersion"
)
_FETCHES_CODE = {"_use_kernels", "use_kernels", "kernel_config", "trust_remote_code"}
_CHOOSES_A_KERNEL = ("_attn_implementation", "_experts_implementation")
_LOCAL_KERNELS = (None, True, False, "auto", "eager", "sdpa", "grouped_mm", "batched_mm")
_LEFT_OUT = {"_kernels_mode", "_weight_conversions", "_require_grads_hook", "_require_grads_hooks"}
_METHODS = {"prepare_inputs_for_generation", "_prepare_encoder_decoder_kwargs_for_generation"}
_LIGHTNING = ("lightning.fabric.utilities.data", "lightning_fabric.utilities.data")


class Pickler(pickle.Pickler):
    """Writes those parts in a form that the restricted unpickler can be allowed."""

    def reducer_override(self, value: Any) -> Any:
        home = type(value).__module__
        if isinstance(value, types.MethodType) and value.__name__ in _METHODS:
            return method, (value.__self__, value.__name__)
        if type(value) is functools.partial and not value.args:
            return with_options, (value.func, value.keywords)
        if home in _LIGHTNING and isinstance(value, dict):
            return hyperparameters, (home, dict(value))
        if not isinstance(value, nn.Module):
            return NotImplemented
        reduced: Any = value.__reduce_ex__(2)
        if not isinstance(reduced, str) and reduced[0].__module__.startswith("kernels."):
            return plain_kernel, reduced[1]
        has_plain_state = len(reduced) > 2 and isinstance(reduced[2], dict)
        return (*reduced[:2], _for_scoring(reduced[2]), *reduced[3:]) if has_plain_state else reduced


def _for_scoring(state: dict[str, Any]) -> dict[str, Any]:
    kept = {key: None if key in _FETCHES_CODE else value for key, value in state.items() if key not in _LEFT_OUT}
    # Checkpointing of activations leaves a function in each layer, and a local one as a hook on the embeddings.
    if kept.pop("_gradient_checkpointing_func", None):
        kept["gradient_checkpointing"] = False
    hooks = state.get("_forward_hooks", {}).items()
    kept["_forward_hooks"] = OrderedDict(
        (key, hook) for key, hook in hooks if getattr(hook, "__name__", "") != "make_inputs_require_grads"
    )
    return kept


def holds_settings(found: type) -> bool:
    """Tell whether a class is a library's for settings or a vocabulary."""
    return any(_SETTINGS.fullmatch(f"{base.__module__}.{base.__name__}") for base in found.__mro__)


def require_no_fetching(state: Mapping[Any, Any]) -> None:
    """Refuse an object's state with which a library would fetch code."""
    for key, value in state.items():
        if (key in _FETCHES_CODE and value) or (str(key).startswith(_CHOOSES_A_KERNEL) and value not in _LOCAL_KERNELS):
            raise UsageError(f"The stored model could fetch code through its {key}, so it is not loaded.")


def method(owner: nn.Module, name: str) -> types.MethodType:
    """PEFT keeps some methods of its base model."""
    if name not in _METHODS:
        raise UsageError(f"The stored model could call {name}, so it is not loaded.")
    return types.MethodType(getattr(type(owner), name), owner)


def with_options(function: Any, options: dict[str, Any]) -> Any:
    """A layer may keep one of torch's functions with its options, such as an approximate GELU."""
    if function.__module__ not in FUNCTIONS:
        raise UsageError(f"The stored model could call {function.__name__}, so it is not loaded.")
    return functools.partial(function, **options)


def hyperparameters(module: str, values: dict[str, Any]) -> Any:
    """Lightning keeps them in a dict of its own class."""
    if module not in _LIGHTNING:
        raise UsageError(f"The stored model could call {module}.AttributeDict, so it is not loaded.")
    return importlib.import_module(module).AttributeDict(values)


def plain_kernel(module: str, name: str) -> nn.Module:
    """transformers wraps a function that a kernel may replace in a module. A new one runs the function itself."""
    found = getattr(importlib.import_module(module), name) if IMPORTABLE.fullmatch(module) else None
    if not isinstance(found, nn.Module):
        raise UsageError(f"The stored model could call {module}.{name}, so it is not loaded.")
    return type(found)()


REBUILDERS = (method, with_options, hyperparameters, plain_kernel)
