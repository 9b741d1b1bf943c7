"""Writes tables as datasets and trains a user's model on them, without Spark."""

from pathlib import Path

import numpy as np
import pandas as pd

from sparkdl_sync.api import fitting, own_model
from sparkdl_sync.api.results import Run
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver.table_copies import GivenData, copy_table
from sparkdl_sync.driver.training import train
from sparkdl_sync.recipes.custom.columns import ModelNeeds
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from tests.support import plain_processes, stored_rows

FOR_A_STEP = ModelNeeds(usual_label="unused")


def no_spark():
    raise AssertionError("This table should need no Spark.")


def write_frame(folder, table, recipe="custom", settings=(), **given):
    """Write a pandas frame or a small CSV file as `fit` would. By default both splits hold all the rows."""
    data = GivenData(table, **{"val_data": table} | given)
    return Path(copy_table(resolve(recipe, dict(settings)), data, locate(folder), no_spark).path)


def _frame_of(**tensors):
    return pd.DataFrame({name: values.tolist() for name, values in tensors.items()})


def write_table(folder, features, labels):
    """Write a list of features, which is one column of arrays, and a label of numbers."""
    labels = labels.double().reshape(len(labels), -1).squeeze(1)
    return write_frame(folder, _frame_of(x=features.double(), y=labels), features=["x"], label="y")


def write_typed_table(folder, sizes, shops, prices):
    """Write for `tabular` a number, a category of the ids 0 to 2, a label of numbers and weights."""
    table = pd.DataFrame({"size": sizes, "shop": shops, "price": prices, "w": shops + 0.5})
    return write_frame(folder, table, "tabular", {"data.categories": "shop"}, label="price", weight="w")


def write_named_table(folder, label=None, **columns):
    """Write a dict of features, each given as a tensor."""
    features = {name: name for name in columns}
    if label is None:
        return write_frame(folder, _frame_of(**columns), features=features, needs=FOR_A_STEP)
    return write_frame(folder, _frame_of(**columns, y=label), features=features, label="y")


def numbers_in(dataset, split):
    """Give each stored row of a table of numbers as its features, followed by its label."""
    return [tuple(np.hstack(list(row.values())).tolist()) for row in stored_rows(dataset, split)]


def fit_locally(model, table, run, parts=None, workers=1, gangs=plain_processes, **settings):
    settings = fitting._spelt_out({"device": "cpu"} | settings)
    config, parts = own_model.configured(model, dict(parts or {}), settings, RunFolder(locate(run)))
    train(config, locate(table), locate(run), workers, gangs, parts=parts, given=list(settings))
    return Run(run, {"model": parts.model, "transform": parts.scoring_transform})
