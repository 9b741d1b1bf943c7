"""What the workers of these tests run."""

import torch

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.engine import device
from sparkdl_sync.worker.entries import joined, tune_horovod
from tests.steps import Steps


def sum_and_train(backend, placement, emit):
    """Give one sum, and this rank's weights after two steps with each kind of compression."""
    tune_horovod()
    processor = device.claim(resolve("small-images", {"precision": "float32"}), placement)
    with joined(placement, backend, emit) as collective:
        terms = torch.arange(1000.0, device=processor.device) * (collective.rank + 1)
        collective.start_sum(terms, "terms").wait()
        result = {"sum": terms.tolist(), "notices": []}
        for compression in ("none", "float16", "powersgd"):
            steps = Steps(processor, {"compression": compression}, collective=collective)
            result["start"] = weights_of(steps)
            steps.take(2, rate=0.001)
            result[compression] = weights_of(steps)
            result["notices"] += steps.notices
    return result


def weights_of(steps):
    return torch.cat([parameter.detach().flatten() for parameter in steps.state.model.parameters()]).cpu()
