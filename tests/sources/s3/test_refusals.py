"""A refusal names who was refused, where that identity came from, and only the causes that fit."""

import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.amazon import KEYS, ROLE, WEB_TOKEN, Amazon
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import IMPATIENT, Exit, run, tree, write_tree
from tests.support.minio import Bucket, allow
from tests.support.proxy import ALWAYS, FaultProxy, Request, Status
from tests.support.quick import quick
from tests.support.stand_ins import s3_error

ROLE_ARN = "arn:aws:iam::123456789012:role/reader"
CAUSES = ("s3:ListBucket", "s3:GetObject", "kms:Decrypt", "S3_REQUESTER_PAYS")


@pytest.fixture
def front() -> Iterator[FaultProxy]:
    with FaultProxy(Amazon({"m/a": b"1"})) as server:
        yield server


@pytest.fixture
def pod(front: FaultProxy, tmp_path: Path) -> Iterator[dict[str, object]]:
    with CloudProxy({"*.amazonaws.com": front.url}) as cloud:
        yield cloud.env() | {"AWS_REGION": "us-east-2", "HOME": tmp_path}


@pytest.fixture
def role(tmp_path: Path) -> dict[str, object]:
    write_tree(tmp_path, {"token": WEB_TOKEN.encode()})
    return {"AWS_ROLE_ARN": ROLE_ARN, "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token"}


def is_for_s3(request: Request) -> bool:
    return request.method != "POST"


def is_for_sts(request: Request) -> bool:
    return request.method == "POST"


def test_each_identity_is_named_with_its_origin(
    front: FaultProxy, pod: dict, role: dict, tmp_path: Path, dest: Path
) -> None:
    write_tree(tmp_path, {".aws/credentials": b"[team]\naws_access_key_id=TEAM\naws_secret_access_key=s"})
    secret = {"type": "s3", "access_key_id": "STORED", "secret_access_key": "s"}
    front.add(s3_error(403, "AccessDenied"), is_for_s3, times=ALWAYS)

    for variables, identity in [
        (KEYS, "the access key AKIAUSER from AWS_ACCESS_KEY_ID"),
        (KEYS | {"AWS_ACCESS_KEY_ID": "swap" + "x" * 36}, "the access key swap... from"),
        ({"STORAGE_CONFIG": json.dumps(secret)}, "the access key STORED from STORAGE_CONFIG"),
        ({"AWS_PROFILE": "team"}, "the access key TEAM from the AWS profile team"),
        (role, f"the role {ROLE_ARN} from the pod's web identity token"),
        ({"STORAGE_COMPAT": "kfserving"}, "an anonymous request (as no AWS credentials were found)"),
        (KEYS | {"awsAnonymousCredential": "true"}, "an anonymous request (as configured)"),
    ]:
        quick("s3://models/m", dest, pod | variables).fails(Exit.DENIED, identity)


@pytest.mark.parametrize(
    ("refused", "message", "causes"),
    [
        ("", "Access Denied", {"s3:ListBucket", "s3:GetObject", "S3_REQUESTER_PAYS"}),
        ("prefix=", "Access Denied", {"s3:ListBucket"}),
        ("/m/a", "Access Denied", {"s3:GetObject", "kms:Decrypt"}),
        ("/m/a", "not authorized by the KMS key's policy", {"kms:Decrypt"}),
    ],
    ids=["everything", "only-the-listing", "only-the-object", "the-key"],
)
def test_only_the_causes_that_fit_are_given(
    front: FaultProxy, pod: dict, dest: Path, refused: str, message: str, causes: set[str]
) -> None:
    body = f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>".encode()
    front.add(Status(403, body=body), lambda request: refused in request.target, times=ALWAYS)

    result = quick("s3://models/m", dest, pod | KEYS).fails(Exit.DENIED)

    assert {cause for cause in CAUSES if cause in result.output} == causes


def test_a_user_who_may_list_and_not_read_is_told_so(bucket: Bucket, dest: Path) -> None:
    bucket.put({"m/a": b"1"})
    user = bucket.minio.add_user([allow("s3:ListBucket", bucket.name)])

    result = quick(bucket.uri("m"), dest, bucket.env() | user.env()).fails(
        Exit.DENIED, user.access_key, "m/a"
    )

    assert [cause for cause in CAUSES if cause in result.output] == ["s3:GetObject"]


@pytest.mark.parametrize(
    "body",
    [
        b"<a>" * 5000,
        b"<a>" * 2000 + b"</a>" * 2000,
        b"<Error><Code><a/></Code></Error>",
        b"<Error/>",
        b"\xff\xfe",
    ],
    ids=["cut-short", "nested", "a-tree-for-a-code", "empty", "binary"],
)
def test_an_odd_error_body_is_still_a_refusal(front: FaultProxy, pod: dict, dest: Path, body: bytes) -> None:
    front.add(Status(403, body=body), times=ALWAYS)

    quick("s3://models/m", dest, pod | KEYS).fails(Exit.DENIED, "HTTP 403")


def test_a_token_that_the_store_quotes_is_hidden(
    front: FaultProxy, pod: dict, role: dict, dest: Path
) -> None:
    body = f"<Error><Code>InvalidToken</Code><Message>{'x' * 375} {ROLE.token}</Message></Error>"
    front.add(Status(400, body=body.encode()), is_for_s3, times=ALWAYS)

    assert ROLE.token[:8] not in run("s3://models/m", dest, env=pod | role).fails(Exit.DENIED, "***").output


def test_a_refused_web_identity_is_named_and_not_quoted(pod: dict, role: dict, dest: Path) -> None:
    role["AWS_WEB_IDENTITY_TOKEN_FILE"].write_text("forged-canary")

    result = run("s3://models/m", dest, env=pod | role).fails(Exit.DENIED, "InvalidIdentityToken", ROLE_ARN)

    assert "canary" not in result.output


def test_a_struggling_token_service_is_retried(
    front: FaultProxy, pod: dict, role: dict, tmp_path: Path, dest: Path
) -> None:
    throttled = b"<ErrorResponse><Error><Code>Throttling</Code></Error></ErrorResponse>"
    rules = [front.add(fault, is_for_sts) for fault in (Status(503), Status(400, body=throttled))]
    quick("s3://models/m", dest, pod | role).ok()

    front.add(Status(503), is_for_sts, times=ALWAYS)
    quick("s3://models/m", tmp_path / "down", pod | role | IMPATIENT).fails(Exit.UNAVAILABLE, "credentials")

    assert ([rule.hits for rule in rules], tree(dest)) == ([1, 1], {"a": b"1"})


def test_amazons_token_service_is_verified_even_if_the_store_is_not(
    front: FaultProxy, pod: dict, role: dict, dest: Path
) -> None:
    env = pod | role | {"S3_VERIFY_SSL": "0", "SSL_CERT_FILE": None, "REQUESTS_CA_BUNDLE": None}

    quick("s3://models/m", dest, env).fails(Exit.DENIED, "certificate", "sts.us-east-2.amazonaws.com")

    assert front.seen() == []
