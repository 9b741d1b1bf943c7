"""The tests of `make gpu-check`. With GPU_CHECK_DEVICE=cpu they are rehearsed on the CPU, with pretend graphs."""

import contextlib
import os

import pytest

from tests import images, support
from tests.conftest import COUNTS
from tests.engine.simulated_gpu.pretend import Graphs


@pytest.fixture(scope="session")
def device():
    return os.environ.get("GPU_CHECK_DEVICE", "cuda")


@pytest.fixture
def graphs(device):
    with Graphs().installed() if device == "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def jpegs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jpegs")
    source = images.class_folders(folder / "source", COUNTS, kind="JPEG", size=(40, 48))
    return support.write_dataset(source, folder / "data")
