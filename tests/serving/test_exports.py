"""A trained model outside its run: as embeddings, and in ONNX Runtime, transformers and MLflow."""

import datetime
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import onnx
import pandas as pd
import peft
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn
from torch.nn import functional

import sparkdl_sync as sds
from sparkdl_sync.cli import main
from tests.images import encoded
from tests.support import ROOT, shared_data

pytestmark = pytest.mark.usefixtures("without_spark")
FOUR_DIGITS = 5e-5


def without_us(*calls):
    """Make calls of without_us.py. Without `site`, Python does not follow the link to this checkout."""
    line = [sys.executable, "-S", Path(__file__).with_name("without_us.py")]
    variables = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    done = subprocess.run(line, input=json.dumps(calls, default=str), env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def column(frame, name):
    return np.stack(frame[name])


def test_tabular_leaves_with_its_preprocessing(tmp_path, capsys):
    random = np.random.default_rng(0)
    rows = []
    for n in range(400):
        day = datetime.date(1960, 1, 1) + datetime.timedelta(int(random.integers(30_000)))
        size = float(random.lognormal())
        cells = [size, n % 7, "abc"[n % 3], n % 5, n % 2 == 0, day, [size, 1.0], ["x", "y"][: n % 3]]
        cells[n % 8] = None if n % 3 == 0 else cells[n % 8]
        rows.append((*cells, "yes" if size + (day.weekday() > 4) > 1.5 else "no"))
    frame = pd.DataFrame(rows, columns=["size", "weight", "kind", "shop_id", "open", "day", "v", "tags", "label"])
    run = sds.fit("tabular", data=frame, run=tmp_path / "run", epochs=8, batch_size=64)
    new = frame[:40].replace({"kind": {"c": "unseen"}}).drop(columns="label")
    scored = run.transform(new)
    expected = column(scored, "probability")
    assert expected[:, 0].std() > 0.1

    tags = [[] if each is None else list(each) for each in new.tags]
    fed = {
        "size": new["size"].tolist(),
        "weight": new.weight.tolist(),
        "kind": new.kind.fillna("").tolist(),
        "shop_id": new.shop_id.fillna(-1).astype(int).tolist(),
        "open": [str(each).lower() for each in new.open],
        "day": (pd.to_datetime(new.day) - pd.Timestamp(0)).dt.total_seconds().tolist(),
        "v": [[np.nan] * 2 if each is None else list(each) for each in new.v],
        "tags": [[*each, "", ""][:2] for each in tags],
        "tags_mask": [[len(each) > 0, len(each) > 1] for each in tags],
    }
    ((probabilities, predictions),) = without_us(("run_onnx", run.export(tmp_path / "model.onnx"), fed))
    np.testing.assert_allclose(probabilities, expected, atol=FOUR_DIGITS)
    assert predictions == column(scored, "prediction").tolist()

    theirs = mlflow.pyfunc.load_model(run.export(tmp_path / "mlflow", format="mlflow")).predict(new)
    np.testing.assert_allclose(column(theirs, "probability"), expected, atol=FOUR_DIGITS)
    assert (list(theirs.prediction), theirs.error.isna().all()) == (predictions, True)
    assert not list((tmp_path / "mlflow").rglob("*.pkl"))
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("run", "run/.data", "model.onnx", "mlflow")]
    assert modes == [0o700, 0o700, 0o600, 0o700]
    carried = ["kind", "open", "shop_id", "tags", "label"]
    assert capsys.readouterr().err.count(f"to read: {', '.join(carried)}.") == 3
    metadata = {each.key: each.value for each in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["vocabularies"]) == carried
    assert json.loads((tmp_path / "mlflow" / "sparkdl-sync.json").read_text())["vocabularies"] == carried
    (tmp_path / "mlflow").chmod(0o750)
    run.export(tmp_path / "mlflow", format="mlflow", overwrite=True)
    assert stat.S_IMODE((tmp_path / "mlflow").stat().st_mode) == 0o750

    embeddings = column(run.transform(new, output="embedding"), "embedding")
    assert embeddings.shape == (40, 128)
    assert len(np.unique(embeddings, axis=0)) == 40


def test_text_leaves_with_its_tokenizer(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "very", "film"]
    folder = tmp_path / "encoder"
    transformers.BertTokenizerFast(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **shape)).save_pretrained(folder)
    rows = [(f"A {'very ' * (n % 12)}{['bad', 'good'][n % 2]} film {n}", ["no", "yes"][n % 2]) for n in range(100)]
    frame = pd.DataFrame(rows, columns=["review", "label"])
    run = sds.fit("finetune-text", model=folder, data=frame, run=tmp_path / "run", lr=0.01, text={"max_tokens": 12})
    texts = [text for text, _ in rows]
    expected = column(run.transform(frame), "probability")
    assert expected[:, 0].std() > 0.01
    by_onnx, by_transformers = without_us(
        ("texts_by_onnx", run.export(tmp_path / "model.onnx"), texts),
        ("texts_by_transformers", run.export(tmp_path / "hub", format="transformers"), texts),
    )
    np.testing.assert_allclose(by_onnx[0], expected, atol=FOUR_DIGITS)
    np.testing.assert_allclose([[row["no"], row["yes"]] for row in by_transformers], expected, atol=FOUR_DIGITS)
    assert json.loads((tmp_path / "hub" / "sparkdl-sync.json").read_text())["vocabularies"] == ["label"]

    embeddings = torch.tensor(column(run.transform(frame, output="embedding"), "embedding")).float()
    np.testing.assert_allclose(run.model.classifier(embeddings).softmax(1).detach(), expected, atol=1e-6)


def test_images_leave_with_their_resizing(exact_run, source, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for number, file in enumerate(sorted(source.glob("val/*/*"))[::6]):
        Image.open(file).resize((11 + 9 * number, 40)).save(photos / f"{number}.png")
    files = sorted(map(str, photos.iterdir()))
    frame = pd.DataFrame({"path": files})
    expected = column(exact_run.transform(frame), "probability")
    assert main(["export", exact_run.path, str(tmp_path / "model.onnx")]) == 0
    np.testing.assert_allclose(without_us(("images", tmp_path / "model.onnx", files))[0], expected, atol=FOUR_DIGITS)


def test_pretrained_models_embed_with_no_training():
    file = sorted(shared_data("flowers").glob("val/*/*"))[0]
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    ours = torch.tensor(sds.Pretrained("resnet18.a1_in1k").transform(pd.DataFrame({"path": [str(file)]})).embedding[0])
    assert functional.cosine_similarity(ours, model(prepare(Image.open(file))[None])[0], 0) > 0.99

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A fine film.", "The ring sums the gradients of all the workers."]
    frame = pd.DataFrame(enumerate(texts), columns=["n", "review"])
    embeddings = column(sds.Pretrained(name).transform(frame), "embedding")
    encoder, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    means = [encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in texts]
    np.testing.assert_allclose(embeddings, functional.normalize(torch.cat(means)).detach(), atol=1e-5)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 4, 1)
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        return self.head(self.body(x).relu())


def test_a_step_on_images_and_masks_needs_no_label_and_leaves_without_the_masks(tmp_path):
    def step(model, batch):
        logits = model(batch["photo"])
        return functional.cross_entropy(logits, batch["mask"]), {"right": logits.argmax(1) == batch["mask"]}

    random = np.random.default_rng(0)
    rows = []
    for _ in range(60):
        pixels = random.integers(2, size=(8, 8, 3), dtype=np.uint8) * 255
        rows.append((encoded(pixels), (pixels[..., 0] > 0).astype(int).tolist(), None))
    frame = pd.DataFrame(rows, columns=["photo", "mask", "label"])
    features = {"photo": sds.Image("photo"), "mask": "mask"}
    run = sds.fit(Segmenter, data=frame, features=features, step=step, run=tmp_path / "run", batch_size=8, lr=0.05)
    assert run.metrics["val_right"] == run.evaluate(frame)["val_right"] == 1

    for number in range(3):
        (tmp_path / f"{number}.png").write_bytes(frame.photo[number])
    paths = pd.DataFrame({"photo": [str(tmp_path / f"{number}.png") for number in range(3)]})
    logits = column(run.transform(paths), "prediction")
    assert logits.reshape(3, 2, 8, 8).argmax(1).tolist() == [mask for _, mask, _ in rows[:3]]
    body = torch.tensor(column(run.transform(paths, output="embedding", layer="body"), "embedding")).float()
    np.testing.assert_allclose(run.model.head(body.view(3, 4, 8, 8).relu()).flatten(1).detach(), logits, atol=1e-5)

    shutil.rmtree(tmp_path / "run" / ".data")
    loaded = mlflow.pyfunc.load_model(run.export(tmp_path / "mlflow", format="mlflow"))
    theirs = loaded.predict(pd.DataFrame({"photo": [paths.photo[0], "/absent.png"]}))
    np.testing.assert_allclose(theirs.prediction[0], logits[0], atol=FOUR_DIGITS)
    assert (theirs.prediction[1], "absent.png" in theirs.error[1]) == (None, True)


def test_the_step_in_the_guide_to_migrating_learns(tmp_path):
    _, with_a_step = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "migrating.md").read_text(), re.DOTALL)
    frame = pd.DataFrame({"x": [np.sin(n)] * 8} for n in range(640))
    names = {"frame": frame, "folder": tmp_path}
    exec(with_a_step, names)
    assert names["run"].metrics["val_loss"] < 0.05  # The variance is 0.5.


def test_lora_on_distilgpt2_checkpoints_only_its_adapters(tmp_path):
    def step(model, batch):
        text = batch["text"]
        return model(**text, labels=text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)).loss

    name = "distilbert/distilgpt2"
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    frame = pd.DataFrame({"text": f"Worker {n} joins the{' big' * (n % 2)} ring."} for n in range(8))
    options = {
        "features": {"text": sds.Text("text", name)},
        "batch_size": 8,
        "micro_batch": 4,
        "epochs": 3,
        "lr": 0.003,
    }
    run = sds.fit(model, data=frame, val_data=frame, step=step, run=tmp_path / "run", **options)
    assert run.history.val_loss.is_monotonic_decreasing
    size = (tmp_path / "run" / "model" / "model.safetensors").stat().st_size
    sizes = sorted(file.stat().st_size for file in (tmp_path / "run" / "checkpoints").glob("*.safetensors"))
    assert len(sizes) == 4
    assert max(sizes[:-1]) < sum(p.nbytes for p in model.parameters()) / 20 < size / 20

    folder = run.export(tmp_path / "merged", format="transformers")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("Worker 1 joins", return_tensors="pt")
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(merged(**tokens).logits, run.model(**tokens).logits, atol=1e-3, rtol=1e-4)
