"""A Kerberos realm on loopback, served by MIT's KDC, and the settings that secure a cluster with it."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from deploy.testcluster.ports import free_address

NAME = "SPARKDL.TEST"
PROGRAMS = ("krb5kdc", "kadmin.local", "kdb5_util", "kinit")
_SERVICES = ("hdfs/localhost", "yarn/localhost", "HTTP/localhost")
_USER = "alice"


class Realm:
    """It runs within a `with` block. Its one ordinary user is alice, and its services are on the host localhost."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.users_keytab = folder / "alice.keytab"
        self._services_keytab = folder / "services.keytab"
        self._file = folder / "krb5.conf"

    def __enter__(self) -> Realm:
        address = free_address()
        self._file.write_text(
            f"[libdefaults]\ndefault_realm = {NAME}\nrdns = false\ndns_canonicalize_hostname = false\n"
            f"dns_lookup_kdc = false\nudp_preference_limit = 1\n[realms]\n{NAME} = {{\nkdc = {address}\n"
            f"kdc_listen = {address}\nkdc_tcp_listen = {address}\n"
            f"database_name = {self.folder}/principals\nkey_stash_file = {self.folder}/stash\n}}\n"
        )
        self._run("kdb5_util", "create", "-s", "-P", "for tests")
        for name in (*_SERVICES, _USER):
            self._run("kadmin.local", "addprinc", "-randkey", name)
            self._run("kadmin.local", "ktadd", "-k", self._keytab_of(name), name)
        self._kdc = subprocess.Popen(["krb5kdc", "-n"], env=self._tool_variables())
        return self

    def __exit__(self, *_: object) -> None:
        self._kdc.kill()
        self._kdc.wait()

    @property
    def variables(self) -> dict[str, str]:
        """What points a program, in C or in Java, at this realm. It gives no ticket."""
        return {
            "KRB5_CONFIG": str(self._file),
            "KRB5CCNAME": str(self.folder / "no-ticket"),
            "JAVA_TOOL_OPTIONS": f"-Djava.security.krb5.conf={self._file}",
        }

    def log_in(self, name: str, lifetime: str = "1d") -> dict[str, str]:
        """Get a ticket, and give the variables with which a program uses it."""
        cache = self.folder / f"ticket-{name.partition('/')[0]}-{lifetime}"
        self._run("kinit", "-l", lifetime, "-c", cache, "-kt", self._keytab_of(name), name)
        return self.variables | {"KRB5CCNAME": str(cache)}

    def hadoop_settings(self) -> dict[str, object]:
        """Give the settings for Kerberos, block tokens and encrypted transfer in HDFS and YARN."""
        settings: dict[str, object] = {
            "hadoop.security.authentication": "kerberos",
            "hadoop.rpc.protection": "privacy",
            "dfs.block.access.token.enable": "true",
            "dfs.data.transfer.protection": "privacy",
            "dfs.encrypt.data.transfer.cipher.suites": "AES/CTR/NoPadding",
            "dfs.web.authentication.kerberos.principal": f"HTTP/localhost@{NAME}",
            "ignore.secure.ports.for.testing": "true",
        }
        for daemon in ("namenode", "datanode"):
            settings[f"dfs.{daemon}.kerberos.principal"] = f"hdfs/localhost@{NAME}"
            settings[f"dfs.{daemon}.keytab.file"] = self._services_keytab
        for daemon in ("resourcemanager", "nodemanager"):
            settings[f"yarn.{daemon}.principal"] = f"yarn/localhost@{NAME}"
            settings[f"yarn.{daemon}.keytab"] = self._services_keytab
        return settings

    def web_settings(self, prefix: str) -> dict[str, object]:
        """Give the settings with which one of Hadoop's web servers asks its clients for a ticket."""
        return {
            f"{prefix}.type": "kerberos",
            f"{prefix}.kerberos.principal": f"HTTP/localhost@{NAME}",
            f"{prefix}.kerberos.keytab": self._services_keytab,
            f"{prefix}.kerberos.name.rules": "DEFAULT",
        }

    def _keytab_of(self, name: str) -> Path:
        return self.users_keytab if name == _USER else self._services_keytab

    def _run(self, *line: str | Path) -> None:
        subprocess.run(line, env=self._tool_variables(), check=True, capture_output=True)

    def _tool_variables(self) -> dict[str, str]:
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        return {"KRB5_CONFIG": str(self._file), "KRB5_KDC_PROFILE": str(self._file), "PATH": path}
