import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import sparkdl_sync as sds
from sparkdl_sync.images.decode import Picture
from sparkdl_sync.images.encode import Storing, stored
from tests.images import encoded, pixels
from tests.support import shared_data


def check(raw):
    return stored(raw, Storing())


def as_pillow_shows(raw):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(raw)))
    if image.mode.startswith("I"):
        return np.repeat(np.round(np.asarray(image) / 257)[..., None], 3, 2)
    return np.asarray(image.convert("RGB"))


@pytest.mark.filterwarnings("ignore:Palette images")
def test_public_test_images_decode_as_pillow_shows_them():
    files = [f for f in shared_data("formats").rglob("*.*") if f.suffix not in (".txt", ".md")]
    refused = []
    for file in files:
        try:
            kept = check(file.read_bytes()).content
        except sds.UsageError:
            refused.append(file.name)
            continue
        ours, theirs = sds.decode_image(file.read_bytes()), as_pillow_shows(file.read_bytes())
        assert (ours.dtype, ours.shape) == (np.uint8, theirs.shape), file
        assert np.abs(ours.astype(int) - theirs).max() <= 1, file
        assert (sds.decode_image(kept) == ours).all(), file
    assert len(files) > 100
    assert len(refused) == 5
    assert all("dnl" in name or "x12_" in name for name in refused)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    raw = encoded(pixels(0, 24, 40), kind, exif=exif)
    expected = as_pillow_shows(raw)
    assert check(raw).shorter_side == 24
    assert np.abs(sds.decode_image(raw).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_ignored_orientation_is_ignored_in_images_that_are_converted_too(mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    raw = encoded(Image.fromarray(pixels(0, 24, 40)).convert(mode), "JPEG", exif=exif)
    for upright, shape in ((True, (40, 24, 3)), (False, (24, 40, 3))):
        assert sds.decode_image(stored(raw, Storing(upright)).content, exif_orientation=upright).shape == shape


def test_16_bit_grey_is_scaled():
    raw = encoded(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert sds.decode_image(raw)[0].tolist() == [[0] * 3, [100] * 3, [255] * 3]


def test_a_jpeg_with_stray_bytes_and_broken_exif_is_still_read():
    good = encoded(pixels(0), "JPEG")
    stray = good.replace(b"\xff\xdb", b"\xff\xe1\x00\x0cExif\0\0junk\0\0\xff\xdb", 1)
    assert np.abs(sds.decode_image(stray).astype(int) - as_pillow_shows(good)).max() <= 1


def png_claiming(width, height):
    raw = encoded(pixels(0))
    header = b"IHDR" + struct.pack(">II", width, height) + raw[24:29]
    return raw[:12] + header + struct.pack(">I", zlib.crc32(header)) + raw[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (encoded(pixels(0, 200, 200), "JPEG")[:-3000], "truncated"),
        (encoded(pixels(0, 200, 200))[:-3000], "truncated"),
        (png_claiming(13_000, 13_000), "limit"),
        (png_claiming(100_000, 100_000), "limit"),
    ],
    ids=range(6),
)
def test_an_unreadable_image_gives_its_reason(raw, reason):
    with pytest.raises(sds.UsageError, match=reason):
        check(raw)


@given(st.integers(1, 90), st.integers(0, 2), st.booleans(), st.integers(0, 2), st.sampled_from(["RGB", "L"]))
def test_a_decode_that_stops_early_gives_the_same_top_rows(rows, subsampling, progressive, restarts, mode):
    image = Image.fromarray(pixels(rows, 90, 37)).convert(mode)
    raw = encoded(image, "JPEG", subsampling=subsampling, progressive=progressive, restart_marker_rows=restarts)
    top = Picture(raw).top(rows)
    assert len(top) == min(rows + 16, 90)
    assert (top[:rows] == as_pillow_shows(raw)[:rows]).all()


def test_every_public_jpeg_gives_the_same_top_rows_and_a_cut_off_one_is_still_refused():
    for file in shared_data("formats").rglob("*.jp*g"):
        if "dnl" not in file.name and "x12_" not in file.name:
            assert (Picture(file.read_bytes()).top(9)[:9] == sds.decode_image(file.read_bytes())[:9]).all(), file
    with pytest.raises(sds.UsageError, match="truncated"):
        Picture(encoded(pixels(0, 90, 90), "JPEG")[:900]).top(60)
