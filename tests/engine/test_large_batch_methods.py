"""Each method against its published formula, written out in numpy."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.loader import Loader
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.journal import Journal
from sparkdl_sync.engine.optim import built_in
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.task import Loss, Step, Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.tasks.spec import TaskSpec
from tests.recipes.tasks import build_task

CPU = Processor(torch.device("cpu"), torch.float32, 1)
DECAY, norm = 0.01, np.linalg.norm


def lars(w, g, state, rate, t):
    local = 0.001 * norm(w) / (norm(g) + DECAY * norm(w)) if w.ndim > 1 else 1
    state["v"] = 0.9 * state.get("v", 0) + rate * local * (g + DECAY * w)
    return w - state["v"]


def lamb(w, g, state, rate, t):
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g**2
    update = state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + 1e-6) + DECAY * w
    return w - rate * (norm(w) / norm(update) if w.ndim > 1 else 1) * update


@pytest.mark.parametrize("formula", [lars, lamb])
def test_an_optimizer_follows_its_papers_algorithm(formula):
    torch.manual_seed(0)
    model = nn.Linear(5, 3).double()
    config = resolve("small-images", {"optimizer": {"name": formula.__name__, "weight_decay": DECAY}})
    optimizer = built_in.build(model, config)
    expected = [(parameter.detach().numpy().copy(), {}) for parameter in model.parameters()]
    for t, rate in enumerate([0.5, 2.0, 0.1, 0.1], 1):
        for number, parameter in enumerate(model.parameters()):
            parameter.grad, (w, state) = torch.randn_like(parameter), expected[number]
            expected[number] = formula(w, parameter.grad.numpy(), state, rate, t), state
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    for parameter, (w, _) in zip(model.parameters(), expected, strict=True):
        assert parameter.detach().numpy() == pytest.approx(w, rel=1e-9)


@pytest.mark.parametrize("name", ["lars", "lamb"])
def test_weights_that_start_at_zero_still_learn(name):
    model = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(model.weight).grad = torch.ones(2, 2)
    built_in.build(model, resolve("small-images", {"optimizer.name": name})).step()
    assert (model.weight < 0).all()


def test_mixup_and_smoothing_give_the_cross_entropy_of_mixed_soft_labels():
    task = build_task(
        resolve("small-images", {"mixup": 0.4, "label_smoothing": 0.1}), TaskSpec.for_images("abc"), CPU.device
    )
    task = dataclasses.replace(task, loader=Loader())
    inputs, labels, weights = torch.eye(4), torch.tensor([0, 2, 1, 1]), torch.arange(12.0).view(4, 3).cos()
    shares = []
    for seed in range(400):
        mixed = []
        loss, *_ = task.loss(
            lambda x, mixed=mixed: mixed.append(x) or x @ weights, task.stage(Batch(inputs, labels, 4, seed))
        )
        # With inputs that are one-hot, what the model saw is the mixing matrix itself.
        targets = mixed[0] @ (0.9 * torch.eye(3)[labels] + 0.1 / 3)
        assert loss.item() == pytest.approx(-(targets * (mixed[0] @ weights).log_softmax(1)).sum().item(), rel=1e-5)
        shares.append(mixed[0][0, 0].item())
    assert (np.mean(shares), np.var(shares)) == pytest.approx((0.5, 1 / (4 * (2 * 0.4 + 1))), rel=0.1)


class Distance(Step):
    """The loss is half the squared distance to a sample, so a sample's gradient is the weights less the sample."""

    def __call__(self, model, batch):
        return Loss((torch.cat(list(model)) - batch.inputs).square().sum() / 2)


MEAN = Task(
    make_model=lambda: nn.ParameterList([torch.zeros(60), torch.zeros(40)]),
    make_optimizer=lambda model: torch.optim.SGD(model.parameters()),
    loader=Loader(),
    step=Distance(),
    is_static=True,
)


@pytest.mark.parametrize(("truth", "batch", "exact"), [(10, 16, False), (100, 64, True), (1000, 256, False)])
def test_the_noise_scale_of_a_problem_where_it_is_known_is_within_a_fifth(truth, batch, exact):
    """Samples are N(1, truth) in each dimension, so the covariance's trace over the gradient's square is `truth`."""
    config = resolve("small-images", {"batch_size": batch, "micro_batch": 8, "noise_every": 1, "exact": exact})
    task, generator, events = MEAN, torch.Generator().manual_seed(0), []
    state = TrainState(config, task, CPU)
    stepper, journal = Stepper(config, task, state, Worker(CPU)), Journal(state.progress, 10**6, 8, events.append)
    batches = iter(lambda: Batch(1 + truth**0.5 * torch.randn(8, 100, generator=generator), None, 8, 0), None)
    for step in Geometry(10**6, 8, batch, 1).steps(0, 100):
        journal.add(stepper.take(step, step.micro_batches, batches, 0.0))
    journal.flush()
    assert events[-1].noise_scale == pytest.approx(truth, rel=0.2)
