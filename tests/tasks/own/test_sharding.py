"""A user's own model ends the same, sharded or not, and its stored files are plain safetensors."""

import contextlib
import itertools
import json
import os
import signal
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparkdl_sync as sds
from sparkdl_sync.engine import tensor_files
from sparkdl_sync.errors import RunStoppedError, UsageError
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.schedule.noise import NoiseScale
from sparkdl_sync.storage import locate
from tests.forking import ForkedLauncher
from tests.support import plain_processes, weights_of
from tests.tables import write_frame

EVERYTHING = {"ema": 0.9, "clip_norm": 0.3, "optimizer": "muon", "best": "loss", "lr": 0.02}


class Awkward(nn.Module):
    """It has tied, frozen and unused layers, and reads weights outside of their layers."""

    def __init__(self, width=8):
        super().__init__()
        self.first = nn.Linear(3, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.unused = nn.Linear(width, width)
        self.attention = nn.TransformerEncoderLayer(width, 2, 16, batch_first=True)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.convolution = nn.Conv2d(width, width, 1).to(memory_format=torch.channels_last)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)) for _ in range(3))
        self.blocks[2][0].weight = self.blocks[0][0].weight
        self.last = nn.Linear(3, 2)
        self.listed = [self.first.weight]

    def forward(self, x):
        hidden = self.frozen(self.first(x))
        hidden = self.recurrent(self.attention(hidden[:, None]))[0][:, 0]
        hidden = self.convolution(hidden[:, :, None, None]).flatten(1)
        for block in self.blocks:
            hidden = hidden + checkpoint(block, hidden.tanh(), use_reentrant=False)
        return self.last(hidden @ self.listed[0])


class MostlyFrozen(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 2))
        for layer in list(self)[:4]:
            layer.requires_grad_(False)


@pytest.fixture
def on(fit):
    return lambda workers, *given, **options: fit(*given, workers=workers, gangs=plain_processes, **options)


def assert_alike(run, other):
    assert weights_of(run) == weights_of(other)
    assert run.metrics == other.metrics
    assert run.history.equals(other.history)


def test_any_workers_and_any_level_may_carry_a_run_on(fit, on):
    """The last step of an epoch has three micro-batches, so some workers have none."""
    options = EVERYTHING | {"batch_size": 20, "epochs": 4, "noise_every": 2, "allow": "row_mixing"}
    whole = fit(Awkward, "whole", **options)
    legs = [(2, "all", 2), (5, "optimizer", 4), (1, "none", 5), (3, "all", 8), (1, "all", 10), (5, "all", None)]
    for workers, shard, steps in legs:
        run = on(workers, Awkward, shard=shard, max_steps=steps, **options)
    assert weights_of(run) == weights_of(whole)
    assert run.metrics == whole.metrics
    assert run.history["train_loss"].equals(whole.history["train_loss"])
    ours, theirs = (RunFolder(locate(each)).checkpoints.newest(print).values["noise"] for each in (run, whole))
    assert ours == theirs != vars(NoiseScale())


@pytest.mark.parametrize("shard", ["optimizer", "all"])
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": lambda p: torch.optim.Adagrad(set(p), 0.1, initial_accumulator_value=0.1)},
        {"optimizer": "lamb", "precision": "bfloat16"},
    ],
    ids=["state that is made at once", "bfloat16"],
)
def test_other_optimizers_and_precisions(fit, on, shard, options):
    on(3, Awkward, shard=shard, max_steps=3, **options)
    assert_alike(on(2, Awkward, shard=shard, **options), fit(Awkward, "whole", **options))


class Resizing(ForkedLauncher):
    """Each gang after a loss has another size."""

    def __init__(self, *sizes):
        self._sizes = iter(sizes)
        self.regroup()

    def regroup(self):
        super().__init__(next(self._sizes), "cpu")


class Dying(Awkward):
    """It kills its worker in the backward pass, once for each file in a folder."""

    def forward(self, x):
        outputs = super().forward(x)
        if outputs.requires_grad and (folder := os.environ.get("KILLS")) and "RANK" in os.environ:
            outputs.register_hook(lambda _: die_at(Path(folder), next(PASSES)))
        return outputs


PASSES = itertools.count()


def die_at(folder, passes):
    if passes == 2 and os.environ["RANK"] == "1" and (left := list(folder.iterdir())):
        left[0].unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def test_kills_that_change_the_number_of_workers_change_nothing(fit, tmp_path, monkeypatch):
    options = EVERYTHING | {"batch_size": 20, "epochs": 4, "checkpoint.every_steps": 1}
    whole = fit(Dying, "whole", **options)
    for name in "abc":
        (locate(tmp_path) / "kills" / name).write(b"")
    monkeypatch.setenv("KILLS", str(tmp_path / "kills"))
    run = fit(Dying, shard="all", gangs=lambda _: contextlib.nullcontext(Resizing(5, 3, 2, 1)), workers=5, **options)
    assert run.status["attempts"] == 4
    assert_alike(run, whole)


def test_a_sharded_run_stops_at_a_checkpoint_and_goes_on(fit, on, tmp_path):
    with pytest.raises(RunStoppedError, match="with a checkpoint of step"):
        on(2, Awkward, shard="all", epochs=10_000, budget={"time": 2})
    steps = on(
        3, Awkward, shard="optimizer", epochs=10_000, max_steps=sds.load(tmp_path / "run").status["step"] + 1
    ).status["step"]
    assert weights_of(tmp_path / "run") == weights_of(fit(Awkward, "whole", epochs=10_000, max_steps=steps))


def steep(outputs, labels):
    """Its first gradients overflow, until the scale has been halved a few times."""
    return 30 * nn.functional.cross_entropy(outputs, labels)


@pytest.mark.parametrize("shard", ["optimizer", "all"])
def test_every_worker_skips_the_step_in_which_float16_overflows(fit, on, shard):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2))
    options = {"precision": "float16", "exact": False, "optimizer": "adamw", "loss": steep, "lr": 0.01}
    whole = on(2, model, "whole", max_steps=6, **options)
    sharded = on(2, model, shard=shard, max_steps=6, **options)
    torch.testing.assert_close(sharded.model.state_dict(), whole.model.state_dict(), atol=1e-4, rtol=0)
    ours, theirs = (
        RunFolder(locate(each)).checkpoints.newest(print).values["parts"]["scaler"] for each in (sharded, whole)
    )
    assert ours == theirs
    assert 2**10 < dict(ours["dict"])["scale"] < 2**16


def test_the_parts_of_a_checkpoint_hold_whole_named_tensors_once_each(fit, on, tmp_path):
    fit(Awkward, "whole", **EVERYTHING)
    on(3, Awkward, shard="all", **EVERYTHING)
    expected = safetensors.torch.load_file(tmp_path / "whole/checkpoints/step-000000006.safetensors")
    parts = [safetensors.torch.load_file(file) for file in tmp_path.glob("run/checkpoints/step-*6*.safetensors")]
    assert len(parts) == 3
    assert sorted(name for part in parts for name in part) == sorted(expected)
    torch.testing.assert_close(parts[0] | parts[1] | parts[2], expected, rtol=0, atol=0)


def test_a_checkpoint_that_lacks_a_part_is_passed_over(fit, on, tmp_path, capsys):
    on(2, Awkward, shard="all", epochs=2, max_steps=5)
    (tmp_path / "run/checkpoints/step-000000005.part-1.safetensors").unlink()
    assert weights_of(fit(Awkward)) == weights_of(fit(Awkward, "whole"))
    assert "step 5 in" in capsys.readouterr().err


@pytest.mark.parametrize("shard", ["none", "all"])
def test_a_large_state_is_resumed_one_tensor_at_a_time(fit, on, monkeypatch, capsys, shard):
    on(2, Awkward, shard="all", ema=0.9, max_steps=5)
    whole = fit(Awkward, "whole", ema=0.9)
    monkeypatch.setattr(tensor_files, "SMALL_BYTES", 0)
    assert weights_of(fit(Awkward, shard=shard, ema=0.9)) == weights_of(whole)
    assert "checkpoint of step 5" in capsys.readouterr().err


def test_frozen_weights_are_stored_once_by_their_owners_and_init_from_finds_all_parts(fit, on, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "SMALL_BYTES", 0)  # In this process, tensors are then read one by one.
    first = MostlyFrozen()
    on(3, first, shard="all", max_steps=3, best="loss")
    folder = tmp_path / "run/checkpoints"
    assert len(json.loads((folder / "step-000000003.json").read_text())["frozen"]) == 3
    started = fit(MostlyFrozen(), "next", init_from=folder / "step-000000003.safetensors", max_steps=1, shard="all")
    assert torch.equal(started.model[3].weight, first[3].weight)
    assert weights_of(fit(MostlyFrozen(), best="loss")) == weights_of(fit(first, "whole", best="loss"))


def test_a_run_that_starts_from_another_and_at_the_classes_shares(fit, on, tmp_path):
    options = {"init_from": fit(Awkward, "first").path, "balance": True, "seed": 1}
    assert_alike(on(2, Awkward, shard="all", **options), fit(Awkward, "whole", **options))


def test_renamed_classes_need_the_whole_model_for_the_first_step(fit, tmp_path):
    def named(*names):
        frame = pd.DataFrame({"x": torch.randn(16, 3).tolist(), "y": 8 * names})
        return write_frame(tmp_path / names[1], frame, features=["x"], label="y")

    options = {"init_from": fit(Awkward, "first", named("a", "b")).path, "data": named("a", "c")}
    with pytest.raises(UsageError, match="take the first step with shard=optimizer and max_steps=1"):
        fit(Awkward, shard="all", **options)
    fit(Awkward, shard="optimizer", max_steps=1, **options)
    assert weights_of(fit(Awkward, shard="all", **options)) == weights_of(fit(Awkward, "whole", **options))


def wide():
    """Its weights take 2 MB, and its exact state 12."""
    return nn.Sequential(nn.Linear(3, 128), *(nn.Linear(128, 128) for _ in range(32)), nn.Linear(128, 2))


@pytest.mark.parametrize(("memory", "level"), [(18, None), (14, "optimizer"), (9, "all")])
def test_auto_takes_the_least_that_fits_and_says_so(on, tmp_path, capsys, memory, level):
    on(4, wide, device_memory_mb=memory, max_steps=1)
    said = capsys.readouterr().err
    assert f"Using shard={level}, to divide" in said if level else "shard" not in said.replace(str(tmp_path), "")
    assert len(list(tmp_path.glob("run/checkpoints/*.safetensors"))) == (4 if level else 1)


def test_a_model_that_cannot_fit_is_refused_before_any_launch_with_the_workers_that_it_needs(fit, on):
    with pytest.raises(UsageError, match=r"does not fit\. On 1 worker .* It needs 4 workers of that size"):
        fit(wide, device_memory_mb=8, gangs=None)
    assert on(4, wide, device_memory_mb=8, max_steps=1).status["state"] == "succeeded"


class Normalised(torch.optim.SGD):
    def step(self):
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        torch._foreach_div_(gradients, torch.nn.utils.get_total_norm(gradients))
        super().step()


class Signed(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.sign_()
        super().step()


class Assigning(torch.optim.Optimizer):
    """It pulls each tensor towards its start, and gives it new memory in the usual layout."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["start"] = parameter.detach().clone()

    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                change = each.grad + each.data - self.state[each]["start"]
                each.data = (each.data - self.param_groups[0]["lr"] * change).contiguous()


class Transposed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2))
        self[1].weight.data = self[1].weight.data.T


@pytest.mark.parametrize("shard", ["optimizer", "all"])
def test_an_optimizer_may_assign_new_tensors(fit, on, shard):
    options = {"optimizer": lambda p: Assigning(p, 0.1), "ema": 0.5, "best": "loss"}
    sharded, whole = on(2, Transposed, shard=shard, **options), fit(Transposed, "whole", **options)
    torch.testing.assert_close(sharded.model.state_dict(), whole.model.state_dict())


def test_an_optimizer_of_ones_own_that_treats_tensors_apart_is_sharded(fit, on):
    options = {"optimizer": lambda p: Signed(p, 0.01, momentum=0.9)}
    assert_alike(on(2, Awkward, shard="all", **options), fit(Awkward, "whole", **options))


class Reading(nn.Sequential):
    def __init__(self):
        norms = nn.utils.parametrizations
        super().__init__(norms.weight_norm(nn.Linear(3, 4)), norms.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 2))

    def forward(self, x):
        weight = self[2].weight
        return super().forward(x) * (1 + sum(weight[0].tolist()) * float(weight.detach().numpy().max()))


def test_muon_takes_computed_weights_and_a_pass_may_read_weights_as_numbers(fit, on):
    assert_alike(on(2, Reading, shard="all", optimizer="muon"), fit(Reading, "whole", optimizer="muon"))


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 2, sparse=True)

    def forward(self, x):
        return self.table((x[:, 0] > 0).long())


class PartlySparse(Sparse):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2))

    def forward(self, x):
        return self.layers(super().forward(x))


def test_a_small_sparse_table_stays_whole_beside_sharded_layers(fit, on):
    assert_alike(on(2, PartlySparse, shard="all", clip_norm=0.1), fit(PartlySparse, "whole", clip_norm=0.1))


class Twice(MostlyFrozen):
    def forward(self, x):
        hidden = self[0](x).requires_grad_()
        return sum(checkpoint(self[4], hidden * scale, use_reentrant=True) for scale in (1, 2))


def assigning(model, batch):
    model[0].weight.data = model[0].weight.data * 0.99
    return model(batch["x"]).square().sum(1)


def following(model, batch):
    model[0].weight.data.mul_(0.99)
    return model(batch["x"]).square().sum(1)


@pytest.mark.parametrize(
    ("model", "options", "named"),
    [
        (Awkward, {"compression": "powersgd"}, "compression=powersgd"),
        (Awkward, {"local_steps": 2, "exact": False}, "local_steps"),
        (Awkward, {"compile": True}, "compile=true"),
        (Awkward, {"optimizer": lambda p: Normalised(p, 0.1)}, "the optimizer Normalised"),
        (Sparse, {}, "sparse=True"),
        (MostlyFrozen, {"step": assigning, "allow": ["state", "micro_batch_loss"]}, "writes to 0.weight"),
        (Twice, {"batch_size": "auto"}, "that of 4.weight comes in parts"),
        (MostlyFrozen, {"step": following, "allow": ["state", "micro_batch_loss"]}, "writes to 0.weight"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(fit, model, options, named):
    with pytest.raises(UsageError, match=named):
        fit(model, shard="all", **options)
