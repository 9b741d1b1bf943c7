"""What each pinned release stored, where it takes Spark to use it. tests/release has the rest."""

import numpy as np
import pytest
import torch
from pyspark import cloudpickle
from pyspark.ml import Pipeline, PipelineModel

import sparkdl_sync as sds
from tests.release.releases import RELEASES, pinned_runs, unpacked


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def stored(request, tmp_path):
    with unpacked(request.param, tmp_path) as files:
        # Spark pickles a DataFrame's functions with its own copy of cloudpickle, which has its own register.
        cloudpickle.register_pickle_by_value(files.program)
        yield files
        cloudpickle.unregister_pickle_by_value(files.program)


def test_a_saved_pipeline_model_predicts_as_it_did(stored, spark):
    frame = stored.program.table(spark).where("number < 10").coalesce(1)
    rows = PipelineModel.load(str(stored.root / "pipeline-model")).transform(frame).collect()
    assert [row.prediction for row in rows] == [label for label, _ in stored.results["pipeline"]]
    expected = [probabilities for _, probabilities in stored.results["pipeline"]]
    np.testing.assert_allclose([list(row.probability) for row in rows], expected, atol=1e-5)


def test_a_saved_pipeline_keeps_its_estimators_params_and_functions(stored, spark):
    estimator = Pipeline.load(str(stored.root / "pipeline")).getStages()[-1]
    expected = {
        "model": stored.program.table_net,
        "optimizer": stored.program.adam,
        "loss": torch.nn.functional.cross_entropy,
        "inputCols": ["sizes", "pair"],
        "labelCol": "side",
        "epochs": 3,
        "settings": stored.program.COMMON,
    }
    assert {name: estimator.getOrDefault(name) for name in expected} == expected


def test_a_half_finished_run_on_a_dataframe_resumes_to_the_releases_weights(stored, spark):
    stored.assert_resumes_as_the_release_did("table-half", data=stored.program.table(spark))


@pinned_runs("tabular-half", "text-half", "step-half")
def test_a_half_finished_run_on_typed_columns_resumes_to_the_releases_weights(stored, name, spark):
    stored.assert_resumes_as_the_release_did(name, data=stored.program.frame_of(name, spark))


@pinned_runs("tabular-finished", "text-finished", "step-finished")
def test_a_finished_run_on_typed_columns_scores_as_it_did(stored, name, spark):
    frame = stored.program.frame_of(name, spark).where("number < 10").coalesce(1)
    rows = sds.load(stored.run(name)).transform(frame).orderBy("number").collect()
    for row, recorded in zip(rows, stored.results["runs"][name]["predictions"], strict=True):
        assert recorded["error"] is None
        for column, value in recorded.items():
            scored = list(row[column]) if isinstance(value, list) else row[column]
            assert scored == pytest.approx(value, abs=1e-5)
