"""Finds Java, Spark and the site's Spark settings, without starting or importing any of them."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage.hadoop_settings import CONTAINER_PROPERTIES
from sparkdl_sync.text import decode_text

_OLDEST_LINE = (3, 5)
_CHANGE_HOME = "Point SPARK_HOME at a newer one, or unset it to use pip's."


class Release(NamedTuple):
    """A release of Spark."""

    major: int
    minor: int
    patch: int = 0

    @classmethod
    def parse(cls, version: str) -> Release:
        """Read a version. What a vendor appends, as in 3.5.1-amzn-0, is ignored."""
        return cls(*map(int, re.findall(r"\d+", version)[:3]))

    @property
    def line(self) -> tuple[int, int]:
        """The numbers that its maintenance releases share."""
        return self.major, self.minor

    def require_supported(self, fix: str) -> None:
        """Refuse a release that is too old."""
        if self.line < _OLDEST_LINE:
            raise UsageError(f"Spark {self} is too old: sparkdl-sync needs Spark 3.5 or newer. {fix}")

    def __str__(self) -> str:
        return ".".join(map(str, self))


def java() -> str:
    """Find the java program that Spark would run."""
    home = os.environ.get("JAVA_HOME")
    found = shutil.which(str(Path(home, "bin", "java")) if home else "java")
    if found is None:
        where = f"JAVA_HOME={home} has no bin/java" if home else "there is no java on the PATH"
        raise UsageError(f"Spark needs Java 17 or newer, and {where}. Install it, or correct JAVA_HOME.")
    return found


def spark_home() -> Path:
    """Find Spark: at SPARK_HOME, or else inside the installed pyspark."""
    home = Path(os.environ.get("SPARK_HOME") or _pyspark_folder())
    if not (home / "bin" / "spark-submit").exists():
        raise UsageError(f"There is no bin/spark-submit in {home}. Correct SPARK_HOME, or install pyspark.")
    return home


def _pyspark_folder() -> Path:
    spec = importlib.util.find_spec("pyspark")
    return Path(spec.origin if spec and spec.origin else ".").parent


def _release_in(home: Path) -> Release | None:
    jar = next((home / "jars").glob("spark-core_*-*.*.*.jar"), None)
    return Release.parse(jar.stem.split("-", 2)[2]) if jar else None


def spark_release() -> Release | None:
    """Give the release in `spark_home`, or None if its jars are elsewhere. One that is too old is refused."""
    release = _release_in(spark_home())
    if release:
        release.require_supported(_CHANGE_HOME)
    return release


def home_for(pyspark: Release, master: str) -> Path:
    """Find the Spark for a driver that has imported `pyspark`. The JVM and its Python workers must match that."""
    release = _release_in(spark_home())
    if release is None or release.line == pyspark.line:
        return spark_home()
    if master.startswith("local") and _release_in(_pyspark_folder()):
        return _pyspark_folder()
    release.require_supported(_CHANGE_HOME)
    raise UsageError(
        f"SPARK_HOME={spark_home()} has Spark {release}, and this Python has pyspark {pyspark}. "
        f"Run `pip install pyspark=={release}`, or unset SPARK_HOME. `sparkdl-sync submit` works as it is."
    )


def site_settings() -> dict[str, str]:
    """Read the site's spark-defaults.conf, if it has one."""
    file = Path(os.environ.get("SPARK_CONF_DIR") or spark_home() / "conf") / "spark-defaults.conf"
    return read_properties(file) if file.exists() else {}


def site_settings_if_any() -> dict[str, str]:
    """Give the `site_settings`, in a process that may have no Spark installation, such as a container's."""
    try:
        return site_settings()
    except UsageError:
        return {}


def container_settings() -> dict[str, str]:
    """Read the job's Spark settings from the working folder of a YARN container. Elsewhere there are none."""
    return read_properties(CONTAINER_PROPERTIES) if CONTAINER_PROPERTIES.exists() else {}


def encode_properties(settings: Mapping[str, str]) -> bytes:
    """Write settings in the form of spark-defaults.conf."""

    def escaped(text: str) -> str:
        return re.sub(r"([\\ =:])", r"\\\1", text).replace("\n", "\\n")

    return "".join(f"{escaped(name)}={escaped(value)}\n" for name, value in settings.items()).encode()


def read_properties(file: Path) -> dict[str, str]:
    """Read a file in the form of spark-defaults.conf."""
    text = re.sub(r"\\\r?\n\s*", "", decode_text(file.read_bytes(), file))
    pairs = (re.match(r"\s*([^\s=:#!][^\s=:]*)\s*[=:]?\s*(.*)", line) for line in text.splitlines())
    return {pair[1]: re.sub(r"\\([=:\\ ])", r"\1", pair[2].strip()) for pair in pairs if pair}
