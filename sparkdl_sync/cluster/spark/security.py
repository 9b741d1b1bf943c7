"""The settings that keep other users out of a Spark that we start or submit, and what a site's settings protect."""

from __future__ import annotations

import secrets

from sparkdl_sync.cluster.spark.installation import Release
from sparkdl_sync.cluster.spark.resources import Settings, is_local, is_on
from sparkdl_sync.console import say
from sparkdl_sync.runs.traffic import ALLOW_UNENCRYPTED, Protection, Site
from sparkdl_sync.storage.hadoop_settings import hadoop_settings

# It marks encryption that is our default, and so no demand of the site's.
ENCRYPTED_BY_DEFAULT = "spark.sparkdl.encryptedByDefault"
AUTHENTICATE = "spark.authenticate"
ENGINE_VERSION = "spark.network.crypto.authEngineVersion"
AES = "spark.network.crypto.enabled"
_CIPHER = "spark.network.crypto.cipher"
SASL_FALLBACK = "spark.network.crypto.saslFallback"
SASL_ENCRYPTION = "spark.authenticate.enableSaslEncryption"
TLS = "spark.ssl.rpc.enabled"
SHUFFLE_SERVICE = "spark.shuffle.service.enabled"
_SHUFFLE_TRACKING = "spark.dynamicAllocation.shuffleTracking.enabled"
_TOKEN_FILTER = "org.apache.spark.ui.JWSFilter"
# Earlier releases of these lines lack AES-GCM, or lose messages with it (SPARK-56227). Later lines have it whole.
_FIRST_WITH_SOUND_GCM = {(3, 5): 9, (4, 0): 4, (4, 1): 3}
_DEMANDS = (AES, SASL_ENCRYPTION, TLS, "spark.network.sasl.serverAlwaysEncrypt", "spark.ssl.enabled")


def defaults(site: Settings, job: Settings, release: Release | None) -> dict[str, str]:
    """Give the settings to add to the `site`'s spark-defaults.conf and to the `job`'s own.

    Of those two, only the site's use of a shuffle service is ever overridden. The result may hold secrets.
    """
    given = {**site, **job}
    added = {"spark.ui.enabled": "false"}
    if _master(given).startswith("local-cluster"):
        added |= _for_embedded_daemons(given, release)
    if AUTHENTICATE not in given:
        added |= _authentication(given, job)
    if is_on(given | added, AUTHENTICATE):
        added |= _encryption(given | added, release)
    return {name: value for name, value in added.items() if name not in given or name == SHUFFLE_SERVICE}


def _master(settings: Settings) -> str:
    return settings.get("spark.master", "local")


def _for_embedded_daemons(given: Settings, release: Release | None) -> dict[str, str]:
    """Give local-cluster's master and workers a secret, and lock their pages, which cannot be turned off."""
    added = {"spark.authenticate.secret": secrets.token_hex(32)}
    if release and release.major >= 4 and not is_on(given, "spark.ui.enabled"):
        added["spark.ui.filters"] = _TOKEN_FILTER
        added[f"spark.{_TOKEN_FILTER}.param.secretKey"] = secrets.token_urlsafe(48)
    return added


def _authentication(given: Settings, job: Settings) -> dict[str, str]:
    """Decide for a job whose settings do not authenticate. Then neither do the daemons that they point to.

    Spark has one switch for all its connections, and a daemon that does not authenticate rejects a client that does.
    """
    if _has_shared_master(given):
        return _unauthenticated(f"the master {_master(given)} has no secret. Its administrator can set {AUTHENTICATE}")
    if not _has_shuffle_service(given):
        return {AUTHENTICATE: "true"}
    if SHUFFLE_SERVICE in job:
        return _unauthenticated(f"its shuffle service does not authenticate. Leave out {SHUFFLE_SERVICE}")
    if is_on(given, "spark.dynamicAllocation.enabled") and not is_on(given, _SHUFFLE_TRACKING, default=True):
        return _unauthenticated(f"it needs a shuffle service that does not authenticate. Set {_SHUFFLE_TRACKING}=true")
    return {AUTHENTICATE: "true", SHUFFLE_SERVICE: "false"}  # Executors serve their own shuffle files.


def _unauthenticated(reason: str) -> dict[str, str]:
    say(f"This Spark is open to whoever reaches its ports, because {reason}.")
    return {AUTHENTICATE: "false"}


def _encryption(settings: Settings, release: Release | None) -> dict[str, str]:
    has_tls = is_on(settings, TLS) and release is not None and release.major >= 4  # Spark 3 ignores the setting.
    if AES in settings or is_on(settings, SASL_ENCRYPTION) or has_tls:
        return {}
    added = {AES: "true", ENCRYPTED_BY_DEFAULT: "true"}
    # Both ends must have the same cipher and engine, which they do not negotiate. With a daemon that has no AES at
    # all, a client falls back to SASL.
    if _has_shared_master(settings):
        return added
    if _has_shuffle_service(settings):
        of_service = hadoop_settings()
        return added | {name: of_service[name] for name in (_CIPHER, ENGINE_VERSION) if name in of_service}
    added |= {ENGINE_VERSION: "2", SASL_FALLBACK: "false"}
    if release and release.patch >= _FIRST_WITH_SOUND_GCM.get(release.line, 0):
        added[_CIPHER] = "AES/GCM/NoPadding"
    return added


def _has_shared_master(settings: Settings) -> bool:
    """Tell whether the master is one, such as a standalone master, whose jobs must all have its secret."""
    return not _master(settings).startswith(("local", "yarn", "k8s://"))


def _has_shuffle_service(settings: Settings) -> bool:
    return is_on(settings, SHUFFLE_SERVICE) and not _master(settings).startswith("local")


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
    may_fall_back = is_on(settings, SHUFFLE_SERVICE) and is_on(settings, SASL_FALLBACK, default=True)
    return "unknown" if may_fall_back else "encrypted"
