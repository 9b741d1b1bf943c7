"""One pass over several micro-batches changes nothing but the rounding, and is taken only where that is so."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sparkdl_sync.engine.task import Task
from tests.support import plain_processes


@pytest.fixture
def sizes(monkeypatch):
    """The rows of each pass since the list was last cleared."""
    seen = []
    loss = Task.loss
    monkeypatch.setattr(Task, "loss", lambda task, model, batch: seen.append(batch.size) or loss(task, model, batch))
    return seen


def test_merged_passes_train_as_separate_ones_on_any_workers_and_across_a_resume(fit, sizes):
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))
    options = {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 5.0])), "batch_size": 20, "noise_every": 1, "epochs": 4}
    separate = fit(model, "separate", **options)
    assert sizes[-12:] == [4] * 12
    options["exact"] = False
    merged = fit(model, **options)
    assert sizes[-5:] == [4, 16, 4, 16, 8]  # The first micro-batch of a whole step shows the noise.
    fit(model, "two", workers=2, gangs=plain_processes, max_steps=4, **options)
    on_two = fit(model, "two", workers=3, gangs=plain_processes, **options)
    for run in (merged, on_two):
        torch.testing.assert_close(run.model.state_dict(), separate.model.state_dict())
        assert run.metrics == pytest.approx(separate.metrics, rel=1e-5)


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Dropping(nn.Linear):
    def forward(self, x):
        return super().forward(functional.dropout(x, 0.1, self.training))


class Recomputing(nn.Sequential):
    def forward(self, x):
        return self[1](checkpoint(self[0], x.clone().requires_grad_(), use_reentrant=True))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Centred(3, 2), {"allow": "row_mixing"}),
        (Dropping(3, 2), {}),
        (Recomputing(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), nn.Linear(3, 2)), {}),
        (nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)), {}),
        (nn.Linear(3, 1), {"loss": lambda out, y: functional.mse_loss(out, y).sqrt(), "allow": "micro_batch_loss"}),
        (nn.Linear(3, 1), {"step": lambda model, batch: model(batch["x"]).square()}),
        (nn.Sequential(nn.Linear(3, 2**19), nn.Tanh(), nn.Tanh(), nn.AdaptiveAvgPool1d(2)), {}),
    ],
    ids=["rows meet", "its own draws", "draws again", "batch norm", "no mean", "a step", "large activations"],
)
def test_other_models_get_each_micro_batch_alone(model, options, fit, sizes):
    fit(model, exact=False, max_steps=1, **options)
    assert sizes[-4:] == [4] * 4
