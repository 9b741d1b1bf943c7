import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparkdl_sync.engine.comm.buckets import GradientBuckets
from sparkdl_sync.engine.comm.collective import Alone
from sparkdl_sync.errors import SparkdlError
from tests.steps import Noting


def test_buckets_travel_in_order_while_the_last_backward_pass_is_still_running():
    log, model = [], nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    buckets = GradientBuckets(model.named_parameters(), Noting(log), extras=0, exact=False, bucket_bytes=1)
    for last in (False, True):
        hidden = model[0](torch.ones(8))
        hidden.register_hook(lambda _: log.append("first layer"))
        buckets.backward(model[1:](hidden).sum(), buckets.send if last else None)
    buckets.reduce()
    assert log == ["first layer", "bucket.0", "bucket.1", "first layer", "bucket.2"]


def test_frozen_and_unused_parameters_hold_nothing_up():
    log, used, unused, frozen = [], *(nn.Parameter(torch.ones(2), requires_grad=g) for g in (True, True, False))
    buckets = GradientBuckets(
        zip("abc", [used, unused, frozen], strict=True), Noting(log), extras=1, exact=False, bucket_bytes=1
    )
    buckets.backward((3 * used * frozen).sum(), buckets.send)
    buckets.reduce()
    assert log == ["bucket.0", "bucket.1"]
    assert (used.grad.tolist(), unused.grad.tolist(), frozen.grad) == ([3, 3], [0, 0], None)


def test_a_hook_that_runs_the_backward_passes_itself_gets_all_its_gradients():
    """Gradient caching does so, to have more negatives than fit into memory."""
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3)))
    buckets = GradientBuckets(model.named_parameters(), Alone(), extras=0, exact=True, bucket_bytes=1)
    for parameter in model.parameters():
        nn.init.ones_(parameter)

    @torch.enable_grad()
    def replay(_):
        for row in (2.0, 3.0):
            model(torch.tensor([row])).backward()

    cached = torch.ones((), requires_grad=True)
    cached.register_hook(replay)
    buckets.backward(cached * 1, buckets.send)
    buckets.reduce()
    assert [parameter.grad.item() for parameter in model.parameters()] == [5, 5, 5]


def test_a_gradient_for_a_bucket_that_has_left_is_an_error():
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3)))
    buckets = GradientBuckets(model.named_parameters(), Alone(), extras=0, exact=False, bucket_bytes=1)
    hidden = model[0](torch.ones(1))
    hidden.register_hook(torch.enable_grad()(lambda _: model[2].weight.sum().backward()))
    with pytest.raises(SparkdlError, match=r"2\.weight came after its sum .* exchange\.bucket_mb"):
        buckets.backward(model[1:](hidden).sum(), buckets.send)


@given(st.lists(st.floats(-256, 256, width=32), min_size=2, max_size=12), st.randoms())
def test_exact_sums_do_not_depend_on_the_order_of_micro_batches(terms, random):
    def total(order):
        parameter = nn.Parameter(torch.ones(()))
        buckets = GradientBuckets([("p", parameter)], Alone(), extras=0, exact=True)
        for term in order:
            buckets.make_room()
            buckets.backward(parameter * term)
        buckets.reduce()
        return parameter.grad.item()

    assert total(terms) == total(random.sample(terms, len(terms)))
    assert abs(total(terms) - sum(terms)) <= 1e-7 * abs(sum(terms)) + 1e-11
