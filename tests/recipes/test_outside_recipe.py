"""A recipe in a folder of its own trains, resumes and scores. No other process can import its module."""

import importlib.util
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import sparkdl_sync as sds
from sparkdl_sync.api import fitting
from sparkdl_sync.recipes import registry
from sparkdl_sync.recipes.recipe import Recipe
from tests.support import plain_processes

FOLDER = Path(__file__).parent / "ratings"
MODULE = "ratings_from_elsewhere"


def ratings():
    """Every rating is the product of a user's taste and an item's."""
    random = np.random.default_rng(0)
    tastes = random.normal(size=20)
    qualities = random.normal(size=20)
    rows = [(f"u{user}", f"i{item}", tastes[user] * qualities[item]) for user in range(20) for item in range(20)]
    return pd.DataFrame(rows, columns=["user", "item", "rating"])


def fit(run, data=None, **settings):
    data = ratings() if data is None else data
    return sds.fit(FOLDER / "recipe.yaml", data=data, run=run, **{"device": "cpu", "workers": 1} | settings)


def in_another_process(script, *arguments, folder):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module", autouse=True)
def _registered():
    spec = importlib.util.spec_from_file_location(MODULE, FOLDER / "recipe.py")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, MODULE, module)
        patch.setattr(registry, "_registered", {})
        patch.setattr(fitting, "on_spark", lambda master: plain_processes)
        spec.loader.exec_module(module)
        yield
        cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("ratings") / "run", exact=True)


def test_it_learns_and_a_loaded_run_scores_rows(trained):
    table = ratings()
    scored = sds.load(trained.path).transform(table)
    assert scored["error"].isna().all()
    assert np.corrcoef(scored["prediction"], table["rating"])[0, 1] > 0.95
    assert trained.metrics["val_mse"] < 0.1 * table["rating"].var()


def test_a_model_with_no_last_layer_gives_the_embedding_that_is_named(trained):
    with pytest.raises(sds.SparkdlError, match=r"no linear or convolutional layer\. Name the layer"):
        trained.transform(ratings()[:3], output="embedding")
    assert np.stack(trained.transform(ratings()[:3], output="embedding", layer="users")["embedding"]).shape == (3, 8)


def test_a_run_that_is_resumed_on_two_workers_ends_with_the_same_weights(trained, tmp_path, capsys):
    fit(tmp_path / "run", exact=True, max_steps=50)
    resumed = fit(tmp_path / "run", exact=True, workers=2)
    assert "Resuming from the checkpoint of step 50" in capsys.readouterr().err
    weights = [Path(run.path, "model/model.safetensors").read_bytes() for run in (trained, resumed)]
    assert weights[0] == weights[1]


def test_a_run_whose_table_has_changed_is_told_how_to_finish_on_its_own_copy(tmp_path):
    fit(tmp_path / "run", max_steps=5)
    with pytest.raises(sds.UsageError, match="give its own copy as the data") as refusal:
        fit(tmp_path / "run", ratings()[1:], max_steps=10)
    copy = str(refusal.value).rpartition(" ")[2]
    assert fit(tmp_path / "run", copy, max_steps=10).status["step"] == 10


def test_an_executor_scores_with_what_a_plain_pickle_brings(trained, tmp_path):
    (tmp_path / "sent").write_bytes(pickle.dumps((trained._exported, ratings()[:3])))
    script = """if True:
        import pickle
        from sparkdl_sync.driver.scored_tables import transform
        exported, table = pickle.load(open("sent", "rb"))
        print(transform(table, exported)["prediction"].tolist())
    """
    done = in_another_process(script, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == pytest.approx(trained.transform(ratings()[:3])["prediction"].tolist())


def test_a_stored_model_whose_recipe_is_not_registered_is_refused_by_name(trained, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    with pytest.raises(sds.UsageError, match=r"No recipe is registered for domain=ratings\. Import the module"):
        sds.load(trained.path).transform(ratings())


def test_a_card_that_names_a_module_does_not_get_it_imported(trained, tmp_path, monkeypatch):
    shutil.copytree(trained.path, tmp_path / "run")
    (tmp_path / "named_by_a_card.py").write_text("class Ratings: ...")
    monkeypatch.syspath_prepend(tmp_path)
    card = tmp_path / "run/model/model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"kind": "named_by_a_card:Ratings"}))
    with pytest.raises(sds.UsageError, match="No recipe is registered"):
        sds.load(tmp_path / "run").transform(ratings())
    assert "named_by_a_card" not in sys.modules


def test_an_installed_package_offers_its_recipe_by_an_entry_point(trained, tmp_path):
    shutil.copy(FOLDER / "recipe.py", tmp_path / "ratings_package.py")
    metadata = tmp_path / "ratings_package-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: ratings-package\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[sparkdl_sync.recipes]\nratings = ratings_package:Ratings\n")
    script = "import sys, sparkdl_sync as sds; print(type(sds.load(sys.argv[1]).model).__name__)"
    done = in_another_process(script, trained.path, folder=tmp_path)
    assert done.stdout.strip() == "DotProduct", done.stderr


@pytest.mark.parametrize(("kind", "message"), [("table", "needs a name of its own"), ("ratings", "already registered")])
def test_a_name_that_is_taken_is_refused(kind, message):
    with pytest.raises(sds.UsageError, match=message):
        registry.register(type("Other", (Recipe,), {"kind": kind, "__module__": __name__}))


def test_a_misspelt_domain_is_refused_with_the_right_one(tmp_path):
    with pytest.raises(sds.UsageError, match=r"domain=rating\. Did you mean ratings"):
        fit(tmp_path / "run", domain="rating")


def test_the_driver_checks_a_table_for_a_built_in_recipe_without_torch(tmp_path):
    ratings().to_csv(tmp_path / "table.csv", index=False)
    script = """if True:
        import sys
        from sparkdl_sync.config.resolve import resolve
        from sparkdl_sync.driver.training import request_for_table
        from sparkdl_sync.storage import locate
        for recipe in ("tabular", "finetune-text"):
            request = request_for_table(resolve(recipe, {}), locate("table.csv"), locate("run"), 1, 1, fetch=False)
            print(request.memory_mb(1, False))
        assert "torch" not in sys.modules
    """
    done = in_another_process(script, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    tabular, text = map(int, done.stdout.split())
    assert text > tabular
