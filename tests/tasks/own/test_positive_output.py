"""What a user's loss and metrics see of a rare class."""

import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

import sparkdl_sync as sds
from tests.support import weights_of
from tests.tables import write_frame


@pytest.fixture
def frame(rows):
    return pd.DataFrame({"x": rows[0].tolist(), "y": [["ok", "fraud"][label] for label in rows[1]]})


@pytest.fixture
def named(frame, tmp_path):
    return write_frame(tmp_path / "named", frame, features=["x"], label="y")


def test_one_output_stands_for_the_rare_name_as_it_does_for_a_1(fit, named, rows, frame):
    model = nn.Linear(3, 1)
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))
    one_step = {"batch_size": 48, "epochs": 1, "optimizer": lambda p: torch.optim.SGD(p, 0.5), "lr.decay_fractions": []}
    run = fit(model, data=named, loss=loss, **one_step)
    loss(model(rows[0])[:, 0], rows[1].float()).backward()
    torch.testing.assert_close(run.model.bias, model.bias - 0.5 * model.bias.grad)
    assert (run.classes, run.status["positive"]) == (["ok", "fraud"], "fraud")
    scored = run.transform(frame)
    assert (scored.prediction == "fraud").tolist() == (run.model(rows[0])[:, 0] > 0).tolist()
    assert fit(model, "other", data=named, positive="ok", max_steps=1).classes == ["fraud", "ok"]


@pytest.mark.parametrize("by_setting", [True, False])
def test_a_model_that_is_trained_on_keeps_the_class_of_its_output(by_setting, fit, named, rows):
    old = fit(nn.Linear(3, 1), "old", data=named)
    start = {"model": nn.Linear(3, 1), "init_from": old.path} if by_setting else {"model": old.model}
    for steps in (1, 2):
        new = fit(data=named, positive="ok", max_steps=steps, lr=1e-9, **start)
    assert new.classes == ["ok", "fraud"]
    torch.testing.assert_close(new.model(rows[0]), old.model(rows[0]))


@pytest.mark.parametrize("outputs", [None, "logits"])
def test_a_loss_that_turns_the_label_round_is_refused(outputs, fit, named):
    def turned(logits, labels):
        return functional.binary_cross_entropy_with_logits(logits, 1 - labels)

    with pytest.raises(sds.UsageError, match=r"stands for fraud, whose label is 1.*positive='ok'"):
        fit(nn.Linear(3, 1), data=named, loss=turned, outputs=outputs)


@pytest.mark.parametrize(
    ("head", "chosen"),
    [
        ([nn.Linear(3, 2)], lambda outputs: outputs.argmax(1) == 0),
        ([nn.Linear(3, 2), nn.Softmax(1)], lambda outputs: outputs[:, 0] > 0.5),
        ([nn.Linear(3, 1)], lambda outputs: outputs[:, 0] > 0),
        ([nn.Linear(3, 1), nn.Sigmoid()], lambda outputs: outputs[:, 0] > 0.5),
    ],
)
def test_with_balance_a_users_metric_sees_what_the_run_predicts(head, chosen, fit, named, frame):
    own = {"flagged": lambda outputs, _: chosen(outputs).float().mean()}
    run = fit(nn.Sequential(*head), data=named, balance=True, metrics=own, lr=0.05)
    assert 0 < run.metrics["val_flagged"] == pytest.approx((run.transform(frame).prediction == "fraud").mean())


def test_a_requirement_that_is_added_to_a_finished_run_is_measured(fit, rows):
    model = nn.Linear(3, 2)
    before = weights_of(fit(model))
    run = fit(model, require={"val_auc": 0.01})
    expected = metrics.roc_auc_score(rows[1], run.model(rows[0]).detach().diff()[:, 0])
    assert (run.metrics["val_auc"], weights_of(run)) == (pytest.approx(expected), before)
