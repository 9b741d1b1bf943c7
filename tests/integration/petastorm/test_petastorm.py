"""Both ways with stock Petastorm. One journey in the second environment serves all these tests."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sparkdl_sync as sds
from tests.dataset.test_foreign import read_all
from tests.images import encoded, pixels
from tests.layouts import saved
from tests.support import ROOT, command, stored_rows, train_locally, user_environment, weights_of, write_dataset


def odd_images():
    rgb = Image.fromarray(pixels(0))
    kinds = [
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("P", "GIF"),
        ("CMYK", "JPEG"),
        ("L", "JPEG"),
        ("1", "TIFF"),
        ("RGBA", "WEBP"),
    ]
    files = {f"{mode}.{kind.lower()}": encoded(rgb.convert(mode), kind) for mode, kind in kinds}
    files |= {f"plain.{kind.lower()}": encoded(rgb, kind) for kind in ("BMP", "WEBP", "JPEG", "PPM")}
    files |= {"16-bit.png": encoded(pixels(0)[:, :, 0].astype(np.uint16) * 257), "png.JPEG": encoded(rgb)}
    public = [f for f in (ROOT.parent / "shared" / "data" / "formats").glob("*/*") if f.parent.name != "exif"]
    return files | {f"{file.parent.name}-{file.name}": file.read_bytes() for file in public}


@pytest.fixture(scope="module")
def out(tmp_path_factory, petastorm_python, source, dataset, exact_settings):
    out = tmp_path_factory.mktemp("journey")
    files = {f"train/odd/{name}": raw for name, raw in odd_images().items()} | {"val/odd/0.png": encoded(pixels(1))}
    odd = write_dataset(saved(out / "odd-images", files), out / "odd")
    line = [
        petastorm_python,
        Path(__file__).with_name("journey.py"),
        source,
        dataset,
        odd,
        out,
        json.dumps(exact_settings),
    ]
    variables = user_environment(PYSPARK_PYTHON=str(petastorm_python))
    variables["SPARK_HOME"] = str(next(petastorm_python.parents[1].glob("lib/*/site-packages/pyspark")))
    done = subprocess.run(line, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return out


@pytest.fixture(scope="module")
def seen(out):
    return json.loads((out / "seen.json").read_text())


def test_stock_petastorm_reads_every_row_pixel_for_pixel_whichever_writer_described_it(seen, source):
    expected = [
        [f"train/{name}/{file.name}", label, hashlib.md5(np.asarray(Image.open(file)).tobytes()).hexdigest()]
        for label, name in enumerate(["ant", "bee", "cat"])
        for file in sorted((source / "train" / name).iterdir())
    ]
    assert seen["stock reader"] == seen["its writer"] == expected
    assert seen["batches"] == [[50, 16, 16, 3]] * 4 + [[11, 16, 16, 3]]


def test_stock_petastorm_reads_the_newest_version_of_an_updated_dataset(seen):
    assert sorted(seen["updated"]) == list(range(50, 350))


def test_its_pytorch_loader_gets_odd_images_as_training_sees_them(seen, out):
    rows = stored_rows(out / "odd", "train")
    assert len(seen["odd"]) == len(rows) >= 13
    for row in rows:
        ours = sds.decode_image((out / "odd-images" / row["id"]).read_bytes())
        assert seen["odd"][row["id"]] == ["torch.uint8", *ours.shape, pytest.approx(ours.mean(), abs=1)], row["id"]


def test_training_on_spark_35_and_pyarrow_14_gives_the_same_weights(seen, out, exact_run):
    assert (seen["versions"][0], seen["versions"][1][:4]) == ("14.0.2", "3.5.")
    assert weights_of(out / "run") == weights_of(exact_run)


@pytest.mark.parametrize("codec", ["png", "ndarray", "compressed"])
def test_a_stock_dataset_of_each_codec_gives_the_pixels_and_labels_that_were_written(out, source, codec):
    rows = [
        (sds.decode_image(raw).tobytes(), label) for s in ("train", "val") for raw, label in read_all(out / codec, s)
    ]
    files = source.glob("train/*/*")
    assert sorted(rows) == sorted((Image.open(f).tobytes(), ["ant", "bee", "cat"].index(f.parent.name)) for f in files)


def test_stock_datasets_train_as_they_are_in_either_environment(seen, out, exact_settings, tmp_path):
    classes, metrics = seen["trained on stock"]
    assert (classes, metrics["val_count"], metrics["val_top1"] > 0.9) == (["ant", "bee", "cat"], 21, True)
    assert weights_of(train_locally(out / "png", tmp_path / "png", 1, **exact_settings)) == weights_of(out / "png-run")
    # The held-out rows go by the stored bytes, so another codec has others.
    of_arrays = train_locally(out / "ndarray", tmp_path / "ndarray", 1, **exact_settings).metrics
    assert (of_arrays["val_count"], of_arrays["val_top1"] > 0.9) == (21, True)


def test_stock_petastorm_reads_a_typed_dataset_that_spark_35_wrote(seen):
    shops = ["None" if n == 3 else str(n % 2) for n in range(8)]
    assert seen["typed"] == [[n / 4, shops[n], [n, 1], "a", n % 2] for n in range(8)]
    assert seen["typed scored"] == 8


def test_without_the_extra_its_writer_is_refused_with_the_fix(source, tmp_path):
    done = command("prepare", source, tmp_path / "data", "--writer", "petastorm")
    assert (done.returncode, '".[petastorm]"' in done.stderr) == (2, True)
