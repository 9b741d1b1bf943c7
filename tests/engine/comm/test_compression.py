"""Workers are threads here."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sparkdl_sync.engine.comm.buckets import GradientBuckets
from sparkdl_sync.engine.comm.collective import Alone, Done
from sparkdl_sync.engine.comm.compression import Float16, PowerSgd

SHAPES = {"matrix": (24, 40), "kernel": (16, 8, 3, 3), "bias": (24,)}


class Threads(Alone):
    def __init__(self, rank, table, barrier):
        self.rank, self.size, self.table, self.barrier, self.bytes = rank, len(table), table, barrier, 0

    def start_sum(self, tensor, name):
        self.table[self.rank] = tensor.clone()
        self.bytes += tensor.nbytes
        self.barrier.wait(20)
        tensor.copy_(sum(self.table))
        self.barrier.wait(20)
        return Done()


def gradients(seed, steps=4, micro_batches=3, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return [
        [{n: scale * torch.randn(s, generator=generator) for n, s in SHAPES.items()} for _ in range(micro_batches)]
        for _ in range(steps)
    ]


def exchanged(steps, workers, *, method="powersgd", exact=False, carried=None):
    """Each step's sums, the state after them, and the bytes that a worker sent in a step."""
    table, barrier = [None] * workers, threading.Barrier(workers)

    def work(rank):
        collective, state = Threads(rank, table, barrier), {n: t.clone() for n, t in (carried or {}).items()}
        compressor = PowerSgd(collective, state, 2, 0, exact=exact) if method == "powersgd" else Float16(collective)
        parameters, sums = {name: nn.Parameter(torch.ones(shape)) for name, shape in SHAPES.items()}, []
        buckets = GradientBuckets(
            parameters.items(), collective, extras=1, exact=exact, bucket_bytes=1000, compressor=compressor
        )
        for step in steps:
            buckets.zero()
            for terms in (mine := step[rank::workers]):
                buckets.make_room()
                buckets.extras += 1.0001
                loss = sum((parameters[n] * terms[n]).sum() for n in SHAPES)
                buckets.backward(loss, buckets.send if terms is mine[-1] else None)
            buckets.reduce()
            assert buckets.extras.item() == pytest.approx(1.0001 * len(step), rel=1e-6)
            sums.append({name: parameter.grad.clone() for name, parameter in parameters.items()})
        sent = collective.bytes / len(steps)
        if method == "powersgd":
            compressor.gather_errors()
        return sums, state, sent

    with ThreadPoolExecutor(workers) as pool:
        results = list(pool.map(work, range(workers)))
    torch.testing.assert_close(results[-1][0], results[0][0], rtol=0, atol=0)
    return results[0]


def total(step, name):
    return sum(terms[name] for terms in step)


@pytest.mark.parametrize("exact", [False, True])
def test_powersgd_follows_the_papers_algorithm(exact):
    steps, sent_before = gradients(0), exchanged(gradients(0, 1, scale=0), 1)
    sums, _, sent = exchanged(steps, 2, exact=exact)
    error, right = 0, sent_before[1]["matrix/right"].double().numpy()
    for step, ours in zip(steps, sums, strict=True):
        matrix = total(step, "matrix").double().numpy() + error
        left = np.linalg.qr(matrix @ right).Q
        right = matrix.T @ left
        error = matrix - left @ right.T
        assert np.abs(ours["matrix"].numpy() - left @ right.T).max() < (0.02 if exact else 1e-4)
        torch.testing.assert_close(ours["bias"], total(step, "bias"))
    assert sent == (2 * (24 + 40) + 2 * (16 + 72) + 24 + 1) * (8 if exact else 4)


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(1, 4))
def test_what_powersgd_does_not_send_it_keeps(seed, workers):
    steps = gradients(seed)
    sums, state, _ = exchanged(steps, workers)
    given_in_all = sum(total(step, "kernel") for step in steps)
    torch.testing.assert_close(
        total(sums, "kernel") + state["kernel/error"].view(16, 8, 3, 3), given_in_all, atol=1e-4, rtol=0
    )


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(1, 4), st.integers(1, 4), st.sampled_from([1e-5, 1, 50]))
def test_exact_powersgd_is_the_same_on_any_workers_and_across_a_checkpoint(seed, before, after, scale):
    steps = gradients(seed, scale=scale)
    first, state, _ = exchanged(steps[:2], before, exact=True)
    rest = exchanged(steps[2:], after, exact=True, carried=state)[0]
    torch.testing.assert_close(first + rest, exchanged(steps, 1, exact=True)[0], rtol=0, atol=0)


@settings(max_examples=20)
@given(st.integers(1, 4), st.sampled_from([0, 1e-12, 1e-6, 1, 1e9]))
def test_float16_keeps_three_digits_at_any_scale_in_half_the_bytes(workers, scale):
    (step,) = gradients(0, 1, scale=scale)
    (ours,), _, sent = exchanged([step], workers, method="float16")
    for name in SHAPES:
        assert (ours[name] - total(step, name)).double().norm() <= 1e-3 * total(step, name).double().norm()
    assert sent < 0.51 * 4 * sum(tensor.numel() for tensor in ours.values())
