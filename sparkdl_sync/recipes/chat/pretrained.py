"""The driver fetches a language model's template, tokenizer and weights once, and the run keeps them."""

from __future__ import annotations

import contextlib
from typing import Any

from sparkdl_sync.columns.chat_template import CHAT, ChatFile, TemplateError, rendered
from sparkdl_sync.columns.text import TOKENIZER
from sparkdl_sync.console import say
from sparkdl_sync.engine import tensor_files
from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import loaded_model, required
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.recipes.chat.packing import require_output_layer
from sparkdl_sync.recipes.text.pretrained import described, kept_file, opened, require_whole
from sparkdl_sync.storage import Location

_QUESTION = {"role": "user", "content": "What is the capital of France?"}
_ANSWER = {"role": "assistant", "content": "It is Paris."}


def files(name: str, folder: Location) -> dict[str, bytes]:
    """Give a model's encoding files. They are kept in `folder`."""
    places = {file: kept_file(folder, "chat", name, file) for file in (TOKENIZER, TRANSFORMER, CHAT)}
    if not all(place.exists() for place in places.values()):
        say(f"Fetching the tokenizer of {name}.")
        with opened(name) as source:
            made = _files(name, source)
        for file, place in places.items():
            place.write(made[file])
    return {file: place.read() for file, place in places.items()}


def _files(name: str, source: str) -> dict[str, bytes]:
    transformers = required("transformers")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise UsageError(f"{name} is a {config.model_type}, and finetune-chat needs a decoder, such as a Llama.")
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{name} is quantized, and cannot be trained. Give the model that it was made from.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.chat_template or not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(
            f"{name} has no chat template, or no tokenizer.json. Give its instruction-tuned version, or set its "
            "tokenizer's chat_template, save both with save_pretrained, and give that folder."
        )
    end_token = _end_token(name, tokenizer)
    stop_ids = [tokenizer.convert_tokens_to_ids(end_token), tokenizer.eos_token_id, *_own_stop_ids(source)]
    text_config = config.get_text_config()
    if stop_ids[0] >= text_config.vocab_size:
        raise UsageError(f"{name} has no embedding for {end_token}. Call resize_token_embeddings, and save it again.")
    special = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    chat = ChatFile(
        model=name,
        template=tokenizer.get_chat_template(),
        special_tokens={"pad_token": end_token} | special,
        end_token=end_token,
        stop_ids=tuple(dict.fromkeys(each for each in stop_ids if each is not None)),
        positions=getattr(text_config, "max_position_embeddings", None),
    )
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return {
        TOKENIZER: backend.to_str().encode(),
        TRANSFORMER: described(config, None),
        CHAT: chat.model_dump_json().encode(),
    }


def _end_token(name: str, tokenizer: Any) -> str:
    """Find the special token that the template writes after a response. It need not be the tokenizer's `eos_token`."""
    try:
        after = rendered(tokenizer, [_QUESTION, _ANSWER], as_prompt=False).partition(_ANSWER["content"])[2]
    except TemplateError as error:
        raise UsageError(f"{name} cannot be given a question and an answer: {error}.") from None
    added = tokenizer.added_tokens_decoder
    for number in tokenizer.encode(after, add_special_tokens=False):
        if number in added and added[number].content.strip():
            return str(added[number].content)
    raise UsageError(
        f"The chat template of {name} ends a response with no special token, so the model could not learn to stop. "
        "Make the template write eos_token there, and save the tokenizer again."
    )


def _own_stop_ids(source: str) -> list[int | None]:
    with contextlib.suppress(OSError):  # The file is optional.
        ids = required("transformers").GenerationConfig.from_pretrained(source).eos_token_id
        return ids if isinstance(ids, list) else [ids]
    return []


def fetch_weights(name: str, target: Location) -> None:
    """Keep a model's weights where every worker can read them, in the precision that they came in."""
    say(f"Fetching the weights of {name}.")
    with opened(name) as source:
        kind = required("transformers").AutoModelForCausalLM
        model, found = loaded_model(kind, source, output_loading_info=True)
    require_whole(name, found["missing_keys"])
    require_output_layer(name, model)
    first_names = {tensor: key for key, tensor in reversed(model.state_dict(keep_vars=True).items())}
    tensor_files.write(target, {key: tensor for tensor, key in first_names.items()})
