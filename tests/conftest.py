import os

import cloudpickle
import pytest
from hypothesis import settings

from deploy.environments import other_python
from sparkdl_sync.schedule import shards
from tests import images, inline, support, tables

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# Short-lived JVMs on few cores are quicker without the optimising compiler.
os.environ["SPARK_SUBMIT_OPTS"] = "-XX:TieredStopAtLevel=1"
# The tests' processes outnumber the cores, so a thread that spins while it waits holds up the one that it waits for.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

# 211 and 53 are prime, so no batch, micro-batch or worker count divides them.
COUNTS = {"train/ant": 70, "train/bee": 70, "train/cat": 71, "val/ant": 17, "val/bee": 18, "val/cat": 18}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two processes run the tests. Each folder of integration tests stays together, to share a cluster or a session.

    These long folders start first, so that the other tests' files can fill the gap at the end.
    """
    items.sort(key=lambda item: "integration" not in item.path.parts)
    for item in items:
        group = item.path.parent if "integration" in item.path.parts else item.path
        item.add_marker(pytest.mark.xdist_group("-".join(group.parts[-2:])))


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return images.class_folders(tmp_path_factory.mktemp("source"), COUNTS)


@pytest.fixture(scope="session")
def dataset(source, tmp_path_factory):
    """Several files of several row groups each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "FILE_BYTES", 64_000)
        patch.setattr(shards, "ROW_GROUP_BYTES", 8_000)
        return support.write_dataset(source, tmp_path_factory.mktemp("dataset") / "data")


@pytest.fixture(scope="session")
def exact_settings():
    return {"exact": True, "epochs": 3, "batch_size": 40, "micro_batch": 8, "seed": 7}


@pytest.fixture(scope="session")
def exact_run(dataset, exact_settings, tmp_path_factory):
    """One worker's undisturbed run, with augmentation and batch norm, that others must equal."""
    return support.train_locally(dataset, tmp_path_factory.mktemp("exact"), 1, **exact_settings)


@pytest.fixture
def quick_gangs(monkeypatch, request):
    """`fit` runs one worker in this process and forks several, which spares each gang seconds."""

    def for_training(wanted):
        return inline.in_this_process(wanted) if wanted.workers in (None, 1) else support.plain_processes(wanted)

    monkeypatch.setattr("sparkdl_sync.api.fitting.on_spark", lambda master: for_training)
    monkeypatch.setattr("sparkdl_sync.driver.gangs.on_spark", lambda master: support.plain_processes)
    # A worker cannot import a test's module, so its classes travel by value.
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture
def without_spark(quick_gangs, monkeypatch):
    """Fail a test that asks for Spark, even where another has left a session running."""
    monkeypatch.setattr("sparkdl_sync.cluster.spark.executors.Executors.session", lambda _: tables.no_spark())


@pytest.fixture(scope="session")
def petastorm_python():
    """A second environment, with stock Petastorm, the old pyarrow that it needs, and Spark 3.5."""
    return other_python("petastorm")


@pytest.fixture(scope="session")
def notebook_python():
    """A third, with Jupyter, Spark Connect's client, TensorBoard, MLflow and Playwright."""
    return other_python("notebook")
