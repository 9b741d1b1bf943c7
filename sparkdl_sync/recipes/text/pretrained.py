"""The driver fetches a Hugging Face model's tokenizer and weights once, and the run keeps them.

Executors may have no internet, and a model on the hub may change while a run is under way.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch

from sparkdl_sync.console import say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.text.extra import required
from sparkdl_sync.storage import Location, locate


def tokenizer(name: str, max_tokens: int, folder: Location) -> bytes:
    """Give a tokenizer's one file, set to cut and to pad. It is kept in `folder`."""
    file = kept_file(folder, "tokenizer", name, max_tokens)
    if not file.exists():
        say(f"Fetching the tokenizer of {name}.")
        with opened(name) as source:
            loaded = required("transformers").AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(loaded.all_special_tokens):
            raise UsageError(f"{name} has no tokenizer.json, and none can be made from its files. Use another model.")
        backend = loaded.backend_tokenizer
        backend.enable_truncation(min(max_tokens, loaded.model_max_length))
        # A model that was never padded, such as GPT-2, is masked where it is.
        pad = loaded.pad_token or loaded.eos_token or loaded.unk_token
        backend.enable_padding(direction=loaded.padding_side, pad_id=loaded.convert_tokens_to_ids(pad), pad_token=pad)
        file.write(backend.to_str().encode())
    return file.read()


def vocabulary_size(tokenizer_file: bytes) -> int:
    """Count the ids that a tokenizer may give."""
    return int(required("tokenizers").Tokenizer.from_str(tokenizer_file.decode()).get_vocab_size())


def architecture(name: str, folder: Location) -> bytes:
    """Give a model's config.json. It is kept in `folder`."""
    file = kept_file(folder, "transformer", name)
    if not file.exists():
        with opened(name) as source:
            config = required("transformers").AutoConfig.from_pretrained(source, trust_remote_code=False)
        if type(config) not in required("transformers").MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise UsageError(
                f"{name} is a {config.model_type}, which does not classify text. Use an encoder like BERT."
            )
        described = {key: value for key, value in json.loads(config.to_json_string()).items() if key[0] != "_"}
        file.write(json.dumps(described, sort_keys=True).encode())
    return file.read()


def fetch_weights(name: str, target: Location) -> None:
    """Keep the weights of a model's encoder, without any head, where every worker can read them."""
    say(f"Fetching the weights of {name}.")
    with opened(name) as source:
        model, found = required("transformers").AutoModel.from_pretrained(
            source, trust_remote_code=False, output_loading_info=True
        )
    # The library draws what the files lack, such as a pooler. Those must follow from the run's seed instead.
    given = {key: value for key, value in model.state_dict().items() if key not in found["missing_keys"]}
    target.write(
        safetensors.torch.save({key: value.detach().float().contiguous().clone() for key, value in given.items()})
    )


def kept_file(folder: Location, kind: str, *identity: Any) -> Location:
    """Give the place of something that a run keeps. Stored runs depend on these names."""
    return folder / f"{kind}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]}.json"


@contextlib.contextmanager
def opened(name: str) -> Iterator[str]:
    """Give a name or a folder that `transformers` can read within the block, and explain its failures."""
    try:
        with quiet(), tempfile.TemporaryDirectory() as copy:
            yield _local_copy(locate(name), Path(copy)) if "://" in name else name
    except UsageError:
        raise
    except Exception as error:  # The hub's client raises many types.
        raise UsageError(
            f"Could not read the model {name}: {str(error).strip().partition(chr(10))[0]}\n"
            "Check its name. Without internet, save it with save_pretrained elsewhere, and give that folder."
        ) from None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back the notes of `transformers`, and its progress bars unless a terminal shows them."""
    logging = required("transformers").utils.logging
    verbosity = logging.get_verbosity()
    shows_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()


def _local_copy(folder: Location, copy: Path) -> str:
    if not folder.is_dir():
        raise UsageError(f"There is no model's folder at {folder}.{folder.suggestion()}")
    for entry in folder.list():
        if not entry.is_dir:
            (copy / entry.name).write_bytes((folder / entry.name).read())
    return str(copy)
