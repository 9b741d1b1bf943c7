"""The pinned releases, and a fresh copy of what one of them stored."""

import contextlib
import functools
import importlib.util
import json
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import cloudpickle
import pytest
import safetensors.torch
import torch

import sparkdl_sync as sds

RELEASES = sorted(folder for folder in (Path(__file__).parent / "pinned").iterdir() if folder.is_dir())
assert RELEASES, "no release is pinned"


def pinned_runs(*names):
    """Give a test each release as `stored`, with each `name` of these runs that the release has."""
    pairs = [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in names
        if name in _runs_of(release)
    ]
    assert {pair.values[1] for pair in pairs} == set(names)
    return pytest.mark.parametrize(("stored", "name"), pairs, indirect=["stored"])


def forget(run, part):
    """Make a run look as if a release that did not know some part of a definition had begun it."""
    identity = json.loads((run / "identity.json").read_text())
    identity["values"].pop(part, None)
    (run / "identity.json").write_text(json.dumps(identity))
    record = json.loads((run / "run.json").read_text())
    del record["ignores"]
    (run / "run.json").write_text(json.dumps(record))


@functools.cache
def _runs_of(release):
    with tarfile.open(release / "stored.tar.xz") as archive:
        results = next(member for member in archive if member.name == "results.json")
        return list(json.load(archive.extractfile(results))["runs"])


@dataclass(frozen=True)
class Stored:
    root: Path
    results: dict  # what the release itself gave
    program: ModuleType  # the user's program that made the runs

    def run(self, name):
        return self.root / "runs" / name

    def fit_again(self, name, **changes):
        """Repeat the call that made a run."""
        first, settings = self.program.calls(self.results["weights"])[name]
        given = {"data": self.root / "dataset", "run": self.run(name), "workers": 1}
        return sds.fit(first, **given | settings | changes)

    def assert_resumes_as_the_release_did(self, name, **changes):
        recorded = self.results["runs"][name]
        run = self.fit_again(name, **changes)
        expected = safetensors.torch.load_file(self.root / "resumed" / f"{name}.safetensors")
        weights = run.model.state_dict()
        # Softmax ignores the keys' bias, so its gradient is the processor's rounding, which Adam scales up.
        for key in [key for key in expected if key.endswith("key.bias")]:
            torch.testing.assert_close(weights.pop(key), expected.pop(key), atol=1e-3, rtol=0)
        torch.testing.assert_close(weights, expected, atol=2e-5, rtol=1e-4)
        metrics = recorded["resumed"]["metrics"]
        assert {key: run.metrics[key] for key in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-5)
        assert list(run.history["step"]) == list(range(1, recorded["resumed"]["step"] + 1))
        # It carried on from the checkpoint, and did not arrive at the same weights by starting again.
        events = map(json.loads, (self.run(name) / "events.jsonl").read_text().splitlines())
        starts = [event["from_step"] for event in events if event["kind"] == "attempt"]
        assert starts[recorded["status"]["attempts"] :] == [recorded["status"]["step"]]


@contextlib.contextmanager
def unpacked(release, folder):
    """Unpack a release's files, and import its user's program under the name that the stored models know."""
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    specification = importlib.util.spec_from_file_location("users_program", folder / "users_program.py")
    program = importlib.util.module_from_spec(specification)
    sys.modules["users_program"] = program
    specification.loader.exec_module(program)
    # Workers cannot import it, so its classes travel as a notebook's do.
    cloudpickle.register_pickle_by_value(program)
    try:
        yield Stored(folder, json.loads((folder / "results.json").read_text()), program)
    finally:
        cloudpickle.unregister_pickle_by_value(program)
        del sys.modules["users_program"]
