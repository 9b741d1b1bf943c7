"""Mistakes and questions, which must be answered without starting Spark or torch."""

import json
from types import SimpleNamespace

import pytest

from sparkdl_sync.console import printable
from tests.support import command, status_of

# Runs each of its arguments as a command, in a numbered folder, with the slow imports made impossible.
GUARDED = """
import contextlib, io, json, sys, traceback
sys.modules.update(pyspark=None, torch=None)
from sparkdl_sync.cli import main

results = {}
for folder, line in enumerate(sys.argv[1:]):
    output, messages = io.StringIO(), io.StringIO()
    with contextlib.chdir(str(folder)), contextlib.redirect_stdout(output), contextlib.redirect_stderr(messages):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        except Exception:
            code = traceback.format_exc()
    results[line] = {"code": code, "stdout": output.getvalue(), "stderr": messages.getvalue(), "folder": str(folder)}
print(json.dumps(results))
"""
MISTAKES = [
    ("trian", "Did you mean train?"),
    ("train small-image --data data --run run", "Did you mean small-images?"),
    ("train small-images --data data --run run epoch=2", "Did you mean epochs?"),
    ("train small-images batch_size=100 --data data --run run", "use 96 or 128"),
    ("train small-images --data data --run run --epochs 2", "epochs=VALUE"),
    ("train small-images --data data --run run --worker 2", "Did you mean --workers?"),
    ("train small-images --data data --run run --workers 5", "batch_size=160"),
    ("train small-images --data data --run run --workers 0", "1 or more"),
    ("train small-images --data dta --run run", "/data?"),
    ("train small-images --data images --run run", "sparkdl-sync prepare"),
    ("train small-images --data data --run images", "is not a run"),
    ("train small-images --data data", "--run"),
    ("prepare imags out", "/images?"),
    ("prepare images data", "--overwrite"),
    ("prepare images images/out", "overlap"),
    ("prepare images out --val-fraction 10", "between 0 and 1"),
    ("inspect data/train", "Give the whole"),
    ("status run", "There is no run"),
    ("evaluate run --data data", "There is no run"),
]
QUESTIONS = ["--help", "submit --help", "inspect data", "inspect data --json", "status done", "status done --json"]


@pytest.fixture(scope="module")
def answers(source, dataset, exact_run, tmp_path_factory):
    """What each command did. They share one process, because starting Python takes longer than any of them."""
    root = tmp_path_factory.mktemp("quick")
    lines = [line for line, _ in MISTAKES] + QUESTIONS
    for number in range(len(lines)):
        (root / str(number)).mkdir()
        for name, target in {"images": source, "data": dataset, "done": exact_run.path}.items():
            (root / str(number) / name).symlink_to(target)
    done = command("-c", GUARDED, *lines, program="python", cwd=root)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    return {line: SimpleNamespace(**result | {"folder": root / result["folder"]}) for line, result in results.items()}


@pytest.mark.parametrize(("line", "message"), MISTAKES)
def test_a_mistake_exits_2_with_a_suggestion_and_changes_nothing(line, message, answers):
    answer = answers[line]
    assert (answer.code, answer.stdout) == (2, ""), answer.stderr
    assert message in answer.stderr
    assert sorted(entry.name for entry in answer.folder.iterdir()) == ["data", "done", "images"]


@pytest.mark.parametrize("line", QUESTIONS)
def test_a_question_is_answered(line, answers):
    assert answers[line].code == 0
    assert answers[line].stdout


def test_the_package_runs_as_a_program_and_exits_with_the_commands_code():
    assert command("-m", "sparkdl_sync", "trian", program="python").returncode == 2


def test_inspect(answers):
    facts = json.loads(answers["inspect data --json"].stdout)
    assert facts["splits"] == {"train": {"rows": 211}, "val": {"rows": 53}}
    assert (facts["classes"], facts["skipped"]) == (["ant", "bee", "cat"], 0)
    assert ["cat", "71", "18"] in [line.split()[:3] for line in answers["inspect data"].stdout.splitlines()]


def test_inspect_takes_a_uri(cli, dataset):
    assert json.loads(cli("inspect", f"file://{dataset}", "--json")[1])["classes"] == ["ant", "bee", "cat"]


def test_status(answers, exact_run):
    facts = json.loads(answers["status done --json"].stdout)
    assert facts == status_of(exact_run)
    assert (facts["state"], facts["step"], facts["epoch"], facts["error"]) == ("succeeded", 18, 3, None)
    assert facts["workers"][0].keys() >= {"rank", "host", "pid"}
    assert "18 of 18 (3 epochs done)" in answers["status done"].stdout


def test_a_name_cannot_drive_the_terminal():
    assert printable("café\x1b[2J\n") == "café\\x1b[2J\n"
