"""Takes training steps in the test's own process, on one micro-batch of four rows that is on the device already."""

from dataclasses import replace

import torch
from torch import nn

from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.number_label import WeightColumn
from sparkdl_sync.columns.schema import Schema, names_of
from sparkdl_sync.dataset.loader import Loader, Weighted
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.formats.model_card import LossUse
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from tests.recipes.tasks import build_task
from tests.steps import Steps


class RowSteps(Steps):
    def __init__(self, processor, recipe, spec, inputs, targets):
        def task(config, _, device):
            return replace(build_task(config, spec, device), loader=Loader())

        super().__init__(processor, {"noise_every": 0}, recipe, task)
        self._batch = Batch(inputs, targets, 4, 0).map(lambda tensor: tensor.to(self.device))

    def batch(self, epoch, number):
        return self._batch


def weighted_steps(processor, loss):
    """A user's classifier, on rows whose weights all differ."""
    feature = NumberColumn(**names_of("x", "x", 0), type="float32", shape=(2,))
    weight = WeightColumn(name="weight", source="w", stored="weight")
    schema = Schema.of_images("abc").changed(features=(feature,), weight=weight)
    spec = TaskSpec(
        schema,
        Outputs.for_label(schema.label),
        own=OwnParts(nn.Linear(2, 3), loss),
        loss_use=LossUse(weighs_rows=bool(loss)),
    )
    targets = Weighted(torch.tensor([0, 1, 2, 0]), torch.tensor([0.5, 1, 1.5, 2]))
    return RowSteps(processor, "custom", spec, torch.randn(4, 2), targets)
