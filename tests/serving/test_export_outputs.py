"""Every export of a user's own model gives the run's numbers, whatever its outputs are."""

import subprocess
import sys

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pandas as pd
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import sparkdl_sync as sds
from tests import texts

pytestmark = pytest.mark.usefixtures("without_spark")
ROWS = [*texts.REVIEWS[:11], "the film was very good " * 200]


def fit(model, frame, folder, **options):
    return sds.fit(model, data=frame, val_data=frame, run=folder / "run", max_steps=2, lr=0.01, **options)


def on_texts(model, name, labels, folder, **options):
    frame = pd.DataFrame({"text": ROWS, "label": labels * 6})
    return fit(model, frame, folder, features={"text": sds.Text("text", name, 16)}, **options), frame


def values_of(scored):
    return np.stack(scored["probability" if "probability" in scored else "prediction"]).reshape(len(scored), -1)


def next_tokens(model, batch):
    text = batch["text"]
    return model(**text, labels=text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)).loss


@pytest.mark.parametrize(
    ("outputs", "labels", "options"),
    [
        (1, [2.5, 4.5], {}),
        (2, [[2.5, 1.0], [4.5, -3.0]], {}),
        (1, ["no", "yes"], {}),
        (2, ["no", "yes"], {}),
        (3, [["a", "c"], ["b"]], {}),
        (1, [0.25, 0.75], {"loss": nn.BCEWithLogitsLoss()}),
    ],
    ids=["a number", "numbers", "one logit", "classes", "labels", "a fraction"],
)
def test_the_pipeline_gives_the_runs_numbers(outputs, labels, options, tmp_path):
    name = texts.save_model(tmp_path / "model", AutoModelForSequenceClassification, "bert", num_labels=outputs)
    model = AutoModelForSequenceClassification.from_pretrained(name).train()
    run, frame = on_texts(model, name, labels, tmp_path, **options)
    pipeline = transformers.pipeline("text-classification", run.export(tmp_path / "out", "transformers"), top_k=None)
    names = run.classes or [f"LABEL_{number}" for number in range(outputs)]
    scores = [{each["label"]: each["score"] for each in row} for row in pipeline(ROWS, truncation=True)]
    theirs = [[row[name] for name in names] for row in scores]
    np.testing.assert_allclose(theirs, values_of(run.transform(frame)), atol=1e-5)


@pytest.mark.parametrize(
    ("adapted", "dtype"),
    [(["q_proj", "embed_tokens"], torch.float32), (["lm_head"], torch.float32), (["q_proj"], torch.bfloat16)],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_adapters_are_merged_into_tied_and_bfloat16_weights(adapted, dtype, tmp_path):
    name = texts.save_model(tmp_path / "model", AutoModelForCausalLM, "llama", tie_word_embeddings=True)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).train()
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=adapted))
    on_texts(model, name, [0, 1], tmp_path, step=next_tokens)
    run = sds.load(tmp_path / "run")
    merged = AutoModelForCausalLM.from_pretrained(run.export(tmp_path / "out", "transformers"))
    tokens = torch.tensor([[2, 4, 7, 9]])
    torch.testing.assert_close(merged(tokens).logits, run.model.float()(tokens).logits, atol=1e-5, rtol=0)
    assert merged.config.tie_word_embeddings == (adapted == ["q_proj"])


def test_a_peft_model_is_scored_by_a_new_process(tmp_path):
    name = texts.save_model(tmp_path / "model", AutoModelForSequenceClassification, "llama")
    base = AutoModelForSequenceClassification.from_pretrained(name).train()
    base.enable_input_require_grads()
    run, frame = on_texts(peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")), name, [0, 1], tmp_path)
    frame.to_pickle(tmp_path / "frame")
    program = "import sparkdl_sync, pandas; sparkdl_sync.load('run').transform(pandas.read_pickle('frame'))"
    subprocess.run([sys.executable, "-c", f"{program}.to_pickle('scored')"], cwd=tmp_path, check=True)
    np.testing.assert_allclose(values_of(pd.read_pickle(tmp_path / "scored")), values_of(run.transform(frame)))


class Squeezed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x):
        return self.layer(x).sigmoid().squeeze()


def test_probabilities_that_are_squeezed_leave_as_they_are(tmp_path):
    x = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
    frame = pd.DataFrame({"x": list(x), "label": x[:, 0] > 0})
    run = fit(Squeezed, frame, tmp_path, features="x", loss=nn.BCELoss())
    positive = run.model(torch.tensor(x)).detach().numpy()
    expected = np.stack([1 - positive, positive], 1)
    session = onnxruntime.InferenceSession(run.export(tmp_path / "model.onnx"))
    loaded = mlflow.pyfunc.load_model(run.export(tmp_path / "mlflow", "mlflow"))
    for rows in (1, 12):
        np.testing.assert_allclose(session.run(None, {"x": x[:rows]})[0], expected[:rows], atol=1e-6)
        np.testing.assert_allclose(values_of(loaded.predict(frame[["x"]][:rows])), expected[:rows], atol=1e-6)


class MeanWithPadding(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(16, 2)

    def forward(self, text):
        return functional.log_softmax(self.words(text["input_ids"]).mean(1), 1)


def test_onnx_takes_one_row_where_padding_would_change_it(tmp_path):
    name = texts.save_tokenizer(tmp_path / "tokenizer")
    run, frame = on_texts(MeanWithPadding, name, [0, 1], tmp_path, loss=nn.NLLLoss(), allow="padding")
    session = onnxruntime.InferenceSession(run.export(tmp_path / "model.onnx"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def scored(rows):
        tokens = tokenizer(rows, padding=True, return_tensors="np")
        return session.run(None, {each.name: tokens[each.name] for each in session.get_inputs()})[0]

    np.testing.assert_allclose(scored(ROWS[:1]), values_of(run.transform(frame))[:1], atol=1e-6)
    with pytest.raises(Exception, match="invalid dimensions"):
        scored(ROWS[:2])
