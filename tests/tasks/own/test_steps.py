"""A user's step, and a LightningModule's, against plain loops that share only the order and the seeds with it."""

import copy

import lightning
import pandas as pd
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

import sparkdl_sync as sds
from sparkdl_sync.schedule.draws import transform_seed
from sparkdl_sync.schedule.order import EpochOrder
from sparkdl_sync.schedule.steps import Geometry
from tests.release.releases import forget
from tests.support import plain_processes, stored_rows, weights_of
from tests.tables import write_named_table

ROWS, BATCH, MICRO, EPOCHS = 48, 16, 4, 2
DRAWN = torch.Generator().manual_seed(1)
X = torch.randn(ROWS, 6, generator=DRAWN)
PICTURES = torch.randn(ROWS, 1, 5, 5, generator=DRAWN)
# Rows differ in how many of their pixels count.
MASKS = (PICTURES[:, 0] > 0).long().masked_fill(PICTURES[:, 0].abs() < torch.rand(ROWS, 1, 1, generator=DRAWN), 255)
CLASSES = X[:, :3].argmax(1)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def stored_order(data, split, column, values):
    """Give the numbers of a table's rows, in the order in which a dataset holds them."""
    stored = torch.tensor([row[column] for row in stored_rows(data, split)])
    return (stored[:, None] == values.flatten(1)).all(2).int().argmax(1)


def plain_loop(model, loss_of, stored, micro=MICRO):
    """`loss_of` takes the model and the numbers of some rows. Give the trained model and each step's loss."""
    model = copy.deepcopy(model).train()
    optimizer = sgd(model.parameters())
    losses = []
    for epoch in range(EPOCHS):
        order = EpochOrder(Geometry(ROWS, ROWS, ROWS, 1), [ROWS], 0, epoch, whole=True).micro_batch(0).samples
        for step, batch in enumerate(stored[order].split(BATCH)):
            optimizer.zero_grad()
            losses.append(0)
            for number, rows in enumerate(batch.split(micro), step * BATCH // micro):
                torch.manual_seed(transform_seed(0, epoch, number))
                loss = loss_of(model, rows) * micro / BATCH
                loss.backward()
                losses[-1] += loss.item()
            optimizer.step()
    return model, losses


def assert_like_the_plain_loop(fit, model, expected, **options):
    """Train on one worker, and on two across a resume. Give the first run."""
    plain, losses = expected
    run = fit(model, **options)
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)
    assert run.history.train_loss.tolist() == pytest.approx(losses, rel=1e-4)
    fit(model, "two", workers=2, gangs=plain_processes, max_steps=2, **options)
    resumed = fit(model, "two", workers=2, gangs=plain_processes, **options)
    assert (weights_of(resumed), resumed.metrics) == (weights_of(run), run.metrics)
    return run


OWN_OPTIMIZER = {"optimizer": sgd, "lr.decay_fractions": ()}


def denoise(model, batch):
    noisy = batch["x"] + 0.3 * torch.randn_like(batch["x"])
    return {"loss": functional.mse_loss(model(noisy), batch["x"]), "first": batch["x"][:, 0]}


def test_a_denoising_autoencoder(fit, tmp_path):
    model = nn.Sequential(nn.Linear(6, 3), nn.Dropout(0.1), nn.Tanh(), nn.Linear(3, 6))
    data = write_named_table(tmp_path / "data", x=X)
    stored = stored_order(data, "train", "x", X)
    expected = plain_loop(model, lambda model, rows: denoise(model, {"x": X[rows]})["loss"], stored)
    run = assert_like_the_plain_loop(fit, model, expected, data=data, step=denoise, **OWN_OPTIMIZER)
    mean = X[:, 0].mean().item()
    assert [run.metrics["train_first"], run.metrics["val_first"]] == pytest.approx([mean, mean], abs=1e-6)
    assert run.history.train_first[:3].mean() == pytest.approx(mean, abs=1e-6)
    assert "train_first" in (tmp_path / "run" / "report.html").read_text()


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries = nn.Linear(6, 4)
        self.items = nn.Embedding(ROWS, 4)

    def forward(self, query, item):
        return (self.queries(query) * self.items(item)).sum(1)


def contrast(model, batch):
    scores = model.queries(batch["query"]) @ model.items(batch["item"]).T
    own = torch.arange(len(scores))
    return functional.cross_entropy(scores, own), {"recall": scores.argmax(1) == own}


def test_two_towers_have_the_negatives_of_their_micro_batch(fit, tmp_path):
    model = TwoTowers()
    data = write_named_table(tmp_path / "data", query=X, item=torch.arange(ROWS))
    stored = stored_order(data, "train", "query", X)
    expected = plain_loop(model, lambda model, rows: contrast(model, {"query": X[rows], "item": rows})[0], stored)
    run = assert_like_the_plain_loop(fit, model, expected, data=data, step=contrast, **OWN_OPTIMIZER)
    validated = stored_order(data, "val", "query", X).split(MICRO)
    recalls = [contrast(run.model, {"query": X[r], "item": r})[1]["recall"] for r in validated]
    assert run.metrics["val_recall"] == pytest.approx(torch.cat(recalls).float().mean().item())


def segment(model, batch):
    return functional.cross_entropy(model(batch["picture"]), batch["mask"], ignore_index=255)


def test_segmentation_takes_the_mean_over_the_pixels_that_count_in_the_whole_step(fit, tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 1))
    data = write_named_table(tmp_path / "data", picture=PICTURES, mask=MASKS)
    stored = stored_order(data, "train", "picture", PICTURES)
    expected = plain_loop(
        model, lambda model, r: segment(model, {"picture": PICTURES[r], "mask": MASKS[r]}), stored, BATCH
    )
    run = assert_like_the_plain_loop(fit, model, expected, data=data, step=segment, **OWN_OPTIMIZER)
    assert run.metrics["val_loss"] == pytest.approx(segment(run.model, {"picture": PICTURES, "mask": MASKS}).item())
    # Scoring needs no mask.
    (values,) = run.transform(pd.DataFrame({"picture": PICTURES[:1].tolist()})).prediction
    assert list(values) == pytest.approx(run.model(PICTURES[:1]).flatten().tolist())


class Classifier(lightning.LightningModule):
    def __init__(self, width=5):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        logits = self(batch["x"])
        loss = functional.cross_entropy(logits, batch["label"]) + 0.01 * batch_idx * logits.square().mean()
        self.log("train_loss", loss, prog_bar=True)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        logits = self(batch["x"])
        self.accuracy(logits, batch["label"])
        self.log_dict({"val_loss": functional.cross_entropy(logits, batch["label"]), "val/acc": self.accuracy})

    def configure_optimizers(self):
        return {"optimizer": sgd(self.parameters())}

    def test_step(self, batch):
        raise AssertionError


def test_a_lightning_module(fit, tmp_path):
    def loss_of(model, rows):
        logits = model(X[rows])
        return functional.cross_entropy(logits, CLASSES[rows]) + 0.01 * next(numbers) * logits.square().mean()

    numbers = iter([number * MICRO // BATCH for number in range(ROWS // MICRO)] * EPOCHS)
    model = Classifier()
    data = write_named_table(tmp_path / "data", x=X, label=CLASSES)
    expected = plain_loop(model, loss_of, stored_order(data, "train", "x", X))
    run = assert_like_the_plain_loop(fit, model, expected, data=data)
    logits = run.model(X)
    accuracy = (logits.argmax(1) == CLASSES).float().mean().item()
    assert [run.metrics["val_acc"], run.metrics["val_top1"]] == pytest.approx([accuracy, accuracy])
    assert run.metrics["val_loss"] == pytest.approx(functional.cross_entropy(logits, CLASSES).item())
    assert run.classes == ["0", "1", "2"]


class OfPairs(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 1)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        x, y = batch
        return functional.binary_cross_entropy_with_logits(self(x)[:, 0], y)

    def configure_optimizers(self):
        return sgd(self.parameters())


def test_a_lightning_module_gets_pairs_without_a_dict_and_its_logits_become_probabilities(fit, rows):
    run = fit(OfPairs())
    (probabilities,) = run.transform(pd.DataFrame({"x": rows[0][:1].tolist()})).probability
    assert probabilities[1] == pytest.approx(run.model(rows[0][:1]).sigmoid().item())


def test_a_run_that_began_with_a_lightning_modules_forward_goes_on_so(fit, tmp_path, capsys):
    model = OfPairs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sparkdl_sync.recipes.custom.lightning.has_training_step", lambda _: False)
        whole = fit(model, "whole")
        fit(model, max_steps=2)
    forget(tmp_path / "run", "step")
    assert weights_of(fit(model)) == weights_of(whole)


class WithScheduler(OfPairs):
    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}]


class WithTwoOptimizers(OfPairs):
    def configure_optimizers(self):
        return sgd([self.net.weight]), sgd([self.net.bias])


class WithHooks(OfPairs):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_epoch_end(self):
        pass


class WithEpochs(OfPairs):
    def forward(self, x):
        return self.net(x) * self.current_epoch


@pytest.mark.parametrize(
    ("model", "options", "error"),
    [
        (WithScheduler, {}, "the scheduler StepLR"),
        (WithTwoOptimizers, {}, "gives 2 optimizers"),
        (WithHooks, {}, "on_train_epoch_end, automatic_optimization=False"),
        (WithEpochs, {}, "asks its Trainer for current_epoch"),
        (nn.Linear(3, 1), {"step": lambda model, batch: batch["y"]}, r"'x': float32\[4, 3\], 'label'.*KeyError: 'y'"),
        (nn.Linear(3, 1), {"step": lambda model, batch: model(batch["x"]).sum().item()}, "gave a float as its loss"),
        (nn.Linear(3, 1), {"step": lambda model, batch: model(batch["x"]).detach()}, "does not depend on a parameter"),
        (nn.Linear(3, 3), {"step": denoise, "loss": nn.MSELoss()}, "loss= cannot apply"),
        (nn.Linear(3, 3), {"step": denoise, "best": "recall"}, "measures only train_loss, train_first, val_loss"),
    ],
    ids=range(9),
)
def test_what_cannot_be_honoured_is_refused_by_name(model, options, error, fit, tmp_path):
    with pytest.raises(sds.UsageError, match=error):
        fit(model, **options)
    assert not (tmp_path / "run").exists()


def test_another_step_is_another_run(fit):
    model = nn.Linear(3, 3)
    fit(model, step=denoise, max_steps=1)
    with pytest.raises(sds.UsageError, match="the code of step"):
        fit(model, step=lambda model, batch: model(batch["x"]).square())


class Padded(nn.Module):
    """In evaluation, torch gives its layers nested tensors."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1)
        self.last = nn.Linear(2, 2)

    def forward(self, x):
        is_padding = torch.arange(3) > (x[:, :1] > 0)
        return self.last(self.encoder(torch.stack([x, -x], 2), src_key_padding_mask=is_padding)[:, 0])


def test_a_step_may_use_torchs_encoder_with_padding(fit):
    run = fit(Padded, step=lambda model, batch: functional.cross_entropy(model(batch["x"]), batch["label"].long()))
    assert run.status["state"] == "succeeded"
