"""Gives a job's keytab to each of its processes.

Spark uses a keytab to make new tokens, but only its JVMs get them. So our Python processes log in for themselves.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from sparkdl_sync.cluster.spark.resources import Settings
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import kerberos

KEYTAB = "spark.kerberos.keytab"
PRINCIPAL = "spark.kerberos.principal"
# Spark ships the keytab itself to the application master alone, and refuses a second file of the same name.
IN_CONTAINERS = "sparkdl-sync.keytab"


def of_job(settings: Settings) -> kerberos.Keytab | None:
    """Give the keytab that a job's settings name, or else the one that this process logs in with."""
    path = settings.get(KEYTAB) or settings.get("spark.yarn.keytab")
    principal = settings.get(PRINCIPAL) or settings.get("spark.yarn.principal")
    if not path and not principal:
        return kerberos.keytab()
    if not path or not principal:
        raise UsageError(f"A keytab needs its principal. Give both --keytab and --principal ({KEYTAB}, {PRINCIPAL}).")
    file = Path(path.removeprefix("local:")).expanduser()
    if not file.is_file() or not os.access(file, os.R_OK):
        raise UsageError(f"The keytab {file} cannot be read. Give the path of a file on this machine.")
    return kerberos.Keytab(principal, str(file.absolute()))


def variables(keytab: kerberos.Keytab) -> dict[str, str]:
    """Give the environment variables that make a process log in with a keytab."""
    return {kerberos.KEYTAB: keytab.path, kerberos.PRINCIPAL: keytab.principal}


def shipped(keytab: kerberos.Keytab | None, settings: Settings, private: Path) -> dict[str, str]:
    """Give the setting that ships a keytab to every container. A copy waits in the folder `private`."""
    if keytab is None:
        return {}
    copy = Path(shutil.copy(keytab.path, private / IN_CONTAINERS))
    return {"spark.yarn.dist.files": ",".join(filter(None, [settings.get("spark.yarn.dist.files"), copy.as_uri()]))}
