"""Reads from Spark's settings whether its traffic is encrypted, and whether the site demands that of ours too."""

from __future__ import annotations

from sparkdl_sync.cluster.spark.resources import Settings, is_local, is_on
from sparkdl_sync.runs.traffic import ALLOW_UNENCRYPTED, Protection, Site

_AES = "spark.network.crypto.enabled"
_SASL = "spark.authenticate.enableSaslEncryption"
_TLS = "spark.ssl.rpc.enabled"
_DEMANDS = (_AES, _SASL, _TLS, "spark.network.sasl.serverAlwaysEncrypt", "spark.ssl.enabled")
_OUR_DEFAULT = "spark.sparkdl.encryptedByDefault"


def site_of(settings: Settings, spark_version: str) -> Site:
    """Describe a Spark's site. The encryption that we have turned on ourselves is no demand."""
    demands = [name for name in _DEMANDS if is_on(settings, name)]
    if is_on(settings, _OUR_DEFAULT) and _AES in demands:
        demands.remove(_AES)
    is_binding = demands and not is_on(settings, ALLOW_UNENCRYPTED)
    return Site(_protection(settings, spark_version), demands[0] if is_binding else None)


def _protection(settings: Settings, spark_version: str) -> Protection:
    if is_local(settings.get("spark.master")):
        return "local"
    # Both of Spark's own ciphers take their key from its authentication. Spark 3 has no TLS for this traffic.
    has_cipher = is_on(settings, "spark.authenticate") and (is_on(settings, _AES) or is_on(settings, _SASL))
    has_tls = is_on(settings, _TLS) and not spark_version.startswith("3.")
    return "encrypted" if has_cipher or has_tls else "clear"
