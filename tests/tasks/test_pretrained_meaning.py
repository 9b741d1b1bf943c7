"""A pretrained model keeps its own meaning: its pooling, its prompt, its head, and texts that stay apart."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import sparkdl_sync as sds
from tests import texts

pytestmark = pytest.mark.usefixtures("without_spark")
ROWS = texts.REVIEWS[:12]
FRAME = pd.DataFrame({"text": ROWS})
POOLS = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.amax(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}


def barely_trained(model, labels, run):
    frame = FRAME.assign(label=[labels[row % len(labels)] for row in range(len(ROWS))])
    return sds.fit("finetune-text", model=model, data=frame, val_data=frame, run=run, lr=1e-12, max_steps=1)


def column(frame, name):
    return np.stack(frame[name])


@torch.no_grad()
def alone(auto, name, rows=ROWS):
    """Give the library's main output for each text by itself."""
    model, tokenizer = auto.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    return [model(tokenizer(row, return_tensors="pt").input_ids)[0][0] for row in rows]


def save_sentence_model(folder, steps, prompt=None):
    """Write a model as sentence-transformers does. `steps` has the config of each after the encoder."""
    texts.save_model(folder, AutoModel, "bert")
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(steps.items(), 1):
        modules.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (folder / f"{number}_{kind}").mkdir()
        (folder / f"{number}_{kind}" / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))
    prompts = {"prompts": {"query": prompt, "other": "bad "}, "default_prompt_name": prompt and "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return folder


def test_a_tuned_sentence_encoder_embeds_with_its_own_steps(tmp_path):
    steps = {
        "Pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True, "include_prompt": False},
        "Dense": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "Normalize": {},
    }
    name = save_sentence_model(tmp_path / "model", steps, prompt="the plot ")
    dense = nn.Linear(64, 5).requires_grad_(False)
    safetensors.torch.save_file(dense.state_dict(prefix="linear."), name / "2_Dense" / "model.safetensors")
    tokens = [each[3:] for each in alone(AutoModel, name, [f"the plot {row}" for row in ROWS])]
    pooled = torch.stack([torch.cat([each.amax(0), each.mean(0)]) for each in tokens])
    expected = functional.normalize(dense(pooled).tanh())

    untrained = sds.Pretrained(name.as_uri())
    barely_trained(name, ["no", "yes"], tmp_path / "run")
    name.rename(tmp_path / "gone")
    for model in (untrained, sds.load(tmp_path / "run")):
        np.testing.assert_allclose(column(model.transform(FRAME, "embedding"), "embedding"), expected, atol=1e-5)


def test_every_pooling_of_sentence_transformers(tmp_path):
    name = save_sentence_model(tmp_path, {"Pooling": {"pooling_mode": list(POOLS)}})
    expected = [np.concatenate([pool(tokens) for pool in POOLS.values()]) for tokens in alone(AutoModel, name)]
    np.testing.assert_allclose(column(sds.Pretrained(name).transform(FRAME), "embedding"), expected, atol=1e-5)


def test_an_unknown_step_trains_but_gives_no_embedding(tmp_path):
    name = save_sentence_model(tmp_path / "model", {"Pooling": {}, "LayerNorm": {}})
    with pytest.raises(sds.UsageError, match="embeds with LayerNorm"):
        sds.Pretrained(name)
    run = barely_trained(name, ["no", "yes"], tmp_path / "run")
    with pytest.raises(sds.UsageError, match="embeds with LayerNorm"):
        run.transform(FRAME, "embedding")


def test_an_encoder_whose_weights_are_missing_is_refused(tmp_path):
    name = texts.save_model(tmp_path / "model", AutoModel, "bert")
    safetensors.torch.save_file({"other.weight": torch.ones(1)}, tmp_path / "model" / "model.safetensors")
    with pytest.raises(sds.UsageError, match="lack embeddings"):
        sds.Pretrained(name)
    with pytest.raises(sds.UsageError, match="lack embeddings"):
        barely_trained(name, [0, 1], tmp_path / "run")


@pytest.mark.parametrize(
    ("kind", "names", "labels", "rows"),
    [
        ("bert", {"id2label": {0: "UP", 1: "LEVEL", 2: "DOWN"}}, ["down", "up"], [2, 0]),
        ("roberta", {"label2id": {"up": 0, "down": 1}}, ["down", "up"], [1, 0]),
        ("distilbert", {"id2label": {0: "up", 1: "down"}}, ["down", "new", "up"], [1, None, 0]),
        ("gpt2", {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}, [0, 1], [0, 1]),
        ("bert", {}, [False, True], [0, 1]),
    ],
)
def test_a_classifier_keeps_its_head_for_the_classes_that_it_names(kind, names, labels, rows, tmp_path):
    name = texts.save_model(
        tmp_path / "model", AutoModelForSequenceClassification, kind, num_labels=len(names.get("id2label", "01"))
    )
    config = tmp_path / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | names))
    theirs = torch.stack(alone(AutoModelForSequenceClassification, name))
    ours = column(barely_trained(name, labels, tmp_path / "run").transform(FRAME), "probability")
    ours = ours[:, [row is not None for row in rows]]
    expected = theirs[:, [row for row in rows if row is not None]].softmax(1)
    np.testing.assert_allclose(ours / ours.sum(1, keepdims=True), expected, atol=1e-5)


def test_a_regression_keeps_its_head_in_the_labels_units(tmp_path):
    options = {"num_labels": 1, "problem_type": "regression"}
    name = texts.save_model(tmp_path / "model", AutoModelForSequenceClassification, "bert", **options)
    ours = barely_trained(name, [2.5, 7.5], tmp_path / "run").transform(FRAME).prediction
    np.testing.assert_allclose(ours, torch.cat(alone(AutoModelForSequenceClassification, name)), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("convbert", {"embedding_size": 32}),
        ("fnet", {}),
        ("nystromformer", {}),
        ("mobilebert", {"embedding_size": 16, "intra_bottleneck_size": 16}),
    ],
)
def test_a_model_that_heeds_padding_gives_each_text_what_it_gives_alone(kind, config, tmp_path):
    name = texts.save_model(tmp_path / "model", AutoModelForSequenceClassification, kind, **config)
    run = barely_trained(name, [0, 1], tmp_path / "run")
    logits = torch.stack(alone(AutoModelForSequenceClassification, name))
    np.testing.assert_allclose(column(run.transform(FRAME), "probability"), logits.softmax(1), atol=1e-5)
    loss = functional.cross_entropy(logits, torch.arange(len(ROWS)) % 2)
    assert run.metrics["val_loss"] == pytest.approx(float(loss), abs=1e-5)
    means = [tokens.mean(0) for tokens in alone(AutoModel, name)]
    np.testing.assert_allclose(column(sds.Pretrained(name).transform(FRAME), "embedding"), means, atol=1e-5)
