"""Workers train copies of a user's module. They act as it would, and uses of the original are refused."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sparkdl_sync as sds
from sparkdl_sync.recipes.custom import large_models
from tests.support import plain_processes

WHOLE_BATCHES = {"batch_size": 48, "micro_batch": 12, "epochs": 3, "lr.warmup": "none", "lr.decay_fractions": ()}


class Closing(nn.Module):
    """It reaches its layers through closures, default arguments and a hook, and marks a weight for its optimizer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 4)
        self.middle = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.last = nn.Linear(4, 1)
        self.start = lambda x: self.first(x).tanh()
        self.blocks = [lambda x, layer=layer: layer(x).tanh() for layer in self.middle]
        self.seen = seen = {}
        self.first.register_forward_hook(lambda _, __, output: seen.update(first=output))
        self.middle[0].weight.is_undecayed = True

    def forward(self, x):
        hidden = functools.reduce(lambda hidden, block: block(hidden), self.blocks, self.start(x))
        logit = self.last(hidden + self.seen.pop("first"))
        return torch.cat([-logit, logit], 1)


def by_marks(parameters):
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if hasattr(p, "is_undecayed") == is_marked], "weight_decay": decay}
        for is_marked, decay in ((True, 0), (False, 0.5))
    ]
    return torch.optim.SGD(groups, lr=0.1)


@pytest.mark.parametrize(("shard", "is_large"), [("none", False), ("none", True), ("all", True)])
def test_closures_and_marks_act_as_in_plain_torch(fit, rows, monkeypatch, shard, is_large):
    monkeypatch.setattr(large_models, "LARGE_BYTES", 0 if is_large else 2**20)
    model = Closing()
    gang = {"workers": 2, "gangs": plain_processes, "shard": shard}
    run = fit(model, optimizer=by_marks, **WHOLE_BATCHES, **gang)
    optimizer = by_marks(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(rows[0]), rows[1]).backward()
        optimizer.step()
    loaded = sds.load(run.path, model=Closing).model
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    torch.testing.assert_close(loaded(rows[0]), model(rows[0]))


def penalised(model, outputs, labels):
    return F.cross_entropy(outputs, labels) + model.weight.square().sum()


@pytest.mark.parametrize(
    "parts_for",
    [
        lambda net: {"loss": lambda outputs, labels: penalised(net, outputs, labels)},
        lambda net: {"loss": functools.partial(penalised, net)},
        lambda net: {"step": lambda _, batch: F.cross_entropy(net(batch["x"]), batch["label"].long())},
        lambda net: {"metrics": {"size": lambda *_: net.weight.data.norm()}},
    ],
    ids=["a closure", "a partial", "a step that ignores its model", "a metric"],
)
@pytest.mark.parametrize("through_factory", [False, True])
def test_a_use_of_the_given_module_is_refused(fit, parts_for, through_factory):
    net = nn.Linear(3, 2)
    with pytest.raises(sds.UsageError, match="weight from the very module that you gave"):
        fit((lambda: net) if through_factory else net, **parts_for(net))


def test_its_shapes_and_a_copy_of_it_may_be_used(fit):
    net = nn.Linear(3, 2)
    teacher = copy.deepcopy(net)

    def step(model, batch):
        x = batch["x"].to(net.weight.device).view(-1, net.weight.shape[1])
        return F.mse_loss(model(x), -teacher(x))

    assert fit(net, step=step).status["step"] == 6
