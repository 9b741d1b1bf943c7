"""How runs end, and what repeating a command does."""

import shutil

import pytest
import safetensors.torch
import torch

import sparkdl_sync as sds
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.storage import locate
from tests.images import class_folders
from tests.support import command, status_of, train_locally, weights_of, write_dataset


@pytest.fixture
def finished(exact_run, tmp_path):
    return shutil.copytree(exact_run.path, tmp_path / "run")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_repeating_a_finished_run_changes_nothing(dataset, exact_settings, finished):
    before = contents(finished)
    assert train_locally(dataset, finished, 2, **exact_settings).status["state"] == "succeeded"
    assert contents(finished) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1}, "seed: 7 -> 1"), ({"epochs": 9}, "moves lr.decay_fractions"), ({"max_steps": 2}, "reached step")],
)
def test_settings_that_the_work_so_far_did_not_follow_are_refused(dataset, exact_settings, finished, change, message):
    before = contents(finished)
    with pytest.raises(sds.UsageError, match=message):
        train_locally(dataset, finished, 1, **exact_settings | change)
    assert contents(finished) == before


def test_other_data_is_refused(source, exact_settings, finished, tmp_path):
    with pytest.raises(sds.UsageError, match="its rows differ"):
        train_locally(write_dataset(source, tmp_path / "other", seed=1), finished, 1, **exact_settings)


def test_a_damaged_checkpoint_costs_only_the_steps_since_the_one_before(dataset, exact_settings, exact_run, finished):
    shutil.rmtree(finished / "model")
    max((finished / "checkpoints").glob("*.safetensors")).write_bytes(b"torn")
    run = train_locally(dataset, finished, 1, **exact_settings)
    assert weights_of(run) == weights_of(exact_run)
    assert (finished / "events.jsonl").read_text().count('"kind": "step"') == 18


def test_an_unmet_requirement_withholds_the_model_until_it_is_relaxed(dataset, tmp_path):
    with pytest.raises(sds.RequirementError, match=r"require\.val_loss=0\b"):
        train_locally(dataset, tmp_path, 1, epochs=1, require={"val_loss": 0})
    assert status_of(tmp_path)["state"] == "failed"
    assert not (tmp_path / "model").exists()
    assert train_locally(dataset, tmp_path, 1, epochs=1, require={"val_loss": 99}).classes == ["ant", "bee", "cat"]


def test_a_new_run_starts_from_anothers_weights_with_a_new_last_layer_for_other_classes(exact_run, tmp_path):
    data = write_dataset(class_folders(tmp_path / "new", {"train/x": 4, "train/y": 4, "val/x": 1}), tmp_path / "data")
    run = train_locally(data, tmp_path / "run", 1, init_from=exact_run, epochs=1, lr={"base": 1e-12})
    assert torch.allclose(run.model.conv1.weight, exact_run.model.conv1.weight)
    assert (run.model.fc.out_features, run.status["step"]) == (2, 1)
    with pytest.raises(sds.UsageError, match="Set model=small-resnet"):
        train_locally(data, tmp_path / "other", 1, "imagenet-1h", init_from=exact_run)


def test_a_diverging_run_stops_and_names_the_step(dataset, tmp_path):
    with pytest.raises(sds.WorkerError, match=r"(at|after) step \d+.*lr\.base"):
        train_locally(dataset, tmp_path, 1, batch_size=32, lr={"base": 1e30}, checkpoint={"every_steps": 1})
    assert "lr.base" in status_of(tmp_path)["error"]
    assert status_of(tmp_path)["error_kind"] == "diverged"
    assert status_of(tmp_path)["attempts"] == 1
    assert not (tmp_path / "model").exists()
    kept = Checkpoints(locate(tmp_path / "checkpoints")).newest(print)
    assert all(tensor.isfinite().all() for tensor in safetensors.torch.load(kept.tensors[0].read()).values())


def test_a_collapse_is_told_in_the_output_the_status_and_the_report(dataset, tmp_path, capfd):
    # With next to no gradient, a weight decay this strong brings every weight to zero.
    settings = {
        "epochs": 2,
        "clip_norm": 1e-12,
        "lr.base": 0.1,
        "optimizer.weight_decay": 10,
        "optimizer.momentum": 0,
    }
    train_locally(dataset, tmp_path, 1, **settings)
    warning = status_of(tmp_path)["warnings"]["chance"]
    assert f"Warning: {warning}" in capfd.readouterr().err
    assert warning in (tmp_path / "report.html").read_text()
    assert warning in command("status", tmp_path).stdout
    shutil.rmtree(tmp_path / "model")
    assert train_locally(dataset, tmp_path, 1, **settings).status["warnings"] == {"chance": warning}


def test_a_run_that_learns_has_no_warning(exact_run):
    assert exact_run.status["warnings"] == {}
