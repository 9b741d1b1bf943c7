"""Tiny Hugging Face models and a dataset of texts, made with no network and no Spark."""

import random

import pyarrow as pa
import torch

from sparkdl_sync.dataset import encoding_files
from sparkdl_sync.dataset.manifest import DataFile, Manifest, Split
from sparkdl_sync.dataset.typed import TRANSFORMER, Feature, Label, Typed
from sparkdl_sync.dataset.writing import typed_writer
from sparkdl_sync.recipes.text import pretrained
from sparkdl_sync.storage import locate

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
    """Write what Spark would for `finetune-text`, or else for a step with an `sds.Text`. Both splits hold all rows."""
    root, fetched = locate(folder / "data"), locate(folder / "fetched")
    files = {"tokenizer-0.json": pretrained.tokenizer(model, 16, fetched)}
    text = Feature(name="text", column="text", stored="text", kind="text", type="string", file="tokenizer-0.json")
    typed = Typed(layout="named", features=(text,))
    values, classes = {"text": REVIEWS}, ()
    if for_recipe:
        files[TRANSFORMER] = pretrained.architecture(model, fetched)
        typed = Typed(layout="single", features=(text,), label=Label(column="mood", kind="class"))
        values, classes = values | {"label": [CLASSES[label] for label in LABELS]}, CLASSES
    encoding_files.write(root, files)
    splits = {}
    for name in ("train", "val"):
        places = {"file": [f"{name}/part-00000.parquet"] * len(REVIEWS), "order": list(range(len(REVIEWS)))}
        rows = pa.RecordBatch.from_pydict(places | values)
        (written,) = typed_writer.write_files(root, typed, classes, [rows])
        file = DataFile.model_validate_json(written["file"][0].as_py())
        splits[name] = Split(rows=len(REVIEWS), class_rows=tuple(map(LABELS.count, range(len(classes)))), files=(file,))
    facts = {"fingerprint": "reviews", "seed": 0, "classes": classes, "skipped": 0, "typical_side": 0}
    Manifest(**facts, side_range=(0, 0), typed=typed, splits=splits).write(root)
    return folder / "data"
