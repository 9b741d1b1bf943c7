"""Inputs that are not square, and maps that move with their images."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from sparkdl_sync.config import schema
from sparkdl_sync.config.resolve import parse_pairs, resolve
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images import augment
from sparkdl_sync.images.encode import png
from sparkdl_sync.images.pipelines import Photos, SmallImages, View
from sparkdl_sync.images.traced import TracedCrop
from sparkdl_sync.recipes.images import models
from sparkdl_sync.schedule.order import MicroBatch
from tests.images import pixels


def planned(count):
    return MicroBatch(0, 0, 0, np.arange(count), ())


def loaded(settings, images, *, training):
    options = {"training": training, "upright": True}
    load = Photos(settings, 0, **options) if settings.pipeline == "photo" else SmallImages(settings, 0, 0, **options)
    return load(planned(len(images)), images)


@pytest.mark.parametrize(
    ("word", "size"), [("240,320", (240, 320)), ("240x320", (240, 320)), ("[240, 320]", (240, 320)), ("64,64", 64)]
)
def test_a_size_is_a_side_or_a_height_and_a_width(word, size):
    config = resolve("small-images", parse_pairs([f"image.size={word}"]))
    assert config.image.size == size
    assert schema.RunConfig.model_validate(config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("size", "reason"), [((8, 24, 32), "a height and a width"), ((4, 32), "equal to 8"), (True, "a number")]
)
def test_a_bad_size_is_refused_by_name(size, reason):
    with pytest.raises(UsageError, match=f"image.size=.*{reason}"):
        resolve("small-images", {"image.size": size})


@pytest.mark.parametrize("pipeline", ["photo", "small"])
@pytest.mark.parametrize(
    ("settings", "box"),
    [
        ({"crop_fraction": 1}, (5, 0, 85, 60)),
        ({"crop_fraction": 0.5}, (25, 15, 65, 45)),
        ({"centre_crop": False}, None),
    ],
)
def test_evaluation_and_the_traced_crop_give_pillows_pixels(pipeline, settings, box):
    settings = schema.Image(size=(24, 32), pipeline=pipeline, mean=(0, 0, 0), std=(1, 1, 1), **settings)
    raw = png(pixels(0, 60, 90))
    (ours,) = loaded(settings, [raw], training=False)
    expected = Image.open(io.BytesIO(raw)).crop(box).resize((32, 24), Image.BILINEAR)
    assert np.abs(ours.astype(int) - expected).max() <= 1
    traced = TracedCrop(settings)(torch.from_numpy(pixels(0, 60, 90))[None])
    assert np.array_equal((255 * traced[0]).round().permute(1, 2, 0), ours)


def test_the_device_cuts_what_threads_cut():
    settings = schema.Image(size=(24, 32))
    images = [png(pixels(seed, 60, 90)) for seed in range(4)]
    crops = Photos(settings, 0, training=True, upright=True).for_device(planned(4), images)
    on_device = crops.cut(settings.shape, "bilinear", torch.device("cpu"))
    assert np.abs(on_device.numpy() - loaded(settings, images, training=True)).max() < 1.5


def test_random_crops_vary_about_the_inputs_aspect_like_torchvisions():
    torch.manual_seed(0)
    image, draws = torch.empty(3, 375, 500), np.random.default_rng(0).random((5000, augment.CROP_DRAWS))
    theirs = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 2, 8 / 3)) for _ in draws])
    ours = np.array([augment.random_box(375, 500, row, 2) for row in draws.tolist()])
    assert np.abs(np.median(ours, 0) - np.median(theirs, 0)).max() < 8


@pytest.mark.parametrize("name", ["small-resnet", "small-convnet"])
@pytest.mark.parametrize("size", [(8, 40), (30, 21)])
def test_the_small_models_take_any_size(name, size):
    assert models.build(name, "", 3, size)(torch.zeros(2, 3, *size)).shape == (2, 3)


@given(*[st.integers(1, 60)] * 2, *[st.sampled_from([8, 16, 32])] * 2)
def test_a_map_is_resized_as_torchs_nearest_exact(height, width, rows, columns):
    values = np.arange(height * width).reshape(height, width)
    image = (3 * height, 3 * width)
    ours = augment.cut_nearest(values, image, augment.Box(0, 0, *image), (rows, columns), flip=False)
    planes = torch.tensor(values).float()[None, None]
    assert np.array_equal(ours, torch.nn.functional.interpolate(planes, (rows, columns), mode="nearest-exact")[0, 0])


@pytest.mark.parametrize("pipeline", ["photo", "small"])
@pytest.mark.parametrize("randaugment", [0, 9])
def test_a_map_moves_with_its_image(pipeline, randaugment):
    settings = schema.Image(size=(48, 64), pipeline=pipeline, shift=5, randaugment=randaugment)
    maps = np.random.default_rng(0).integers(2, size=(64, 6, 8))
    images = [png(np.kron(40 + 120 * each, np.ones((32, 32))).astype(np.uint8)) for each in maps]
    seen = loaded(settings, images, training=True)[..., 0]
    moved = View(settings, 0, training=True).of_maps(planned(64), [(each, (192, 256)) for each in maps], fill=255)
    agreement = ((seen > 100) == (moved == 1)).mean((1, 2))
    # Solarizing turns the light parts dark where another operation has first made them lighter.
    assert (agreement < 0.9).sum() <= (2 if randaugment else 0)
    assert set(np.unique(moved)) == ({0, 1} if pipeline == "photo" and not randaugment else {0, 1, 255})
    assert ((loaded(settings, images, training=False)[..., 0] > 100) == (moved == 1)).mean() < 0.8
