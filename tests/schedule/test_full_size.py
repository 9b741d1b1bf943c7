"""An epoch of imagenet-1h on 256 workers, through the code that plans files, steps and reads."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.schedule import order, shards
from sparkdl_sync.schedule.shares import Deal
from sparkdl_sync.schedule.steps import Geometry

SAMPLES, WORKERS = 1_281_167, 256


def test_every_sample_is_seen_once_by_balanced_workers_that_read_little_more_than_the_dataset():
    # ImageNet's training images have 147 GB.
    sizes = np.random.default_rng(0).lognormal(np.log(96_000), 0.6, SAMPLES).astype(int).tolist()
    files = [sizes[run.start : run.stop] for run in shards.files(sizes)]
    groups = [file[run.start : run.stop] for file in files for run in shards.row_groups(file)]
    split = SimpleNamespace(group_rows=list(map(len, groups)), group_bytes=list(map(sum, groups)))
    geometry = Geometry.of(resolve("imagenet-1h", {}), SAMPLES)
    steps = list(geometry.steps(0, geometry.total_steps(1, None)))
    seen, loads, work = np.zeros(SAMPLES, int), [], np.zeros((len(steps), WORKERS), int)
    deal = Deal.even(geometry.lanes, WORKERS)
    for rank in range(WORKERS):
        reader = counting_reader(split, loads)
        plan = order.EpochOrder(geometry, split.group_rows, 0, 0, whole=order.shuffled_whole(split.group_bytes))
        for step in steps:
            for batch in map(plan.micro_batch, deal.share(step.micro_batches, rank)):
                reader.rows(batch)
                np.add.at(seen, batch.samples, 1)
                work[step.number - 1, rank] += 1
    assert (len(steps), geometry.batch_size) == (157, 8192)
    assert (seen == 1).all()
    assert (work[:-1] == 1).all()
    assert work[-1].max() == 1
    assert 1 <= sum(split.group_bytes[group] for group in loads) / sum(sizes) <= 1.2


def counting_reader(split, loads):
    """The real reader, with its rules for holding and dropping row groups, over a store that only counts."""
    splits = {"train": SimpleNamespace(files=[], group_rows=split.group_rows, group_bytes=split.group_bytes)}
    manifest = SimpleNamespace(splits=splits, schema=Schema.of_images("ab"), foreign=None, folder=lambda *_: None)
    reader = SplitReader(None, manifest, "train", [], 2**40)
    reader._read = lambda group: loads.append(group) or pa.record_batch({})
    return reader


def test_a_reader_lets_go_of_a_lane_that_has_gone_to_another_worker():
    split = SimpleNamespace(group_rows=[40] * 400, group_bytes=[2**20] * 400)
    loads = []
    reader = counting_reader(split, loads)
    geometry = Geometry(16_000, 4, 32, 8)
    plan = order.EpochOrder(geometry, split.group_rows, 0, 0, whole=False)
    even = Deal.even(8, 2)
    for step in geometry.steps(0, 300):
        deal = even if step.number < 100 else even.with_counts([1, 7])
        for number in deal.share(step.micro_batches, 0):
            reader.rows(plan.micro_batch(number))
    assert len(reader._held) <= order.WINDOW_ROW_GROUPS
    assert len(loads) == len(set(loads))
