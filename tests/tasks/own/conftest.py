import functools
import sys

import cloudpickle
import pytest
import torch

from tests import inline
from tests.tables import fit_locally, write_table


@pytest.fixture(autouse=True)
def as_in_a_notebook(request):
    """Workers cannot import a test's module, so its classes travel by value."""
    torch.manual_seed(0)
    module = sys.modules[request.module.__name__]
    cloudpickle.register_pickle_by_value(module)
    yield
    cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(scope="session")
def rows():
    """48 rows of three numbers. The first six are of the rare class."""
    features = torch.randn(48, 3, generator=torch.Generator().manual_seed(0))
    return features, (torch.arange(48) < 6).long()


@pytest.fixture(scope="session")
def table(rows, tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("table"), *rows)


@pytest.fixture
def fit(table, tmp_path):
    """Train in this process, by default for two exact epochs of three steps."""
    usual = {"exact": True, "epochs": 2, "batch_size": 16, "micro_batch": 4, "gangs": inline.in_this_process}

    def fit(model, run="run", data=table, **options):
        names = ("loss", "step", "optimizer", "metrics", "transform", "val_transform", "outputs", "allow")
        is_setting = {"optimizer": isinstance(options.get("optimizer"), str)}
        parts = {name: options.pop(name) for name in names if name in options and not is_setting.get(name)}
        return functools.partial(fit_locally, **usual)(model, data, tmp_path / run, parts, **options)

    return fit
