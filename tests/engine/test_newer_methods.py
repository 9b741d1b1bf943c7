"""Muon, averaged weights and the stronger augmentations, each against its definition or its library."""

import dataclasses
import runpy

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torchvision.transforms import v2

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.schema import Image
from sparkdl_sync.dataset.loader import Loader
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.optim import built_in
from sparkdl_sync.images import distortions
from sparkdl_sync.images.encode import png
from sparkdl_sync.images.pipelines import Photos, SmallImages
from sparkdl_sync.recipes.images import models
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.tasks.spec import TaskSpec
from tests import inline
from tests.recipes.tasks import build_task
from tests.support import train_locally, weights_of


def muon_update(direction):
    """The iteration is a polynomial of the singular values, so it is worked out here on those alone."""
    matrix = direction.reshape(len(direction), -1)
    left, values, right = np.linalg.svd(matrix / (np.linalg.norm(matrix) + 1e-7), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).reshape(direction.shape) * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5


def test_muon_follows_its_formula_and_leaves_the_rest_to_adamw():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Linear(3, 7), nn.Linear(7, 2)).double()
    model.to(memory_format=torch.channels_last)
    settings = {"name": "muon", "momentum": 0.95, "weight_decay": 0.1, "adamw_lr": 0.01}
    optimizer = built_in.build(model, resolve("small-images", {"optimizer": settings, "lr.base": 0.2}))
    matrices = {layer.weight: [layer.weight.detach().numpy().copy(), 0] for layer in model[:2]}
    others = {p: nn.Parameter(p.detach().clone()) for p in model.parameters() if p not in matrices}
    plain = torch.optim.AdamW(others.values(), 0.01, weight_decay=0.1)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        for parameter, twin in others.items():
            twin.grad = parameter.grad.clone()
        for parameter, state in matrices.items():
            state[1] = 0.95 * state[1] + parameter.grad.numpy()
            state[0] = state[0] * (1 - 0.2 * 0.1) - 0.2 * muon_update(parameter.grad.numpy() + 0.95 * state[1])
        optimizer.step()
        plain.step()
    for parameter, (expected, _) in matrices.items():
        np.testing.assert_allclose(parameter.detach(), expected, atol=1e-9)
    torch.testing.assert_close(list(others), list(others.values()))


def test_the_exported_average_weighs_each_step_by_the_samples_since(dataset, tmp_path):
    def weights(name, steps, **settings):
        options = {"gangs": inline.in_this_process, "batch_size": 64, "max_steps": steps, "exact": True}
        return train_locally(dataset, tmp_path / name, 1, **options, **settings).model.state_dict()

    steps = [weights("plain", number) for number in (1, 2, 3)]
    averaged = weights("averaged", 3, ema=0.25)
    # 64 samples are half of lr.base_batch, so the decay of a step is 0.5.
    for name in ("conv1.weight", "bn1.running_var"):
        torch.testing.assert_close(averaged[name], (steps[0][name] + 2 * steps[1][name] + 4 * steps[2][name]) / 7)


def test_cutmix_weighs_the_labels_by_the_pixels():
    task = build_task(resolve("small-images", {"cutmix": 1}), TaskSpec.for_images(list("abcd")), torch.device("cpu"))
    task = dataclasses.replace(task, loader=Loader())
    labels = torch.arange(4)
    images = labels.float().view(4, 1, 1, 1).expand(4, 3, 16, 16)
    logits = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    cut = []
    for seed in range(20):
        seen = []
        loss = task.loss(lambda x, seen=seen: seen.append(x) or logits, task.stage(Batch(images, labels, 4, seed)))
        shares = functional.one_hot(seen[0].long(), 4).float().mean((1, 2, 3))
        torch.testing.assert_close(loss.total, functional.cross_entropy(logits, shares, reduction="sum"))
        is_cut = seen[0][0, 0] != 0
        assert is_cut.sum() == is_cut.any(0).sum() * is_cut.any(1).sum()
        cut.append(is_cut.float().mean())
    assert 0.15 < np.mean(cut) < 0.5


@pytest.mark.parametrize("number", range(14))
def test_each_operation_of_randaugment_is_torchvisions(number):
    image = torch.randint(256, (3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    theirs = v2.RandAugment()
    name, (magnitudes, _) = list(theirs._AUGMENTATION_SPACE.items())[number]
    magnitude = 0.0 if magnitudes(31, 32, 32) is None else float(magnitudes(31, 32, 32)[9])
    expected = theirs._apply_image_or_video_transform(image, name, magnitude, theirs.interpolation, theirs._fill)
    difference = (distortions._operations()[number](image, 9 / 30).int() - expected).abs()
    assert (difference > 1).float().mean() < 0.005


@given(st.integers(8, 300), st.lists(st.floats(0, 1, exclude_max=True, allow_subnormal=False), min_size=4, max_size=4))
def test_an_erased_box_lies_within_its_image(side, numbers):
    rows, columns = distortions.erased_box((side, side), numbers)
    assert 0 <= rows.start < rows.stop <= side
    assert 0 <= columns.start < columns.stop <= side
    assert (rows.stop - rows.start) * (columns.stop - columns.start) < 0.45 * side**2


@pytest.mark.parametrize("pipeline", ["small", "photo"])
def test_plain_epochs_see_what_evaluation_sees_and_later_ones_are_augmented_as_ever(pipeline):
    stored = list(map(png, np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)))

    def seen(epoch, plain_epochs, training=True):
        settings = Image(pipeline=pipeline, size=16, erase=1, plain_epochs=plain_epochs)
        photos = Photos(settings, 0, training=training, upright=True)
        load = photos if pipeline == "photo" else SmallImages(settings, 0, 4, training=training, upright=True)
        return load(MicroBatch(epoch, 0, 0, np.arange(4), ()), stored).tobytes()

    evaluated = seen(0, 0, training=False)
    assert seen(0, 2) == seen(1, 2) == evaluated
    assert seen(2, 2) == seen(2, 0) != evaluated


def test_the_imagenet_recipe_with_all_of_them_keeps_the_guarantee(dataset, tmp_path):
    settings = {
        "model": "resnet18",
        "image.size": 40,
        "batch_size": 16,
        "micro_batch": 8,
        "exact": True,
        "best": "loss",
    }
    settings |= {"lr.warmup": "none", "image.erase": 0.5}
    whole = train_locally(dataset, tmp_path / "whole", 1, "imagenet-muon", max_steps=3, **settings)
    train_locally(dataset, tmp_path / "two", 2, "imagenet-muon", max_steps=1, **settings)
    resumed = train_locally(dataset, tmp_path / "two", 2, "imagenet-muon", max_steps=3, **settings)
    assert (weights_of(resumed), resumed.metrics) == (weights_of(whole), whole.metrics)


def test_fast_images_learns_keeps_the_guarantee_and_loads_with_plain_torch(dataset, tmp_path):
    settings = {"epochs": 4, "batch_size": 32, "micro_batch": 8, "exact": True}
    whole = train_locally(dataset, tmp_path / "whole", 1, "fast-images", **settings)
    train_locally(dataset, tmp_path / "two", 2, "fast-images", max_steps=3, **settings)
    resumed = train_locally(dataset, tmp_path / "two", 1, "fast-images", **settings)
    assert weights_of(resumed) == weights_of(whole)
    assert whole.metrics["val_top1"] > 0.9
    model = runpy.run_path(tmp_path / "whole/model/small_convnet.py")["SmallConvNet"](classes=3, size=16)
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "whole/model/model.safetensors"))
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(model.eval()(images), whole.model(images))


@pytest.mark.parametrize("size", [8, 15, 16, 28, 37, 64])
def test_the_fast_model_trains_on_a_single_image_of_any_size(size):
    model = models.build("small-convnet", "small_convnet.py", classes=3, size=size)
    assert model.train()(torch.randn(1, 3, size, size)).shape == (1, 3)
