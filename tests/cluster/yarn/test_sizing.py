import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.spark import preflight
from sparkdl_sync.cluster.spark.installation import encode_properties, read_properties
from sparkdl_sync.cluster.spark.resources import Executor, megabytes
from sparkdl_sync.cluster.spark.yarn import Amount, Capacity
from sparkdl_sync.cluster.yarn.sizing import JobSize, built_in_profiles, read_profile, sized, with_cores_that_fit
from sparkdl_sync.cluster.yarn.spark_submit import with_discovery
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.schedule import memory
from sparkdl_sync.storage.hadoop_settings import read_file
from tests.support import ROOT

HADOOP = {"yarn.resource-types": "other, yarn.io/gpu"}
small = st.none() | st.integers(1, 8)


@given(
    st.sampled_from(["gpu", "gpu-node-8", "cpu"]),
    st.builds(JobSize, st.integers(1, 300), small, st.none() | st.integers(0, 2), small),
    st.integers(0, 50_000),
)
def test_any_size_gives_settings_that_pass_the_preflight_with_no_idle_executor(profile, size, need):
    settings = with_discovery(sized(read_profile(profile), size, need), {}) | {"spark.master": "yarn"}
    assert preflight.problems(settings, HADOOP, Request(size.workers, size.workers, "auto", lambda *_: need)) == []
    tasks = int(settings["spark.executor.cores"]) // int(settings["spark.task.cpus"])
    assert 0 <= int(settings["spark.executor.instances"]) * tasks - size.workers < tasks


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"spark.executor.instances": "3"}, "spark.executor.instances=4"),
        ({"spark.task.resource.gpu.amount": "0.5"}, "several workers on one GPU"),
        ({"spark.task.resource.gpu.amount": "0"}, "Spark would give none to the workers"),
        ({"spark.executor.pyspark.memory": "4g"}, "spark.executor.memoryOverhead"),
    ],
)
def test_settings_that_would_spoil_a_gang_are_named(change, fix):
    settings = with_discovery(sized(read_profile("gpu"), JobSize(4), 0), {}) | {"spark.master": "yarn"} | change
    assert [fix in problem for problem in preflight.problems(settings, HADOOP, Request(4, 4, "auto"))] == [True]


@given(st.lists(st.text("ab =:/\\#+")))
def test_written_properties_are_read_back(tmp_path_factory, values):
    file, settings = (
        tmp_path_factory.getbasetemp() / "properties",
        {f"spark.{i}": f"x{v}x" for i, v in enumerate(values)},
    )
    file.write_bytes(encode_properties(settings))
    assert read_properties(file) == settings


@pytest.mark.parametrize(("profile", "images_a_second"), [("gpu", 2600), ("gpu-node-8", 4500)])
def test_a_gpu_profile_has_the_cores_and_memory_to_feed_its_gpu_imagenet(profile, images_a_second):
    """The rates are an A100's and an H100's, and a core loads 425 images a second. One core trains."""
    settings = with_discovery(sized(read_profile(profile), JobSize(8), 0), {}) | {"spark.master": "yarn"}
    assert (int(settings["spark.task.cpus"]) - 1) * 425 >= images_a_second

    def memory_mb(cores, cuda):
        return memory.worker_mb(resolve("imagenet-1h", {}), [2**24] * 9000, 1_281_167, 1, cores, cuda=cuda)

    assert preflight.problems(settings, HADOOP, Request(8, 8, "auto", memory_mb)) == []


@pytest.mark.parametrize(
    ("profile", "node_cores", "container_cores", "expected"),
    [("gpu", 96, 96, None), ("gpu", 32, None, 4), ("gpu", 96, 4, 4), ("gpu-node-8", 48, 48, 6)],
)
def test_a_profile_asks_for_no_more_cores_than_a_gpu_can_have(profile, node_cores, container_cores, expected, capsys):
    capacity = Capacity([Amount(8, node_cores, 2**19), Amount(0, 2, 2**13)], [], {}, container_cores)
    assert with_cores_that_fit(read_profile(profile), JobSize(8), capacity).cores_per_worker == expected
    assert ("YARN offers no more" in capsys.readouterr().err) == (expected is not None)


@pytest.mark.parametrize("profile", built_in_profiles())
def test_the_administrators_files_allow_every_profiles_containers(profile):
    site = read_file(ROOT / "deploy" / "yarn" / "yarn-site.xml")
    executor = Executor.of(sized(read_profile(profile), JobSize(8), 0))
    assert executor.cores <= int(site["yarn.scheduler.maximum-allocation-vcores"])
    assert executor.memory_mb <= int(site["yarn.scheduler.maximum-allocation-mb"])


@pytest.mark.parametrize("size", ["4096", "4096m", "4g", "4GB", "4GiB", "4194304k", "4294967296b"])
def test_a_size_of_memory_is_read_in_any_of_sparks_units(size):
    assert megabytes(size) == 4096
