"""Segmentation with `sds.Mask`, against plain torch, Pillow and scikit-learn."""

import copy
import io
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional

import sparkdl_sync as sds
from sparkdl_sync.columns import kinds
from sparkdl_sync.columns.encoder import Loading
from sparkdl_sync.columns.image import ImageColumn
from sparkdl_sync.columns.mask import MaskColumn
from sparkdl_sync.columns.schema import Schema, names_of, names_of_label
from sparkdl_sync.config import schema as settings
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.sources.table import from_pandas
from sparkdl_sync.storage import locate
from tests.images import encoded
from tests.tables import write_frame

pytestmark = pytest.mark.usefixtures("without_spark")
SIZE = (12, 16)
FEATURES = {"input": sds.Image("photo")}
COLOURS = np.array([[220, 30, 30], [30, 220, 30], [30, 30, 220]], np.uint8)
VALUES = np.random.default_rng(0).integers(3, size=SIZE).astype(np.uint8)


def png(values, **options):
    return encoded(Image.fromarray(values), "PNG", **options)


def palette_png(values):
    image = Image.fromarray(values)
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    return encoded(image, "PNG")


def scenes(rows=22, classes=3, *, ignore=True, scale=1):
    """Give a table whose photos show each class in its colour, and the masks. Rows ignore uneven shares."""
    rng = np.random.default_rng(1)
    masks = rng.integers(classes, size=(rows, 3, 4)).repeat(4, 1).repeat(4, 2).astype(np.uint8)
    photos = COLOURS[masks].repeat(scale, 1).repeat(scale, 2)
    if ignore:
        masks[rng.random(masks.shape) < rng.random((rows, 1, 1))] = 255
        masks[0] = 255
    return pd.DataFrame({"photo": map(png, photos), "mask": map(palette_png, masks)}), torch.tensor(masks).long()


def inputs_of(frame):
    pixels = torch.tensor(np.stack([Image.open(io.BytesIO(photo)) for photo in frame.photo])) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(0, 3, 1, 2)


def net(classes=3):
    torch.manual_seed(0)
    return nn.Conv2d(3, classes, 1)


def fit(model, frame, run, **options):
    usual = {"features": FEATURES, "label": sds.Mask("mask", ignore=255), "image": {"size": SIZE}, "val_data": frame}
    usual |= {"epochs": 1, "batch_size": 8, "micro_batch": 4, "device": "cpu"}
    return sds.fit(model, data=frame, run=run, **usual | options)


def loaded(mask, photo=None, **rule):
    """Give what a model gets for one cell, or the reason why it cannot be read."""
    image = ImageColumn(**names_of("photo", "photo", 0))
    column = MaskColumn(**names_of_label("mask"), **rule).beside([image])
    table = from_pandas(pd.DataFrame({"photo": [photo or png(COLOURS[VALUES])], "mask": [mask]}))
    schema = Schema(layout="named", features=(image,), label=column)
    rows, problems = schema.read(table.cells(schema))
    if problems:
        return problems[0]
    loading = Loading(torch.device("cpu"), image=settings.Image(size=SIZE, centre_crop=False))
    return column.encoder(loading).loader(1, training=False)(MicroBatch(0, 0, 0, np.arange(1), ()), rows)[0].numpy()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (png(VALUES), VALUES),
        (palette_png(VALUES), VALUES),
        (png(VALUES.astype(np.uint16) * 1000), VALUES.astype(int) * 1000),
        (png(VALUES > 0), VALUES > 0),
        (png(np.dstack([VALUES] * 3)), VALUES),
        ({"bytes": png(VALUES), "path": "a.png"}, VALUES),
        (VALUES, VALUES),
        (VALUES - 1.0, VALUES - 1.0),
        (png(VALUES.repeat(3, 0).repeat(3, 1)), VALUES),
        (png(VALUES[::2, ::2]), VALUES[::2, ::2].repeat(2, 0).repeat(2, 1)),
    ],
    ids=["grey", "palette", "16 bits", "1 bit", "equal channels", "struct", "array", "ignored -1", "larger", "smaller"],
)
def test_a_mask_keeps_its_values_in_any_form(cell, expected):
    assert np.array_equal(loaded(cell, ignore=-1), expected)


def test_a_mask_may_be_a_path(tmp_path):
    (tmp_path / "a.png").write_bytes(palette_png(VALUES))
    assert np.array_equal(loaded(str(tmp_path / "a.png")), VALUES)
    assert "b.png, which cannot be read" in loaded(str(tmp_path / "b.png"))


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (png(COLOURS[VALUES]), "has colours (save each pixel's class"),
        (png(VALUES[:, :12]), "is 12 x 12, another aspect than its image's 12 x 16"),
        (VALUES / 2, "not whole numbers"),
        ([[0, None], [1, 1]], "not whole numbers"),
        (VALUES - 1.0, "holds -1, neither the ignored value"),
        ([[0, 1], [1]], "rows of different lengths"),
        (b"no image", "cannot be read"),
        (None, "mask is null"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_mask_gives_its_row_a_reason(cell, reason):
    assert reason in loaded(cell)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_exif_orientation_turns_the_mask_with_its_photo(orientation, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = VALUES.T.copy() if orientation > 4 else VALUES
    photo = encoded(Image.fromarray(COLOURS[stored]), format, exif=exif)
    tagged = png(stored, exif=exif)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(tagged))))
    assert np.array_equal(loaded(tagged, photo), shown)
    for mask, upright in ((png(stored), False), (png(shown), True)):
        assert np.array_equal(loaded(mask, photo, upright=upright), shown)
        if orientation > 4:
            assert np.array_equal(loaded(mask, photo), shown)
        else:
            assert "upright=True" in loaded(mask, photo)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(ignore_index=255)])
def test_a_step_equals_plain_torchs_on_the_whole_batch(tmp_path, loss):
    frame, masks = scenes(8)
    plain = net()
    options = {"micro_batch": 2, "optimizer": lambda p: torch.optim.SGD(p, 0.5), "lr": {"scaling": "none"}}
    run = fit(copy.deepcopy(plain), frame, tmp_path, loss=loss, **options)
    expected = functional.cross_entropy(plain(inputs_of(frame)), masks, ignore_index=255)
    expected.backward()
    assert run.history.train_loss[0] == pytest.approx(expected.item(), rel=1e-5)
    assert torch.allclose(run.model.weight, plain.weight - run.history.lr[0] * plain.weight.grad, atol=1e-6)


def test_training_evaluation_and_scoring_agree_with_scikit_learn(tmp_path):
    frame, masks = scenes()
    run = fit(net(4), frame, tmp_path / "one", lr=0.1, best="miou")
    logits = run.model(inputs_of(frame)).detach()
    labels, predicted = masks[masks != 255], logits.argmax(1)[masks != 255]
    expected = {
        "val_miou": jaccard_score(labels, predicted, average="macro"),
        "val_top1": (labels == predicted).double().mean().item(),
        "val_loss": functional.cross_entropy(logits, masks, ignore_index=255).item(),
    }
    assert 0 < expected["val_miou"] < 1
    for metrics in (run.metrics, run.evaluate(frame), sds.load(run.path).evaluate(frame)):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert np.array_equal(np.stack(run.transform(frame[["photo"]]).prediction), logits.argmax(1).flatten(1))
    assert run.evaluate(frame, workers=2)["val_miou"] == run.metrics["val_miou"]
    with pytest.raises(sds.UsageError, match="holds 4, neither the ignored value nor a class below 4"):
        run.evaluate(frame.assign(mask=png(VALUES + 2)))


@pytest.mark.parametrize("pipeline", ["photo", "small"])
def test_an_image_and_its_mask_move_together_when_augmented(tmp_path, pipeline):
    def step(model, batch):
        shown = batch["input"].argmax(1)
        counted = batch["mask"] != 255
        loss = functional.cross_entropy(model(batch["input"]), batch["mask"], ignore_index=255)
        is_moved = (batch["mask"][:, None] != plain).flatten(2).any(2).all(1)
        return {"loss": loss, "agreed": (shown == batch["mask"])[counted].float().mean(), "moved": is_moved}

    frame, plain = scenes(ignore=False, scale=8)
    options = {"step": step, "features": FEATURES | {"mask": sds.Mask("mask", ignore=255)}, "label": None}
    moved = fit(net(), frame, tmp_path / "a", image={"size": SIZE, "pipeline": pipeline, "augment": True}, **options)
    assert moved.history.train_agreed.min() > 0.95
    assert moved.history.train_moved.min() > 0.5
    still = fit(net(), frame, tmp_path / "b", image={"size": SIZE, "pipeline": pipeline}, **options)
    assert (still.history.train_agreed.min(), still.history.train_moved.max()) == (1, 0)


def test_a_step_with_a_loss_of_its_own_is_measured_too(tmp_path):
    def dice(model, batch):
        wanted = functional.one_hot(batch["label"], 3).permute(0, 3, 1, 2)
        return 1 - (model(batch["input"]).softmax(1) * wanted).sum() / wanted.sum()

    run = fit(net(), scenes(ignore=False)[0], tmp_path, label=sds.Mask("mask"), step=dice, epochs=8, lr=0.5)
    assert run.metrics["val_miou"] == 1


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (net(1), None),
        (net(2), None),
        (net(1), nn.BCEWithLogitsLoss()),
        (nn.Sequential(net(1), nn.Sigmoid()), nn.BCELoss()),
        (nn.Sequential(net(1), nn.Flatten(1, 2)), None),
    ],
)
def test_a_black_and_white_mask_has_two_classes(tmp_path, model, loss):
    frame, masks = scenes(classes=2, ignore=False)
    frame["mask"] = list(map(png, 255 * masks.byte().numpy()))
    run = fit(model, frame, tmp_path, features="photo", label=sds.Mask("mask"), loss=loss, epochs=5, lr=0.5)
    assert run.evaluate(frame)["val_miou"] == 1
    assert np.array_equal(np.stack(run.transform(frame).prediction), masks.flatten(1))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (net(2), {}, "values up to 2, and the model has the classes 0 to 1"),
        (net(), {"label": sds.Mask("mask")}, "set ignore=255"),
        (net(), {"loss": nn.CrossEntropyLoss()}, "Give it ignore_index=255"),
        (nn.Conv2d(3, 3, 3), {}, "gives 3 x 10 x 14 outputs for a row, and mask needs classes x 12 x 16"),
        (net(), {"mixup": 0.2, "features": "photo"}, "mixup and cutmix do not blend mask"),
        (net(), {"cutmix": 1, "features": "photo"}, "mixup and cutmix do not blend mask"),
        (net(), {"transform": np.asarray}, "A transform could move the images"),
        (net(), {"features": {"input": "number"}}, "needs its image among the features"),
        (net(), {"label": sds.Image("mask")}, "Give the name of a column or sds.Mask"),
        ("small-images", {}, "No built-in recipe predicts an sds.Mask"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, model, options, message):
    with pytest.raises(sds.UsageError, match=message):
        fit(model, scenes()[0].assign(number=1.0), tmp_path, **options)


def test_ignoring_the_white_of_a_black_and_white_mask_is_refused(tmp_path):
    with pytest.raises(sds.UsageError, match="If 255 marks the object, leave ignore out"):
        fit(net(2), scenes(classes=1)[0], tmp_path)


def test_the_exports_see_the_whole_image(tmp_path):
    import mlflow.pyfunc
    import onnxruntime

    frame, _ = scenes(scale=3)
    run = fit(net(), frame, tmp_path / "run", epochs=8, lr=0.5)
    photo = COLOURS[VALUES].repeat(2, 0).repeat(5, 1)
    session = onnxruntime.InferenceSession(run.export(tmp_path / "model.onnx"))
    assert np.array_equal(session.run(None, {"photo": photo[None]})[0][0], VALUES.flatten())
    served = mlflow.pyfunc.load_model(run.export(tmp_path / "mlflow", "mlflow"))
    assert np.array_equal(served.predict(pd.DataFrame({"photo": [png(photo)]})).prediction[0], VALUES.flatten())


def test_stock_petastorm_reads_the_masks(tmp_path, petastorm_python):
    frame, masks = scenes()
    dataset = write_frame(tmp_path, frame, features=FEATURES, label=sds.Mask("mask", ignore=255))
    code = "import petastorm, sys; print(sum(int(row.label.sum()) for row in petastorm.make_reader(sys.argv[1])))"
    for split in ("train", "val"):
        command = [petastorm_python, "-c", code, (dataset / split).as_uri()]
        assert int(subprocess.check_output(command)) == masks.sum()


def test_an_estimator_keeps_a_mask_in_plain_types():
    mask = sds.Mask("mask", ignore=255)
    stored = sds.Estimator(label=mask).getOrDefault("label")
    assert stored == {"kind": "Mask", "column": "mask", "ignore": 255, "upright": None}
    assert kinds.checked_label(stored) == mask


def test_a_flat_label_for_each_pixel_keeps_its_image_still_whatever_gives_the_size(tmp_path):
    rng = np.random.default_rng(0)
    masks = rng.integers(2, size=(22, 16, 16))
    frame = pd.DataFrame({"photo": map(png, COLOURS[masks]), "mask": masks.reshape(22, -1).tolist()})
    model = nn.Sequential(net(1), nn.Flatten())
    run = fit(model, frame, tmp_path, label="mask", image={}, loss=nn.BCEWithLogitsLoss())
    image = RunFolder(locate(run)).config().image
    assert (image.shape, image.augment) == ((16, 16), False)


def dice_without_channel(outputs, masks):
    shares = outputs.sigmoid().squeeze(1)
    return (1 - 2 * (shares * masks).sum((-1, -2)) / (shares.sum((-1, -2)) + masks.sum((-1, -2)))).mean()


def dice_with_channel(outputs, masks):
    shares = outputs.sigmoid()
    return (1 - 2 * (shares * masks).sum((-1, -2)) / (shares.sum((-1, -2)) + masks.sum((-1, -2)))).mean()


@pytest.mark.parametrize("loss", [dice_without_channel, dice_with_channel])
def test_a_loss_of_one_channel_compares_each_row_with_its_own_mask(tmp_path, loss):
    frame, masks = scenes(classes=2, ignore=False)
    run = fit(net(1), frame, tmp_path, label=sds.Mask("mask"), loss=loss)
    expected = dice_without_channel(run.model(inputs_of(frame)), masks).item()
    assert run.metrics["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_loss_must_leave_out_the_ignored_pixels(tmp_path):
    def masked(outputs, masks):
        counted = masks != 255
        return functional.binary_cross_entropy_with_logits(
            outputs[:, 0], masks.float(), counted.float(), reduction="none"
        ).mean()

    frame, masks = scenes(classes=2)
    with pytest.raises(sds.UsageError, match="does not leave out the pixels whose mask is 255"):
        fit(net(1), frame, tmp_path / "forgets", loss=dice_with_channel)
    run = fit(net(1), frame, tmp_path / "masked", loss=masked)
    assert run.metrics["val_loss"] == pytest.approx(masked(run.model(inputs_of(frame)), masks).item(), rel=1e-5)


def test_a_dict_whose_out_is_not_first_is_refused(tmp_path):
    class Heads(nn.Conv2d):
        def forward(self, input):
            return {"aux": 2 * super().forward(input), "out": super().forward(input)}

    with pytest.raises(sds.UsageError, match="returns aux, out"):
        fit(Heads(3, 3, 1), scenes()[0], tmp_path)


def test_a_jpeg_and_a_third_value_beside_black_and_white_are_no_masks():
    assert "is a JPEG" in loaded(encoded(Image.fromarray(VALUES), "JPEG"))
    assert "besides 0 and 255" in loaded(png(np.where(VALUES == 2, 255, VALUES).astype(np.uint8)), white_is_one=True)


@pytest.mark.parametrize(
    ("second", "colours", "clash"),
    [
        (1, [0, 0, 0, 0, 255, 0], "index 1 as both #00ff00 and #ff0000"),
        (2, [0, 0, 0, 9, 9, 9, 255, 0, 0], "#ff0000 as"),
    ],
    ids=["an index in two colours", "a colour at two indices"],
)
def test_masks_whose_palettes_disagree_are_refused(second, colours, clash, without_spark, tmp_path):
    def mask(index, palette):
        image = Image.fromarray((index * (VALUES > 0)).astype(np.uint8))
        image.putpalette(palette)
        return encoded(image, "PNG")

    frame = pd.DataFrame(
        {"photo": png(COLOURS[VALUES]), "mask": [mask(1, [0, 0, 0, 255, 0, 0]), mask(second, colours)]}
    )
    with pytest.raises(sds.UsageError, match=f"{clash}.*one palette"):
        fit(net(), frame, tmp_path / "run")
    assert "another palette than in training" in loaded(mask(second, colours), palette=((0, 0), (1, 0xFF0000)))
