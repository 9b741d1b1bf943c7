"""A row of weight 3 counts like three copies of it, in whichever way a user's loss is called."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.loader import Weighted
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.task import call_model
from sparkdl_sync.formats.model_card import LossUse
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.recipes.custom.objective import build_step
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec

DRAWN = torch.Generator().manual_seed(0)
WEIGHTS = torch.tensor([3, 0, 1, 2, 2, 5])
OF_CLASSES = torch.tensor([1.0, 20.0, 3.0])
CLASSES = torch.tensor([0, 1, 2, 1, 2, 0])
PIXELS = torch.randint(3, (6, 2, 2), generator=DRAWN)
NUMBERS = torch.rand(6, 3, generator=DRAWN)


class Doubled(nn.MSELoss):
    def forward(self, outputs, labels):
        return 2 * super().forward(outputs, labels)


CASES = [
    (nn.CrossEntropyLoss(), "classes", CLASSES),
    (nn.CrossEntropyLoss(OF_CLASSES, ignore_index=2, label_smoothing=0.1), "classes", CLASSES),
    (partial(functional.nll_loss, weight=OF_CLASSES), "classes", CLASSES),
    (nn.CrossEntropyLoss(OF_CLASSES, ignore_index=0), "positions", PIXELS),
    (nn.CrossEntropyLoss(OF_CLASSES), "distribution", NUMBERS.softmax(1)),
    (nn.BCEWithLogitsLoss(pos_weight=OF_CLASSES), "labels", NUMBERS.round()),
    (nn.BCELoss(OF_CLASSES), "labels", NUMBERS.round()),
    (functional.mse_loss, "regression", NUMBERS),
    (nn.L1Loss(), "regression", NUMBERS),
    (nn.SmoothL1Loss(beta=0.2), "regression", NUMBERS),
    (nn.HuberLoss(delta=0.2), "regression", NUMBERS),
    (nn.PoissonNLLLoss(log_input=False), "regression", NUMBERS),
    (Doubled(), "regression", NUMBERS),
    (lambda outputs, labels: 2 * functional.cross_entropy(outputs, labels, OF_CLASSES), "classes", CLASSES),
]


@pytest.mark.parametrize(("loss", "kind", "labels"), CASES, ids=range(len(CASES)))
def test_weights_give_the_loss_and_the_gradient_of_repeated_rows(loss, kind, labels):
    shape = (6, 3, 2, 2) if kind == "positions" else (6, 3)
    outputs = torch.rand(shape, generator=torch.Generator().manual_seed(1), requires_grad=True)
    use = LossUse(weighs_rows=not labels.is_floating_point())
    spec = TaskSpec.for_images("abc", own=OwnParts(nn.Identity(), loss), outputs=Outputs(kind=kind), loss_use=use)
    step = build_step(resolve("custom", {}), spec, torch.device("cpu"), call_model)
    parts = [
        step(nn.Identity(), Batch(outputs[rows], Weighted(labels[rows], WEIGHTS[rows].float()), len(rows), 0))
        for rows in torch.arange(6).split(4)
    ]
    ours = sum(part.total for part in parts) / sum(part.weight for part in parts)
    expected = loss(outputs.repeat_interleave(WEIGHTS, 0), labels.repeat_interleave(WEIGHTS, 0))
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, outputs) for value in (ours, expected)))
