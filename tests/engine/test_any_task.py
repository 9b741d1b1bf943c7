"""The engine trains a task that it has never heard of: dict inputs, variable lengths and a tuple of outputs."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.nn import functional

from sparkdl_sync import engine
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.columns.encoder import Encoder
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.schema import Schema, names_of
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.loader import Loader
from sparkdl_sync.dataset.manifest import DataFile, Manifest, RowGroup, Split
from sparkdl_sync.engine.feed import dataset_feeds
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.loop import Trainer
from sparkdl_sync.engine.state import TrainState, start_alike
from sparkdl_sync.engine.task import Loss, Measurement, Metric, Metrics, Step, Task
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.schedule.draws import stream_seed
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.worker.entries import in_gang
from sparkdl_sync.worker.jobs import Job
from tests.support import plain_processes

ROWS = 23
GENERATOR = np.random.default_rng(0)
TABLE = {
    "tokens": [GENERATOR.integers(1, 9, GENERATOR.integers(1, 7)).tolist() for _ in range(ROWS)],
    "scale": GENERATOR.normal(size=ROWS).tolist(),
}


class Tagger(nn.Module):
    """It says for each token whether it is even, and for each row how long it is."""

    def __init__(self, dropout):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.dropout = nn.Dropout(dropout)
        self.tags = nn.Linear(4, 2)
        self.length = nn.Linear(4, 1)

    def forward(self, tokens, scale):
        hidden = self.dropout(self.embedding(tokens)) * (tokens > 0)[..., None]
        return self.tags(hidden + scale[:, None, None]), self.length(hidden.sum(1))[:, 0]


def padded(rows):
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows["tokens"].to_pylist())), batch_first=True)


class Sequences(Encoder):
    columns = ("tokens", "scale")

    def loader(self, samples, *, training):
        return lambda planned, rows: {"tokens": padded(rows), "scale": torch.tensor(rows["scale"].to_pylist())}


class Tokens(Encoder):
    def collate(self, rows):
        return {"tokens": padded(rows)}


class Tagging(Step):
    """The loss is a mean over tokens, of which a micro-batch has any number."""

    weighs_rows = True

    def __call__(self, model, batch):
        return self.validate(model, batch)[1]

    def validate(self, model, batch):
        tags, lengths = model(**batch.inputs)
        tokens = batch.targets["tokens"]
        real = tokens > 0
        total = functional.cross_entropy(tags[real], tokens[real] % 2, reduction="sum")
        return tags, Loss(total + 0.1 * (lengths - real.sum(1)).square().sum(), real.sum())


class RightTags(Metrics):
    means = ("right",)

    def measure(self, outputs, batch):
        tokens = batch.targets["tokens"]
        right = (outputs.argmax(2) == tokens % 2)[tokens > 0]
        return Measurement({"right": (right.sum(), len(right))})


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.05)


@dataclass
class TaggingJob(Job):
    folder: Location
    manifest: Manifest
    run_name: str
    dropout: float
    settings: dict

    def execute(self, placement, send):
        config = resolve("custom", {"exact": True, "micro_batch": 3, "lr.base": 0.05, "epochs": 3} | self.settings)
        goal = [Metric("right", higher_is_better=True)]
        task = Task(lambda: Tagger(self.dropout), adam, Loader(Sequences(), Tokens()), Tagging(), RightTags(), goal)
        checkpoints = Checkpoints(self.folder / self.run_name)
        with in_gang(config, Recipe(), placement, send, Heartbeat()) as worker:
            state = TrainState(config, task, worker.processor)
            start_alike(state, checkpoints.newest(print), worker)
            started_at = state.progress.step
            feeds = dataset_feeds(self.folder, self.manifest, task, config, worker.processor)
            evaluation = Trainer(config, task, state, feeds, checkpoints, worker).run()
            return started_at, state.weights(), evaluation.metrics


@pytest.fixture
def train(tmp_path):
    splits = {}
    for name in ("train", "val"):
        (tmp_path / name).mkdir()
        pq.write_table(pa.table(TABLE), file := tmp_path / name / "rows.parquet")
        stored = DataFile(name=file.name, size=file.stat().st_size, row_groups=[RowGroup(rows=ROWS, bytes=1000)])
        splits[name] = Split(rows=ROWS, class_rows=(), files=[stored])
    tokens = NumberColumn(**names_of("tokens", "tokens", 0), type="int64", shape=(None,))
    schema = Schema(layout="named", features=(tokens, NumberColumn(**names_of("scale", "scale", 1))))
    manifest = Manifest(fingerprint="", seed=0, schema=schema, splits=splits)

    def train(run_name, workers, dropout, **settings):
        with plain_processes(Request(workers, workers, "cpu")) as launcher:
            job = TaggingJob(locate(tmp_path), manifest, run_name, dropout, settings)
            return run_gang(launcher, job, lambda message: None)[0]

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield train
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def test_it_ends_identically_on_other_workers_and_across_a_resume(train):
    _, whole, metrics = train("whole", 1, 0.2, batch_size=9)
    train("cut", 2, 0.2, batch_size=9, max_steps=4)
    started_at, resumed, resumed_metrics = train("cut", 3, 0.2, batch_size=9)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert (started_at, resumed_metrics) == (4, metrics)


def test_it_equals_a_plain_loop_over_whole_batches(train):
    _, weights, metrics = train("run", 2, 0, batch_size=24, lr={"decay_fractions": []})
    torch.manual_seed(stream_seed(0, "weights"))
    model = Tagger(0)
    optimizer = adam(model)
    tokens = padded(pa.table(TABLE))
    real = tokens > 0
    for _ in range(3):
        optimizer.zero_grad()
        tags, lengths = model(tokens, torch.tensor(TABLE["scale"]))
        length_loss = 0.1 * (lengths - real.sum(1)).square().sum() / real.sum()
        # An epoch's last step weighs as much as its share of a full batch.
        ((functional.cross_entropy(tags[real], tokens[real] % 2) + length_loss) * ROWS / 24).backward()
        optimizer.step()
    torch.testing.assert_close(weights, model.state_dict(), rtol=1e-4, atol=1e-5)
    tags, _ = model(tokens, torch.tensor(TABLE["scale"]))
    assert metrics["right"] == pytest.approx((tags.argmax(2) == tokens % 2)[real].float().mean().item())
    assert metrics["count"] == ROWS


def test_nothing_in_the_engine_names_an_image_a_class_or_a_metric():
    words = re.compile(r"image|pixel|photo|(?<!data)classes|classif|label|top[15]|accuracy|\bm[as]e\b", re.IGNORECASE)
    files = list(Path(engine.__file__).parent.rglob("*.py"))
    assert len(files) > 20
    assert [(file.name, word) for file in files for word in words.findall(file.read_text())] == []
