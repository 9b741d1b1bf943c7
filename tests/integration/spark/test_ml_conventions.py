"""Spark's own tuners and evaluators work with their defaults."""

import numpy as np
import pytest
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.tuning import TrainValidationSplit
from sklearn.metrics import f1_score, log_loss, roc_auc_score

import sparkdl_sync as sds


def test_a_tuners_column_is_not_learnt_and_the_stock_evaluators_agree_with_scikit_learn(spark, quick_gangs, tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 300)).tolist()
    frame = spark.createDataFrame(
        [(a, int(a + b / 2 > -1)) for a, b in zip(x, noise, strict=True)], "x double, label int"
    )
    estimator = sds.Estimator("tabular", epochs=5, workers=1, runs=str(tmp_path))
    evaluator = BinaryClassificationEvaluator()
    tuned = TrainValidationSplit(estimator=estimator, estimatorParamMaps=[{}], evaluator=evaluator).fit(
        frame.coalesce(1)
    )
    assert [sds.load(run)._card().inputs.sources for run in tmp_path.iterdir()] == [["x"], ["x"]]
    scored = tuned.transform(frame.coalesce(1)).cache()
    rows = scored.toPandas()
    of_one = [each[1] for each in rows.probability]
    assert evaluator.evaluate(scored) == pytest.approx(roc_auc_score(rows.label, of_one))
    multiclass = MulticlassClassificationEvaluator()
    assert multiclass.evaluate(scored) == pytest.approx(f1_score(rows.label, rows.prediction, average="weighted"))
    assert multiclass.setMetricName("logLoss").evaluate(scored) == pytest.approx(log_loss(rows.label, of_one))

    model = tuned.bestModel
    for names, added in [
        ({"rawPredictionCol": ""}, ["prediction", "probability", "error"]),
        ({"rawPredictionCol": "raw", "probabilityCol": ""}, ["prediction", "raw", "error"]),
    ]:
        assert model.copy().setParams(**names).transform(frame).columns == [*frame.columns, *added]
    after_another = frame.withColumn("rawPrediction", frame.x)
    assert model.transform(after_another).columns[-1] == "model_rawPrediction"
