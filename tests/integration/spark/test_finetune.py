import json

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

import sparkdl_sync as sds
from sparkdl_sync.cli import main
from tests.support import shared_data

pytestmark = pytest.mark.usefixtures("spark")


def test_the_defaults_learn_flowers_from_folders_and_predict_and_plain_timm_agree(tmp_path, monkeypatch):
    flowers = shared_data("flowers")
    run = sds.fit("finetune", data=flowers, run=tmp_path / "run", workers=2, device="cpu")
    assert run.metrics["val_top1"] >= 0.89
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["predict", run.path, str(flowers / "val"), str(tmp_path / "out.parquet")]) == 0
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert sum(row["id"].startswith(f"{row['prediction']}/") for row in rows) / len(rows) == run.metrics["val_top1"]

    card = json.loads((tmp_path / "run/model/model.json").read_text())
    model = timm.create_model(card["architecture"], num_classes=len(card["classes"])).eval()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "run/model/model.safetensors"))
    theirs, steps = timm.data.resolve_model_data_config(model), card["preprocessing"]
    assert (steps["centre_crop_fraction"], steps["interpolation"]) == (theirs["crop_pct"], theirs["interpolation"])

    def as_documented(row):
        image = Image.open(flowers / "val" / row["id"]).convert("RGB")
        side = round(min(image.size) * theirs["crop_pct"])
        left, top = ((length - side) // 2 for length in image.size)
        square = image.crop((left, top, left + side, top + side)).resize(theirs["input_size"][1:], Image.BICUBIC)
        return normalize(to_tensor(square), theirs["mean"], theirs["std"])

    with torch.no_grad():
        best = model(torch.stack(list(map(as_documented, rows[::20])))).softmax(1).max(1)
    assert [card["classes"][index] for index in best.indices] == [row["prediction"] for row in rows[::20]]
    assert best.values.tolist() == pytest.approx([row["probability"] for row in rows[::20]], abs=0.02)
