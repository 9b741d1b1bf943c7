"""Fetches the packages of a requirements file that this environment lacks, to ship beside it."""

from __future__ import annotations

import hashlib
import json
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from sparkdl_sync.console import say, some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.resources import cache_folder


def installed(requirements: str) -> Path | None:
    """Give a folder that holds the missing packages, or None if none is missing. This environment is not changed."""
    file = Path(requirements).expanduser()
    if not file.is_file():
        raise UsageError(f"There is no requirements file {file}.")
    wanted = json.loads(_pip(file, "--dry-run", "--report", "-", "--requirement", str(file)))["install"]
    for package in wanted:
        _require_new(package, file)
    if not wanted:
        return None
    sources = sorted(map(_source_of, wanted))
    folder = cache_folder() / "requirements" / hashlib.sha256(ascii((sys.version, sources)).encode()).hexdigest()[:16]
    # The content of a local project or a branch may have changed under the same address.
    is_fixed = all("archive_info" in each["download_info"] and not each.get("is_direct") for each in wanted)
    if not (is_fixed and folder.exists()):
        say(f"Fetching {some([package['metadata']['name'] for package in wanted])}.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _pip(file, "--no-deps", "--no-compile", "--target", f"{scratch}/new", *sources)
            if folder.exists():
                folder.rename(f"{scratch}/old")
            Path(scratch, "new").rename(folder)
    return folder


def _source_of(package: dict[str, Any]) -> str:
    found = package["download_info"]
    url = found["url"]
    if vcs := found.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{url}#subdirectory={found['subdirectory']}" if "subdirectory" in found else str(url)


def _require_new(package: dict[str, Any], file: Path) -> None:
    """Two versions of a package would both be on the path, and the environment's others were built for its own."""
    name = package["metadata"]["name"]
    fetched = str(cache_folder() / "requirements")  # An earlier session of this process has put it on the path.
    for present in metadata.distributions(name=name, path=[each for each in sys.path if not each.startswith(fetched)]):
        raise UsageError(
            f"{file} needs {name} {package['metadata']['version']}, and this environment has {present.version}. "
            f"Allow that version, or install the requirements here: pip install -r {file}"
        )


def _pip(file: Path, *words: str) -> str:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *words]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        raise UsageError(f"pip cannot install {file}:\n{done.stderr.strip()[-1500:]}")
    return done.stdout
