"""botocore's endpoint rules hold for us: each request has the address and scope of the SDK's own."""

import re
from collections.abc import Iterator
from pathlib import Path

import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from initializer import BadConfig, Settings
from initializer.core.environment import Environment
from initializer.core.retry import Retry
from initializer.core.urls import Url
from initializer.sources.base import Context
from initializer.sources.s3.client import S3Client
from initializer.sources.s3.config import S3Config
from initializer.sources.s3.uri import bucket_and_path, create
from tests.support.amazon import KEYS, USER, Amazon
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit, clean_environment, tree
from tests.support.minio import Bucket, scope
from tests.support.proxy import FaultProxy
from tests.support.quick import quick
from tests.support.stand_ins import AnyKeyS3, odd_env

REGIONS = st.sampled_from(
    ["us-east-1", "us-west-2", "eu-central-2", "cn-north-1", "us-gov-west-1", "us-iso-east-1", "xx-new-9"]
)
ARNS = [
    "arn:aws:s3:us-west-2:123456789012:accesspoint/{}",
    "arn:aws:s3:eu-west-1:123456789012:accesspoint:{}",
    "arn:aws-cn:s3:cn-north-1:123456789012:accesspoint/{}",
    "arn:aws:s3::123456789012:accesspoint/{}.mrap",
    "arn:aws:s3-object-lambda:us-west-2:123456789012:accesspoint/{}",
    "arn:aws:s3-outposts:us-west-2:123456789012:outpost/op-01234567890123456/accesspoint/{}",
]
NAMES = ["{}", "{}", "{}.with.dots", "Upper_{}", "{}--usw2-az1--x-s3", "{}--usw2-az1--xa-s3", "{}-s3alias"]
BUCKETS = st.builds(str.format, st.sampled_from(NAMES + ARNS), st.sampled_from(["ab", "models", "m-1"]))
ENDPOINTS = st.sampled_from(
    [None, None, None, "https://store.test", "http://10.0.0.1:9000", "https://gw.test/s3"]
)
NO_SESSIONS = {"AWS_S3_DISABLE_EXPRESS_SESSION_AUTH": "true"}
SESSION = botocore.session.Session()
SESSION.set_config_variable("s3_disable_express_session_auth", "true")


class Signed(Exception):
    """Stops the SDK before it sends."""


def address_and_scope(url: str, headers: dict[str, str]) -> tuple[str, ...]:
    signed = re.match(r"(\S+) Credential=\w+/\d+/(\S+),", headers["authorization"])
    own = sorted(name for name in headers if name.startswith("x-amz-") and name != "x-amz-checksum-mode")
    return (url, *signed.groups(), *own)


def as_the_sdk_would(
    bucket: str, key: str, region: str, endpoint: str | None, on: set[str]
) -> tuple[str, ...]:
    def stop(request: object, **_: object) -> None:
        pairs = request.headers.items()
        raise Signed(
            request.url,
            {name.lower(): value.decode() if isinstance(value, bytes) else value for name, value in pairs},
        )

    config = Config(
        use_fips_endpoint="AWS_USE_FIPS_ENDPOINT" in on,
        use_dualstack_endpoint="AWS_USE_DUALSTACK_ENDPOINT" in on,
        s3={
            "addressing_style": "virtual" if "S3_USER_VIRTUAL_BUCKET" in on else "auto",
            "use_accelerate_endpoint": "S3_USE_ACCELERATE" in on and not endpoint,
        },
    )
    keys = {"aws_access_key_id": USER.access_key, "aws_secret_access_key": USER.secret_key}
    client = SESSION.create_client("s3", region, endpoint_url=endpoint, config=config, **keys)
    client.meta.events.register("before-send", stop)
    with pytest.raises(Signed) as stopped:
        client.get_object(Bucket=bucket, Key=key)
    return address_and_scope(*stopped.value.args)


@pytest.fixture(scope="module")
def fence() -> Iterator[dict[str, str]]:
    with CloudProxy({}) as cloud:
        yield cloud.env()
    assert cloud.take_hosts() == set()


@settings(derandomize=True, max_examples=100, deadline=None, database=None, phases=[Phase.generate])
@given(
    bucket=BUCKETS,
    key=st.text("ab/.+ %?#é~:", min_size=1, max_size=8),
    region=REGIONS,
    endpoint=ENDPOINTS,
    on=st.sets(
        st.sampled_from(
            [
                "AWS_USE_FIPS_ENDPOINT",
                "AWS_USE_DUALSTACK_ENDPOINT",
                "S3_USER_VIRTUAL_BUCKET",
                "S3_USE_ACCELERATE",
            ]
        ),
        max_size=2,
    ),
)
def test_a_request_is_addressed_and_signed_as_the_sdks_is(
    fence: dict[str, str], bucket: str, key: str, region: str, endpoint: str | None, on: set[str]
) -> None:
    """It asks where a request would go, and sends none. A directory bucket is signed with no session."""
    variables = (
        KEYS | dict.fromkeys(on, "true") | {"AWS_DEFAULT_REGION": region, "AWS_ENDPOINT_URL": endpoint}
    )
    env = Environment(clean_environment(variables | NO_SESSIONS | fence))
    context = Context(env, Settings(), Retry(Settings()), "/nonexistent")
    assert bucket_and_path(f"{bucket}/{key}") == (bucket, key)
    client = S3Client(context, S3Config.from_environment(env), bucket)

    try:
        expected = as_the_sdk_would(bucket, key, region, endpoint, on)
    except BotoCoreError:
        with pytest.raises(BadConfig):
            client.route()
    else:
        assert address_and_scope(*client.route().signed("GET", key, "", {})) == expected


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"AWS_ENDPOINT_URL": "https://s3://models/m"}, "AWS_ENDPOINT_URL"),
        ({"AWS_ENDPOINT_URL_S3": "s3://models"}, "AWS_ENDPOINT_URL_S3"),
        ({"S3_ENDPOINT": "minio:nine"}, "S3_ENDPOINT"),
        ({"S3_ENDPOINT": "http://$(MINIO_HOST):9000"}, "S3_ENDPOINT"),
        ({"AWS_ENDPOINT_URL": "http://minio:99999"}, "AWS_ENDPOINT_URL"),
        ({"AWS_ENDPOINT_URL_STS": "https://", "AWS_ACCESS_KEY_ID": ""}, "AWS_ENDPOINT_URL_STS"),
        (
            {"STORAGE_CONFIG": '{"type": "s3", "endpoint_url": "http://[oops"}'},
            "endpoint_url in STORAGE_CONFIG",
        ),
        ({"AWS_CONFIG_FILE": "[default]\nendpoint_url = http://a b"}, "endpoint_url in /"),
        ({"AWS_CONFIG_FILE": "[default]\nservices = absent"}, "absent"),
        ({"AWS_CONFIG_FILE": "\ufeff[default]"}, "byte order mark"),
        ({"AWS_REGION": "eu west"}, "AWS_REGION"),
    ],
)
def test_a_malformed_setting_is_named_and_nothing_is_sent(
    tmp_path: Path, dest: Path, variables: dict[str, str], named: str
) -> None:
    if text := variables.get("AWS_CONFIG_FILE"):
        (tmp_path / "config").write_text(text)
        variables = {"AWS_CONFIG_FILE": tmp_path / "config"}

    with CloudProxy({}) as cloud:
        quick("s3://models/m", dest, KEYS | cloud.env() | variables).fails(Exit.BAD_CONFIG, named)

    assert cloud.take_hosts() == set()


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        ({"S3_ENDPOINT": "s3.us-east-2.amazonaws.com", "AWS_REGION": None}, "s3.us-east-2.amazonaws.com"),
        ({"S3_ENDPOINT": "s3.amazonaws.com"}, "models.s3.us-east-2.amazonaws.com"),
        (
            {"S3_USE_ACCELERATE": "1", "AWS_ENDPOINT_URL": "s3.amazonaws.com"},
            "models.s3-accelerate.amazonaws.com",
        ),
        (
            {"AWS_USE_FIPS_ENDPOINT": "1", "AWS_ENDPOINT_URL": "s3.amazonaws.com"},
            "models.s3-fips.us-east-2.amazonaws.com",
        ),
        ({"AWS_ENDPOINT_URL_STS": "https://"}, "models.s3.us-east-2.amazonaws.com"),
        ({"AWS_PROFILE": "absent"}, "models.s3.us-east-2.amazonaws.com"),
    ],
)
def test_settings_that_the_sdk_lacks_still_choose_amazons_host(
    dest: Path, variables: dict[str, str], host: str
) -> None:
    with FaultProxy(Amazon({"m/a": b"1"}, accelerated=True)) as front, CloudProxy({host: front.url}) as cloud:
        quick("s3://models/m", dest, KEYS | cloud.env() | {"AWS_REGION": "us-east-2"} | variables).ok()

    assert (tree(dest), cloud.take_hosts()) == ({"a": b"1"}, {host})
    assert {request.status for request in front.seen()} == {200, 404}


@pytest.mark.parametrize(
    ("variables", "origin"),
    [
        ({}, "s3://models"),
        ({"S3_ENDPOINT": "s3.amazonaws.com"}, "https://s3.amazonaws.com/models"),
        (
            {"AWS_ENDPOINT_URL": "https://user:password@Store.test:443/s3/"},
            "https://store.test:443/s3/models",
        ),
    ],
)
def test_the_origin_is_the_one_that_old_caches_and_manifests_hold(variables: dict, origin: str) -> None:
    context = Context(
        Environment(clean_environment(variables)), Settings(), Retry(Settings()), "/nonexistent"
    )

    assert create(Url("s3://models/m"), context).origin == origin


def test_names_that_the_sdk_refuses_work_on_another_store(dest: Path) -> None:
    env = odd_env("http://my_store.test:80") | {"AWS_REGION": "rack_1.dc", "S3_USE_ACCELERATE": "true"}

    with FaultProxy(AnyKeyS3({"m/a": b"1"})) as server, CloudProxy({"my_store.test": server.url}) as cloud:
        quick("s3://odd/m", dest, env | cloud.env()).ok("acceleration does not apply")

    assert (tree(dest), cloud.take_hosts()) == ({"a": b"1"}, {"my_store.test"})
    assert {scope(request)[1] for request in server.seen()} == {"rack_1.dc"}


def test_a_ceph_tenant_is_part_of_the_buckets_name(dest: Path) -> None:
    with FaultProxy(AnyKeyS3({"m/a": b"1"}, name="tenant:bucket")) as server:
        quick("s3://tenant:bucket/m", dest, odd_env(server.url)).ok()
        for uri in ("s3://minio:9000", "s3://KEYID:canary/secret@bucket/m"):
            refused = quick(uri, dest, odd_env(server.url)).fails(Exit.BAD_CONFIG, "names no bucket")

    assert tree(dest) == {"a": b"1"}
    assert "canary" not in refused.output


def test_a_doubtful_setting_that_fails_is_dropped_with_a_warning(bucket: Bucket, tmp_path: Path) -> None:
    bucket.put({"m/a": b"1"})

    with CloudProxy({"*store.test": bucket.minio.url}) as cloud:
        env = bucket.env("https://store.test") | cloud.env() | {"S3_USER_VIRTUAL_BUCKET": "1"}
        quick(bucket.uri("m"), tmp_path / "found", env).ok("going on without S3_USER_VIRTUAL_BUCKET=1")
        quick(bucket.uri("typo"), tmp_path / "typo", env).fails(Exit.NOT_FOUND, "nearest keys are m/")

    assert tree(tmp_path / "found") == {"a": b"1"}
