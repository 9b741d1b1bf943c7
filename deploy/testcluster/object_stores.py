"""Emulators of S3 and of Google Cloud Storage. Each keeps its objects in memory."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pyarrow import fs

from deploy.testcluster import jars
from deploy.testcluster.ports import free_address
from deploy.testcluster.servers import serving
from sparkdl_sync.cluster.spark.installation import java
from sparkdl_sync.environ import variables_set
from sparkdl_sync.resources import cache_folder

_FAKE_GCS_MODULE = "github.com/fsouza/fake-gcs-server"
_FAKE_GCS_VERSION = "v1.56.1"


@contextlib.contextmanager
def s3proxy(folder: Path, bucket: str) -> Iterator[dict[str, str]]:
    """Run S3Proxy, which checks each request's signature. Give the variables that point a client at it."""
    address = free_address()
    endpoint = f"http://{address}"
    properties = {
        "s3proxy.endpoint": endpoint,
        "s3proxy.authorization": "aws-v2-or-v4",
        "s3proxy.ignore-unknown-headers": "true",
        "s3proxy.identity": "name",
        "s3proxy.credential": "word",
        "jclouds.provider": "transient",
        "jclouds.identity": "none",
        "jclouds.credential": "none",
    }
    (folder / "s3proxy.conf").write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    (jar,) = jars.fetch(["org.gaul:s3proxy:3.0.0:jar-with-dependencies"])
    line = [java(), "-XX:TieredStopAtLevel=1", "-jar", jar, "--properties", folder / "s3proxy.conf"]
    variables = s3_variables(address)
    with serving(line, address, folder / "s3proxy.log"):
        with variables_set(variables):
            store = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)
            store.create_dir(bucket)
        yield variables


def s3_variables(address: str) -> dict[str, str]:
    """Give the variables with which an S3 client talks to one address, and never to EC2's metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ENDPOINT_URL_S3": f"http://{address}",
        "AWS_ACCESS_KEY_ID": "name",
        "AWS_SECRET_ACCESS_KEY": "word",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def fake_gcs_server(folder: Path, bucket: str) -> Iterator[dict[str, str]]:
    """Run fake-gcs-server, which needs Go the first time. Give the variables that point a client at it."""
    address = free_address()
    host, port = address.split(":")
    (folder / "buckets" / bucket).mkdir(parents=True)
    line = [
        _built_fake_gcs_server(),
        "-scheme=http",
        f"-host={host}",
        f"-port={port}",
        f"-public-host={address}",
        f"-external-url=http://{address}",
        "-backend=memory",
        f"-data={folder / 'buckets'}",
    ]
    with serving(line, address, folder / "fake-gcs-server.log"):
        yield {"STORAGE_EMULATOR_HOST": f"http://{address}"}


def _built_fake_gcs_server() -> Path:
    program = cache_folder() / "programs" / f"fake-gcs-server-{_FAKE_GCS_VERSION}" / "fake-gcs-server"
    if not program.exists():
        # Go's own installer puts it in a folder that not every shell has on its PATH.
        go = shutil.which("go") or shutil.which("go", path="/usr/local/go/bin")
        if go is None:
            raise RuntimeError("Go is needed to build fake-gcs-server. Install it, and put `go` on the PATH.")
        line = [go, "install", f"{_FAKE_GCS_MODULE}@{_FAKE_GCS_VERSION}"]
        subprocess.run(line, env=os.environ | {"GOBIN": str(program.parent)}, check=True)
    return program
