"""How each kind of a gang's traffic is protected, and what the site demands of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

ALLOW_UNENCRYPTED = "spark.sparkdl.allowUnencrypted"

Protection = Literal["encrypted", "local", "clear", "unknown"]

_SUBJECTS = {"spark": "Spark's own", "rendezvous": "rendezvous", "gradients": "gradients"}
_PROTECTIONS = {"encrypted": "encrypted", "local": "within one host", "clear": "NOT encrypted", "unknown": "not known"}


@dataclass(frozen=True)
class Site:
    """What the Spark that launches a gang says about its traffic."""

    spark: Protection = "local"  # of Spark's own traffic, which carries the job and the attempt's certificate
    demanded_by: str | None = None  # the setting that forbids traffic in clear between hosts


def described(traffic: Mapping[str, str]) -> str:
    """Put the protection of each kind of traffic into words."""
    return "; ".join(f"{_SUBJECTS[kind]} {_PROTECTIONS[protection]}" for kind, protection in traffic.items())
