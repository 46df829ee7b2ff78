"""Who S3 is read as: keys, the SDK's chain, or nobody."""

import base64
import hashlib
import json
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qs

import pytest
from jwcrypto import jwk, jwt

from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit, run, tree, write_tree
from tests.support.minio import ADMIN, Bucket, Minio, scope
from tests.support.proxy import ALWAYS, FaultProxy, Reply, Request
from tests.support.quick import quick
from tests.support.stand_ins import s3_error
from tests.support.wire import is_pointer

MODEL = {"a.bin": b"first", "b.bin": b"second"}
WRONG_KEYS = {"AWS_ACCESS_KEY_ID": "someone-else", "AWS_SECRET_ACCESS_KEY": "wrong-secret-canary"}


@pytest.fixture
def uri(bucket: Bucket) -> str:
    bucket.put(MODEL, "m")
    return bucket.uri("m")


def temporary_credentials(minio: Minio, lifetime: timedelta = timedelta(hours=1)) -> dict[str, str]:
    sts = minio.client_for(ADMIN, "sts")
    role = sts.assume_role(RoleArn="arn:aws:iam::000000000000:role/any", RoleSessionName="test")
    return role["Credentials"] | {"Expiration": f"{datetime.now(UTC) + lifetime:%Y-%m-%dT%H:%M:%SZ}"}


@pytest.mark.parametrize(
    "variables",
    [
        {},
        WRONG_KEYS | {"awsAnonymousCredential": "True"},
        WRONG_KEYS | {"STORAGE_CONFIG": '{"type": "s3", "anonymous": true}'},
    ],
    ids=["no-identity", "the-flag-beats-keys", "storage-config"],
)
def test_anonymous(
    uri: str, bucket: Bucket, proxy: FaultProxy, dest: Path, variables: dict[str, str]
) -> None:
    bucket.make_public()

    quick(uri, dest, env={"AWS_ENDPOINT_URL": proxy.url} | variables).ok()

    assert tree(dest) == MODEL
    assert not proxy.seen(lambda request: "authorization" in request.headers)


@pytest.mark.parametrize(
    "variables",
    [{}, WRONG_KEYS, WRONG_KEYS | {"AWS_ACCESS_KEY_ID": ADMIN.access_key}],
    ids=["no-identity", "unknown-key", "wrong-secret"],
)
def test_a_refused_identity_says_what_to_set(
    uri: str, minio: Minio, dest: Path, variables: dict[str, str]
) -> None:
    result = run(uri, dest, env={"AWS_ENDPOINT_URL": minio.url, "STORAGE_LOG_LEVEL": "debug"} | variables)

    assert "canary" not in result.fails(Exit.DENIED, "AWS_").output


def test_half_a_key_pair_names_the_other_half(uri: str, bucket: Bucket, dest: Path) -> None:
    env = bucket.env() | {"AWS_SECRET_ACCESS_KEY": None}

    quick(uri, dest, env=env).fails(Exit.BAD_CONFIG, "AWS_SECRET_ACCESS_KEY")


def test_a_session_token_is_sent_and_never_logged(uri: str, minio: Minio, dest: Path) -> None:
    role = temporary_credentials(minio)
    env = minio.env() | {
        "AWS_ACCESS_KEY_ID": role["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": role["SecretAccessKey"],
        "AWS_SESSION_TOKEN": role["SessionToken"],
        "STORAGE_LOG_LEVEL": "debug",
    }

    assert role["SessionToken"] not in run(uri, dest, env=env).ok().output


def test_a_profile_is_read_and_a_missing_one_is_named(
    uri: str, minio: Minio, tmp_path: Path, dest: Path
) -> None:
    profile = "[team]\naws_access_key_id = {}\naws_secret_access_key = {}\n".format(*ADMIN)
    env = {
        "AWS_ENDPOINT_URL": minio.url,
        "HOME": write_tree(tmp_path, {".aws/credentials": profile.encode()}),
    }

    run(uri, dest, env=env | {"AWS_PROFILE": "typo"}).fails(Exit.BAD_CONFIG, "typo")
    run(uri, dest, env=env | {"AWS_PROFILE": "team"}).ok()

    assert tree(dest) == MODEL


def test_credentials_that_expire_during_the_download_are_renewed(
    uri: str, minio: Minio, proxy: FaultProxy, dest: Path
) -> None:
    first, second = temporary_credentials(minio, timedelta(minutes=5)), temporary_credentials(minio)

    def pod_identity_agent(_: Request) -> Reply:
        role = second if expiry.hits else first
        return Reply(200, body=json.dumps(role | {"Token": role["SessionToken"]}).encode())

    expiry = proxy.add(
        s3_error(400, "ExpiredToken"),
        lambda request: request.path.endswith("b.bin") and scope(request)[0] == first["AccessKeyId"],
        times=ALWAYS,
    )
    with FaultProxy(pod_identity_agent) as agent:
        quick(
            uri, dest, env={"AWS_ENDPOINT_URL": proxy.url, "AWS_CONTAINER_CREDENTIALS_FULL_URI": agent.url}
        ).ok()

    assert expiry.hits >= 1
    assert tree(dest) == MODEL


def test_an_expired_token_that_cannot_be_renewed_fails(
    uri: str, minio: Minio, proxy: FaultProxy, dest: Path
) -> None:
    expiry = proxy.add(s3_error(400, "ExpiredToken"), times=ALWAYS)

    quick(uri, dest, env=minio.env(proxy.url)).fails(Exit.DENIED, "xpired")

    assert len(proxy.seen(is_pointer)) == 1
    assert expiry.hits - 1 <= 4


def test_web_identity_goes_to_the_token_service_that_is_named(
    uri: str, minio: Minio, proxy: FaultProxy, tmp_path: Path, dest: Path
) -> None:
    role = temporary_credentials(minio)
    answer = "".join(f"<{name}>{value}</{name}>" for name, value in role.items())
    for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
        answer = f"<{tag}>{answer}</{tag}>"
    with FaultProxy(lambda _: Reply(200, body=answer.encode())) as sts:
        write_tree(tmp_path, {"token": b"jwt-canary"})
        env = {
            "AWS_ENDPOINT_URL": proxy.url,
            "AWS_ENDPOINT_URL_STS": sts.url,
            "AWS_ROLE_ARN": "arn:aws:iam::000000000000:role/reader",
            "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token",
            "AWS_DEFAULT_REGION": "us-east-1",
            "STORAGE_LOG_LEVEL": "debug",
        }
        output = run(uri, dest, env=env).ok().output

    assert parse_qs(sts.seen()[0].body.decode())["WebIdentityToken"] == ["jwt-canary"]
    assert {scope(request)[0] for request in proxy.seen()} == {role["AccessKeyId"]}
    assert not any(
        secret in output for secret in ("jwt-canary", role["SessionToken"], role["SecretAccessKey"])
    )


def test_web_identity_with_only_an_endpoint_asks_the_store(tmp_path: Path, dest: Path) -> None:
    """MinIO checks the token against a stand-in for the cluster's OpenID issuer."""
    key, audience = jwk.JWK.generate(kty="RSA", size=2048, kid="1", alg="RS256"), "minio"

    def issuer_documents(request: Request) -> Reply:
        documents = {
            "issuer": issuer.url,
            "jwks_uri": f"{issuer.url}/keys",
            "keys": [key.export_public(True)],
        }
        return Reply(200, body=json.dumps(documents).encode())

    with FaultProxy(issuer_documents) as issuer:
        options = {"CONFIG_URL": issuer.url, "CLIENT_ID": audience, "ROLE_POLICY": "readonly"}
        openid = {f"MINIO_IDENTITY_OPENID_{name}": value for name, value in options.items()}
        with Minio(tmp_path / "minio", env=openid) as store, CloudProxy({}) as cloud:
            store.bucket("models").put({"a.bin": b"1"})
            claims = {"iss": issuer.url, "aud": audience, "sub": "pod", "exp": int(time.time()) + 3600}
            token = jwt.JWT({"alg": "RS256", "kid": "1"}, claims)
            token.make_signed_token(key)
            write_tree(tmp_path, {"token": token.serialize().encode()})
            # MinIO names the role after the client.
            role = base64.urlsafe_b64encode(hashlib.sha1(audience.encode()).digest()).decode().rstrip("=")
            env = cloud.env() | {
                "AWS_ENDPOINT_URL": store.url,
                "AWS_ROLE_ARN": f"arn:minio:iam:::role/{role}",
                "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token",
            }

            quick("s3://models/a.bin", dest, env).ok()
            other_role = env | {"AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/reader"}
            quick("s3://models/a.bin", dest, other_role).fails(Exit.DENIED, "AWS_ENDPOINT_URL_STS")

    assert (tree(dest), cloud.take_hosts()) == ({"a.bin": b"1"}, set())


def test_the_credential_chain_reads_the_process_when_the_api_is_given_variables(
    uri: str, minio: Minio, tmp_path: Path, dest: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    keys = "[default]\naws_access_key_id = {}\naws_secret_access_key = {}\n".format(*ADMIN)
    monkeypatch.setenv(
        "AWS_SHARED_CREDENTIALS_FILE", str(write_tree(tmp_path, {"keys": keys.encode()}) / "keys")
    )
    for name, value in WRONG_KEYS.items():
        monkeypatch.setenv(name, value)

    quick(uri, dest, {"AWS_ENDPOINT_URL": minio.url}).ok()

    assert tree(dest) == MODEL


def test_the_processs_store_and_region_do_not_reach_a_call_that_is_given_variables(
    uri: str, bucket: Bucket, proxy: FaultProxy, dest: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    with FaultProxy() as other_store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", other_store.url)
        monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-north-1")
        monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", "true")

        quick(uri, dest, bucket.env(proxy.url)).ok()

    assert (other_store.seen(), {scope(request)[1] for request in proxy.seen()}) == ([], {"us-east-1"})
