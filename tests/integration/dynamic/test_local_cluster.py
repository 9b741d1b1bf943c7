import json
import sys
from pathlib import Path

from tests.support import ROOT, run_with, train_locally, weights_of


def test_under_dynamic_allocation_a_run_borrows_gpus_survives_a_lost_executor_and_is_the_same(
    dataset, exact_settings, tmp_path
):
    settings = exact_settings | {"epochs": 12}
    script = Path(__file__).with_name("on_demand.py")
    arguments = [dataset, tmp_path, json.dumps(settings), "local-cluster"]
    seen = run_with(sys.executable, script, *arguments, PYTHONPATH=str(ROOT))
    assert len(set(seen.pop("gpus")) - {None}) == 2
    assert seen.pop("attempts") >= 2
    assert seen == {"before": 0, "ranks": ["0", "1"], "jobs": []}
    assert weights_of(tmp_path / "run") == weights_of(train_locally(dataset, tmp_path / "alone", 1, **settings))
