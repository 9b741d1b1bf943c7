"""The frozen parameters of a mostly frozen model are stored once."""

import pytest
import safetensors.torch
import torch
from torch import nn

from tests.support import weights_of


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(3, 64).requires_grad_(False)
        self.same_body = self.body
        self.teacher = nn.Linear(3, 1).requires_grad_(False)
        self.student = nn.Linear(3, 1)

    def forward(self, x):
        return self.student(x) + self.same_body(x).mean(1, keepdim=True) + self.teacher(x)


def following(model, batch):
    model.teacher.weight.data.lerp_(model.student.weight.detach(), 0.1 * model.training)
    return (model(batch["x"])[:, 0] - batch["label"]).square()


@pytest.mark.parametrize(
    "options",
    [{"best": "loss"}, {"step": following, "allow": ["state", "micro_batch_loss"]}],
    ids=["best", "a teacher that moves"],
)
def test_a_resume_from_another_draw_has_the_runs_own_frozen_weights(options, fit, tmp_path):
    first = Adapted()
    whole = fit(first, "whole", **options)
    fit(first, max_steps=4, **options)
    assert weights_of(fit(Adapted(), **options)) == weights_of(whole)
    (frozen,) = (tmp_path / "run" / "checkpoints").glob("frozen-*")
    assert torch.equal(safetensors.torch.load_file(frozen)["body.weight"], first.body.weight)
    last = safetensors.torch.load_file(tmp_path / "run" / "checkpoints" / "step-000000006.safetensors")
    assert not [name for name in last if "body" in name]


def test_init_from_takes_such_a_checkpoint_whole(fit, tmp_path):
    first = Adapted()
    fit(first, "first")
    run = fit(Adapted(), init_from=tmp_path / "first" / "checkpoints" / "step-000000006.safetensors", max_steps=1)
    assert torch.equal(run.model.body.weight, first.body.weight)


def test_checkpoints_whose_frozen_weights_are_damaged_are_passed_over(fit, tmp_path, capsys):
    model = Adapted()
    fit(model, max_steps=4)
    (frozen,) = (tmp_path / "run" / "checkpoints").glob("frozen-*")
    frozen.write_bytes(frozen.read_bytes()[:-4] + bytes(4))
    assert weights_of(fit(model)) == weights_of(fit(model, "whole"))
    assert "is damaged, and is passed over" in capsys.readouterr().err
