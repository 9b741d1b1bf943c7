"""Reads from Spark's settings whether its traffic is encrypted, and whether the site demands that of ours too."""

from __future__ import annotations

from sparkdl_sync.cluster.spark.resources import Settings, is_local, is_on
from sparkdl_sync.cluster.spark.security import (
    AES,
    AUTHENTICATE,
    ENCRYPTED_BY_DEFAULT,
    SASL_ENCRYPTION,
    SASL_FALLBACK,
    SHUFFLE_SERVICE,
    TLS,
)
from sparkdl_sync.runs.traffic import ALLOW_UNENCRYPTED, Protection, Site

_DEMANDS = (AES, SASL_ENCRYPTION, TLS, "spark.network.sasl.serverAlwaysEncrypt", "spark.ssl.enabled")


def site_of(settings: Settings, spark_version: str) -> Site:
    """Describe a Spark's site. The encryption that we have turned on ourselves is no demand."""
    demands = [name for name in _DEMANDS if is_on(settings, name)]
    if is_on(settings, ENCRYPTED_BY_DEFAULT) and AES in demands:
        demands.remove(AES)
    is_binding = demands and not is_on(settings, ALLOW_UNENCRYPTED)
    return Site(_protection(settings, spark_version), demands[0] if is_binding else None)


def _protection(settings: Settings, spark_version: str) -> Protection:
    if is_local(settings.get("spark.master")):
        return "local"
    if is_on(settings, TLS) and not spark_version.startswith("3."):  # Spark 3 ignores the setting.
        return "encrypted"
    if not is_on(settings, AUTHENTICATE):  # Both of Spark's own ciphers take their key from it.
        return "clear"
    if is_on(settings, SASL_ENCRYPTION):
        return "encrypted"
    if not is_on(settings, AES):
        return "clear"
    # A shuffle service with no AES is then served in clear, and its settings are not ours to see.
    may_fall_back = is_on(settings, SHUFFLE_SERVICE) and is_on({SASL_FALLBACK: "true", **settings}, SASL_FALLBACK)
    return "unknown" if may_fall_back else "encrypted"
