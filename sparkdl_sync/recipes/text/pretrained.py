"""The driver fetches a Hugging Face model's tokenizer and weights once, and the run keeps them.

Executors may have no internet, and a model on the hub may change while a run is under way.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from sparkdl_sync.console import say, some
from sparkdl_sync.engine import tensor_files
from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import loaded_model, quiet_transformers, required
from sparkdl_sync.recipes.text import head, sentence_files
from sparkdl_sync.recipes.text.pooled import Pooling
from sparkdl_sync.storage import Location, locate

# The key that a stored architecture has besides the library's.
POOLING = "sentence_pooling"
# For a model that states no limit. Attention's memory grows with the square of a text's length.
_TOKENS_WITHOUT_A_LIMIT = 512


def tokenizer(name: str, max_tokens: int, folder: Location) -> bytes:
    """Give a tokenizer's one file, set to cut and to pad. It is kept in `folder`."""
    file = kept_file(folder, "tokenizer", name, max_tokens)
    if not file.exists():
        say(f"Fetching the tokenizer of {name}.")
        with opened(name) as source:
            content = tokenizer_file(name, source, max_tokens)
        file.write(content)
    return file.read()


def tokenizer_file(name: str, source: str, max_tokens: int | None) -> bytes:
    """Make a tokenizer that cuts a text where its model needs it, and pads so that the text's outputs stay the same."""
    loaded = _load_tokenizer(name, source)
    config = _config(source)
    limits = [max_tokens, _stated_limit(source, loaded), _positions(config)]
    limit = min(filter(None, limits), default=_TOKENS_WITHOUT_A_LIMIT)
    added = loaded.num_special_tokens_to_add()
    if limit <= added:
        raise UsageError(f"A limit of {limit} leaves no room for text: {name} adds {added} tokens. Raise max_tokens.")
    # Padding on the left would shift a text's positions. XLNet's are relative, and it reads the last one.
    side = "left" if getattr(config, "summary_type", None) == "last" else "right"
    if side != loaded.padding_side:
        say(f"Texts are padded on the {side}, though the tokenizer of {name} pads on the {loaded.padding_side}.")
    backend = loaded.backend_tokenizer
    backend.enable_truncation(limit, direction=loaded.truncation_side)
    backend.enable_padding(direction=side, pad_id=loaded.pad_token_id, pad_token=loaded.pad_token)
    sentence_files.add_preparation(source, backend)
    return str(backend.to_str()).encode()


def _load_tokenizer(name: str, source: str) -> Any:
    loaded = required("transformers").AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(loaded.all_special_tokens):
        raise UsageError(f"{name} has no tokenizer.json, and none can be made from its files. Use another model.")
    # A model that was never padded, such as GPT-2, is masked where it is.
    loaded.pad_token = loaded.pad_token or loaded.eos_token or loaded.unk_token
    if loaded.pad_token is None:
        raise UsageError(f"The tokenizer of {name} has no token to pad with. Set its pad_token, and save it again.")
    return loaded


def _config(source: str) -> Any:
    """Give the config of a tokenizer's model, or None if it comes with no model that the library knows."""
    transformers = required("transformers")
    if sentence_files.settings(source, "config.json").get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).get_text_config()


def _stated_limit(source: str, loaded: Any) -> int | None:
    """Give a sentence-transformers model's limit, or else its tokenizer's."""
    sentence = sentence_files.encoder_settings(source)
    options = sentence.get("processor_kwargs") or sentence.get("tokenizer_args") or {}
    limit = options.get("model_max_length") or sentence.get("max_seq_length") or loaded.model_max_length
    return int(limit) if limit < sys.maxsize else None  # The library writes 1e30 for no limit.


def _positions(config: Any) -> int | None:
    """Count the tokens that a model has positions for. The library maps GPT-2's `n_positions` to the usual name."""
    count = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return count - _first_position(config) if count and count > 0 else None


def _first_position(config: Any) -> int:
    """RoBERTa and its kin count positions from after their pad id. Only their layers show that, not their config."""
    transformers = required("transformers")
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return 0
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    table = dict(model.named_modules()).get("embeddings.position_embeddings")
    pad_id = getattr(table, "padding_idx", None)
    return 0 if pad_id is None else int(pad_id) + 1


def vocabulary_size(tokenizer_file: bytes) -> int:
    """Count the ids that a tokenizer may give."""
    return int(required("tokenizers").Tokenizer.from_str(tokenizer_file.decode()).get_vocab_size())


def architecture(name: str, folder: Location) -> bytes:
    """Give a model's config.json, with the id that its tokenizer pads with. It is kept in `folder`."""
    file = kept_file(folder, "transformer", name)
    if not file.exists():
        with opened(name) as source:
            config = required("transformers").AutoConfig.from_pretrained(source, trust_remote_code=False)
            if type(config) not in required("transformers").MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
                raise UsageError(
                    f"{name} is a {config.model_type}, which does not classify text. Use an encoder like BERT."
                )
            _share_pad_id(name, config.get_text_config(), _load_tokenizer(name, source).pad_token_id)
            # The library forgets a label2id that comes without its inverse.
            named = sentence_files.settings(source, "config.json").get("label2id") or {}
            content = described(config, pooling(name, source), label2id=named)
        file.write(content)
    return file.read()


def pooling(name: str, source: str) -> Pooling | None:
    """Read how an opened model makes one vector of its tokens, if it says."""
    return sentence_files.pooling(source, _load_tokenizer(name, source))


def described(config: Any, pooling: Pooling | None, **changes: Any) -> bytes:
    """Give what a stored model keeps of its architecture: the library's config, and any pooling."""
    content = {key: value for key, value in json.loads(config.to_json_string()).items() if key[0] != "_"}
    if pooling:
        content[POOLING] = pooling.model_dump()
    return json.dumps(content | changes, sort_keys=True).encode()


def _share_pad_id(name: str, config: Any, pad_id: int) -> None:
    """A decoder's classifier finds a text's last token by the config's pad id, and ignores the mask."""
    if pad_id >= getattr(config, "vocab_size", sys.maxsize):
        raise UsageError(f"{name} has no embedding for its pad id {pad_id}. Save its tokenizer with another pad_token.")
    if _first_position(config) == 0:  # Otherwise another id would shift the positions.
        config.pad_token_id = pad_id


def fetch_weights(name: str, target: Location) -> None:
    """Keep the weights of a model's encoder, and a classifier's head, where every worker can read them."""
    say(f"Fetching the weights of {name}.")
    transformers = required("transformers")
    with opened(name) as source:
        classes = sentence_files.settings(source, "config.json").get("architectures") or ()
        has_head = any(each.endswith("ForSequenceClassification") for each in classes)
        auto = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
        model, found = loaded_model(auto, source, output_loading_info=True)
    encoder = f"{model.base_model_prefix}." if has_head else ""
    require_whole(name, [key for key in found["missing_keys"] if key.startswith(encoder)])
    given = {}
    for key, value in model.state_dict().items():
        # The library draws what the files lack, such as a pooler. Those must follow from the run's seed instead.
        if key not in found["missing_keys"]:
            stored = key.removeprefix(encoder) if key.startswith(encoder) else head.PREFIX + key
            given[stored] = value.float()
    tensor_files.write(target, given)


def require_whole(name: str, missing: Iterable[str]) -> None:
    """Refuse an encoder whose files lack weights, which the library would draw at random. A pooler is often absent."""
    if lacking := sorted(key for key in missing if "pooler" not in key):
        raise UsageError(f"The files of {name} lack {some(lacking)}. Save the whole model with save_pretrained.")


def kept_file(folder: Location, kind: str, *identity: Any) -> Location:
    """Give the place of something that a run keeps. Stored runs depend on these names."""
    return folder / f"{kind}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]}.json"


@contextlib.contextmanager
def opened(name: str) -> Iterator[str]:
    """Give a name or a folder that `transformers` can read within the block, and explain its failures."""
    try:
        with quiet_transformers(), tempfile.TemporaryDirectory() as copy:
            yield _local_copy(locate(name), Path(copy)) if "://" in name else name
    except UsageError:
        raise
    except Exception as error:  # The hub's client raises many types.
        raise UsageError(
            f"Could not read the model {name}: {str(error).strip().partition(chr(10))[0]}\n"
            "Check its name. Without internet, save it with save_pretrained elsewhere, and give that folder."
        ) from None


def _local_copy(folder: Location, copy: Path) -> str:
    if not folder.is_dir():
        raise UsageError(f"There is no model's folder at {folder}.{folder.suggestion()}")
    for entry in folder.list():
        place = folder / entry.name
        if not entry.is_dir:
            locate(copy / entry.name).write(place.chunks())
        elif re.match(r"\d+_", entry.name):  # A step of sentence-transformers, such as 1_Pooling.
            (copy / entry.name).mkdir()
            _local_copy(place, copy / entry.name)
    return str(copy)
