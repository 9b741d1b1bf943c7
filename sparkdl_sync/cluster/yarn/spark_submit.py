"""The spark-submit command of a job, and the archives that it needs on the cluster."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkdl_sync.cluster.provision import archive, environment
from sparkdl_sync.cluster.spark import security
from sparkdl_sync.cluster.spark.installation import java, spark_home, spark_release
from sparkdl_sync.cluster.spark.resources import DISCOVERY, DISCOVERY_SCRIPT, Executor, Settings, is_on
from sparkdl_sync.cluster.yarn import keytabs
from sparkdl_sync.errors import UsageError
from sparkdl_sync.resources import shipped
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.default_file_system import on_default_file_system
from sparkdl_sync.storage.hadoop_settings import hadoop_settings
from sparkdl_sync.storage.kerberos import Keytab

_PACKED_PYTHON = "./environment/bin/python"
_STAGING = "spark.yarn.stagingDir"
_SHIP_JAVA = "spark.sparkdl.shipJava"
_JAVA_FOLDER = "java-runtime"
_PACKAGES_FOLDER = "requirements"
_CONTAINER_VARIABLES = ("spark.yarn.appMasterEnv", "spark.executorEnv")
_NAME_HOME = "Name a folder that every node reaches with --conf spark.sparkdl.home=URI."
# Hiding too much costs nothing, so any setting that might be a secret counts, and any value that might hold one.
_SECRET_NAME = re.compile(r"secret|passw|pwd|token|key|credential|\bsas\b|auth", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"(secret|passw\w*|token|key|sig)=|://[^/]*:[^/]*@", re.IGNORECASE)
_NO_SECRETS = (security.AUTHENTICATE, security.ENGINE_VERSION)


@dataclass(frozen=True)
class Program:
    """What the driver runs: a file of jobs/, its arguments, and the local files that must go with it."""

    job: str
    arguments: Sequence[str]
    files: Sequence[str] = ()
    py_files: Sequence[str] = ()
    packages: Path | None = None  # a folder of those that the environment lacks


@dataclass(frozen=True)
class SparkSubmit:
    """A call of spark-submit, with the archives that must be uploaded before it."""

    settings: dict[str, str]
    program: Program
    uploads: dict[Location, archive.Members]
    keytab: Keytab | None = None  # which must be shipped as `keytabs.IN_CONTAINERS`

    @property
    def in_cluster(self) -> bool:
        """Whether the driver runs on the cluster."""
        return self.settings["spark.submit.deployMode"] == "cluster"

    @property
    def secrets(self) -> dict[str, str]:
        """The settings that go in a private file, because any user of a host can read a command line."""
        settings = [(name, value) for name, value in self.settings.items() if name not in _NO_SECRETS]
        return {name: value for name, value in settings if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value)}

    def words(self, more: Settings | None = None, secrets_file: str = "SECRETS") -> list[str]:
        """Give the command line, with `more` settings added. The secrets are expected in `secrets_file`."""
        settings = {name: value for name, value in self.settings.items() if name not in self.secrets} | dict(more or {})
        words = [str(spark_home() / "bin" / "spark-submit")]
        if self.secrets:
            words += ["--properties-file", secrets_file]
        words += ["--master", settings.pop("spark.master"), "--deploy-mode", settings.pop("spark.submit.deployMode")]
        words += [word for name, value in sorted(settings.items()) for word in ("--conf", f"{name}={value}")]
        return [*words, str(shipped("jobs") / self.program.job), *self.program.arguments]


def home_folder(settings: Settings) -> Location:
    """Give the folder in which a user's archives and job reports are kept."""
    home = find_home_folder(settings)
    if home is None:
        raise UsageError(f"Hadoop's settings have no fs.defaultFS. {_NAME_HOME}")
    return home


def find_home_folder(settings: Settings) -> Location | None:
    """Give the `home_folder`, or None where neither Spark's settings nor Hadoop's name a shared store."""
    if "spark.sparkdl.home" in settings:
        return locate(settings["spark.sparkdl.home"])
    return on_default_file_system(".sparkdl-sync", _NAME_HOME)


def build(own: Settings, site: Settings, program: Program, packed: str | None, *, gpu: bool) -> SparkSubmit:
    """Build the call from the job's `own` settings and the `site`'s spark-defaults.conf. Nothing is uploaded yet."""
    settings = dict(own)
    uploads = {}
    known = {**site, **own}
    in_cluster = own["spark.submit.deployMode"] == "cluster"
    files = list(program.files)
    if in_cluster and (marked := [word for word in program.arguments if "{{" in word or "}}" in word]):
        raise UsageError(f"YARN would rewrite the double braces in '{marked[0]}'. Rename it, or use client mode.")

    def cached(members: archive.Members, stem: str) -> str:
        target = archive.cached_path(members, home_folder(known) / "archives", stem)
        uploads[target] = members
        return str(target)

    def add(name: str, values: Sequence[str]) -> None:
        if values:
            settings[name] = ",".join(filter(None, [settings.get(name, site.get(name)), *values]))

    def set_in_containers(variables: Settings) -> None:
        for prefix in _CONTAINER_VARIABLES:
            settings.update({f"{prefix}.{name}": value for name, value in variables.items()})

    if Executor.of(known).gpus and known.get(DISCOVERY, f"./{DISCOVERY_SCRIPT}") == f"./{DISCOVERY_SCRIPT}":
        files.append(str(shipped("conf") / DISCOVERY_SCRIPT))
    if not {"spark.yarn.jars", "spark.yarn.archive"} & known.keys():
        # Spark would otherwise upload its own jars with every job.
        jars = {jar.name: jar for jar in (spark_home() / "jars").glob("*.jar")}
        settings["spark.yarn.archive"] = cached(jars, "spark")
    if hadoop_settings().get("fs.defaultFS", "").startswith("viewfs:") and _STAGING not in known:
        # Spark copies each archive that is not on its staging folder's file system, and ours have resolved addresses.
        settings[_STAGING] = str(home_folder(known) / "staging")
    if _ships_java(known):
        add("spark.yarn.dist.archives", [f"{cached(environment.java_members(java()), 'java')}#{_JAVA_FOLDER}"])
        set_in_containers({"JAVA_HOME": f"./{_JAVA_FOLDER}"})
    if keytab := keytabs.of_job(known):
        if not {keytabs.KEYTAB, "spark.yarn.keytab"} & known.keys():
            settings |= {keytabs.KEYTAB: keytab.path, keytabs.PRINCIPAL: keytab.principal}
        set_in_containers(keytabs.variables(keytab._replace(path=keytabs.IN_CONTAINERS)))
    if packed or "spark.pyspark.python" not in own:
        uri = _uri(packed) if packed else cached(environment.members(gpu=gpu), "environment")
        add("spark.yarn.dist.archives", [f"{uri}#environment"])
        settings["spark.pyspark.python"] = _PACKED_PYTHON
    if program.packages:
        files_in = {str(file.relative_to(program.packages)): file for file in program.packages.rglob("*")}
        members = {name: file for name, file in files_in.items() if file.is_file()}
        add("spark.yarn.dist.archives", [f"{cached(members, 'requirements')}#{_PACKAGES_FOLDER}"])
        for name in (f"{prefix}.PYTHONPATH" for prefix in _CONTAINER_VARIABLES):
            settings[name] = ":".join(filter(None, [known.get(name), f"./{_PACKAGES_FOLDER}"]))
    driver_python = settings["spark.pyspark.python"] if in_cluster else sys.executable
    settings.setdefault("spark.pyspark.driver.python", driver_python)
    add("spark.yarn.dist.files", list(map(_uri, files)))
    add("spark.submit.pyFiles", list(map(_uri, program.py_files)))
    return SparkSubmit(settings, program, uploads, keytab)


def _ships_java(settings: Settings) -> bool:
    """Decide whether containers get this machine's Java. A site that provides Spark's jars has a Java for them."""
    if _SHIP_JAVA in settings:
        return is_on(settings, _SHIP_JAVA)
    arranged = {"spark.yarn.jars", "spark.yarn.archive", *(f"{prefix}.JAVA_HOME" for prefix in _CONTAINER_VARIABLES)}
    release = spark_release()
    needs_java_17 = release is not None and release.major >= 4
    return needs_java_17 and not arranged & settings.keys()


def with_discovery(own: Settings, site: Settings) -> dict[str, str]:
    """Use the shipped discovery script, unless the site or the job has its own."""
    known = {**site, **own}
    wanted = Executor.of(known).gpus and not {DISCOVERY, "spark.resources.discoveryPlugin"} & known.keys()
    return dict(own) | ({DISCOVERY: f"./{DISCOVERY_SCRIPT}"} if wanted else {})


def _uri(path: str) -> str:
    location = locate(path)
    if not location.exists():
        raise UsageError(f"There is no file {location}.{location.suggestion()}")
    if "," in str(location):
        raise UsageError(f"Spark cannot ship {location}, because its path has a comma. Move it.")
    return Path(location.path).as_uri() if location.is_local else str(location)
