"""Masks, padding, draws and slips in a user's loss: the whole batch's gradient, or a refusal."""

import copy
import functools

import pandas as pd
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import sparkdl_sync as sds
from sparkdl_sync.recipes.custom.weighted_means import WeightedMeans
from tests import inline
from tests.tables import FOR_A_STEP, fit_locally, write_frame, write_named_table

SGD = functools.partial(torch.optim.SGD, lr=1.0)
ONE_STEP = {"optimizer": SGD, "batch_size": 48, "epochs": 10, "max_steps": 1}


def of_known_rows(model, batch):
    errors = (model(batch["x"])[:, 0] - batch["x"][:, 1]).square()
    mean = (errors * batch["known"]).sum() / batch["known"].sum()
    return {"loss": mean, "weight": batch["known"].sum(), "error": mean}


def test_a_micro_batch_in_which_everything_is_masked_adds_nothing(fit, rows, tmp_path):
    batch = {"x": rows[0], "known": (torch.arange(48) % 20 == 7).long()}
    model = nn.Linear(3, 1)
    run = fit(model, data=write_named_table(tmp_path / "rows", **batch), step=of_known_rows, **ONE_STEP)
    plain = copy.deepcopy(model)
    of_known_rows(plain, batch)["loss"].backward()
    SGD(plain.parameters()).step()
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict())
    assert run.metrics["val_loss"] == pytest.approx(of_known_rows(plain, batch)["loss"].item(), rel=1e-5)
    assert run.metrics["val_error"] > 0


def with_noise(model, batch):
    noise = torch.randn_like(batch["x"]) * torch.rand(len(batch["x"]), 1)
    return of_known_rows(model, batch | {"x": functional.dropout(batch["x"] + noise, 0.5)})["loss"]


@pytest.mark.parametrize(
    ("step", "known", "error"),
    [
        (of_known_rows, 0, "has no target that is not masked, on all of the first 48 rows"),
        (with_noise, 3, "Return what it divides by"),
        (
            lambda model, batch: of_known_rows(model, batch) | {"weight": len(batch["x"])},
            3,
            "Return what it divides by",
        ),
        (
            lambda model, batch: functional.mse_loss(model(batch["x"]), batch["x"][:, 0]),
            3,
            "every row's output against",
        ),
    ],
    ids=["all masked", "behind noise", "another weight", "broadcast"],
)
def test_a_loss_that_would_train_something_else_is_refused(step, known, error, fit, rows, tmp_path):
    data = write_named_table(tmp_path / "rows", x=rows[0], known=(torch.arange(48) % 10 < known).long())
    with pytest.raises(sds.UsageError, match=error):
        fit(nn.Linear(3, 1), data=data, step=step)


def rmse(outputs, labels):
    return functional.mse_loss(outputs, labels).sqrt()


def test_a_loss_that_needs_one_pass_gets_it_on_a_resume_too_unless_it_is_to_be_averaged(table, tmp_path):
    def micro_batch_of(name, allow=(), **settings):
        settings |= {"gangs": inline.in_this_process, "batch_size": 64, "epochs": 2}
        fit_locally(nn.Linear(3, 1), table, tmp_path / name, {"loss": rmse, "allow": allow}, **settings)
        return yaml.safe_load((tmp_path / name / "config.yaml").read_text())["micro_batch"]

    with pytest.raises(sds.UsageError, match=r"micro_batch=64.*one worker"):
        micro_batch_of("run", workers=2)
    assert [micro_batch_of("run", max_steps=steps) for steps in (1, 2)] == [64, 64]
    assert micro_batch_of("averaged", allow="micro_batch_loss") == 32


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Embedding(9, 3)

    def forward(self, ids):
        return self.scores(ids)


def test_padded_labels_are_refused_until_they_are_masked(fit, tmp_path):
    def step(model, batch, padding):
        tags = batch["tags"].masked_fill(~batch["tags_mask"], padding)
        return functional.cross_entropy(model(batch["ids"]).transpose(1, 2), tags)

    frame = pd.DataFrame(
        {"ids": [[1 + n % 8] * (1 + n % 5) for n in range(48)], "tags": [[1 + n % 2] * (1 + n % 5) for n in range(48)]}
    )
    data = write_frame(tmp_path / "rows", frame, features={"ids": "ids", "tags": "tags"}, needs=FOR_A_STEP)
    with pytest.raises(sds.UsageError, match=r"changes with their padding.*tags_mask"):
        fit(Tagger, data=data, step=functools.partial(step, padding=0))
    assert fit(Tagger, data=data, step=functools.partial(step, padding=-100)).status["state"] == "succeeded"


class Sampling(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def test_a_model_that_draws_gives_a_row_one_score_wherever_it_stands(fit, rows):
    run = fit(Sampling(3, 1))
    frame = pd.DataFrame({"x": rows[0][:5].tolist()})
    assert list(run.transform(frame).prediction) == list(run.transform(frame[::-1]).prediction)[::-1]


@given(
    st.lists(st.sampled_from([-100, 0, 1, 2]), min_size=2, max_size=9), st.integers(1, 8), st.booleans(), st.booleans()
)
def test_cross_entropies_of_any_two_parts_add_up_to_torchs_own(labels, cut, has_weights, smooths):
    labels = torch.tensor([1, *labels])
    logits = torch.randn(len(labels), 3, requires_grad=True)
    options = {
        "weight": torch.tensor([0.0, 2.0, 5.0]) if has_weights else None,
        "label_smoothing": 0.1 * (smooths and not has_weights),
    }
    total = weight = 0
    for part in (slice(min(cut, len(labels) - 1)), slice(min(cut, len(labels) - 1), None)):
        with WeightedMeans() as means:
            mean = functional.cross_entropy(logits[part], labels[part], **options)
        total, weight = total + mean * means.weight, weight + means.weight
    whole = functional.cross_entropy(logits, labels, **options)
    torch.testing.assert_close(total / weight, whole)
    torch.testing.assert_close(torch.autograd.grad(total / weight, logits), torch.autograd.grad(whole, logits))
