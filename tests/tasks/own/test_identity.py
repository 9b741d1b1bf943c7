"""A run knows what its parts compute and its starting weights, and the same notebook is the same run."""

import itertools
import json
import linecache
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.recipes.custom.identity.starting_point import definition_of
from sparkdl_sync.runs.definition import changes
from sparkdl_sync.tasks.spec import OwnParts
from tests.support import ROOT, weights_of

NOTEBOOK = '''
import argparse, functools, pandas, torch
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.functional import softplus as bend

args = argparse.Namespace(mode="a", cap=1000, workers=2)
SCALE = 2.0
CONFIG = {"width": 8, "shift": 0.5, "workers": 2}
PRICES = pandas.DataFrame({"factor": [1.0, 2.0, 3.0]}).set_index(pandas.Index(list("xyz")))
scaler = StandardScaler().fit([[0, 0, 0], [2, 2, 2]])
calls = []

def activate(x, slope=1):
    return torch.relu(x) * slope

def rescued(x):
    return x.nan_to_num(0)

def scaled(x):
    return torch.tensor(scaler.transform(x.numpy()) * PRICES.loc["y", "factor"]).float()

class Net(nn.Module):
    """A docstring."""

    def __init__(self, **options):
        super().__init__()
        self.args = args
        self.options = options
        self.hidden = nn.Linear(3, CONFIG["width"])
        self.drop = nn.Dropout(0.1)
        self.out = nn.Linear(CONFIG["width"], 2)
        self.register_buffer("centre", torch.tensor([0.1234, 0.5678, 0.4321]))
        self.heat = nn.Parameter(torch.tensor(0.07))

    def forward(self, x):
        calls.append(len(x))
        inner = activate(self.hidden(x - self.centre)) * SCALE + CONFIG["shift"]  # A comment.
        if self.args.mode in {"a", "b"}:
            inner = bend(inner, **self.options)
        if inner.max() > self.args.cap:
            inner = rescued(inner) / 10
        return self.out(self.drop(inner)) * self.heat

    def plot(self):
        print("loss")

model = Net(beta=1)
options = {
    "loss": nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0])),
    "optimizer": lambda p: torch.optim.Adam(p, lr=0.01, betas=(0.9, 0.99)),
    "transform": scaled,
    "metrics": {"top": lambda outputs, labels: outputs.max()},
}
'''
_cells = itertools.count()


def executed(cell, *, has_source=True):
    """Run a cell as a notebook does, which keeps its source."""
    name = f"<cell {next(_cells)}>"
    if has_source:
        linecache.cache[name] = (len(cell), None, cell.splitlines(keepends=True), name)
    names = {"__name__": "__main__"}
    exec(compile(cell, name, "exec"), names)
    return names


def edited(old, new, **options):
    assert old in NOTEBOOK
    return executed(NOTEBOOK.replace(old, new), **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return tmp_path_factory.mktemp("identity") / "run"


@pytest.fixture
def again(fit, finished):
    """Call `fit` on a finished run of the notebook, which the first test to need it trains."""

    def again(names):
        return fit(names["model"], finished, **names["options"])

    if not finished.exists():
        again(executed(NOTEBOOK))
    return again


# The rows show these, so they are noticed without the source too.
SEEN = [
    ("torch.relu", "torch.tanh", "the outputs"),
    ("slope=1", "slope=1.1", "the outputs"),
    ("SCALE = 2.0", "SCALE = 2.01", "the outputs"),
    ('"shift": 0.5', '"shift": 1', "the outputs"),
    ('mode="a"', 'mode="c"', "the outputs"),
    ("beta=1", "beta=2", "the outputs"),
    ("[2, 2, 2]", "[2, 2, 2.1]", "the training inputs"),
    ("1.0, 2.0, 3.0", "1.0, 2.5, 3.0", "the validation inputs"),
    ("self.drop(inner)", "self.drop(inner.detach())", "the gradient"),
    ("Dropout(0.1)", "Dropout(0.11)", "model.drop.p: 0.1 -> 0.11"),
    ("[1.0, 3.0]", "[1.0, 4.0]", "loss.weight: [1, 3] -> [1, 4]"),
    ("3.0]))", "3.0]), label_smoothing=0.1)", "the loss,"),
    ("nn.CrossEntropyLoss", "nn.MultiMarginLoss", "the loss,"),
    ("0.99", "0.999", "the optimizer's betas: [[0.9, 0.99]] -> [[0.9, 0.999]]"),
    ("optim.Adam", "optim.Adamax", "the optimizer's updates"),
    ("outputs.max()", "outputs.min()", "the metric top"),
    ("0.1234", "0.2234", "the starting weights: centre"),
    ("0.07", "0.1", "the starting weights: heat"),
    ("(beta=1)", "(beta=1)\nnn.init.zeros_(model.out.weight)", "the starting weights: out.weight"),
    ("(beta=1)", "(beta=1)\nmodel.hidden.requires_grad_(False)", "the frozen parameters"),
]
MISSED_BY_THE_ROWS = [
    ("/ 10", "/ 20", "the code of Net.forward"),
    ("nan_to_num(0)", "nan_to_num(1)", "the code of rescued"),
    ("cap=1000", "cap=2000", "self.args.cap in Net.forward: 1000 -> 2000"),
]


@pytest.mark.parametrize(("old", "new", "named"), SEEN + MISSED_BY_THE_ROWS)
def test_a_change_is_named_with_the_way_to_start_anew(old, new, named, again):
    with pytest.raises(sds.UsageError, match="To start anew, give a new run folder") as refusal:
        again(edited(old, new, has_source=(old, new, named) not in SEEN))
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("inner", "features"),
        ("SCALE", "FACTOR"),
        ("activate", "rectify"),
        ("Net", "Classifier"),
        ("self.options", "self.extras"),
        ("A comment.", "Another."),
        ("A docstring.", "Another."),
        ("\n", "\n\n"),
        ("(x, slope=1):", "(\n    x: torch.Tensor,\n    slope=1,\n):\n    print(x.shape)"),
        ("workers=2", "workers=5"),
        ('"workers": 2', '"workers": 8'),
        ('print("loss")', "return 1"),
        ("calls = []", "calls = [1, 2]"),
        ("(beta=1)", "(beta=1).eval()"),
        ("nn.CrossEntropyLoss(", "functools.partial(nn.functional.cross_entropy, "),
    ],
)
def test_what_cannot_affect_the_result_is_no_change(old, new, again, capsys):
    torch.manual_seed(1)
    again(edited(old, new))
    said = capsys.readouterr().err
    assert "already finished" in said
    assert "as a new random draw would. The run keeps its own." in said


def test_a_notebook_that_became_a_file_resumes_in_another_process_with_other_kernels(fit, table, tmp_path):
    names = executed(NOTEBOOK)
    fit(names["model"], max_steps=2, **names["options"])
    (tmp_path / "moved.py").write_text(NOTEBOOK)
    program = (
        "import moved; from tests import inline, tables; "
        f"tables.fit_locally(moved.model, {str(table)!r}, 'run', moved.options, gangs=inline.in_this_process, "
        "exact=True, epochs=2, batch_size=16, micro_batch=4)"
    )
    variables = {"PYTHONHASHSEED": "123", "PYTHONPATH": str(ROOT), "ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | variables, check=True)
    assert sds.load(tmp_path / "run").status["step"] == 6


def test_a_change_is_let_through_once_the_record_is_deleted(fit, tmp_path):
    names = executed(NOTEBOOK)
    fit(names["model"], max_steps=2, **names["options"])
    whole = fit(names["model"], "whole", **names["options"])
    names = edited("calls.append(len(x))", "pass")
    with pytest.raises(sds.UsageError, match=r"delete .*identity\.json"):
        fit(names["model"], **names["options"])
    (tmp_path / "run" / "identity.json").unlink()
    assert weights_of(fit(names["model"], **names["options"])) == weights_of(whole)


SECRETS = """
import numpy as np, pathlib
from torch import nn
TOKEN = "s3cret-token"
HELD = {"bytes": b"s3cret", "path": pathlib.Path("/home/s3cret"), "digits": np.unique(["4111111111111111"])}
FACTORS = {"s3cret-key": 2}

class Net(nn.Linear):
    def forward(self, x, key="s3cret-default"):
        assert TOKEN and len(HELD) and HELD["digits"]
        return super().forward(x) * FACTORS["s3cret-key"]
"""


def test_no_text_of_a_users_is_stored_and_a_new_token_is_no_change(fit, tmp_path, capsys):
    fit(executed(SECRETS)["Net"](3, 2))
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert b"s3cret" not in stored
    assert b"4111111111111111" not in stored
    fit(executed(SECRETS.replace("-token", "-renewed"))["Net"](3, 2))
    assert "already finished" in capsys.readouterr().err


def test_an_identity_of_version_1_resumes_refuses_other_numbers_and_loses_its_texts(fit, tmp_path):
    fit(executed(NOTEBOOK)["model"], max_steps=2)
    values = {"model.args.mode": "'a'", "SCALE in Net.forward": "2", "model.drop.p": "0.1", "step": "None"}
    file = tmp_path / "run" / "identity.json"
    file.write_text(json.dumps({"format_version": 1, "code": {"Net.forward": "0123"}, "values": values}))
    for step in (3, 4):
        for old, new, named in [("SCALE = 2.0", "SCALE = 3", "SCALE"), ("Dropout(0.1)", "Dropout(0.2)", "drop.p")]:
            with pytest.raises(sds.UsageError, match=named):
                fit(edited(old, new)["model"])
        assert fit(executed(NOTEBOOK)["model"], max_steps=step).status["step"] == step
        assert "'a'" not in file.read_text()
    with pytest.raises(sds.UsageError, match="the outputs"):
        fit(edited("torch.relu", "torch.tanh")["model"])


def test_stored_weights_are_refused_with_code_that_gives_other_outputs(again, finished):
    def loaded(names):
        return sds.load(finished, model=names["model"], transform=names["options"]["transform"]).model

    assert loaded(edited("inner", "features")).heat != 0.07
    for old, new in [("torch.relu", "torch.tanh"), ("[2, 2, 2]", "[2, 2, 5]")]:
        with pytest.raises(sds.UsageError, match="gives other outputs than when it was trained"):
            loaded(edited(old, new))


def describe(model):
    return definition_of(OwnParts(model))


INITIALISERS = [nn.init.normal_, nn.init.kaiming_uniform_, nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.uniform_]


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(INITIALISERS), st.integers(0, 2**32))
def test_a_new_draw_is_no_change_and_weights_that_were_trained_further_are(inputs, outputs, initialise, seed):
    torch.manual_seed(seed)
    first, second = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)
    initialise(first.weight)
    initialise(second.weight)
    before = describe(first)
    assert changes(before, describe(second)) == []
    if inputs * outputs >= 16:
        first.weight.data += 0.05 * first.weight.data.std() * torch.randn_like(first.weight)
        assert changes(before, describe(first)) == ["the starting weights: weight"]
