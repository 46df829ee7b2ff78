"""Endpoints, TLS and regions, from the variables that the controllers inject."""

import json
from pathlib import Path

import pytest

from tests.support.certificates import loopback
from tests.support.command import MANIFEST, Exit, run, tree
from tests.support.forward_proxy import ForwardProxy
from tests.support.minio import ADMIN, Bucket, Minio, is_download, scope
from tests.support.proxy import ALWAYS, FaultProxy, Request, Status
from tests.support.quick import quick
from tests.support.stand_ins import AnyKeyS3, odd_env, s3_error
from tests.support.wire import is_pointer

MODEL = {"a.bin": b"first", "b.bin": b"second"}
WRONG_KEYS = {"AWS_ACCESS_KEY_ID": "someone-else", "AWS_SECRET_ACCESS_KEY": "wrong-secret-canary"}


@pytest.fixture
def uri(bucket: Bucket) -> str:
    bucket.put(MODEL, "m")
    return bucket.uri("m")


@pytest.mark.parametrize(
    ("variables", "secure"),
    [
        ({"S3_ENDPOINT": "HERE"}, True),
        ({"S3_ENDPOINT": "HERE", "S3_USE_HTTPS": "0", "USE_SSL": "", "AWS_ENDPOINT_URL": ""}, False),
        ({"AWS_ENDPOINT_URL": "HERE", "USE_SSL": "false", "S3_USE_HTTPS": "1"}, False),
        ({"AWS_ENDPOINT_URL": "https://HERE/", "USE_SSL": "false", "S3_ENDPOINT": "UNUSED"}, True),
    ],
    ids=["https-by-default", "empty-is-unset", "use-ssl-wins", "the-url-wins"],
)
def test_endpoint_precedence(
    uri: str, proxy: FaultProxy, dest: Path, variables: dict[str, str], secure: bool
) -> None:
    with FaultProxy() as unused:
        env = {
            n: v.replace("HERE", proxy.address).replace("UNUSED", unused.address)
            for n, v in variables.items()
        }
        quick(uri, dest, env=env | ADMIN.env() | {"AWS_CA_BUNDLE": loopback().ca}).ok()

    assert tree(dest) == MODEL
    assert {request.secure for request in proxy.seen()} == {secure}


def test_minios_own_tls_with_a_bundle_or_unverified(tls_minio: Minio, tmp_path: Path) -> None:
    bucket = tls_minio.bucket()
    bucket.put(MODEL, "m")
    uri, untrusting = bucket.uri("m"), bucket.env() | {"AWS_CA_BUNDLE": None}

    run(uri, tmp_path / "trusted", env=bucket.env()).ok()
    unverified = run(uri, tmp_path / "unverified", env=untrusting | {"S3_VERIFY_SSL": "0"}).ok()

    assert tree(tmp_path / "trusted") == tree(tmp_path / "unverified") == MODEL
    assert "not being verified" in unverified.stderr


def test_a_missing_ca_bundle_is_fatal(uri: str, bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    env = bucket.env(proxy.tls_url) | {"AWS_CA_BUNDLE": "/nonexistent/ca.pem"}

    quick(uri, dest, env=env).fails(Exit.BAD_CONFIG, "/nonexistent/ca.pem")


def test_https_to_a_plain_endpoint_says_so(uri: str, bucket: Bucket, dest: Path) -> None:
    env = ADMIN.env() | {"S3_ENDPOINT": bucket.minio.address}

    quick(uri, dest, env=env).fails(Exit.BAD_CONFIG, "S3_USE_HTTPS")


@pytest.mark.parametrize(
    ("variables", "region"),
    [
        ({"AWS_REGION": "eu-west-1"}, "eu-west-1"),
        ({"AWS_REGION": "x", "AWS_DEFAULT_REGION": "eu-north-1"}, "eu-north-1"),
    ],
)
def test_region_precedence(
    uri: str, bucket: Bucket, proxy: FaultProxy, dest: Path, variables: dict[str, str], region: str
) -> None:
    quick(uri, dest, env=bucket.env(proxy.url) | variables).ok()

    assert {scope(request)[1] for request in proxy.seen()} == {region}


@pytest.mark.parametrize(
    "redirect",
    [
        s3_error(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-2"}),
        s3_error(307, "TemporaryRedirect", {"x-amz-bucket-region": "eu-west-2"}),
        s3_error(400, "AuthorizationHeaderMalformed", Region="eu-west-2"),
    ],
    ids=["301", "307", "400-with-the-region-in-the-body"],
)
def test_a_bucket_in_another_region_is_followed(
    uri: str, bucket: Bucket, proxy: FaultProxy, dest: Path, redirect: Status
) -> None:
    rule = proxy.add(redirect, lambda request: scope(request)[1] != "eu-west-2", times=ALWAYS)

    quick(uri, dest, env=bucket.env(proxy.url)).ok()

    assert tree(dest) == MODEL
    assert 1 <= rule.hits <= 2


@pytest.mark.parametrize("bucket_tells", [True, False])
def test_a_redirect_that_names_no_region_asks_the_bucket(
    uri: str, bucket: Bucket, proxy: FaultProxy, dest: Path, bucket_tells: bool
) -> None:
    def is_for_bucket(request: Request) -> bool:
        return request.method == "HEAD" and request.path.strip("/") == bucket.name

    def is_redirected(request: Request) -> bool:
        return scope(request)[1] != "eu-west-2" and not (is_for_bucket(request) or is_pointer(request))

    headers = {"x-amz-bucket-region": "eu-west-2"} if bucket_tells else {}
    asked = proxy.add(Status(301, headers), is_for_bucket, times=ALWAYS)
    proxy.add(Status(301), is_redirected, times=ALWAYS)

    result = quick(uri, dest, env=bucket.env(proxy.url))

    assert (result.code, asked.hits) == (0 if bucket_tells else Exit.BAD_CONFIG, 1), result.output


def test_storage_config_beats_variables_and_its_override_beats_it(
    uri: str, proxy: FaultProxy, dest: Path
) -> None:
    config = {
        "type": "s3",
        "endpoint_url": proxy.tls_url,
        "access_key_id": ADMIN.access_key,
        "secret_access_key": ADMIN.secret_key,
        "ca_bundle": str(loopback().ca),
        "region": "overridden",
    }
    env = WRONG_KEYS | {
        "AWS_ENDPOINT_URL": proxy.url,
        "AWS_SESSION_TOKEN": "belongs-to-the-other-keys",
        "STORAGE_CONFIG": json.dumps(config),
        "STORAGE_OVERRIDE_CONFIG": '{"region": "eu-west-3"}',
        "STORAGE_LOG_LEVEL": "debug",
    }

    result = run(uri, dest, env=env).ok()

    assert {(request.secure, *scope(request)) for request in proxy.seen()} == {
        (True, ADMIN.access_key, "eu-west-3")
    }
    assert ADMIN.secret_key not in result.output + (dest / MANIFEST).read_text()


def test_broken_storage_config_is_named_and_not_quoted(uri: str, bucket: Bucket, dest: Path) -> None:
    result = run(uri, dest, env=bucket.env() | {"STORAGE_CONFIG": '{"secret_access_key": "canary-31'})

    assert "canary" not in result.fails(Exit.BAD_CONFIG, "STORAGE_CONFIG").output


def test_requester_pays_only_when_asked(uri: str, bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    unpaid = s3_error(403, "AccessDenied")
    proxy.add(unpaid, lambda request: request.headers.get("x-amz-request-payer") != "requester", times=ALWAYS)

    quick(uri, dest, env=bucket.env(proxy.url)).fails(Exit.DENIED)
    quick(uri, dest, env=bucket.env(proxy.url) | {"S3_REQUESTER_PAYS": "true"}).ok()

    assert tree(dest) == MODEL


def test_an_archived_object_is_named_as_such(uri: str, bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    archived = s3_error(403, "InvalidObjectState", StorageClass="GLACIER")
    rule = proxy.add(archived, lambda r: is_download(r) and r.path.endswith("b.bin"), times=ALWAYS)

    quick(uri, dest, env=bucket.env(proxy.url)).fails(
        Exit.DENIED, "b.bin", "archived", "restore"
    ).left_unpublished(dest)

    assert rule.hits == 1


def test_the_bucket_can_be_a_virtual_host(dest: Path) -> None:
    # Through a forward proxy, as not every resolver knows the subdomains of localhost.
    with FaultProxy(AnyKeyS3({"m/a.bin": b"1"})) as server, ForwardProxy() as gateway:
        env = odd_env(f"http://localhost:{server.port}") | {"HTTP_PROXY": gateway.url}
        quick("s3://odd/m", dest, env=env | {"S3_USER_VIRTUAL_BUCKET": "True"}).ok()

    assert tree(dest) == {"a.bin": b"1"}
    assert {request.headers["host"] for request in server.seen()} == {f"odd.localhost:{server.port}"}
