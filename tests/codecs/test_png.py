import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sparkdl_sync as sds
from sparkdl_sync.images import png
from tests.images import encoded


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(["L", "RGB"]), st.integers(0, 9))
def test_a_bare_png_has_the_pixels_that_pillow_opens(height, width, mode, seed):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    raw = encoded(Image.fromarray(np.sort(noise, seed % 2)).convert(mode), "PNG")
    np.testing.assert_array_equal(png.bare_pixels(raw), Image.open(io.BytesIO(raw)).convert("RGB"))


def test_damaged_pixels_are_refused():
    raw = bytearray(encoded(Image.new("L", (20, 20), 7), "PNG"))
    raw[41:45] = bytes(4)
    with pytest.raises(sds.UsageError):
        sds.decode_image(raw)
