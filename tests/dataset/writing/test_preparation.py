import io
import json
import shutil

import pytest
from PIL import Image

from sparkdl_sync.cli import main
from sparkdl_sync.schedule import shards
from tests import layouts
from tests.images import class_folders, encoded, pixels
from tests.layouts import saved
from tests.support import in_this_process, manifest_of, stored_rows, write_dataset


@pytest.fixture(autouse=True)
def _kept_signals(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)


class Interrupting:
    """A mapper that is interrupted after writing some files, and counts what it is asked for."""

    def __init__(self, after=None):
        self.after, self.written = after, 0

    def __call__(self, title, unit, function, items, weight):
        if title == "Writing":
            self.written = len(items)
            if self.after:
                in_this_process(title, unit, function, items[: self.after], weight)
                raise KeyboardInterrupt
        return in_this_process(title, unit, function, items, weight)


@pytest.mark.parametrize("packed", [False, True])
def test_an_interrupted_prepare_resumes_to_the_same_dataset(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", 6000)
    files = {"a.tar.gz": layouts.tar(layouts.folders(), "gz")} if packed else layouts.folders()
    source, whole, first, second = saved(tmp_path / "source", files), Interrupting(), Interrupting(3), Interrupting()
    write_dataset(source, tmp_path / "whole", whole)
    with pytest.raises(KeyboardInterrupt):
        write_dataset(source, tmp_path / "data", first)
    assert not (tmp_path / "data").exists()
    write_dataset(source, tmp_path / "data", second)
    assert second.written == whole.written - 3 > 0
    assert manifest_of(tmp_path / "data") == manifest_of(tmp_path / "whole")
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["data", "source", "whole"]


def test_what_an_interrupted_prepare_wrote_of_files_that_have_since_changed_is_not_used(tmp_path):
    source = class_folders(tmp_path / "source", {"train/a": 2, "val/a": 1, "test/a": 1}, kind="BMP")
    with pytest.raises(KeyboardInterrupt):
        write_dataset(source, tmp_path / "data", Interrupting(3))
    (source / "val/a/000.bmp").write_bytes(encoded(pixels(99), "BMP"))
    shutil.rmtree(source / "test")
    assert stored_rows(write_dataset(source, tmp_path / "data"), "val")[0]["image"] == encoded(pixels(99), "BMP")
    assert not (tmp_path / "data" / "test").exists()


def test_empty_classes_strays_and_images_in_both_splits_are_reported(tmp_path, capsys):
    source = class_folders(tmp_path / "source", {"train/a": 2, "train/b": 1, "train/none": 0, "val/a": 1, "test": 1})
    shutil.copy(source / "train/b/000.png", source / "val/a/copy.png")
    dataset = write_dataset(source, tmp_path / "data")
    said = capsys.readouterr().err
    assert "1 class folder is empty: train/none" in said
    assert "1 image with no label: test/000.png" in said
    assert "1 validation image is identical to a training image" in said
    assert json.loads((dataset / "_duplicates.jsonl").read_text()) == {
        "val": "val/a/copy.png",
        "train": "train/b/000.png",
    }


def test_a_stored_size_scales_down_only_what_is_larger_and_turns_it_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    small = encoded(pixels(0, 30, 50), "JPEG")
    files = {"train/a/large.jpg": encoded(pixels(0, 300, 500), "JPEG", exif=exif), "val/a/small.jpg": small}
    dataset = write_dataset(saved(tmp_path / "source", files), tmp_path / "data", max_side=50)
    large = Image.open(io.BytesIO(stored_rows(dataset, "train")[0]["image"]))
    assert (large.size, large.format, large.getexif().get(0x0112)) == ((30, 50), "JPEG", None)
    assert stored_rows(dataset, "val")[0]["image"] == small


@pytest.mark.parametrize(("greys", "modes"), [(1, {"RGB"}), (4, {"L", "RGB"})])
def test_grey_images_keep_their_bytes_only_where_most_are_grey(greys, modes, tmp_path):
    files = {f"train/a/{n}.png": encoded(pixels(n)[:, :, 0] if n < greys else pixels(n)) for n in range(5)}
    dataset = write_dataset(saved(tmp_path / "source", files | {"val/a/0.png": encoded(pixels(9))}), tmp_path / "data")
    assert {Image.open(io.BytesIO(row["image"])).mode for row in stored_rows(dataset, "train")} == modes


def test_inspect_verifies_checksums_and_draws_a_sheet(dataset, tmp_path, capsys):
    assert main(["inspect", str(dataset), "--verify", "--sheet", str(tmp_path / "sheet.png")]) == 0
    printed = capsys.readouterr().out
    assert "all intact" in printed
    assert "70 to 71 training images in a class" in printed
    assert len(Image.open(tmp_path / "sheet.png").getcolors(2**24)) > 1000


def test_inspect_names_a_file_whose_checksum_is_wrong(dataset, tmp_path, capsys):
    file = shutil.copytree(dataset, tmp_path / "copy") / "val" / "part-00000.parquet"
    file.write_bytes(file.read_bytes().replace(b"IDAT", b"IDAX", 1))
    assert main(["inspect", str(tmp_path / "copy"), "--verify"]) == 2
    assert f"wrong for 1 file: {file}" in capsys.readouterr().err
