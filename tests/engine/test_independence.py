"""A result depends on the recipe, the data and the seed, and on nothing else."""

import numpy as np
import pytest
from PIL import Image

from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.schedule.order import shuffled_whole
from sparkdl_sync.storage import locate
from tests.images import encoded, pixels
from tests.support import train_locally, weights_of, write_dataset


@pytest.mark.parametrize(
    ("workers", "backend", "shared"), [(2, "horovod", True), (3, "horovod", False), (3, "torch", False)]
)
def test_any_workers_on_either_back_end_export_identical_weights(
    dataset, exact_settings, exact_run, tmp_path, workers, backend, shared
):
    run = train_locally(
        dataset, tmp_path, workers, backend=backend, exchange={"shared_memory": shared}, **exact_settings
    )
    assert (run.status["backend"], len(run.status["workers"])) == (backend, workers)
    assert weights_of(run) == weights_of(exact_run)
    assert run.history.equals(exact_run.history)
    assert run.metrics["val_count"] == 53


def test_the_run_that_others_equal_has_learnt_with_augmentation_and_batch_norm(exact_run):
    assert exact_run.metrics["val_top1"] > 0.9
    assert exact_run.model.bn1.running_mean.abs().min() > 0
    assert "augment: true" in (locate(exact_run) / "config.yaml").read().decode()


def test_another_seed_gives_other_weights(dataset, exact_settings, exact_run, tmp_path):
    assert weights_of(train_locally(dataset, tmp_path, 1, **exact_settings | {"seed": 8})) != weights_of(exact_run)


def test_a_run_continued_mid_epoch_on_other_workers_ends_the_same(dataset, exact_settings, exact_run, tmp_path):
    assert train_locally(dataset, tmp_path, 2, max_steps=8, **exact_settings).status["step"] == 8
    run = train_locally(dataset, tmp_path, 1, **exact_settings)
    assert weights_of(run) == weights_of(exact_run)
    assert (run.metrics, run.status["attempts"]) == (exact_run.metrics, 2)


def test_a_run_that_is_sharded_and_continued_on_other_workers_ends_the_same(
    dataset, exact_settings, exact_run, tmp_path
):
    train_locally(dataset, tmp_path, 2, max_steps=8, shard="optimizer", **exact_settings)
    run = train_locally(dataset, tmp_path, 3, shard="all", **exact_settings)
    assert (weights_of(run), run.metrics) == (weights_of(exact_run), exact_run.metrics)


def test_a_compressed_run_that_is_continued_on_other_workers_ends_the_same(
    dataset, exact_settings, exact_run, tmp_path
):
    settings = exact_settings | {"compression": "powersgd"}
    train_locally(dataset, tmp_path / "moved", 2, **settings, max_steps=11, checkpoint={"every_steps": 4})
    for file in tmp_path.glob("moved/checkpoints/step-*11.*"):
        file.unlink()  # So it carries on from step 8, within an epoch.
    moved, whole = (train_locally(dataset, tmp_path / name, n, **settings) for name, n in (("moved", 3), ("whole", 1)))
    assert weights_of(moved) == weights_of(whole) != weights_of(exact_run)
    assert moved.metrics["val_top1"] > 0.9


def test_photographs_too_many_to_shuffle_whole_train_alike_even_when_spilled_to_disk(tmp_path):
    # Bytes after a JPEG's end are legal, and make a large dataset that is quick to decode.
    for index in range(150):
        file = tmp_path / "source" / ("train" if index < 139 else "val") / str(index % 2) / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels(index, 40 + index % 7, 50 - index % 5, index % 2))
        file.write_bytes(encoded(image, "JPEG") + np.zeros(2_000_000, np.uint8).tobytes())
    dataset = write_dataset(tmp_path / "source", tmp_path / "data")
    assert not shuffled_whole(read_manifest(locate(dataset)).splits["train"].group_bytes)
    settings = {"exact": True, "epochs": 2, "batch_size": 12, "micro_batch": 4, "image.pipeline": "photo"}
    one = train_locally(dataset, tmp_path / "one", 1, **settings, image={"size": 24}, loader={"memory_mb": 20})
    two = train_locally(dataset, tmp_path / "two", 2, **settings, image={"size": 24}, loader={"threads": 3})
    assert weights_of(one) == weights_of(two)


def test_a_growing_batch_with_lamb_mixup_and_a_cosine_is_the_same_on_any_workers_and_across_a_resume(dataset, tmp_path):
    settings = {
        "exact": True,
        "epochs": 2,
        "batch_size": "auto",
        "micro_batch": 1,
        "mixup": 0.2,
        "label_smoothing": 0.1,
    }
    settings |= {"optimizer.name": "lamb", "lr": {"base": 0.003, "base_batch": 2, "decay": "cosine"}, "lanes": 6}
    whole = train_locally(dataset, tmp_path / "whole", 1, **settings)
    train_locally(dataset, tmp_path / "moved", 3, max_steps=33, **settings)
    moved = train_locally(dataset, tmp_path / "moved", 2, **settings)
    assert weights_of(moved) == weights_of(whole)
    assert moved.history[columns := ["lr", "train_loss", "noise_scale"]].equals(whole.history[columns])
    grown = [(e["step"], e["batch_size"]) for e in read_events(locate(moved) / "events.jsonl") if e["kind"] == "growth"]
    assert grown[0] == (25, 4)
    assert (moved.status["epoch"], moved.status["step"]) == (2, moved.status["total_steps"])
    assert moved.status["step"] < 106
    assert train_locally(dataset, tmp_path / "moved", 2, **settings).status["attempts"] == 2
