"""Training against a plain PyTorch loop that shares only the architecture and the sample order with it."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from sparkdl_sync.recipes.images import models
from sparkdl_sync.schedule.draws import stream_seed
from sparkdl_sync.schedule.order import EpochOrder
from sparkdl_sync.schedule.steps import Geometry
from tests.support import stored_rows, train_locally

EPOCHS, BATCH, MICRO = 2, 48, 16
SETTINGS = {
    "epochs": EPOCHS,
    "batch_size": BATCH,
    "micro_batch": MICRO,
    "image": {"augment": False, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]},
    "lr": {"base": 0.005, "base_batch": 16, "warmup_epochs": 1, "decay_fractions": [0.75]},
    "optimizer": {"momentum": 0.9, "weight_decay": 0.05},
}


def tensors(dataset, split):
    rows = stored_rows(dataset, split)
    images = np.stack([np.asarray(Image.open(io.BytesIO(row["image"]))) for row in rows])
    normalised = (torch.tensor(images) / 255 - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.2, 0.25, 0.3])
    return normalised.permute(0, 3, 1, 2).contiguous(), torch.tensor([row["label"] for row in rows])


def plain_training(images, labels):
    torch.manual_seed(stream_seed(0, "weights"))
    model, count = models.build("small-resnet", "small_resnet.py", classes=3, size=16), len(images)
    norms = {name for name, p in model.named_parameters() if p.ndim == 1 and name != "fc.bias"}
    groups = [
        {"params": [p for name, p in model.named_parameters() if name not in norms], "weight_decay": 0.05},
        {"params": [p for name, p in model.named_parameters() if name in norms]},
    ]
    optimizer, log = torch.optim.SGD(groups, lr=1, momentum=0.9, nesterov=True), []
    for epoch in range(EPOCHS):
        order = EpochOrder(Geometry(count, count, count, 1), [count], 0, epoch, whole=True).micro_batch(0).samples
        for start in range(0, count, BATCH):
            progress = epoch + start / count
            rate = 0.005 + 0.01 * progress if progress < 1 else 0.015 if progress < 1.5 else 0.0015
            batch, total = torch.tensor(order[start : start + BATCH]), 0
            before = copy.deepcopy(dict(model.named_buffers()))
            after = copy.deepcopy(before)
            optimizer.zero_grad()
            for micro in batch.split(MICRO):
                loss = nn.functional.cross_entropy(model(images[micro]), labels[micro], reduction="sum")
                (loss / BATCH).backward()
                total += loss.item()
                for name, buffer in model.named_buffers():
                    if buffer.is_floating_point():
                        after[name] += (buffer - before[name]) * len(micro) / BATCH
                    else:
                        after[name] = buffer.clone()
                model.load_state_dict(before, strict=False)
            model.load_state_dict(after, strict=False)
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            log.append((rate, total / len(batch)))
    return model.eval(), log


@pytest.mark.parametrize(("workers", "exact"), [(2, False), (1, True)])
def test_training_equals_a_plain_pytorch_loop(dataset, tmp_path, workers, exact):
    expected, log = plain_training(*tensors(dataset, "train"))
    run = train_locally(dataset, tmp_path, workers, exact=exact, **SETTINGS)
    assert run.history[["lr", "train_loss"]].to_numpy() == pytest.approx(np.array(log), rel=1e-4, abs=1e-6)
    torch.testing.assert_close(run.model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)
    images, labels = tensors(dataset, "val")
    assert run.metrics["val_top1"] == (expected(images).argmax(1) == labels).sum().item() / 53
    assert run.metrics["val_loss"] == pytest.approx(nn.functional.cross_entropy(expected(images), labels).item(), 1e-3)


def test_local_sgd_equals_two_plain_models_that_are_averaged_and_survives_a_resume(dataset, tmp_path):
    images, labels = tensors(dataset, "train")
    torch.manual_seed(stream_seed(0, "weights"))
    first = models.build("small-resnet", "small_resnet.py", classes=3, size=16)
    pair = [first, copy.deepcopy(first)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True) for model in pair]
    order = EpochOrder(Geometry(211, 211, 211, 1), [211], 0, 0, whole=True).micro_batch(0).samples
    losses = np.zeros(6)
    for step, batch in enumerate(torch.tensor(order[: 6 * 32]).split(32)):
        for model, optimizer, micro in zip(pair, optimizers, batch.split(16), strict=True):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(images[micro]), labels[micro])).backward()
            optimizer.step()
            losses[step] += loss.item() / 2
        if step % 3 == 2:
            states = [
                [*model.state_dict().values(), *(state["momentum_buffer"] for state in optimizer.state.values())]
                for model, optimizer in zip(pair, optimizers, strict=True)
            ]
            for one, other in zip(*states, strict=True):
                other.copy_(one.copy_((one + other) / 2))
    settings = SETTINGS | {"batch_size": 32, "local_steps": 3, "lr": {"base": 0.01, "scaling": "none"}}
    for steps in (3, 6):
        run = train_locally(dataset, tmp_path, 2, max_steps=steps, **settings | {"optimizer": {"weight_decay": 0}})
    assert run.history["train_loss"].to_numpy() == pytest.approx(losses, rel=1e-3)
    torch.testing.assert_close(run.model.state_dict(), first.state_dict(), rtol=1e-3, atol=1e-4)
