"""A ring over a dataset's training split. The loader's processes import this module, so it does without torch."""

import errno
import functools

import numpy as np

from sparkdl_sync.columns.encoder import Decoding
from sparkdl_sync.dataset.loading.processes.server import Source
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.images.decode import decode_image
from sparkdl_sync.schedule.order import evaluation_share
from sparkdl_sync.storage import locate
from sparkdl_sync.storage.local import LocalFileSystem


def passes_over(processes, dataset, *, outage=None):
    """Give a function that starts a pass. While the file `outage` exists, the reading process can open no file."""
    manifest = read_manifest(locate(dataset))
    split = manifest.splits["train"]
    open_reader = functools.partial(_open_reader, locate(dataset), manifest, outage)
    source = Source(open_reader, Decoding("image", _decode, (8, 16, 16, 3)), 2**20, 60 if outage else None)
    ring = processes.open_ring(source, slots=8)
    return lambda: ring.batches(evaluation_share(split.group_rows, 8, 0, 1), kept=1)


def _open_reader(dataset, manifest, outage):
    if outage:
        real_open = LocalFileSystem.open

        def failing_open(self, path):
            if outage.exists():
                raise OSError(errno.EIO, "the store is down")
            return real_open(self, path)

        LocalFileSystem.open = failing_open
    return SplitReader(dataset, manifest, "train", ["image", "label"])


def _decode(_, images):
    return np.stack([decode_image(raw) for raw in images])
