import pytest
import torch
from torch import nn

import sparkdl_sync as sds
from tests.support import plain_processes
from tests.tables import write_named_table

TARGETS = torch.linspace(-1, 1, 48)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(48, 1, sparse=True)
        nn.init.zeros_(self.rows.weight)

    def forward(self, item):
        return self.rows(item)


@pytest.mark.parametrize("is_one_host", [True, False], ids=["one host", "a host each"])
def test_updates_that_never_meet_all_arrive_and_survive_a_resume(is_one_host, fit, tmp_path, capsys):
    """Each row has a weight of its own. A step on it halves its error, whichever worker takes it and when."""
    data = write_named_table(tmp_path / "data", item=torch.arange(48), label=TARGETS)
    options = {"data": data, "updates": "hogwild", "exact": False, "workers": 2, "gangs": plain_processes}
    options |= {"optimizer": lambda p: torch.optim.SGD(p, lr=4), "lr.decay_fractions": (), "best": "loss"}
    options["exchange.shared_memory"] = is_one_host
    fit(Table(), epochs=1, **options)
    run = fit(Table(), epochs=3, **options)
    torch.testing.assert_close(run.model.rows.weight[:, 0], TARGETS * 7 / 8)
    expected = {"train_loss": TARGETS.square().mean().item() / 16, "val_loss": TARGETS.square().mean().item() / 64}
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "depends on the number of workers and on their timing" in capsys.readouterr().err


@pytest.mark.parametrize("setting", [{"exact": True}, {"device": "cuda", "exact": False}])
def test_hogwild_refuses_what_it_cannot_keep(setting, fit):
    with pytest.raises(sds.UsageError, match="updates=hogwild"):
        fit(nn.Linear(3, 1), updates="hogwild", **setting)
