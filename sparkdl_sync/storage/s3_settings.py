"""Turns Hadoop's fs.s3a settings and AWS's variables into the options of pyarrow's S3 client.

Hadoop's settings reach every container, so they come first. A setting that chooses an identity or an encryption is
honoured, refused or warned about by name.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sparkdl_sync.errors import UsageError

_AMAZON_HOST = re.compile(r"(?:\w+://)?([^/:]+)\.amazonaws\.com(?:\.cn)?(?::\d+)?/?", re.IGNORECASE)
_REGION = re.compile(r"(?:^|[.-])([a-z]{2}(?:-gov|-iso[a-z]?)?-[a-z]+-\d+)(?:\.|$)")
_ANY_KEY_STORE = "hadoop.security.credential.provider.path"
_KEYS_ADVICE = "Put the keys in fs.s3a.access.key and fs.s3a.secret.key."
_PROVIDERS = "aws.credentials.provider"
_ROLE_PROVIDER = "AssumedRoleCredentialProvider"
# These take keys from the settings, or from a source that pyarrow's client looks in too.
_USUAL_PROVIDERS = re.compile(
    "(Simple|Temporary|Anonymous|EnvironmentVariable|Profile|InstanceProfile|IAMInstance|(EC2)?Container|Default"
    "|WebIdentityToken(File)?)(AWS)?Credentials?Provider(Chain|Wrapper)?"
)


class S3Settings:
    """The settings of one bucket. Its own, under fs.s3a.bucket.NAME, override the general ones."""

    def __init__(self, bucket: str, hadoop: Mapping[str, str], variables: Mapping[str, str]) -> None:
        self._bucket = bucket
        self._hadoop = hadoop
        self._variables = variables

    def client_options(self, resolve_region: Callable[[str], str]) -> dict[str, Any]:
        """Give the arguments of `S3FileSystem`. `resolve_region` asks Amazon where a bucket is."""
        if (name := self._encryption()) and self._value(name).upper().startswith(("SSE-C", "CSE-")):
            raise UsageError(
                f"{self._key(name)} is {self._value(name)}, and sparkdl-sync cannot encrypt or decrypt with a key of "
                f"your own. Use a bucket that has default encryption, and add {self._clearing(name)}."
            )
        identity = self._identity()
        endpoint = self._endpoint()
        region = self._region(endpoint) or resolve_region(self._bucket)
        if not endpoint and self._value("endpoint.fips").lower() == "true":
            endpoint = f"s3-fips.{region}.amazonaws.com"
        options = identity | {
            "endpoint_override": endpoint or None,
            "scheme": "http" if self._value("connection.ssl.enabled") == "false" else "https",
            "region": region,
        }
        # These endpoints take a bucket's name only as a part of the host's.
        if _amazon_service(endpoint).startswith(("s3-fips", "s3-accelerate")):
            options["force_virtual_addressing"] = True
        return options

    def require_writable(self) -> None:
        """Refuse to write objects that would lack the encryption that the settings ask for."""
        name = self._encryption()
        # Amazon encrypts every new object with AES256 unasked. Another server may not.
        if name and (self._value(name).upper() != "AES256" or self.is_other_server()):
            raise UsageError(
                f"{self._key(name)} is {self._value(name)}, which sparkdl-sync cannot ask S3 for, so it does not write "
                f"to {self._bucket}. Make that the bucket's default encryption, and add {self._clearing(name)}."
            )

    def warnings(self) -> Iterator[str]:
        """Yield a message for each setting that is not followed, though the result may be the same."""
        if self._hadoop.get(_ANY_KEY_STORE) and not self._has_keys():
            yield f"Any S3 keys in {_ANY_KEY_STORE} are not used, because only Java can read it. {_KEYS_ADVICE}"
        if self._value("assumed.role.arn") and not self._assumes_role():
            yield (
                f"{self._key('assumed.role.arn')} is not used, as in Hadoop. To assume the role, set "
                f"fs.s3a.{_PROVIDERS}=org.apache.hadoop.fs.s3a.auth.{_ROLE_PROVIDER}."
            )

    def is_other_server(self) -> bool:
        """Tell whether the server is not Amazon's own."""
        endpoint = self._endpoint()
        return bool(endpoint) and not _amazon_service(endpoint)

    def _endpoint(self) -> str:
        named = self._value("endpoint")
        # Spark 3.5 fills in the global endpoint where none is set. Given to pyarrow, it serves only us-east-1.
        for endpoint in (named, self._variable("AWS_ENDPOINT_URL_S3"), self._variable("AWS_ENDPOINT_URL")):
            if endpoint and _amazon_service(endpoint) != "s3":
                return endpoint
        return ""

    def _region(self, endpoint: str) -> str:
        """Give the region to sign for, or an empty string if Amazon must be asked."""
        service = _amazon_service(endpoint)
        in_host = _REGION.search(service.replace("external-1", "us-east-1"))
        named = self._value("endpoint.region") or (in_host[1] if in_host else "")
        usual = self._variable("AWS_REGION") or self._variable("AWS_DEFAULT_REGION")
        return named or usual or ("us-east-1" if self.is_other_server() else "")

    def _identity(self) -> dict[str, Any]:
        # Without keys, the client would go on as whoever AWS's usual sources name, which may be the node itself.
        if (name := self._needing_java()) and not self._has_keys():
            raise UsageError(
                f"{self._key(name)} names a source of S3's keys that only Java can use. {_KEYS_ADVICE} "
                f"To use AWS's usual sources instead, add {self._clearing(name)}."
            )
        if self._assumes_role():
            return self._role()
        if self._providers()[:1] == ["AnonymousAWSCredentialsProvider"]:
            return {"anonymous": True}
        return {
            "access_key": self._value("access.key") or None,
            "secret_key": self._value("secret.key") or None,
            "session_token": self._value("session.token") or None,
        }

    def _needing_java(self) -> str | None:
        """Name the setting that chooses a source of keys which pyarrow's client lacks, if one does."""
        if not all(map(_USUAL_PROVIDERS.fullmatch, self._providers())):
            return self._providers_setting()
        return next(filter(self._value, ("security.credential.provider.path", "delegation.token.binding")), None)

    def _role(self) -> dict[str, Any]:
        if not self._value("assumed.role.arn"):
            raise UsageError(f"{self._key(_PROVIDERS)} asks for an unnamed role. Set fs.s3a.assumed.role.arn.")
        fixes = {
            "access.key": "Put the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            "assumed.role.policy": "Name a role that has only those rights",
            "assumed.role.sts.endpoint": "Put the address in AWS_ENDPOINT_URL_STS",
        }
        for name, fix in fixes.items():
            if self._value(name):
                raise UsageError(
                    f"sparkdl-sync cannot assume a role with {self._key(name)}. {fix}, and add {self._clearing(name)}."
                )
        return {
            "role_arn": self._value("assumed.role.arn"),
            "session_name": self._value("assumed.role.session.name") or None,
            "external_id": self._value("assumed.role.external.id") or None,
        }

    def _assumes_role(self) -> bool:
        return _ROLE_PROVIDER in self._value(_PROVIDERS)

    def _providers(self) -> list[str]:
        """Name the classes that give the keys, without their packages."""
        return [name.rpartition(".")[2] for name in self._value(self._providers_setting()).replace(",", " ").split()]

    def _providers_setting(self) -> str:
        """With a role, the keys serve to assume it."""
        return "assumed.role.credentials.provider" if self._assumes_role() else _PROVIDERS

    def _has_keys(self) -> bool:
        return bool(self._value("secret.key") or self._variable("AWS_SECRET_ACCESS_KEY"))

    def _encryption(self) -> str | None:
        """Name the setting that chooses an encryption, if one does. A bucket's own wins under either name."""
        names = ("encryption.algorithm", "server-side-encryption-algorithm")
        own = [name for name in names if self._key(name) != f"fs.s3a.{name}"]
        return next(filter(self._value, own or names), None)

    def _key(self, name: str) -> str:
        own = f"fs.s3a.bucket.{self._bucket}.{name}"
        return own if own in self._hadoop else f"fs.s3a.{name}"

    def _value(self, name: str) -> str:
        return self._hadoop.get(self._key(name), "")

    def _variable(self, name: str) -> str:
        return self._variables.get(name, "")

    def _clearing(self, name: str) -> str:
        """Give the option that empties a setting for this bucket alone."""
        return f"--conf spark.hadoop.fs.s3a.bucket.{self._bucket}.{name}="


def _amazon_service(endpoint: str) -> str:
    """Give what precedes amazonaws.com in an endpoint of Amazon's S3, and an empty string for any other."""
    match = _AMAZON_HOST.fullmatch(endpoint)
    # A private server on EC2 has a name under amazonaws.com too.
    return match[1].lower() if match and re.search(r"(^|\.)s3($|[.-])", match[1].lower()) else ""
