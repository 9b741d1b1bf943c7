"""Bombs and damage meet a stated limit or a clear error."""

import io
import os
import pickle
import tarfile
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparkdl_sync as sds
from sparkdl_sync.errors import UsageError
from tests import layouts
from tests.layouts import found_in, saved, tar, zipped


def header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("a/1.png")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def gzipped(*pieces):
    packer = zlib.compressobj(wbits=31)
    return b"".join(map(packer.compress, pieces)) + packer.flush()


def nested(depth):
    return zipped({"inner.zip": nested(depth - 1)} if depth else layouts.folders())


def zip_claiming(size):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a/1.png", b"")
        archive.filelist[0].file_size = size
    return buffer.getvalue()


GOOD = tar(layouts.folders())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar.gz", gzipped(header(2**40), bytes(2**20)), "more than 100 times its size"),
        ("a.zip", zip_claiming(2**40), "more than 100 times its size"),
        ("a.zip", nested(6), "more than 3 deep"),
        ("a.tar", header(2**33, tarfile.GNUTYPE_LONGNAME), "a header has more than"),
        ("a.tar", header(0, tarfile.GNUTYPE_LONGNAME) * 5000, "damaged"),
        ("a.tar", GOOD[:6000], "cut short"),
        ("a.tar", GOOD[: 2 * 4096], "cut short"),
        ("a.tar.gz", gzipped(GOOD)[:-5], "cut short"),
        ("a.zip", zipped(layouts.folders())[:-30], "cut short"),
        ("a.zip", b"<html>Sign in</html>", "cut short or damaged"),
    ],
    ids=range(10),
)
def test_an_archive_past_a_limit_or_damaged_is_refused(name, content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        found_in(saved(tmp_path, {name: content}) / name)


def test_a_pattern_is_limited_and_every_shard_must_exist(tmp_path):
    with pytest.raises(UsageError, match="past the limits"):
        found_in(tmp_path / "{0..99999999999}.tar")
    with pytest.raises(UsageError, match=r"a-train-002\.tar, and there is no such file"):
        found_in(saved(tmp_path, layouts.shards()) / "a-train-{000..002}.tar")


def test_an_array_is_never_unpickled_or_believed_about_its_size():
    def as_file(array):
        buffer = io.BytesIO()
        np.save(buffer, array)
        return buffer.getvalue()

    with pytest.raises(UsageError, match="allow_pickle"):
        sds.decode_image(as_file(np.array([[{}]])))
    with pytest.raises(UsageError, match="past the limit"):
        sds.decode_image(as_file(np.zeros((1, 1), np.uint8)).replace(b"(1, 1), }" + b" " * 10, b"(999999, 999999), }"))


def test_a_petastorm_schema_that_would_run_something_is_refused_without_running_it(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    source = saved(tmp_path / "source", {"a.parquet": layouts.parquet({"image": [b""], "label": [0]})})
    schema = pa.schema([("image", pa.binary())], {"dataset-toolkit.unischema.v1": pickle.dumps(Trap())})
    pq.write_metadata(schema, source / "_common_metadata")
    with pytest.raises(UsageError, match=r"names posix\.mkdir"):
        found_in(source)
    assert not (tmp_path / "sprung").exists()
    assert found_in(source, image_column="image").splits["train"]
