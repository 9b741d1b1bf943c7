"""At a rate of nearly 0, a run that starts from another predicts what that one did, whatever today's table holds."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.columns.category import CategoryColumn
from sparkdl_sync.columns.column import Inheritance
from tests.release.releases import RELEASES, unpacked
from tests.texts import save_model

pytestmark = pytest.mark.usefixtures("without_spark")
STILL = {"lr": 1e-12, "max_steps": 1}
SHOP_AND_X = {"shop": sds.Category("shop"), "x": "x"}
KNOWN = pd.DataFrame({"shop": list("bcdbcd"), "x": np.linspace(5, 9, 6)})


def week(shops, classes=None, least=0):
    rng = np.random.default_rng(len(shops) + least)
    table = pd.DataFrame({"shop": np.resize(list(shops), 120), "x": rng.uniform(least, 10, 120)})
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(10 * table.x, "D")
    return table.assign(label=rng.choice(list(classes), 120) if classes else 20 * table.x + rng.normal(size=120))


@pytest.fixture
def fit(tmp_path):
    def fit(model, table, run, /, **settings):
        usual = {"epochs": 1, "batch_size": 32, "micro_batch": 32, "device": "cpu", "workers": 1, "val_data": table}
        return sds.fit(model, data=table, run=tmp_path / run, **usual | settings)

    torch.manual_seed(0)
    return fit


class Shops(nn.Module):
    """The last layer is not the last to be registered, and a hidden one has as many rows as there are classes."""

    def __init__(self, sizes, outputs=1):
        super().__init__()
        self.last = nn.Linear(3, outputs)
        self.shops = nn.Embedding(sizes["shop"], 2)
        self.hidden = nn.Linear(3, 3)

    def forward(self, shop, x):
        return self.last(self.hidden(torch.cat([self.shops(shop), x[:, None] / 10], 1)).tanh())


class WithShortcut(Shops):
    def forward(self, shop, x):
        return super().forward(shop, x) + self.shops(shop)[:, :1]


def assert_predicts_alike(new, old, rows=KNOWN):
    np.testing.assert_allclose(new.transform(rows).prediction, old.transform(rows).prediction, rtol=1e-5)


def probabilities(run, rows=KNOWN):
    return pd.DataFrame(map(list, run.transform(rows).probability), columns=run.classes)


def test_tabular_keeps_values_and_scales_and_resumes_without_the_old_run(fit, tmp_path):
    old = fit("tabular", week("abcd"), "old")
    table = week("BCDefg", least=5)[["label", "x", "day", "shop"]]
    new = fit("tabular", table, "new", init_from=old, **STILL)
    rows = week("abcdez")
    assert new.vocabulary["shop"] == [None, *"abcdefg"]
    assert_predicts_alike(new, old, rows)

    settings = {"init_from": old.path, "exact": True, "best": None, "patience": None}
    whole = fit("tabular", table, "whole", **settings)
    fit("tabular", table, "halves", max_steps=2, **settings)
    shutil.rmtree(tmp_path / "old")
    pd.testing.assert_frame_equal(fit("tabular", table, "halves", **settings).transform(rows), whole.transform(rows))


@given(*[strategies.sets(strategies.sampled_from("abcdefgh"))] * 2, strategies.lists(strategies.integers(1, 10)))
def test_a_value_that_stays_keeps_its_index_and_every_value_has_one(before, today, tables):
    blank = CategoryColumn(name="shop", source="shop", stored="shop", file="vocabulary")
    old, old_files = blank.with_vocabulary(list(before))
    column, files = blank.with_vocabulary(list(today))
    merged, merged_files = column.following(old, Inheritance(old_files, files, tables))
    values = merged.vocabulary(merged_files)
    assert today <= set(values)
    assert len(values) == len(set(values)) == merged.size
    assert all(values.index(value) == old.vocabulary(old_files).index(value) for value in before & set(values))
    assert tables or before <= set(values)


def test_columns_keep_their_kinds(fit):
    old = fit("tabular", week(["2", "4", "more"]), "old")
    table = week([2, 4, 6]).assign(label=np.resize([1, 2, 3, 4], 120))
    assert_predicts_alike(fit("tabular", table, "new", init_from=old, **STILL), old, week(["2", "4", "more"]))


@pytest.mark.parametrize("classes", ["bcd", "Abcd", "ac"])
def test_tabular_keeps_the_odds_between_the_classes_that_stay(classes, fit):
    rows = week("abcd").head(8)
    old = fit("tabular", week("abcd", "abc"), "old")
    new = fit("tabular", week("abcd", classes), "new", init_from=old, **STILL)
    for name in set(classes.lower()) & set("abc"):
        place = classes.lower().index(name)
        torch.testing.assert_close(new.model.head_weight[..., place], old.model.head_weight[..., "abc".index(name)])
    if len(classes) == 4:
        assert list(new.transform(rows).prediction.str.lower()) == list(old.transform(rows).prediction)


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        (week("ab").assign(size=np.resize([0.5, 1.5], 120)), "size is new"),
        (week("ab").drop(columns="x"), "x is missing"),
        (
            week("ab").assign(x=np.resize(["low", "high"], 120)),
            "x was a ranked number, and is now of the kind category",
        ),
    ],
    ids=["new", "missing", "another kind"],
)
def test_other_features_are_refused_by_name(table, fault, fit):
    old = fit("tabular", week("ab"), "old", max_steps=1)
    with pytest.raises(sds.UsageError, match=fault):
        fit("tabular", table, "new", init_from=old)


def test_a_list_of_features_in_another_order_is_refused(fit):
    table = week("ab").assign(z=0.5)
    old = fit(nn.Linear(2, 1), table, "old", features=["x", "z"])
    with pytest.raises(sds.UsageError, match="in the order x, z"):
        fit(nn.Linear(2, 1), table, "new", features=["z", "x"], init_from=old)


@pytest.mark.parametrize(
    ("rows", "shops", "vocabulary"),
    [
        (None, "Abcde", "abcde"),
        (None, "bcde", "abcde"),
        (None, "bcd", "abcd"),
        (5, "bcde", "ebcd"),
        (9, "bce", "abcde"),
    ],
)
def test_a_users_model_keeps_each_values_row(rows, shops, vocabulary, fit):
    model = Shops if rows is None else Shops({"shop": rows})
    old = fit(model, week("abcd"), "old", features=SHOP_AND_X)
    new = fit(model, week(shops), "new", features=dict(reversed(SHOP_AND_X.items())), init_from=old, **STILL)
    assert new.vocabulary["shop"] == [None, *vocabulary]
    assert_predicts_alike(new, old)


def test_a_users_last_layer_is_found_by_what_it_does(fit):
    old = fit(Shops({"shop": 5}, 3), week("abcd", "abc"), "old", features=SHOP_AND_X)
    new = fit(Shops({"shop": 5}, 3), week("abcd", "bcd"), "new", features=SHOP_AND_X, init_from=old, **STILL)
    np.testing.assert_allclose(probabilities(new).eval("b / c"), probabilities(old).eval("b / c"), rtol=1e-5)


@pytest.mark.parametrize(("classes", "outputs"), [(["maybe", "no"], 1), (["no", "sure"], 1), (["eh", "no", "yes"], 3)])
def test_one_output_for_two_classes_follows_their_names(classes, outputs, fit):
    old = fit(Shops({"shop": 5}), week("abcd", ["no", "yes"]), "old", features=SHOP_AND_X)
    new = fit(Shops({"shop": 5}, outputs), week("abcd", classes), "new", features=SHOP_AND_X, init_from=old, **STILL)
    shares = probabilities(new).drop(columns="eh", errors="ignore")
    np.testing.assert_allclose(shares.no / shares.sum(axis=1), probabilities(old).no, rtol=1e-5)


def test_classes_that_no_layer_can_move_are_refused(fit):
    old = fit(WithShortcut, week("abcd", ["no", "yes"]), "old", features=SHOP_AND_X, positive="yes")
    with pytest.raises(sds.SparkdlError, match="The classes were no, yes, and are now maybe, no"):
        fit(WithShortcut, week("abcd", ["maybe", "no"]), "new", features=SHOP_AND_X, init_from=old)


def test_a_runs_model_is_matched_by_value_or_refused(fit, tmp_path):
    old = fit(Shops, week("abcd", "pq"), "old", features=SHOP_AND_X, positive="q")
    saved = io.BytesIO()
    torch.save(old.model, saved)
    new = fit(sds.load(old.path).model, week("bcde", "pq"), "new", features=SHOP_AND_X, **STILL)
    pd.testing.assert_frame_equal(probabilities(sds.load(new.path)), probabilities(old), rtol=1e-5)
    for table, fault in [(week("abcde", "pq"), "shop has more values"), (week("abcd", "qr"), "its outputs are p, q")]:
        with pytest.raises(sds.UsageError, match=f"{fault}.*init_from="):
            fit(old.model, table, "other", features=SHOP_AND_X)


def test_weights_alone_are_refused_and_a_checkpoint_finds_its_run(fit, tmp_path):
    old = fit("tabular", week("abcd"), "old")
    (checkpoint,) = (tmp_path / "old" / "checkpoints").glob("*.safetensors")
    with pytest.raises(sds.UsageError, match=r"has only weights.*shop.*init_from=RUN"):
        fit("tabular", week("abcd"), "new", init_from=shutil.copy(checkpoint, tmp_path))
    rows = week("bcd")
    expected = old.transform(rows).prediction
    shutil.rmtree(tmp_path / "old" / "model")
    new = fit("tabular", week("bcde", least=5), "new", init_from=checkpoint, **STILL)
    np.testing.assert_allclose(new.transform(rows).prediction, expected, rtol=1e-5)


def test_images_are_prepared_as_they_were(dataset, tmp_path):
    def fit(run, data, **settings):
        model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 3))
        return sds.fit(model, data=data, run=tmp_path / run, epochs=1, workers=1, device="cpu", **settings)

    old = fit("old", dataset, image={"size": 12, "mean": (0.1, 0.2, 0.3), "crop_fraction": 0.7})
    assert fit("new", dataset, init_from=old, **STILL).metrics["val_loss"] == pytest.approx(old.metrics["val_loss"])
    shutil.rmtree(tmp_path / "old")
    assert fit("new", dataset, init_from=old.path, **STILL).status["attempts"] == 1


@pytest.mark.parametrize("name", ["tabular-finished", "text-finished"])
def test_a_released_run_is_a_start_too(name, fit, tmp_path):
    table = week(["shop 1", "shop 2", "shop 0 new"], ["left", "right"]).rename(columns={"x": "size", "label": "side"})
    table = table.assign(
        pair=[[0.0, size] for size in table["size"]], review=np.resize(["good", "bad shop " * 99], 120)
    )
    with unpacked(next(each for each in RELEASES if each.name == "9db7702"), tmp_path) as stored:
        old = sds.load(stored.run(name))
        recipe, settings = stored.program.calls(stored.results["weights"])[name]
        chosen = {key: settings[key] for key in ("features", "label", "model") if key in settings}
        if "model" in chosen:  # The encoder's folder now holds another tokenizer and another architecture.
            chosen["model"] = save_model(tmp_path / "encoder", pytest.importorskip("transformers").AutoModel, "bert")
            card = stored.run(name) / "model" / "model.json"
            card.write_text(card.read_text().replace(settings["model"], chosen["model"]))
        table["side"] = np.resize(old.classes, 120)
        new = fit(recipe, table, "new", init_from=old, **chosen, **STILL)
        pd.testing.assert_frame_equal(probabilities(new, table), probabilities(old, table), rtol=1e-4)


@pytest.mark.parametrize(
    "asked", [{"label": "kind"}, {"weight": "w"}, {"features": "photo"}, {"data.task": "regression"}]
)
def test_a_prepared_dataset_is_not_trained_on_for_other_columns(asked, dataset, tmp_path):
    with pytest.raises(sds.UsageError, match=f"already prepared.*asks for {next(iter(asked.values()))}"):
        sds.fit("small-images", data=dataset, run=tmp_path / "run", **asked)
    assert not (tmp_path / "run").exists()
