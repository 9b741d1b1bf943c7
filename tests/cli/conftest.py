import signal

import pytest
import torch

from sparkdl_sync.cli import main
from sparkdl_sync.cluster.spark.executors import Executors
from tests import images
from tests.support import in_this_process


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    counts = {"train/ant": 3, "train/bee": 3, "train/cat": 3, "val/ant": 1, "val/bee": 1, "val/cat": 1}
    return images.class_folders(tmp_path_factory.mktemp("photos"), counts)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run a command in `tmp_path`, with this process doing the executors' work. It gives the code and the output."""
    monkeypatch.setattr(Executors, "map", staticmethod(in_this_process))
    monkeypatch.setattr(Executors, "start", lambda _: pytest.fail("The command started Spark."))
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return code, "".join(capsys.readouterr())

    # A command and a scorer change these for the whole process.
    on_terminate = signal.getsignal(signal.SIGTERM)
    threads = torch.get_num_threads()
    yield run
    signal.signal(signal.SIGTERM, on_terminate)
    torch.set_num_threads(threads)
