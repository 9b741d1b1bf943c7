"""A user's loss and metrics give what plain torch gives on the whole step or split."""

import copy
import functools
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision import transforms

import sparkdl_sync as sds
from tests.support import plain_processes
from tests.tables import write_table

WEIGHTS = torch.tensor([1.0, 20.0])
SGD = functools.partial(torch.optim.SGD, lr=1.0)
ONE_STEP = {"optimizer": SGD, "batch_size": 48, "micro_batch": 8, "epochs": 10, "max_steps": 1}


def stepped(model, loss, features, labels):
    """Take the same step in plain torch."""
    model = copy.deepcopy(model)
    loss(model(features), labels).backward()
    SGD(model.parameters()).step()
    return model


@pytest.mark.parametrize(
    ("loss", "ignored"),
    [
        (nn.CrossEntropyLoss(WEIGHTS), False),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), False),
        (lambda outputs, labels: 2 * functional.nll_loss(outputs.log_softmax(1), labels, WEIGHTS), False),
        (nn.CrossEntropyLoss(), True),
        (nn.CrossEntropyLoss(WEIGHTS), True),
    ],
    ids=["weights", "smoothed", "within a function", "ignored", "both"],
)
def test_class_weights_and_ignored_targets_give_torchs_step_and_validation(loss, ignored, fit, rows, tmp_path):
    features, labels = rows
    labels = labels.masked_fill(torch.arange(48) > 12, -100) if ignored else labels
    model = nn.Linear(3, 2)
    run = fit(model, data=write_table(tmp_path / "rows", features, labels), loss=loss, **ONE_STEP)
    expected = stepped(model, loss, features, labels)
    torch.testing.assert_close(sds.load(run, model=model).model.state_dict(), expected.state_dict())
    assert run.metrics["train_loss"] == pytest.approx(loss(model(features), labels).item(), rel=1e-5)
    assert run.metrics["val_loss"] == pytest.approx(loss(expected(features), labels).item(), rel=1e-5)


def auc(outputs, labels):
    """The share of pairs of a positive and a negative row that are in the right order."""
    scores = outputs[:, 1] - outputs[:, 0]
    return (scores[labels == 1][:, None] > scores[labels == 0]).double().mean()


def test_on_two_workers_a_metric_has_its_value_over_the_whole_split_and_weights_hold(fit, rows):
    model = nn.Linear(3, 2)
    loss = nn.CrossEntropyLoss(WEIGHTS)
    run = fit(model, loss=loss, metrics={"auc": auc}, workers=2, gangs=plain_processes, **ONE_STEP)
    expected = stepped(model, loss, *rows)
    torch.testing.assert_close(sds.load(run, model=model).model.state_dict(), expected.state_dict())
    assert run.metrics["val_auc"] == pytest.approx(auc(expected(rows[0]), rows[1]).item())


class Both(NamedTuple):
    logits: torch.Tensor
    aux: torch.Tensor


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Linear(3, 2)
        self.aux = nn.Linear(3, 2)

    def forward(self, x):
        return Both(self.main(x), self.aux(x))


def test_a_loss_gets_all_that_the_model_returns(fit, rows):
    def loss(outputs, labels):
        return functional.cross_entropy(outputs.logits, labels) + 0.4 * functional.cross_entropy(outputs.aux, labels)

    model = TwoHeads()
    trained = sds.load(fit(model, loss=loss, **ONE_STEP), model=model).model
    torch.testing.assert_close(trained.state_dict(), stepped(model, loss, *rows).state_dict())


class Lightning(nn.Linear):
    def training_step(self, batch, index):
        raise AssertionError

    def configure_optimizers(self):
        raise AssertionError


@pytest.mark.parametrize(
    ("model", "options", "warning"),
    [
        (TwoHeads(), {}, "the others are not trained"),
        (Lightning(3, 2), {}, "not Lightning's training_step, validation_step or configure_optimizers"),
    ],
    ids=range(2),
)
def test_what_is_not_honoured_is_said(model, options, warning, fit, capsys):
    fit(model, max_steps=1, **options)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lr": {"base": 3e-4, "warmup_epochs": 1}}, "lr.warmup_epochs has no effect"),
        ({"balance": True}, "balance has no effect, because the label is not one named class"),
        ({"optimizer": SGD, "optimizer.weight_decay": 0.1}, "you gave an optimizer of your own"),
    ],
    ids=range(3),
)
def test_a_setting_that_cannot_be_honoured_is_refused(options, reason, fit, tmp_path):
    with pytest.raises(sds.UsageError, match=reason):
        fit(nn.Linear(3, 1), **options)
    assert not (tmp_path / "run").exists()


def test_a_requirement_that_nothing_measures_is_refused_before_training(fit, tmp_path):
    with pytest.raises(sds.UsageError, match=r"require\.val_top1 can never be met.*val_mae"):
        fit(nn.Linear(3, 1), require={"val_top1": 0.5})
    assert not (tmp_path / "run").exists()


def test_a_random_transform_needs_a_val_transform_and_its_true_size_is_said(fit, dataset, capsys):
    plain = transforms.Compose([transforms.Resize((6, 6)), transforms.ToTensor()])
    noisy = transforms.Compose([transforms.RandAugment(), plain])
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, 3))
    with pytest.raises(sds.UsageError, match=r"The transform draws random numbers.*Give a val_transform"):
        fit(model, data=dataset, transform=noisy)
    fit(model, data=dataset, max_steps=1, transform=noisy, val_transform=plain)
    assert "211 images at 6 pixels" in capsys.readouterr().err
