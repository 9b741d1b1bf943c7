"""A run knows its code, arguments and starting weights, and the same notebook is the same run."""

import argparse
import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.recipes.custom.describing import describe
from sparkdl_sync.runs.definition import changes
from tests.support import weights_of

IMPORTS = "import functools, torch\nfrom torch import nn\n"
NOTEBOOK = '''
SCALE = 2.0
CONFIG = {"width": 8, "shift": 0.5, "workers": 2}
calls = []

def activate(x, slope=1):
    return torch.relu(x) * slope

class Net(nn.Module):
    """A docstring."""

    def __init__(self):
        super().__init__()
        self.args = args
        self.hidden = nn.Linear(3, CONFIG["width"])
        self.drop = nn.Dropout(0.1)
        self.out = nn.Linear(CONFIG["width"], 2)

    def forward(self, x):
        calls.append(len(x))
        x = activate(self.hidden(x)) * SCALE + CONFIG["shift"]  # A comment.
        if self.args.mode in {"a", "b", "c"}:
            x = x.clamp(min=-1)
        return self.out(self.drop(x))

    def plot(self):
        print("loss")

model = Net()
options = {
    "loss": nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0])),
    "optimizer": lambda p: torch.optim.Adam(p, lr=0.01, betas=(0.9, 0.99)),
    "transform": functools.partial(torch.clamp, min=-2),
    "metrics": {"top": lambda outputs, labels: outputs.max()},
}
'''


def executed(*cells, workers=2):
    """Run cells as a notebook does, each compiled by itself."""
    names = {"__name__": "__main__", "args": argparse.Namespace(mode="a", workers=workers)}
    for cell in cells:
        exec(compile(cell, "<cell>", "exec"), names)
    return names


def edited(old, new):
    assert old in NOTEBOOK
    return executed(IMPORTS + NOTEBOOK.replace(old, new))


@pytest.fixture
def finished(fit):
    names = executed(IMPORTS + NOTEBOOK)
    return fit(names["model"], **names["options"])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("self.out(self.drop(x))", "self.out(self.drop(x.tanh()))", "the code of Net.forward"),
        ("torch.relu", "torch.tanh", "the code of activate in Net.forward"),
        ("slope=1", "slope=3", "the defaults of activate in Net.forward: [1] -> [3]"),
        ("SCALE = 2.0", "SCALE = 2.5", "SCALE in Net.forward: 2 -> 2.5"),
        ('"shift": 0.5', '"shift": 1', "CONFIG in Net.forward['shift']: 0.5 -> 1"),
        ("Dropout(0.1)", "Dropout(0.2)", "model.drop.p: 0.1 -> 0.2"),
        ("min=-1", "max=-1", "the code of Net.forward"),
        ("[1.0, 3.0]", "[1.0, 4.0]", "loss.weight: [1, 3] -> [1, 4]"),
        ("3.0]))", "3.0]), label_smoothing=0.1)", "loss.label_smoothing: 0 -> 0.1"),
        ("0.99", "0.999", "the code of optimizer"),
        ("min=-2", "min=-3", "transform.keywords"),
        ('{"top"', '{"new": torch.dist, "top"', "metrics: #"),
        ("outputs.max()", "outputs.min()", "the code of the metric top"),
        ("model = Net()", "model = Net()\nnn.init.zeros_(model.out.weight)", "the starting weights: out.weight"),
        ("model = Net()", "model = Net()\nmodel.hidden.requires_grad_(False)", "the frozen parameters"),
    ],
)
def test_a_change_is_named_with_the_way_to_start_anew(old, new, named, finished, fit):
    names = edited(old, new)
    with pytest.raises(sds.UsageError, match="To start anew, give a new run folder") as refusal:
        fit(names["model"], **names["options"])
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    "again",
    [
        lambda: executed(IMPORTS, NOTEBOOK),
        lambda: executed(IMPORTS + NOTEBOOK, workers=5),
        lambda: edited("\n", "\n\n"),
        lambda: edited("A ", "Another "),
        lambda: edited("(self.hidden(x))", "(\n    self.hidden(x),\n)"),
        lambda: edited('"workers": 2', '"workers": 8'),
        lambda: edited('print("loss")', 'print("accuracy")'),
        lambda: edited("calls = []", "calls = [1, 2]"),
        lambda: edited("model = Net()", "model = Net().eval()"),
    ],
    ids=["cells", "unused field", "lines", "comments", "wrapping", "unused key", "unused method", "log", "mode"],
)
def test_what_cannot_affect_the_result_is_no_change(again, finished, fit, capsys):
    names = again()
    fit(names["model"], **names["options"])
    said = capsys.readouterr().err
    assert "already finished" in said
    assert "as a new random draw would. The run keeps its own." in said


def test_another_process_and_another_file_describe_a_notebook_alike(tmp_path):
    (tmp_path / "moved.py").write_text(f"import argparse\nargs = argparse.Namespace(mode='a')\n{IMPORTS}{NOTEBOOK}")
    program = (
        "import moved; from sparkdl_sync.recipes.custom.describing import describe; "
        "print(describe(moved.model, moved.options).model_dump_json())"
    )
    variables = os.environ | {"PYTHONHASHSEED": "123"}
    there = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=variables))
    names = executed(IMPORTS, NOTEBOOK)
    here = describe(names["model"], names["options"])
    assert (there["code"], there["values"]) == (here.code, here.values)


def test_a_change_is_let_through_once_the_record_is_deleted(fit, tmp_path):
    names = executed(IMPORTS + NOTEBOOK)
    whole = fit(names["model"], "whole", **names["options"])
    fit(names["model"], max_steps=2, **names["options"])
    names = edited("calls.append(len(x))", "pass")
    with pytest.raises(sds.UsageError, match=r"delete .*identity\.json"):
        fit(names["model"], **names["options"])
    (tmp_path / "run" / "identity.json").unlink()
    assert weights_of(fit(names["model"], **names["options"])) == weights_of(whole)


SECRETS = """
import numpy as np, pathlib
TOKEN = "s3cret-token"
HELD = {
    "bytes": b"s3cret",
    "path": pathlib.Path("/home/s3cret"),
    "long": ["s3cret"] + list(range(100)),
    "array": np.array(["s3cret"]),
    "digits": list(np.unique(["4111111111111111"])),
    "items": {"s3cret": 1},
    "slice": slice("s3cret", None),
}
HANDLERS = {"s3cret-key": lambda x: x}

class Net(nn.Linear):
    def forward(self, x, key="s3cret-default"):
        assert TOKEN and len(HELD) and len(HANDLERS)
        return super().forward(x)
"""


def test_no_text_of_a_users_is_stored_and_a_change_of_it_is_still_refused(fit, tmp_path):
    fit(executed(IMPORTS, SECRETS)["Net"](3, 2))
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert b"s3cret" not in stored
    assert b"4111111111111111" not in stored
    fit(executed(IMPORTS, SECRETS)["Net"](3, 2))
    for old, named in [
        ("-token", "TOKEN in Net.forward"),
        ("1111", "the items of HELD"),
        ("x: x", "the code of HANDLERS"),
    ]:
        with pytest.raises(sds.UsageError, match=named) as refusal:
            fit(executed(IMPORTS, SECRETS.replace(old, f"{old} * 2"))["Net"](3, 2))
        assert "s3cret-token" not in str(refusal.value)


def test_an_identity_that_holds_texts_resumes_refuses_a_change_and_loses_them(fit, tmp_path):
    """These are entries as version 1 has them."""
    notebook = IMPORTS + NOTEBOOK
    fit(executed(notebook)["model"], max_steps=2)
    values = {"model.args.mode": "'a'", "SCALE in Net.forward": "2", "CONFIG in Net.forward['shift']": "0.5"}
    file = tmp_path / "run" / "identity.json"
    file.write_text(json.dumps({"format_version": 1, "values": values | {"step": "None"}}))
    for step in (3, 4):
        for change, named in [("args.mode = 'b'", "mode"), ("SCALE = 3", "SCALE"), ("CONFIG['shift'] = 1", "shift")]:
            with pytest.raises(sds.UsageError, match=named):
                fit(executed(notebook, change)["model"])
        assert fit(executed(notebook)["model"], max_steps=step).status["step"] == step
        assert "'" not in "".join(map(str, sum(json.loads(file.read_text())["values"].items(), ())))


def test_stored_weights_with_other_code_come_with_a_warning(finished, capsys):
    for names, is_changed in ((executed(IMPORTS, NOTEBOOK), False), (edited("torch.relu", "torch.tanh"), True)):
        assert sds.load(finished, model=names["Net"], transform=names["options"]["transform"]).model
        assert ("the code of activate in Net.forward has changed" in capsys.readouterr().err) == is_changed


INITIALISERS = [nn.init.normal_, nn.init.kaiming_uniform_, nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.uniform_]


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(INITIALISERS), st.integers(0, 2**32))
def test_a_new_draw_is_no_change_and_weights_that_were_trained_further_are(inputs, outputs, initialise, seed):
    torch.manual_seed(seed)
    first, second = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)
    initialise(first.weight)
    initialise(second.weight)
    before = describe(first, {})
    assert changes(before, describe(second, {})) == []
    if inputs * outputs >= 16:
        first.weight.data += 0.05 * first.weight.data.std() * torch.randn_like(first.weight)
        assert changes(before, describe(first, {})) == ["the starting weights: weight"]
