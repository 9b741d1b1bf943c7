import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.transforms import RandomResizedCrop

from sparkdl_sync.images import augment
from sparkdl_sync.images.decode import Picture
from tests.images import encoded, pixels

unit = st.floats(0, 1, exclude_max=True)


@given(st.integers(1, 5000), st.integers(1, 5000), st.lists(unit, min_size=22, max_size=22))
def test_a_random_crop_lies_inside_the_image(height, width, draws):
    top, left, h, w = augment.random_box(height, width, draws)
    assert 0 <= top < top + h <= height
    assert 0 <= left < left + w <= width


def test_random_crops_are_distributed_like_torchvisions():
    torch.manual_seed(0)
    image, draws = torch.empty(3, 375, 500), np.random.default_rng(0).random((5000, augment.CROP_DRAWS))
    theirs = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in draws])
    ours = np.array([augment.random_box(375, 500, row) for row in draws.tolist()])
    quartiles = [np.quantile(boxes, [0.25, 0.5, 0.75], axis=0) for boxes in (ours, theirs)]
    assert np.abs(quartiles[0] - quartiles[1]).max() < 8


@pytest.mark.parametrize(("size", "flip", "tolerance"), [(224, False, 0.3), (224, True, 0.3), (40, False, 2.0)])
def test_a_cut_equals_pillows_crop_and_resize(size, flip, tolerance):
    raw = encoded(Image.fromarray(pixels(0, 12, 16)).resize((500, 375), Image.BICUBIC), "JPEG", quality=95)
    expected = Image.open(io.BytesIO(raw)).crop((100, 20, 440, 360)).resize((size, size), Image.BILINEAR)
    ours = augment.cut(Picture(raw), augment.Box(20, 100, 340, 340), (size, size), flip=flip)
    assert np.abs(ours.astype(int) - np.asarray(ImageOps.mirror(expected) if flip else expected)).mean() < tolerance


@given(st.integers(0, 3), st.booleans(), st.integers(0, 99))
def test_whole_batch_augmentation_equals_one_image_at_a_time(shift, flip, seed):
    batch, draws = np.stack([pixels(i, 9, 9) for i in range(5)]), np.random.default_rng(seed).random((5, 3))
    result = augment.shift_and_flip(batch, draws, shift, flip=flip)
    for image, (down, across, mirror), ours in zip(batch, draws, result, strict=True):
        top, left = int(down * (2 * shift + 1)), int(across * (2 * shift + 1))
        expected = ImageOps.expand(Image.fromarray(image), shift).crop((left, top, left + 9, top + 9))
        assert (ours == np.asarray(ImageOps.mirror(expected) if flip and mirror < 0.5 else expected)).all()
