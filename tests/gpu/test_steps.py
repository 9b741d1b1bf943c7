"""Single steps and decoding, in the test's own process."""

import contextlib
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from benchmarks.speed.made_up_photos import photograph
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.images.augment import Box
from sparkdl_sync.images.device_decoding import Crop, Crops
from tests.codecs.test_device_decoding import check_crops
from tests.engine.simulated_gpu.pretend import Watching
from tests.row_steps import weighted_steps
from tests.steps import Applying, Steps, with_layer

pytestmark = pytest.mark.gpu


def processor(device, precision=torch.float32, *, uses_graphs=True):
    return Processor(torch.device(device), precision, 1, uses_graphs=uses_graphs)


def test_every_kind_of_image_gives_the_crops_that_threads_give(device):
    check_crops(device)


def test_jpegs_decode_rightly_and_harm_nothing_while_the_device_is_busy(device):
    files = [photograph(seed) for seed in range(8)]
    expected = torch.tensor(np.stack([np.asarray(Image.open(io.BytesIO(file)))[:256, :256] for file in files]))
    crops = Crops(Crop(torch.tensor(np.frombuffer(file, np.uint8)), Box(0, 0, 256, 256), False) for file in files)
    matrix, errors, totals = torch.ones(*[4096 if device == "cuda" else 64] * 2, device=device), [], []
    for _ in range(20):
        for _ in range(4):
            matrix @ matrix
        # These have an image's size, and are freed while the kernels that use them are still queued.
        totals += [torch.ones(3, 375, 500, dtype=torch.uint8, device=device).sum() for _ in files]
        errors.append(
            (crops.cut((256, 256), "bilinear", torch.device(device)).cpu() - expected).abs().mean((1, 2, 3)).max()
        )
    assert max(errors) < 2  # Decoders interpolate colour in different ways.
    assert torch.stack(totals).unique().tolist() == [3 * 375 * 500]


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("model", ["resnet50", "test_vit", "test_efficientnet", "test_convnext"])
def test_built_in_and_timm_models_are_captured_and_replay_their_eager_loss(device, model):
    settings = {"model": model, "image.size": 160 if model == "test_vit" else 64, "exchange.bucket_mb": 25}
    if model != "resnet50":
        settings |= {"finetune.mode": "full", "exchange.bucket_mb": 0.1}
    precision = torch.bfloat16 if device == "cuda" else torch.float32
    replayed, eager = (Steps(processor(device, precision, uses_graphs=used), settings) for used in (True, False))
    torch.testing.assert_close(replayed.take(3, rate=1e-4), eager.take(3, rate=1e-4), rtol=0.05, atol=1e-3)
    assert replayed.notices == []


def wait_for_device(x):
    """torch does not see this wait coming, so it is CUDA that breaks the capture."""
    if x.is_cuda:
        torch.cuda.synchronize()
    else:
        x.sum().item()
    return x


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("function", [lambda x: x * (1 + 0 * x.sum().item()), wait_for_device], ids=["item", "wait"])
def test_training_carries_on_after_a_capture_that_failed(device, function):
    task = with_layer(nn.Sequential(nn.Dropout(0.3), Applying(function)))
    tried, eager = (Steps(processor(device, uses_graphs=used), task=task) for used in (True, False))
    torch.testing.assert_close(tried.take(3, rate=1e-3), eager.take(3, rate=1e-3), rtol=0.01, atol=1e-3)
    assert len(tried.notices) == 1
    torch.cuda.empty_cache()


@contextlib.contextmanager
def waits_refused(device):
    def see(operation, *_):
        assert operation is not torch.ops.aten._local_scalar_dense.default

    if device == "cpu":
        with Watching(see):
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("uses_graphs", [True, False])
@pytest.mark.parametrize(("precision", "optimizer"), [(torch.bfloat16, "lars"), (torch.float16, "sgd")], ids=str)
def test_a_step_never_makes_the_host_wait(device, precision, optimizer, uses_graphs):
    steps = Steps(processor(device, precision, uses_graphs=uses_graphs), {"optimizer.name": optimizer, "mixup": 0.2})
    steps.take(3)  # In the first epoch, cuDNN chooses its kernels.
    with waits_refused(device):
        numbers = steps.take(3)
    assert all(step[0].isfinite() for step in numbers)


def test_rows_whose_weights_all_differ_never_make_the_host_wait(device):
    steps = weighted_steps(processor(device), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])))
    (first,) = steps.take(1)
    with waits_refused(device):
        (second,) = steps.take(1)
    assert second[0] < first[0]
