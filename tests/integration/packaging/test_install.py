import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import BIN, ROOT, command, user_environment


def run(*line, **options):
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for words in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words, cwd=folder)
    return folder


def environment_without_us(folder):
    """A new environment that borrows the installed dependencies, to spare gigabytes, but not Horovod."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = next(folder.glob("lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "sparkdl" not in entry.name and "horovod" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return folder / "bin"


@pytest.mark.parametrize(("origin", "backend"), [("wheel", "torch"), ("git", "horovod")])
def test_an_install_outside_the_checkout_runs_the_demo(origin, backend, repository, tmp_path):
    scripts, package = environment_without_us(tmp_path / "env"), f"git+{repository.as_uri()}"
    if origin == "wheel":
        run(BIN / "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, repository)
        package = next(tmp_path.glob("*.whl"))
    run(scripts / "python", "-m", "pip", "install", "--no-index", "--no-build-isolation", package)
    if backend == "horovod":
        assert "Installed Horovod" in run(scripts / "sparkdl-sync", "install-horovod").stderr
    done = run(scripts / "sparkdl-sync", "demo", "--json", cwd=tmp_path)
    status = json.loads(done.stdout)
    assert (status["backend"], len(status["workers"])) == (backend, 2)
    assert ("Using torch.distributed" in done.stderr) == (backend == "torch")
    assert status["metrics"]["val_top1"] > 0.8
    assert (tmp_path / "sparkdl-demo/run/model/model.safetensors").exists()


def test_the_set_up_names_all_that_the_machine_lacks(tmp_path):
    for tool in ("sed", "grep"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    line = ["/bin/sh", "deploy/build-env.sh", "python3"]
    done = subprocess.run(line, cwd=ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 2
    assert all(name in done.stderr for name in ("Python 3.11", "Java 17", "C++ compiler"))


def test_a_missing_java_is_named(source, tmp_path):
    done = command("prepare", source, tmp_path / "data", env=user_environment(JAVA_HOME=os.fspath(tmp_path)))
    assert done.returncode == 2
    assert "Spark needs Java" in done.stderr
