"""Pins a release: `make release-fixtures COMMIT=...` exports that commit, and runs record.py with its code."""

import getpass
import io
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Runs record absolute paths, so they are made under a name that says nothing about the machine.
WORK = Path("/tmp/sparkdl-sync-release")
TEXT_SUFFIXES = (".json", ".jsonl", ".html")


def git(*words):
    done = subprocess.run(["git", *words], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise SystemExit(f"git {' '.join(words)} failed. Give a release's commit or tag, as COMMIT=v1.0.")
    return done.stdout


def record(commit):
    release = WORK / "release"
    with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
        archive.extractall(release, filter="data")
    variables = {
        "PYTHONPATH": os.pathsep.join([str(release), str(HERE)]),
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    subprocess.run([sys.executable, HERE / "record.py", release], cwd=WORK, env=os.environ | variables, check=True)


def without_this_machine(file):
    """A file's content with the host renamed. A file that holds one of this machine's paths is refused."""
    content = file.read_bytes()
    if file.suffix in TEXT_SUFFIXES:
        content = re.sub(rb"\b%s\b" % re.escape(socket.gethostname().encode()), b"localhost", content)
    for path in (ROOT, sys.prefix, sys.base_prefix, f"/{getpass.getuser()}/"):
        if os.fsencode(path) in content:
            raise SystemExit(f"{file} holds the path {path}, so it cannot be committed.")
    return content


def pack(folder, target):
    """One archive keeps hidden files whole, and stores the many copies of the same weights once."""
    with tarfile.open(target, "w:xz") as archive:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            content = without_this_machine(file)
            member = tarfile.TarInfo(str(file.relative_to(folder)))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def main(revision):
    commit = git("rev-parse", "--verify", f"{revision}^{{commit}}").decode()[:7]
    target = HERE / "pinned" / commit
    for folder in (target, WORK):
        if folder.exists():
            raise SystemExit(f"{folder} exists. Delete it if you mean to make it again.")
    WORK.mkdir()
    try:
        record(commit)
        pack(WORK / "stored", WORK / "stored.tar.xz")
        target.mkdir(parents=True)
        for name in ("stored.tar.xz", "interface.json"):
            shutil.copy(WORK / name, target)
    finally:
        shutil.rmtree(WORK)
    print(f"Wrote {target.relative_to(ROOT)}. Commit it.")


if __name__ == "__main__":
    main(sys.argv[1])
