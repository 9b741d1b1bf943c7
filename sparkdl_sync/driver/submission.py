"""Packs the environment, and checks and submits a job to YARN."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.provision import archive, environment
from sparkdl_sync.cluster.spark import application_master, hadoop_overrides, preflight, security, yarn
from sparkdl_sync.cluster.spark.installation import java, site_settings, spark_release
from sparkdl_sync.cluster.spark.resources import STAND_INS, Executor, Settings, is_on
from sparkdl_sync.cluster.yarn import follow, keytabs, spark_submit
from sparkdl_sync.cluster.yarn.sizing import JobSize, built_in_profiles, read_profile, sized, with_cores_that_fit
from sparkdl_sync.driver import work_folder
from sparkdl_sync.environ import variables_set
from sparkdl_sync.errors import UsageError
from sparkdl_sync.resources import cache_folder
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.hadoop_settings import settings_folder
from sparkdl_sync.storage.replacing import Output, require_replaceable, write

_FIXED = {
    "spark.master": "yarn",
    "spark.dynamicAllocation.enabled": "false",
    # Spark and YARN would otherwise count every loss in a five-day job against a budget of a few.
    "spark.yarn.am.attemptFailuresValidityInterval": "10m",
    "spark.executor.failuresValidityInterval": "10m",
    # Only the application master reads this. It would take its second attempt for the last, however long the first
    # had lasted, and end the application. The ResourceManager keeps its own limit.
    "spark.hadoop.yarn.resourcemanager.am.max-attempts": "1000000",
    # The driver starts Spark late, so that no GPU is held while it checks the data.
    application_master.WAIT_TIME: "1h",
    "spark.yarn.submit.waitAppCompletion": "true",
    "spark.speculation": "false",
}
_PACKED = Output("a packed environment", kind="environment")


@dataclass(frozen=True)
class Submission:
    """A job as the user asked for it."""

    program: spark_submit.Program
    request: Request | None  # None for a job with no gang
    profile: str
    size: JobSize
    settings: Settings  # the user's own, which override all others
    packed: str | None
    may_use_gpus: bool = False  # later, though its own executors have none


def pack(out: Location | None, *, gpu: bool, exclude: Sequence[str]) -> Location:
    """Pack this environment, and give the archive.

    `out` is the archive to write, or a folder in which to keep one under its content's hash.
    """
    if out is None:
        out = (spark_submit.find_home_folder(site_settings()) or locate(cache_folder())) / "archives"
    if out.name.endswith(".zip"):
        raise UsageError(f"{out} would be a zip file, which loses what may be run. Name it .tar or .tar.gz.")
    if out.name.endswith((".tar", ".tar.gz", ".tgz")):
        place = require_replaceable(out, _PACKED)
        with work_folder.beside(place):
            write(place, _PACKED, archive.packed(environment.members(gpu=gpu, exclude=exclude), out))
        return out
    if not out.is_dir():
        out.require_writable()
    members = environment.members(gpu=gpu, exclude=exclude)
    target = archive.cached_path(members, out, "environment")
    archive.store_once(members, target)
    return target


def as_the_job(profile: str | None, settings: Settings) -> contextlib.AbstractContextManager[None]:
    """Give a block in which this process and those that it starts see storage as the job will, and as its user."""
    known = {**site_settings(), **(read_profile(profile) if profile else {}), **settings}
    keytab = keytabs.of_job(known)
    return variables_set(hadoop_overrides.variables(known) | (keytabs.variables(keytab) if keytab else {}))


def plan(submission: Submission, *, check: bool) -> spark_submit.SparkSubmit:
    """Work out the call of spark-submit. With `check`, refuse a job that the cluster could never run."""
    if settings_folder() is None:
        raise UsageError("There are no Hadoop settings here. Set HADOOP_CONF_DIR to a copy of the cluster's.")
    java()
    release = spark_release()
    site = site_settings()
    profile = read_profile(submission.profile)
    size = submission.size
    request = submission.request
    known = {**site, **profile, **submission.settings}
    real_gpus = not is_on(known, STAND_INS)
    has_gpus = Executor.of(sized(profile, size, 0)).gpus > 0
    has_usual_cores = submission.profile in built_in_profiles() and not size.cores_per_worker
    if check and has_gpus and has_usual_cores and yarn.is_checked(known):
        size = with_cores_that_fit(profile, size, yarn.read_capacity(preflight.job_hadoop_settings(known)))
    cuda = has_gpus and real_gpus and request is not None and request.device != "cpu"
    unsized = {**site, **sized(profile, size, 0), **submission.settings}
    need = preflight.memory_to_ask_for(unsized, request, cuda=cuda) if request else 0
    own = {**_FIXED, **sized(profile, size, need), **submission.settings}
    own.setdefault("spark.executor.maxNumFailures", str(max(20, 4 * int(own["spark.executor.instances"]))))
    if not has_gpus:
        # A site may ask for GPUs by default.
        own = {name: "0" for name in site if name.endswith(".resource.gpu.amount")} | own
    own = spark_submit.with_discovery(own, site)
    own |= security.defaults(site, own, release)
    if check:
        preflight.check(site | own, request and replace(request, workers=request.workers or size.workers))
    gpu = real_gpus and (submission.may_use_gpus or Executor.of(site | own).gpus > 0)
    return spark_submit.build(own, site, submission.program, submission.packed, gpu=gpu)


def submit(planned: spark_submit.SparkSubmit) -> int:
    """Upload the archives that are missing, run the job, and give its exit code."""
    _upload(planned)
    return follow.run(planned, site_settings())


@contextlib.contextmanager
def for_session(submission: Submission) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """Give the block in which to start a job's Spark in this process, with its open and its secret settings."""
    with as_the_job(None, submission.settings), tempfile.TemporaryDirectory(prefix="sparkdl-sync-") as private:
        planned = plan(submission, check=True)
        _upload(planned)
        settings = {name: value for name, value in planned.settings.items() if name not in planned.secrets}
        yield settings | keytabs.shipped(planned.keytab, site_settings() | settings, Path(private)), planned.secrets


def _upload(planned: spark_submit.SparkSubmit) -> None:
    for target, members in planned.uploads.items():
        archive.store_once(members, target)
