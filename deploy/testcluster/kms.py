"""Hadoop's own key server for encryption zones, secured with Kerberos."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from deploy.testcluster import plain_hadoop
from deploy.testcluster.ports import free_address
from deploy.testcluster.realm import Realm
from deploy.testcluster.servers import serving
from deploy.testcluster.settings import write_logging, write_xml

_JARS = (
    "org.apache.hadoop:hadoop-kms:3.4.1",
    "io.dropwizard.metrics:metrics-core:3.2.4",
    "org.bouncycastle:bcprov-jdk18on:1.82",
    "org.slf4j:jul-to-slf4j:1.7.36",
)


@contextlib.contextmanager
def kms(realm: Realm, key_store: str) -> Iterator[str]:
    """Serve the keys of a store to every user of a realm within the block, and give the key provider's URI."""
    folder = realm.folder / "kms"
    address = free_address()
    host, port = address.split(":")
    site = {
        "hadoop.kms.http.host": host,
        "hadoop.kms.http.port": port,
        "hadoop.kms.key.provider.uri": key_store,
        "hadoop.kms.key.authorization.enable": "false",
        "hadoop.http.temp.dir": folder / "web",
    }
    write_xml(folder / "kms-site.xml", site | realm.web_settings("hadoop.kms.authentication"))
    write_xml(folder / "kms-acls.xml", {})
    write_xml(folder / "core-site.xml", {})
    logging = write_logging(folder)
    options = [f"-Dkms.{name}.dir={folder}" for name in ("config", "log")]
    options += ["-Dlevel=WARN", f"-Dlog4j.configuration={logging.as_uri()}"]
    line = plain_hadoop.java_command("org.apache.hadoop.crypto.key.kms.server.KMSWebServer", folder, _JARS, options)
    with serving(line, address, folder / "output.log", env=realm.variables):
        yield f"kms://http@localhost:{port}/kms"
