"""Hadoop's fs.s3a settings are followed, refused or warned about. No test here opens a connection."""

import re

import pytest

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage.s3_settings import S3Settings
from tests.storage.hadoop_defaults import core_defaults

KEYS = {"access.key": "name", "secret.key": "word"}
ROLE = {
    "aws.credentials.provider": "org.apache.hadoop.fs.s3a.auth.AssumedRoleCredentialProvider",
    "assumed.role.arn": "arn:aws:iam::123456789012:role/trainer",
}
WHERE_AMAZON_SAYS = "ap-south-1"


def settings_of(own, variables=None, **others):
    """Put a site's settings over Hadoop's defaults, as a container sees them."""
    hadoop = core_defaults() | {f"fs.s3a.{name}": value for name, value in own.items()} | others
    return S3Settings("photos", hadoop, variables or {})


def options_of(own, variables=None):
    return settings_of(own, variables).client_options({"photos": WHERE_AMAZON_SAYS}.get)


def test_hadoops_defaults_change_nothing_and_cause_no_refusal_or_warning():
    settings = settings_of({})
    settings.require_writable()
    assert list(settings.warnings()) == []
    assert options_of({}) == S3Settings("photos", {}, {}).client_options(lambda _: WHERE_AMAZON_SAYS)


@pytest.mark.parametrize(
    ("endpoint", "used", "region"),
    [
        ("", None, WHERE_AMAZON_SAYS),
        ("s3.amazonaws.com", None, WHERE_AMAZON_SAYS),  # Spark 3.5 sets this one.
        ("https://S3.amazonaws.com:443/", None, WHERE_AMAZON_SAYS),
        ("s3.eu-west-1.amazonaws.com", "same", "eu-west-1"),
        ("s3-us-west-2.amazonaws.com", "same", "us-west-2"),
        ("s3-external-1.amazonaws.com", "same", "us-east-1"),
        ("s3.dualstack.ap-southeast-2.amazonaws.com", "same", "ap-southeast-2"),
        ("s3-fips.us-gov-west-1.amazonaws.com", "same", "us-gov-west-1"),
        ("s3.cn-north-1.amazonaws.com.cn", "same", "cn-north-1"),
        ("https://bucket.vpce-1a2b3c4d-5e6f.s3.eu-central-1.vpce.amazonaws.com", "same", "eu-central-1"),
        ("s3-accelerate.amazonaws.com", "same", WHERE_AMAZON_SAYS),
        ("http://minio.example:9000", "same", "us-east-1"),
        ("ec2-192-0-2-1.eu-west-1.compute.amazonaws.com:9000", "same", "us-east-1"),
    ],
)
def test_requests_are_signed_for_the_region_of_the_bucket(endpoint, used, region):
    options = options_of({"endpoint": endpoint})
    assert (options["endpoint_override"], options["region"]) == (used and endpoint, region)


def test_spark_3s_endpoint_does_not_hide_the_one_in_the_environment():
    options = options_of({"endpoint": "s3.amazonaws.com"}, {"AWS_ENDPOINT_URL": "http://minio.example"})
    assert options["endpoint_override"] == "http://minio.example"


def test_a_buckets_own_settings_come_before_the_general_ones_and_those_before_the_environment():
    own = KEYS | {"bucket.photos.secret.key": "own", "bucket.other.access.key": "other", "endpoint.region": "eu-west-3"}
    options = options_of(own, {"AWS_REGION": "us-east-2"})
    assert (options["access_key"], options["secret_key"], options["region"]) == ("name", "own", "eu-west-3")


def test_a_role_is_assumed_only_with_hadoops_provider_of_roles():
    assert options_of(ROLE)["role_arn"] == ROLE["assumed.role.arn"]
    assert list(settings_of(ROLE).warnings()) == []
    assert "role_arn" not in options_of({"assumed.role.arn": ROLE["assumed.role.arn"]})


@pytest.mark.parametrize(
    ("own", "named"),
    [
        ({"security.credential.provider.path": "jceks://hdfs/keys.jceks"}, "security.credential.provider.path"),
        ({"aws.credentials.provider": "com.example.VaultProvider"}, "aws.credentials.provider"),
        ({"delegation.token.binding": "com.example.Binding"}, "delegation.token.binding"),
        ({"encryption.algorithm": "SSE-C"}, "encryption.algorithm"),
        ({"bucket.photos.encryption.algorithm": "CSE-KMS"}, "bucket.photos.encryption.algorithm"),
        ({"server-side-encryption-algorithm": "SSE-C"}, "server-side-encryption-algorithm"),
        (ROLE | {"assumed.role.policy": "{}"}, "assumed.role.policy"),
        (ROLE | KEYS, "access.key"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name_with_a_fix_that_works(own, named):
    with pytest.raises(UsageError, match=re.escape(f"fs.s3a.{named}")) as raised:
        options_of(own)
    (cleared,) = re.findall(r"--conf spark\.hadoop\.fs\.s3a\.(\S+)=", str(raised.value))
    options = options_of(own | {cleared: ""})
    assert options["region"] == WHERE_AMAZON_SAYS


def test_a_bucket_that_wants_a_kms_key_is_read_but_not_written():
    own = {"encryption.algorithm": "SSE-KMS"}
    assert options_of(own) == options_of({})
    with pytest.raises(UsageError, match=r"SSE-KMS.*default encryption"):
        settings_of(own).require_writable()
    settings_of({"encryption.algorithm": "AES256"}).require_writable()


def test_a_server_that_may_not_encrypt_unasked_is_not_written_where_the_settings_ask_for_encryption():
    own = {"encryption.algorithm": "AES256", "endpoint": "minio.example"}
    with pytest.raises(UsageError, match=r"AES256.*bucket\.photos\.encryption\.algorithm="):
        settings_of(own).require_writable()
    settings_of(own | {"bucket.photos.encryption.algorithm": ""}).require_writable()


def test_a_role_that_hadoop_would_not_assume_either_is_warned_about_by_name():
    (warning,) = settings_of({"assumed.role.arn": ROLE["assumed.role.arn"]}).warnings()
    assert "fs.s3a.assumed.role.arn" in warning


def test_the_sites_key_store_is_warned_about_only_where_there_are_no_other_keys():
    store = {"hadoop.security.credential.provider.path": "jceks://hdfs/keys.jceks"}
    assert ["only Java can read it" in warning for warning in settings_of({}, **store).warnings()] == [True]
    assert list(settings_of(KEYS, **store).warnings()) == []
