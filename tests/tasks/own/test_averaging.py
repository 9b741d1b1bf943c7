"""An average of the weights comes with buffers that agree with it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import weights_of


class NormedByHand(nn.Linear):
    """A spectral norm that nothing knows by its name, and a statistic of the rows, which is to be averaged."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("left", functional.normalize(torch.randn(outputs), dim=0))
        self.register_buffer("right", functional.normalize(torch.randn(inputs), dim=0))
        self.register_buffer("mean", torch.zeros(inputs))

    def forward(self, x):
        if self.training:
            self.right = functional.normalize(self.left @ self.weight.detach(), dim=0)
            self.left = functional.normalize(self.weight.detach() @ self.right, dim=0)
            self.mean.lerp_(x.detach().mean(0), 0.1)
        return functional.linear(x, self.weight / (self.left @ self.weight @ self.right), self.bias)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = NormedByHand(3, 8)
        self.new = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.old = nn.utils.spectral_norm(nn.Linear(8, 8))
        self.out = nn.Linear(8, 2)

    def forward(self, x):
        return self.out(self.old(self.new(self.first(x).relu()).relu()))


def step(model, batch):
    return functional.cross_entropy(model(batch["x"]), batch["label"].flatten().long())


@pytest.mark.parametrize("parts", [{}, {"step": step}], ids=["a loss", "a step"])
def test_spectral_norms_of_any_make_have_a_norm_of_1_and_a_resume_leaves_no_trace(fit, rows, parts):
    options = {"ema": 0.9, "lr": 0.2, "epochs": 4, "lr.decay_fractions": ()} | parts
    run = fit(Normed, **options)
    model = run.model
    for layer in (model.first, model.new, model.old):
        weight = layer(torch.eye(layer.in_features)) - layer.bias
        assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(1, abs=0.01)
    assert run.metrics["val_loss"] == pytest.approx(functional.cross_entropy(model(rows[0]), rows[1]).item(), 1e-4)
    # Passes over the first validation rows would have drawn this to their mean.
    assert (model.first.mean - rows[0][:4].mean(0)).norm() > (model.first.mean - rows[0].mean(0)).norm()
    fit(Normed, "cut", max_steps=4, **options)
    assert weights_of(fit(Normed, "cut", **options)) == weights_of(run)
