"""Runs of scripts that were written for torchrun."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import sparkdl_sync as sds
from sparkdl_sync.cli import main
from sparkdl_sync.cli.parser import parse, to_words
from sparkdl_sync.runs import working_folder
from sparkdl_sync.runs.scripts import Script
from sparkdl_sync.runs.working_folder import WorkingFolder
from sparkdl_sync.storage import locate
from tests.support import ROOT, plain_processes, status_of, wait_until

SCRIPT = ROOT / "tests" / "scripts" / "with_torchrun.py"


@pytest.fixture(autouse=True)
def _plain_gangs(monkeypatch):
    monkeypatch.setattr("sparkdl_sync.api.functions.on_spark", lambda master: plain_processes)
    monkeypatch.setattr("signal.signal", lambda *_: None)


def plain_weights(steps):
    """Do what the script does on two workers, in one loop."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        seeds = (100 * step + rank for rank in range(2))
        rows = torch.cat([torch.randn(8, 4, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        optimizer.zero_grad()
        (model(rows) - rows.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return pytest.approx(model.weight[0].tolist(), abs=1e-5)


def paused(run):
    snapshot = run / "work" / "snapshot.pt"
    wait_until(lambda: snapshot.exists() and torch.load(snapshot)["step"] == 4, 60)
    return wait_until(lambda: len((status := status_of(run))["workers"]) == 2 and status)


def test_a_lost_gang_is_launched_again_and_the_script_finds_its_own_snapshot(tmp_path, capsys):
    run = tmp_path / "run"
    words = ["run", str(SCRIPT), "--run", str(run), "--workers", "2", "--", "--pause-at", "4"]
    with ThreadPoolExecutor(1) as pool:
        code = pool.submit(main, words)
        status = paused(run)
        assert main(words) == 4
        os.kill(status["workers"][1]["pid"], signal.SIGKILL)
    assert code.result() == 0
    assert json.loads((run / "work" / "weights.txt").read_text())[0] == plain_weights(10)
    assert "from step 0" in (log := (run / "logs" / "rank-1.log").read_text())
    assert "from step 4" in log
    assert main(words) == main(["status", str(run)]) == 0
    assert (status_of(run)["state"], status_of(run)["attempts"]) == ("succeeded", 2)
    assert "already finished" in capsys.readouterr().err


def test_stop_ends_a_script_and_the_same_call_carries_on(tmp_path):
    call = {"args": ["--pause-at", 4], "workers": 2, "run": tmp_path / "run", "backend": "torch"}
    with ThreadPoolExecutor(1) as pool:
        stopped = pool.submit(sds.run, SCRIPT, **call)
        paused(tmp_path / "run")
        assert main(["stop", str(tmp_path / "run")]) == 0
    assert isinstance(stopped.exception(), sds.RunStoppedError)
    assert status_of(tmp_path / "run")["state"] == "stopped"
    sds.run(SCRIPT, **call)
    assert json.loads((tmp_path / "run/work/weights.txt").read_text())[0] == plain_weights(10)


def test_an_error_of_the_script_is_not_retried_and_shows_its_own_traceback(tmp_path):
    with pytest.raises(sds.WorkerError, match=r"(?s)rank 1.*with_torchrun.py.*a bug of the script's own"):
        sds.run(SCRIPT, args=["--fail-at", 2], workers=2, run=tmp_path / "run")
    assert (status_of(tmp_path / "run")["state"], status_of(tmp_path / "run")["attempts"]) == ("failed", 1)
    assert "a bug of the script's own" in (tmp_path / "run/logs/rank-1.log").read_text()


def test_the_modules_beside_a_script_travel_with_it_and_data_does_not(tmp_path):
    files = {"main.py": "import one, src.deep.two; print(one.X + src.deep.two.Y)", "one.py": "X = 1"}
    files |= {"src/deep/two.py": "Y = 2", "data/rows.csv": "", "venv/pyvenv.cfg": "", "venv/lib/other.py": ""}
    for path, text in files.items():
        (locate(tmp_path) / "code" / path).write(text.encode())
    script = Script.read(locate(tmp_path / "code/main.py"), [])
    assert sorted(script.files) == ["main.py", "one.py", "src/deep/two.py"]
    shutil.rmtree(tmp_path / "code")
    sds.run(script, workers=1, run=tmp_path / "run")
    assert (tmp_path / "run/logs/rank-0.log").read_text().splitlines()[-1] == "3"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"fn": "missing.py"}, "There is no script"),
        ({"fn": "broken.py"}, "is not valid Python"),
        ({"args": "--steps 3"}, "Give a list of words"),
        ({"kwargs": {"steps": 3}}, "takes no kwargs"),
        ({"retries": -1}, "retries is -1"),
        ({"gpus_per_worker": 0.5}, "use a whole number"),
        ({"gpus_per_worker": 1, "device": "cpu"}, "does not go with"),
        ({"run": "."}, "holds other files"),
    ],
)
def test_bad_input_is_refused_before_any_gang_is_asked_for(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sparkdl_sync.api.functions.on_spark", lambda master: None)
    Path("broken.py").write_text("def (")
    with pytest.raises(sds.UsageError, match=message):
        sds.run(**{"fn": SCRIPT} | call)


def test_a_scripts_own_arguments_pass_through_submit_as_they_are():
    words = ["train.py", "--run", "r", "--", "--run", "theirs", "--", "-x", "a b"]
    submitted = parse(["submit", "--queue", "q", "run", *words]).words
    assert parse(["run", *to_words(parse(submitted))]).passed_on == ["--run", "theirs", "--", "-x", "a b"]


@pytest.mark.parametrize("killed_at", range(1, 8))
def test_a_checkpoint_of_several_files_is_stored_whole_or_not_at_all(killed_at, tmp_path, monkeypatch):
    stored = WorkingFolder(locate(tmp_path / "run"))
    for name in ("old/weights", "old/moments", "latest"):
        (stored.place / name).write(b"old")
    (tmp_path / "scratch").mkdir()
    copy = working_folder._Copy(stored, locate(tmp_path / "run/.work/0"), tmp_path / "scratch")
    shutil.rmtree(copy.folder / "old")
    for name in ("new/weights", "new/moments", "latest"):
        (locate(copy.folder) / name).write(b"new")
    calls = iter(range(killed_at - 1))

    def dying(function):
        return lambda *arguments, **options: (next(calls), function(*arguments, **options))

    with monkeypatch.context() as patch:
        for name in ("write", "rename"):
            patch.setattr(type(stored.place), name, dying(getattr(type(stored.place), name)))
        with pytest.raises(StopIteration):
            copy._store(working_folder._listing(copy.folder))
    stored.settle()
    found = subprocess.check_output("grep -r . | sort", shell=True, cwd=stored.place.path, text=True).split()
    assert found in ([f"latest:{age}", f"{age}/moments:{age}", f"{age}/weights:{age}"] for age in ("old", "new"))
