import csv
from pathlib import Path

import pytest

from tests.images import class_folders, encoded, pixels
from tests.support import command, require, run_with, train_locally, write_dataset

TRAP, FORMULA = '<marquee onstart="x">&amp;', "=SUM(1)"


@pytest.fixture(scope="module")
def odd_run(tmp_path_factory):
    """Its classes and files have hostile names, and one validation image has the wrong label."""
    folder = tmp_path_factory.mktemp("odd")
    source = class_folders(
        folder / "source", {f"{s}/{c}": n for s, n in (("train", 40), ("val", 3)) for c in (TRAP, FORMULA)}
    )
    (source / "val" / TRAP / "<script>.png").write_bytes(encoded(pixels(0, label=1)))
    return train_locally(
        write_dataset(source, folder / "data"), folder / "run", 2, epochs=12, batch_size=16, micro_batch=8
    )


@pytest.fixture(scope="module")
def seen(notebook_python, odd_run, exact_run, tmp_path_factory):
    require("chromium")
    script = Path(__file__).with_name("read_back.py")
    return run_with(
        notebook_python,
        script,
        odd_run.path,
        exact_run.path,
        tmp_path_factory.mktemp("views"),
        MLFLOW_DISABLE_TELEMETRY="true",
    )


def test_the_report_shows_the_run_in_chromium_and_names_stay_text(seen):
    page = seen["one"]
    assert (page["injected"], page["requests"], page["overflows"]) == (0, ["file"], False)
    assert (page["matrix"], page["pictures"]) == ([3, 1, 0, 3], [16])
    assert f"{TRAP}, taken for {FORMULA}" in page["text"]
    assert "<script>.png" in page["text"]
    assert "The bottleneck is" in page["text"]
    assert page["lines"].items() >= {"Loss": 2, "Validation accuracy": 1, "Learning rate": 1}.items()


def test_several_runs_are_overlaid(seen):
    assert seen["two"]["lines"].items() >= {"Loss": 4, "Validation accuracy": 2}.items()


def test_tensorboard_and_mlflow_read_each_step_once_however_often_it_is_copied(seen, odd_run):
    expected = odd_run.history[["step", "train_loss"]].to_numpy().tolist()
    assert seen["mlflow"] == expected
    assert seen["tensorboard"] == [pytest.approx(pair) for pair in expected]
    assert seen["mlflow runs"] == [2, "FINISHED", "small-resnet"]


def test_tensorboard_follows_a_run_across_a_resume(seen):
    assert seen["tracked"] == list(range(1, 8))


def test_predictions_in_a_csv_stay_text_and_an_unreadable_image_has_a_reason(odd_run, tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / '@a,"b".png').write_bytes(encoded(pixels(5, label=1)))
    (tmp_path / "new" / "empty.jpg").touch()
    assert command("predict", odd_run.path, tmp_path / "new", tmp_path / "out.csv").returncode == 0
    header, good, bad = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert (header, good[:2]) == (["id", "prediction", "probability", "error"], ['\'@a,"b".png', f"'{FORMULA}"])
    assert bad == ["empty.jpg", "", "", "the file is empty"]
    assert "--overwrite" in command("predict", odd_run.path, tmp_path / "new", tmp_path / "out.csv").stderr
