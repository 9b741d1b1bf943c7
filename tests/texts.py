"""Tiny Hugging Face models and a dataset of texts, made with no network and no Spark."""

import random

import pandas as pd
import torch

import sparkdl_sync as sds
from tests.tables import FOR_A_STEP, write_frame

CLASSES = ("bad", "good")
_FILLERS = "a the film plot was is quite very".split()
_WORDS = ["[PAD]", "[UNK]", "[CLS]", *CLASSES, *_FILLERS]


def _review(number):
    draws = random.Random(number)
    words = [CLASSES[number % 2], *draws.choices(_FILLERS, k=draws.randrange(8))]
    draws.shuffle(words)
    return " ".join(words)


# They differ in length, and each has its class among its words.
REVIEWS = list(map(_review, range(64)))
LABELS = [number % 2 for number in range(64)]


def save_tokenizer(folder, template="[CLS] $A", **options):
    """Save a tokenizer of whole words."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(_WORDS)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=[("[CLS]", 2)])
    options = {"pad_token": "[PAD]", "unk_token": "[UNK]"} | options
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return str(folder)


def save_model(folder, auto_class, kind, tokenizer=None, **options):
    """Save a model of two narrow layers. `tokenizer` has the options of `save_tokenizer`."""
    import transformers

    save_tokenizer(folder, **tokenizer or {})
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    options = {"vocab_size": len(_WORDS), "pad_token_id": 0, "initializer_range": 0.1} | shape | options
    config = transformers.AutoConfig.for_model(kind, **options)
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)
    return str(folder)


def write_reviews(folder, model, *, for_recipe=True):
    """Write the dataset for `finetune-text`, or else for a step with an `sds.Text`. Both splits hold all rows."""
    if for_recipe:
        table = pd.DataFrame({"text": REVIEWS, "mood": [CLASSES[label] for label in LABELS]})
        return write_frame(folder, table, "finetune-text", {"model": model, "text.max_tokens": 16}, label="mood")
    features = {"text": sds.Text("text", model, 16)}
    return write_frame(folder, pd.DataFrame({"text": REVIEWS}), features=features, needs=FOR_A_STEP)
