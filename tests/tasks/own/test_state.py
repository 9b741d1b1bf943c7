"""All of a model's and an optimizer's state is saved, restored and combined, or else named before training."""

import functools
import inspect
import json
import re

import numpy as np
import pytest
import timm.optim
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import sparkdl_sync as sds
from sparkdl_sync.engine import nests
from tests.support import plain_processes, weights_of

# SparseAdam takes only sparse gradients, and LBFGS needs a closure.
TORCHS = [
    kind
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and name not in ("Optimizer", "LBFGS", "SparseAdam")
]
TIMMS = [
    "Adan",
    "Lamb",
    "AdaBelief",
    "Adafactor",
    "AdamP",
    "Lion",
    "MADGRAD",
    "NvNovoGrad",
    "RMSpropTF",
    "Lars",
    "Mars",
]


def matrices():
    """Muon takes no vectors."""
    return nn.Sequential(nn.Linear(3, 5, bias=False), nn.Tanh(), nn.Linear(5, 2, bias=False))


@pytest.mark.parametrize(
    "kind", TORCHS + [getattr(timm.optim, name) for name in TIMMS], ids=lambda k: f"{k.__module__[:4]}.{k.__name__}"
)
def test_every_optimizer_resumes_exactly(kind, fit, capsys):
    momentum = {"momentum": 0.9} if "momentum" in inspect.signature(kind).parameters else {}
    optimizer = functools.partial(kind, lr=0.01, **momentum)
    whole = fit(matrices, "whole", optimizer=optimizer)
    halfway = weights_of(fit(matrices, "cut", optimizer=optimizer, max_steps=4))
    assert weights_of(fit(matrices, "cut", optimizer=optimizer)) == weights_of(whole) != halfway
    said = capsys.readouterr().err
    assert "Resuming from the checkpoint of step 4" in said
    assert "Warning" not in said


def test_torchs_optimizers_were_found():
    assert {torch.optim.SGD, torch.optim.Adafactor, torch.optim.Rprop, torch.optim.ASGD} < set(TORCHS)


def test_an_optimizer_that_needs_a_closure_is_refused(fit):
    with pytest.raises(sds.UsageError, match="LBFGS needs a closure"):
        fit(matrices, optimizer=torch.optim.LBFGS)


class Stateful(nn.Module):
    """Its output depends on every kind of buffer, and on torch's three parametrizations."""

    def __init__(self):
        super().__init__()
        self.first = parametrizations.spectral_norm(nn.Linear(3, 4))
        self.second = parametrizations.orthogonal(nn.Linear(4, 4))
        self.out = parametrizations.weight_norm(nn.Linear(4, 2))
        self.register_buffer("mean", torch.zeros(3), persistent=False)
        self.register_buffer("least", torch.full((3,), torch.inf))
        self.register_buffer("precise", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int32))
        self.register_buffer("seen_large", torch.zeros(3, dtype=torch.bool))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            self.least.copy_(torch.minimum(self.least, x.amin(0)))
            self.precise.lerp_(x.double().square().mean(0), 0.3)
            self.calls += 1
            self.seen_large |= (x > 2).any(0)
        x = x - self.mean + self.least.clamp(max=0) + self.precise.float() + 0.1 * self.calls + self.seen_large
        return self.out(self.second(self.first(x).tanh()))


def test_buffers_of_every_kind_and_parametrizations_survive_a_resume_and_more_workers(fit, rows, capsys):
    whole = fit(Stateful, "whole")
    assert "Training changes the buffer mean, least, precise, calls" in capsys.readouterr().err
    fit(Stateful, "cut", max_steps=2)
    assert weights_of(fit(Stateful, "cut", workers=2, gangs=plain_processes)) == weights_of(whole)
    model = sds.load(whole, model=Stateful).model
    assert torch.equal(model.least, rows[0].amin(0))
    assert torch.equal(model.seen_large, (rows[0] > 2).any(0))
    assert model.calls == 6


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.99)
        return super().forward(x)


class MaxNorm(nn.Linear):
    """A second pass changes nothing more, but a worker without a micro-batch would miss the first."""

    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.25, 0.25)
        return super().forward(x)


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones_like(self.weight).tril()
        return super().forward(x)


def test_a_mask_on_a_weight_is_no_state(fit):
    on_five = fit(Masked(3, 2), batch_size=20, workers=5, gangs=plain_processes)
    torch.manual_seed(0)
    assert weights_of(on_five) == weights_of(fit(Masked(3, 2), "alone", batch_size=20))


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad / self.steps


@pytest.mark.parametrize(
    ("model", "parts", "fault"),
    [
        (Counting, {}, "Every pass changes model.calls"),
        (Clamping, {}, "writes to the parameter weight"),
        (MaxNorm, {}, "writes to the parameter weight"),
        (nn.Linear, {"optimizer": Forgetful}, "Forgetful has state that its state_dict() leaves out"),
    ],
)
def test_state_that_cannot_be_kept_is_refused_unless_it_is_allowed(model, parts, fault, fit):
    with pytest.raises(sds.UsageError, match=rf'{re.escape(fault)}.*allow="state"'):
        fit(model(3, 2), **parts)
    assert fit(model(3, 2), max_steps=1, allow="state", **parts).status["step"] == 1


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
KEYS = st.integers(0, 2) | st.sampled_from(["0", "1", "a/b", "tensor"])
NESTS = st.recursive(
    LEAVES | st.integers(0, 99).map(torch.tensor) | st.integers(0, 9).map(np.float32),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(NESTS)
def test_any_nest_of_state_comes_back_from_json_and_tensors(nest):
    tensors = {}
    stored = json.dumps(nests.pack(nest, "state", tensors))
    assert repr(nests.unpack(json.loads(stored), tensors, torch.device("cpu"))) == repr(nest)
