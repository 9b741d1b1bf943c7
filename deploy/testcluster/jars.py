"""Fetches jars and compiles Java, with the Ivy and the Janino that pyspark ships, so that no other tool is needed."""

from __future__ import annotations

import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from sparkdl_sync.cluster.spark.installation import java, spark_home
from sparkdl_sync.resources import cache_folder


def fetch(coordinates: Sequence[str]) -> list[Path]:
    """Each coordinate is group:name:version, with an optional :classifier. Dependencies are not followed."""
    cache = cache_folder() / "jars"
    folder = cache / hashlib.sha256(" ".join(coordinates).encode()).hexdigest()[:12]
    if not (folder / "ready").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "ivy.xml").write_text(
            '<ivy-module version="2.0" xmlns:m="http://ant.apache.org/ivy/maven"><info organisation="a" module="b"/>'
            f'<dependencies defaultconf="default->master">{"".join(map(_dependency, coordinates))}</dependencies>'
            "</ivy-module>"
        )
        ivy = next((spark_home() / "jars").glob("ivy-*.jar"))
        options = ["-ivy", "ivy.xml", "-cache", str(cache / "ivy"), "-retrieve", "[artifact].[ext]", "-warn"]
        if settings := os.environ.get("IVY_SETTINGS"):
            options += ["-settings", os.path.abspath(settings)]
        done = subprocess.run([java(), "-jar", ivy, *options], cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(
                f"Could not fetch {', '.join(coordinates)}:\n{(done.stdout + done.stderr)[-2000:]}\n"
                "To use a Maven mirror, name an Ivy settings file in IVY_SETTINGS."
            )
        (folder / "ready").touch()
    return sorted(folder.glob("*.jar"))


def hadoop() -> list[Path]:
    """The daemons' class path, in the Hadoop version that pyspark was built with."""
    own = spark_home() / "jars"
    client = sorted(own.glob("hadoop-client-*.jar"))
    version = client[0].stem.rpartition("-")[2]
    more = [
        f"org.apache.hadoop:hadoop-client-minicluster:{version}",
        "org.bouncycastle:bcprov-jdk18on:1.82",
        "org.bouncycastle:bcpkix-jdk18on:1.82",
        "org.bouncycastle:bcutil-jdk18on:1.82",
        "javax.xml.bind:jaxb-api:2.3.1",
        "javax.activation:javax.activation-api:1.2.0",
        "commons-logging:commons-logging:1.3.5",
        "ch.qos.reload4j:reload4j:1.2.26",
        "org.slf4j:slf4j-api:2.0.17",
        "org.slf4j:slf4j-reload4j:2.0.17",
    ]
    return client + fetch(more)


def compile_into(folder: Path, source: Path) -> None:
    own = spark_home() / "jars"
    compiler = os.pathsep.join(map(str, [*own.glob("janino-*.jar"), *own.glob("commons-compiler-*.jar")]))
    main = "org.codehaus.commons.compiler.samples.CompilerDemo"
    options = ["-d", str(folder), "-classpath", os.pathsep.join(map(str, hadoop()))]
    subprocess.run([java(), "-cp", compiler, main, *options, source], check=True)


def _dependency(coordinate: str) -> str:
    group, name, version, *classifier = coordinate.split(":")
    artifact = f'<artifact name="{name}" type="jar" m:classifier="{classifier[0]}"/>' if classifier else ""
    return f'<dependency org="{group}" name="{name}" rev="{version}" transitive="false">{artifact}</dependency>'
