import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.storage import Location, locate
from tests.support import write_checkpoint


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(locate(tmp_path))
    for step in (5, 10, 15):
        write_checkpoint(checkpoints, step, b"tensors %d" % step, {"step": step}, keep=2)
    return checkpoints


def test_only_the_newest_are_kept(checkpoints, tmp_path):
    assert checkpoints.steps() == [10, 15]
    assert len(list(tmp_path.iterdir())) == 4
    assert checkpoints.newest(print).tensors[0].read() == b"tensors 15"


@pytest.mark.parametrize("extension", ["json", "safetensors"])
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(checkpoints, tmp_path, extension):
    (tmp_path / f"step-000000015.{extension}").write_bytes(b"torn")
    warnings = []
    assert checkpoints.newest(warnings.append).step == 10
    assert "step 15" in warnings[0]


def test_a_storage_error_is_not_taken_for_damage(checkpoints, monkeypatch):
    def fail(self):
        raise OSError("input/output error")

    monkeypatch.setattr(Location, "open", fail)
    with pytest.raises(OSError, match="input/output"):
        checkpoints.newest(print)


def test_a_marker_with_a_changed_value_is_damage(checkpoints, tmp_path):
    marker = tmp_path / "step-000000015.json"
    marker.write_text(marker.read_text().replace(": 15", ": 16"))
    assert checkpoints.newest(print).step == 10


def test_a_later_format_asks_for_an_upgrade(checkpoints, tmp_path):
    marker = '{"format_version": 99}'
    sealed = json.loads(marker) | {"marker_sha256": hashlib.sha256(marker.encode()).hexdigest()}
    (tmp_path / "step-000000015.json").write_text(json.dumps(sealed))
    with pytest.raises(UsageError, match="Upgrade"):
        checkpoints.newest(print)


@given(st.lists(st.none() | st.integers(0, 9), min_size=1, max_size=8), st.integers(1, 3))
def test_the_last_few_and_the_best_are_kept(tmp_path_factory, scores, keep):
    checkpoints, validated, last = Checkpoints(locate(tmp_path_factory.mktemp("kept"))), -1, []
    for step, score in enumerate(scores):
        if score is not None:
            validated, last = step, [score / 10, -1]
        best = write_checkpoint(checkpoints, step, b"", {"validated_step": validated, "score": last}, keep)
    measured = [score for score in scores if score is not None]
    assert best == (scores.index(max(measured)) if measured else None)
    assert set(checkpoints.steps()) == {*range(len(scores))[-keep:], best} - {None}
