import sys

import pytest
from pyspark import cloudpickle
from pyspark.sql import SparkSession


@pytest.fixture(scope="session")
def spark():
    """A session that the user made, as in a notebook."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        builder = SparkSession.builder.master("local[3]").config("spark.ui.enabled", "false")
        builder = builder.config("spark.sql.shuffle.partitions", "2")
        # Too small for a dataset's image bytes to come back to the driver.
        session = builder.config("spark.driver.maxResultSize", "100k").getOrCreate()
    yield session
    session.stop()


@pytest.fixture
def quick_gangs(quick_gangs, request):
    """Spark still reads and scores. It pickles with its own copy of cloudpickle, which has its own register."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)
