"""Capture, the check and replay, with graphs that record the CPU's kernels."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparkdl_sync.engine.device import Processor
from tests.engine.simulated_gpu.pretend import Graphs
from tests.steps import Applying, Steps, with_layer

CPU = torch.device("cpu")
EAGER = Processor(CPU, torch.float32, 1)
GRAPHED = Processor(CPU, torch.float32, 1, uses_graphs=True)


@pytest.fixture
def graphs():
    graphs = Graphs()
    with graphs.installed():
        yield graphs


@pytest.mark.parametrize(
    "options",
    [
        {"settings": {"exact": True, "mixup": 0.4, "label_smoothing": 0.1}},
        {"settings": {"optimizer.name": "lars", "compression": "float16"}, "task": with_layer(nn.Dropout(0.5))},
        {"settings": {"growth.enabled": True}, "growth": [(3, 16)]},
    ],
    ids=["exact mixup", "dropout", "growing batch"],
)
def test_replayed_steps_are_identical_to_eager_ones(graphs, options):
    replayed, eager = Steps(GRAPHED, **options), Steps(EAGER, **options)
    torch.testing.assert_close(replayed.take(5), eager.take(5), rtol=0, atol=0)
    torch.testing.assert_close(replayed.state.save().tensors, eager.state.save().tensors, rtol=0, atol=0)
    assert replayed.notices == []


class Twice(nn.Linear):
    def __init__(self, *, reentrant):
        super().__init__(3, 3)
        self.reentrant = reentrant
        self.wide = nn.Parameter(torch.full((3, 2000), 0.01))  # It fills a bucket.

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=self.reentrant, preserve_rng_state=False)
        return x

    def block(self, x):
        return super().forward(x) @ self.wide @ self.wide.T


def test_a_graph_is_not_cut_while_a_shared_block_in_reentrant_checkpoints_still_has_gradients_to_come(graphs):
    reentrant, modern = Twice(reentrant=True), Twice(reentrant=False)
    modern.load_state_dict(reentrant.state_dict())
    replayed = Steps(GRAPHED, {"exact": True}, task=with_layer(reentrant))
    eager = Steps(EAGER, {"exact": True}, task=with_layer(modern))
    torch.testing.assert_close(replayed.take(2), eager.take(2))
    torch.testing.assert_close(reentrant.state_dict(), modern.state_dict())
    assert (replayed.notices, graphs.log[:1]) == ([], ["segment"])


def test_only_an_epochs_short_micro_batch_runs_python_and_buckets_travel_during_the_replay(graphs):
    steps = Steps(GRAPHED)
    steps.take(1)
    sizes = []
    steps.state.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    steps.log.clear()
    graphs.log = steps.log
    steps.take(1)
    # The first micro-batch sends nothing. In the second, a bucket starts after each segment.
    sent = [entry for number in range(5) for entry in ("segment", f"bucket.{number}")]
    assert steps.log == ["segment"] * 5 + sent
    steps.take(1)
    assert sizes == [2]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * (1 + x.max().item() % 1), "called a synchronizing CUDA operation"),
        (lambda x: x * (1 + torch.initial_seed() % 7), "a replay and an eager pass disagree on the gradients"),
    ],
    ids=["reads a value", "draws on the host"],
)
def test_a_model_that_cannot_be_replayed_trains_eagerly_with_one_notice(graphs, function, reason):
    tried, eager = (Steps(processor, task=with_layer(Applying(function))) for processor in (GRAPHED, EAGER))
    torch.testing.assert_close(tried.take(4), eager.take(4), rtol=0, atol=0)
    torch.testing.assert_close(tried.state.save().tensors, eager.state.save().tensors, rtol=0, atol=0)
    assert [reason in notice for notice in tried.notices] == [True]
    assert graphs.capturing is None


@pytest.mark.parametrize(("exact", "notices"), [(False, 0), (True, 1)])
def test_only_an_exact_run_refuses_a_replay_that_differs_by_rounding(graphs, exact, notices):
    calls = itertools.count()
    task = with_layer(Applying(lambda x: x * (1 + 1e-6 * next(calls))))
    steps = Steps(GRAPHED, {"exact": exact}, task=task)
    steps.take(1)
    assert len(steps.notices) == notices


def test_a_replay_scales_its_loss_by_the_current_scale(graphs):
    replayed, eager = (Steps(Processor(CPU, torch.float16, 1, uses_graphs=used)) for used in (True, False))
    for steps in (replayed, eager):
        steps.take(1)
        steps.state.scaler.update(64.0)
        steps.take(1)
    assert replayed.notices == []
    torch.testing.assert_close(replayed.state.save().tensors, eager.state.save().tensors, rtol=0, atol=0)
