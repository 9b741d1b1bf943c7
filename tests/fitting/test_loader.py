"""`sds.Loader` in a user's own loop, against one process on whole batches."""

import copy
import itertools
import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torchvision.transforms import v2

import sparkdl_sync as sds
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.schedule import order, shards
from tests.support import ROOT, plain_processes, stored_rows

pytestmark = pytest.mark.usefixtures("without_spark")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = np.random.default_rng(0).normal(size=(230, 4))
    frame = pd.DataFrame({"x": rows.tolist(), "row": range(230), "y": rows.sum(1)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "ROW_GROUP_BYTES", 400)
        sds.prepare(
            frame, path := tmp_path_factory.mktemp("table") / "data", features={"x": "x", "row": "row"}, label="y"
        )
    return path


@pytest.fixture(autouse=True)
def _plain_gangs(monkeypatch):
    monkeypatch.setattr("sparkdl_sync.api.functions.on_spark", lambda master: plain_processes)


def steps_of(data, workers, key="row", state=None, **options):
    """Give each step's values, joined over the workers, and check that every worker has a batch for each."""
    loaders = [sds.Loader(data, rank=rank, workers=workers, **options) for rank in range(workers)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    steps = list(zip(*loaders, strict=True))
    assert all(sum(batch.weight for batch in step) == pytest.approx(workers) for step in steps)
    return [torch.cat([batch[key][: batch.rows] for batch in step]).tolist() for step in steps]


@given(st.integers(1, 250), st.integers(2, 9), st.booleans(), st.sampled_from(["train", "val"]))
@settings(max_examples=25)
def test_every_row_comes_once_an_epoch_in_the_same_steps_on_any_workers(table, batch_size, workers, whole, split):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "SHUFFLE_WHOLE_BYTES", 2**28 if whole else 0)
        alone = steps_of(table, 1, batch_size=batch_size, split=split)
        assert steps_of(table, workers, batch_size=batch_size, split=split) == alone
    assert sorted(sum(alone, [])) == sorted(row["row"] for row in stored_rows(table, split))  # noqa: RUF017
    assert len(alone) == len(sds.Loader(table, batch_size, split=split))


def test_the_steps_are_those_of_fit(table, tmp_path):
    def step(model, batch):
        return {"loss": model(batch["x"]).square().mean(), "row": batch["row"].double().mean()}

    run = sds.fit(torch.nn.Linear(4, 1), data=table, step=step, run=tmp_path / "run", batch_size=64, epochs=2, seed=3)
    means = [np.mean(rows) for rows in steps_of(table, 3, batch_size=64, epochs=2, seed=3)]
    assert run.history["train_row"].tolist() == pytest.approx(means, rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"image": {"augment": True, "flip": True, "randaugment": 9}},
        {"image": {"augment": True, "pipeline": "photo", "size": 12}, "loader": {"processes": 1}},
        {"transform": v2.Compose([v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.PILToTensor()])},
    ],
    ids=["small", "photo", "own"],
)
def test_augmentation_is_the_same_on_any_workers_and_leaves_the_loops_generator_alone(dataset, options):
    before = torch.get_rng_state()
    first, second = (steps_of(dataset, 1, "image", {"step": step}, batch_size=211, **options) for step in (0, 1))
    assert steps_of(dataset, 2, "image", batch_size=211, **options) == first
    assert sorted(first[0]) != sorted(second[0])
    assert torch.equal(before, torch.get_rng_state())


def test_a_state_resumes_on_other_workers_without_reading_the_rows_before(table, monkeypatch):
    loader = sds.Loader(table, 32, epochs=2, rank=1, workers=2)
    for batch in loader:
        if batch.step == 10:
            break
    state = json.loads(json.dumps(loader.state_dict()))
    whole = steps_of(table, 1, batch_size=32, epochs=2)
    read = []
    rows = SplitReader.rows
    monkeypatch.setattr(SplitReader, "rows", lambda self, batch: read.extend(batch.samples) or rows(self, batch))
    assert steps_of(table, 3, state=state, batch_size=32, epochs=2) == whole[11:]
    assert len(read) == sum(map(len, whole[11:]))
    assert steps_of(table, 2, state={"step": len(whole)}, batch_size=32, epochs=2) == []
    with pytest.raises(sds.UsageError, match="batch_size=32, seed=0, and this one has"):
        sds.Loader(table, 64).load_state_dict(state)


def test_without_epochs_each_pass_is_the_next_epoch_and_validation_is_always_the_same(table):
    loader = sds.Loader(table, 50)
    passes = [[batch["row"].tolist() for batch in loader] for _ in range(2)]
    assert passes[0] + passes[1] == steps_of(table, 1, batch_size=50, epochs=2)
    validation = sds.Loader(table, 5, split="val")
    first = next(iter(validation))["row"].tolist()
    assert [next(iter(list(validation)))["row"].tolist() for _ in range(2)] == [first] * 2
    spent = sds.Loader(table, 50, epochs=1)
    list(spent)
    with pytest.raises(sds.UsageError, match="Leave epochs out"):
        list(spent)


@pytest.mark.parametrize("epochs", [None, 1])
def test_a_look_at_the_first_batch_costs_no_rows(table, epochs):
    loader = sds.Loader(table, 50, epochs=epochs)
    next(iter(loader))
    assert [batch["row"].tolist() for batch in loader] == steps_of(table, 1, batch_size=50)
    loader = sds.Loader(table, 50, epochs=epochs)
    with pytest.raises(sds.UsageError, match="Keep one iterator"):
        [next(iter(loader)) for _ in range(99)]


def test_a_pass_that_is_left_early_ends_its_epoch_and_a_state_at_an_epochs_end_repeats_nothing(table):
    loader = sds.Loader(table, 50)
    steps = len(loader)
    assert [[batch.step for batch in itertools.islice(loader, 2)] for _ in range(2)] == [[0, 1], [steps, steps + 1]]
    loader.set_epoch(1)
    assert [batch.step for batch in loader] == list(range(steps, 2 * steps))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(1)
    assert list(loader) == []
    assert next(iter(loader)).step == 2 * steps


def test_a_batch_keeps_its_weight_when_it_is_copied_moved_or_pickled(table):
    batch = next(iter(sds.Loader(table, 3, rank=0, workers=2)))
    for other in (type(batch)(dict(batch)), batch.to("cpu"), pickle.loads(pickle.dumps(batch)), copy.copy(batch)):
        assert (other.weight, other.rows, list(other)) == (pytest.approx(4 / 3), 2, ["x", "row", "label"])


def test_a_table_needs_no_label_and_reading_it_starts_no_spark(tmp_path):
    frame = pd.DataFrame({"shop": list("abc") * 40, "items": [[n] * (n % 3 + 1) for n in range(120)]})
    data = sds.prepare(frame, tmp_path / "data", features={"shop": sds.Category("shop"), "items": "items"})
    code = f"import sys, sparkdl_sync as s; print(*next(iter(s.Loader({data.path!r}, 8))), 'pyspark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "shop items items_mask False\n"
    assert data.sizes["shop"] == 4
    assert sds.Loader(data, 8).vocabulary == {"shop": [None, "a", "b", "c"]}
    clashing = sds.prepare(frame, tmp_path / "other", features={"label": "items"}, label="shop")
    with pytest.raises(sds.UsageError, match="has its own label"):
        sds.Loader(clashing, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"rank": 2, "workers": 2}, "no place among"),
        ({"workers": 2}, "Give both"),
        ({"split": "test"}, "has no split 'test'"),
        ({"epochs": 0}, "epochs=0 is not valid"),
        ({"shuffle": True}, "A Loader has no shuffle"),
        ({"transform": abs}, "transform is for images"),
        ({"data": pd.DataFrame()}, "sds.prepare"),
    ],
)
def test_bad_input_is_refused_at_once(table, options, message):
    with pytest.raises(sds.UsageError, match=message):
        sds.Loader(**{"data": table, "batch_size": 8} | options)


def test_the_loop_in_the_guide_learns(tmp_path):
    rows = np.random.default_rng(0).normal(size=(2000, 8))
    names = {"frame": pd.DataFrame({"x": rows.tolist(), "y": rows @ np.arange(8)}), "folder": tmp_path}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-loop.md").read_text(), re.DOTALL)[0], names)
    assert names["model"].weight[0].tolist() == pytest.approx(range(8), abs=0.01)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1)


def mean_loss(model, batch):
    return functional.mse_loss(model(batch["x"])[:, 0], batch["label"])


def loop(model, optimizer, data, batch_size):
    for batch in sds.Loader(data, batch_size, epochs=2):
        optimizer.zero_grad()
        (mean_loss(model, batch) * batch.weight).backward()
        optimizer.step()


def with_ddp(data, batch_size):
    model = new_model()
    loop(torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1), data, batch_size)
    return model.weight.tolist()


def with_horovod(data, batch_size):
    import horovod.torch as hvd

    model = new_model()
    loop(model, hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1)), data, batch_size)
    return model.weight.tolist()


def with_lightning(data, batch_size):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def training_step(self, batch, _):
            return mean_loss(self.model, batch) * batch.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", devices=3, strategy="ddp", barebones=True)
    trainer.fit(module, sds.Loader(data, batch_size))
    return module.model.weight.tolist()


def with_trainer(data, batch_size):
    import tempfile

    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return sds.Loader(data, batch_size)

        def compute_loss(self, model, batch, **_):
            return mean_loss(model, batch) * batch.weight

    model = new_model()
    plain = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        num_train_epochs=2,
        use_cpu=True,
        ddp_backend="gloo",
        optim="sgd",
        learning_rate=0.1,
        **plain,
    )
    Trainer(model, arguments).train()
    return model.weight.tolist()


@pytest.mark.parametrize("train", [with_ddp, with_horovod, with_lightning, with_trainer])
def test_a_loop_on_three_workers_equals_one_process_on_whole_batches(table, train):
    rows = {row["row"]: row for row in stored_rows(table, "train")}
    batch_size = next(size for size in range(20, 200) if len(rows) % size == 2 and size % 3)
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in steps_of(table, 1, batch_size=batch_size, epochs=2):
        optimizer.zero_grad()
        mean_loss(model, {key: torch.tensor([rows[row][key] for row in step]) for key in ("x", "label")}).backward()
        optimizer.step()
    backend = "torch" if train is with_ddp else "horovod"
    for weights in sds.run(train, args=[table, batch_size], workers=3, backend=backend):
        assert weights[0] == pytest.approx(model.weight[0].tolist(), abs=1e-5)


def lightning_steps(table, epochs, checkpoints, resumed=None, **options):
    import lightning

    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def training_step(self, batch, _):
            seen.append(batch.step)
            return mean_loss(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(checkpoints, "{step}", save_top_k=-1, **options)
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", logger=False, callbacks=[saving])
    trainer.fit(Module(), sds.Loader(table, 60), ckpt_path=resumed and checkpoints / f"step={resumed}.ckpt")
    return seen


@pytest.mark.parametrize(("every", "step"), [(None, 8), (2, 6), (2, 8)])
def test_lightning_resumes_with_the_next_step(table, every, step, tmp_path):
    assert lightning_steps(table, 2, tmp_path, every_n_train_steps=every) == list(range(8))
    assert lightning_steps(table, 3, tmp_path, step, every_n_train_steps=every) == list(range(step, 12))


def test_lightning_that_would_train_alone_on_a_share_of_the_rows_is_refused(table, tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_RANK", "0")
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    with pytest.raises(sds.UsageError, match="strategy='ddp'"):
        lightning_steps(table, 1, tmp_path)


def test_the_trainer_in_the_guide_resumes_to_the_same_weights(tmp_path):
    import transformers

    rows = np.random.default_rng(0).normal(size=(230, 4))
    frame = pd.DataFrame({"x": rows.tolist(), "y": 1 * (rows[:, 0] > 0)})
    data = sds.prepare(frame, tmp_path / "data", features={"x": "x"}, label="y")
    names = {"transformers": transformers, "sds": sds, "F": functional, "data": data}
    exec(re.findall(r"```python\n(class Trainer.*?)```", (ROOT / "docs/own-loop.md").read_text(), re.DOTALL)[0], names)

    def weights(checkpoint):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, save_steps=2, learning_rate=0.1)
        names["Trainer"](model, arguments).train(checkpoint and f"{tmp_path}/checkpoint-{checkpoint}")
        return model.weight.tolist()

    assert weights(None) == weights(6) == weights(8)
