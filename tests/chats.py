"""Tiny language models with chat templates, and tables for them."""

import pandas as pd
import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 96}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
ARCHITECTURES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    # It caps its logits, and every other layer sees only a window.
    "gemma2": _GROUPED | {"sliding_window": 6, "final_logit_softcapping": 2.0},
    "qwen3_moe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    # It encodes positions otherwise once a row is longer than 20.
    "phi3": {
        "intermediate_size": 48,
        "original_max_position_embeddings": 20,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    },
    # It has a recurrent state, so its rows cannot lie end to end.
    "mamba": {"state_size": 4},
}
ANIMALS = {"cat": "meow", "dog": "woof woof", "cow": "moo", "bee": "buzz buzz buzz"}


def questions(rows):
    animals = [list(ANIMALS)[n % 4] for n in range(rows)]
    prompts = [f"{n}{' now' * (n % 3)} what says the {animal}" for n, animal in enumerate(animals)]
    return pd.DataFrame({"prompt": prompts, "response": [ANIMALS[animal] for animal in animals]})


def tiny_tokenizer(template=CHATML):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=310,
        special_tokens=["<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*questions(12).stack(), *["user", "assistant"] * 9], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|eos|>", chat_template=template)


def tiny_model(folder, kind="llama", template=CHATML, **changes):
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer(template)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.2, **_SIZES | ARCHITECTURES[kind] | ids | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, repetition_penalty=1.3)  # as many real ones have
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def greedy(model, tokenizer, messages, tokens):
    """What plain transformers answers to one row alone."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    written = model.generate(**inputs, max_new_tokens=tokens)
    return tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
