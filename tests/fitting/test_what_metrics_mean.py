"""The positive class, the direction of a metric, collapses, and which model the metrics describe."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score, precision_score, recall_score, roc_auc_score
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.schema import Schema, names_of_label
from sparkdl_sync.config.resolve import parse_pairs, resolve
from sparkdl_sync.report import sweep
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.positive import positive_class
from sparkdl_sync.tasks.spec import TaskSpec

pytestmark = pytest.mark.usefixtures("without_spark")
X, NOISE = np.random.default_rng(0).normal(size=(2, 256))
IS_RARE = X + 0.5 * NOISE > 1.2


@pytest.fixture
def fit(tmp_path):
    """Train a linear model on one number, and validate it on the same rows."""

    def fit(labels, outputs=2, run="run", **options):
        rows = pd.DataFrame({"x": X, "label": list(labels)})
        options = {"epochs": 3, "batch_size": 64, "micro_batch": 64, "lr.decay_fractions": ()} | options
        options |= {} if "optimizer" in options else {"lr": 0.1}
        return sds.fit(
            lambda: nn.Linear(1, outputs), data=rows, val_data=rows, features=["x"], run=tmp_path / run, **options
        )

    return fit


def as_begun_by_the_last_release(run):
    file = Path(run) / "run.json"
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "ignores"}))


def positive_of(rows, match="loose", **settings):
    label = ClassColumn(**names_of_label("y"), classes=tuple(rows), match=match)
    spec = TaskSpec.for_schema(Schema.of_images([]).changed(label=label))
    return positive_class(resolve("tabular", settings), TaskSpec(spec.schema, spec.outputs, list(rows.values())))


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        ({"fraud": 4, "legit": 96}, {}, "fraud"),
        ({"no": 4, "yes": 96}, {}, "no"),
        ({"no": 50, "yes": 50}, {}, "yes"),
        ({"False": 4, "True": 96}, {}, "True"),
        ({"0": 4, "1": 96}, {}, "1"),
        ({"1.0": 96, "0.0": 4}, {}, "1.0"),
        ({"-1": 4, "1": 96}, {"best": "f1"}, "1"),
        ({"1": 96, "2": 4}, {}, "1"),
        ({"2": 96, "4": 4}, {}, "4"),
        ({"a": 1, "b": 2, "c": 3}, {}, None),
        ({"fraud": 4, "legit": 96}, {"positive": " LEGIT"}, "legit"),
        ({"false": 4, "true": 96}, {"positive": False}, "false"),
        ({"0": 4, "1": 96}, {"positive": 0}, "0"),
        ({"1": 96, "2": 4}, {"positive": 2.0, "best": "f1"}, "2"),
    ],
)
def test_the_positive_class_is_the_given_one_or_true_or_one_or_the_rarer(rows, settings, expected):
    assert positive_of(rows, **settings) == expected


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ({"fraud": 4, "legit": 96}, {"positive": "frod"}, "names no class. Give one of fraud, legit"),
        ({"aB": 4, "Ab": 96}, {"positive": "ab", "match": "exact"}, "names no class"),
        ({"a": 1, "b": 2, "c": 3}, {"positive": "a"}, "this run has 3 classes"),
        ({"1": 96, "2": 4}, {"require.recall": 0.9}, "Set positive=2 or positive=1"),
    ],
)
def test_a_positive_class_that_is_unclear_is_refused(rows, settings, message):
    with pytest.raises(sds.UsageError, match=message):
        positive_of(rows, **settings)


@pytest.mark.parametrize(
    ("rare", "common", "outputs", "settings"), [("fraud", "legit", 1, {}), (0, 1, 2, {"positive": 0}), (1, 2, 3, {})]
)
def test_the_metrics_are_those_of_the_positive_class(fit, capsys, rare, common, outputs, settings):
    run = fit(np.where(IS_RARE, rare, common), outputs, metrics=["recall", "precision", "f1", "auc"], **settings)
    scored = run.transform(pd.DataFrame({"x": X}))
    for name, score in {"recall": recall_score, "precision": precision_score, "f1": f1_score}.items():
        assert run.metrics[f"val_{name}"] == pytest.approx(score(IS_RARE, scored.prediction == rare, zero_division=0))
    of_rare = np.stack(scored.probability)[:, run.classes.index(str(rare))]
    assert run.metrics["val_auc"] == pytest.approx(roc_auc_score(IS_RARE, of_rare))
    assert run.classes == ([common, rare] if outputs == 1 else sorted(run.classes))
    card = json.loads((Path(run) / "model" / "model.json").read_text())
    assert run.status["positive"] == card["outputs"]["positive"] == str(rare)
    assert f"are about, is {rare}." in capsys.readouterr().err
    assert f"The positive class is {rare}." in (Path(run) / "report.html").read_text()


def test_evaluate_keeps_the_positive_class_where_it_is_the_commoner(fit):
    run = fit(np.where(IS_RARE, "fraud", "legit"), metrics=["recall"])
    other = pd.DataFrame({"x": X, "label": np.where(X > -1, "fraud", "legit")})
    expected = recall_score(other.label, run.transform(other).prediction, pos_label="fraud")
    assert run.evaluate(other)["val_recall"] == pytest.approx(expected)


def miss(outputs, labels):
    return (outputs.flatten() - labels.flatten()).abs().mean()


@pytest.mark.parametrize("name", ["smape", "error_free_share", "top1"])
def test_an_unknown_direction_is_refused_with_lines_that_work(fit, tmp_path, name):
    options = {"outputs": 1, "metrics": {name: miss}}
    with pytest.raises(sds.UsageError, match=f'best="min:val_{name}" if lower is better, or best="max:val_{name}"'):
        fit(3 * X, best=name, **options)
    with pytest.raises(sds.UsageError, match=f'"val_{name}": "<=0.5"'):
        fit(3 * X, require={name: 0.5}, **options)
    assert not (tmp_path / "run" / "status.json").exists()
    for end in ("min", "max"):
        run = fit(3 * X, run=end, best=f"{end}:{name}", **options)
        assert run.metrics[f"val_{name}"] == run.history[f"val_{name}"].agg(end)


def test_a_bound_has_its_own_side_or_that_of_best(fit):
    options = {"outputs": 1, "metrics": [miss]}
    with pytest.raises(sds.RequirementError, match=r"require\.val_miss>=99"):
        fit(3 * X, require={"miss": ">=99"}, **options)
    fit(3 * X, require={"miss": "<=99"}, **options)
    with pytest.raises(sds.UsageError, match="not known which way"):
        fit(3 * X, require={"miss": 99}, **options)
    fit(3 * X, run="best", best="min:miss", require={"miss": 99}, **options)
    assert resolve("custom", parse_pairs(["require.miss<=99"])) == resolve("custom", {"require": {"val_miss": "<= 99"}})


def test_a_run_of_the_last_release_keeps_its_direction_and_its_second_class(fit):
    labels = np.where(IS_RARE, "fraud", "legit")
    options = {"metrics": {"spread": lambda outputs, _: outputs.std()}}
    run = fit(labels, epochs=1, best="max:spread", **options)
    as_begun_by_the_last_release(run)
    settings = Path(run) / "config.yaml"
    settings.write_text(settings.read_text().replace("max:", ""))
    run = fit(labels, best="spread", require={"spread": 0}, **options)
    assert run.metrics["val_spread"] == run.history.val_spread.max()
    assert run.status["positive"] == "legit"
    assert fit(labels, best="spread", require={"spread": 0}, **options).status["attempts"] == 2


def test_a_loaded_model_keeps_its_metrics_when_its_run_is_trained_further(fit):
    first = fit(3 * X, 1, epochs=1)
    predictions = first.transform(pd.DataFrame({"x": X})).prediction
    assert fit(3 * X, 1).metrics["val_mse"] < first.metrics["val_mse"]
    assert first.metrics["val_mse"] == pytest.approx(((predictions - 3 * X) ** 2).mean(), rel=1e-5)


def test_several_labels_lead_with_f1_and_the_best_weights_go_by_it(fit):
    flags = np.stack([X > 1.5, X < -1.5, IS_RARE], 1)
    run = fit(flags.astype(float).tolist(), 3, loss=nn.BCEWithLogitsLoss(), best="auto", epochs=5)
    predicted = np.stack(run.transform(pd.DataFrame({"x": X})).prediction)
    assert list(run.metrics)[:4] == ["train_loss", "val_loss", "val_f1", "val_top1"]
    assert run.metrics["val_f1"] == pytest.approx(f1_score(flags, predicted, average="macro", zero_division=0))
    assert run.metrics["val_f1"] == run.history.val_f1.max()


class Forgetful(torch.optim.SGD):
    """It loses all the weights from its ninth step on."""

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["steps"] = state.get("steps", 0) + 1
            parameter.data *= state["steps"] < 9


COLLAPSING = {"optimizer": lambda parameters: Forgetful(parameters, lr=0.4)}
KINDS = {"names": (np.where(X > 0, "a", "b"), 2), "numbers": (IS_RARE.astype(int), 2), "regression": (3 * X, 1)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_has_collapsed_exports_nothing_unless_its_best_weights_are_good(fit, tmp_path, kind):
    for _ in range(2):
        with pytest.raises(sds.RequirementError, match=r"collapsed.* at chance") as caught:
            fit(*KINDS[kind], **COLLAPSING)
        assert caught.value.exit_code == 3
    assert not (tmp_path / "run" / "model").exists()
    assert sweep.breakdown(RunFolder(locate(tmp_path / "run"))) == "collapsed"
    run = fit(*KINDS[kind], run="best", best="loss", **COLLAPSING)
    assert (run.status["state"], run.status["warnings"]) == ("succeeded", {})


@pytest.mark.parametrize(
    "extension", [{"epochs": 2, "require": {"loss": 0}}, {"epochs": 3}], ids=["missed", "collapsed"]
)
def test_an_extension_that_fails_leaves_the_model_with_its_own_metrics(fit, extension):
    run = fit(*KINDS["names"], epochs=1, **COLLAPSING)
    metrics = run.metrics
    served = [Path(run) / name for name in ("model/model.json", "model/model.safetensors", "review.json")]
    before = list(map(Path.read_bytes, served))
    with pytest.raises(sds.RequirementError, match="still serves its model of step 4"):
        fit(*KINDS["names"], **COLLAPSING, **extension)
    assert list(map(Path.read_bytes, served)) == before
    status = json.loads((Path(run) / "status.json").read_text())
    assert sds.load(run).metrics == status["metrics"] == metrics != status["latest_metrics"]
    assert f"{metrics['val_loss']:.4f}" in (Path(run) / "report.html").read_text()

    older = {key: value for key, value in status.items() if key not in ("model_step", "latest_metrics", "positive")}
    (Path(run) / "status.json").write_text(json.dumps(older | {"metrics": status["latest_metrics"]}))
    assert sds.load(run).metrics == metrics


def share_above(least):
    def share(outputs, labels):
        return (labels > least).float().mean()

    return share


@pytest.mark.parametrize(
    ("metrics", "fault"),
    [
        ([share_above(-1), share_above(0)], "Two metrics are called share"),
        ([functools.partial(share_above(0))], r"\(partial\) has no name"),
        ([nn.L1Loss()], r"\(L1Loss\) has no name"),
    ],
)
def test_listed_metrics_without_names_of_their_own_are_refused(fit, metrics, fault):
    with pytest.raises(sds.UsageError, match=f"{fault}. Name your metrics in a dict"):
        fit(IS_RARE, metrics=metrics)


def test_one_metric_needs_no_list(fit):
    assert fit(IS_RARE, metrics=share_above(0)).metrics["val_share"] == pytest.approx(IS_RARE.mean())
