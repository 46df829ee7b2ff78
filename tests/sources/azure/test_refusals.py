"""What Azure's error replies become: who was refused, where they came from, and only the causes that fit."""

import time
from email.utils import formatdate
from pathlib import Path

import pytest

from tests.support.azure_files import SAS, TOKEN, Share, error_reply
from tests.support.azurite import ACCOUNT, KEY, is_download
from tests.support.certificates import loopback
from tests.support.command import IMPATIENT, Exit
from tests.support.proxy import ALWAYS, Call, FaultProxy, Status
from tests.support.quick import quick

WITH_KEY = {"AZURE_STORAGE_ACCESS_KEY": KEY}
WITH_TOKEN = {"AZURE_ACCESS_TOKEN": TOKEN}
CAUSES = ("clock", "firewall", "this account's", "role", "expired", "sp=rl", "rotated")


def with_sas(terms: str = "") -> dict[str, str]:
    return {"AZURE_STORAGE_ACCESS_KEY": f"{SAS}&{terms}".rstrip("&")}


@pytest.fixture
def endpoint(share: Share, share_proxy: FaultProxy) -> dict[str, str]:
    share.replace({"m/a": b"1"})
    trust = {"SSL_CERT_FILE": str(loopback().ca)}
    return {"AZURE_SERVICE_URL": share_proxy.tls_url, "AZURE_ACCOUNT_NAME": ACCOUNT} | trust


@pytest.mark.parametrize(
    ("env", "status", "code", "after_listing", "expected"),
    [
        (WITH_KEY, 403, "AuthenticationFailed", False, ["this account's"]),
        (WITH_KEY, 403, "AuthenticationFailed", True, ["rotated"]),
        (WITH_KEY, 403, "AuthorizationFailure", False, ["this account's", "firewall"]),
        (WITH_KEY, 403, "KeyBasedAuthenticationNotPermitted", False, ["accepts no keys"]),
        (WITH_KEY, 400, "InvalidAuthenticationInfo", False, ["this account's"]),
        (WITH_TOKEN, 403, "AuthorizationPermissionMismatch", False, ["role", "Privileged Reader"]),
        (WITH_TOKEN, 403, "AuthorizationFailure", True, ["role"]),
        (WITH_TOKEN, 401, "InvalidAuthenticationInfo", False, ["own tenant"]),
        (with_sas("se=2020-01-01"), 403, "AuthenticationFailed", False, ["expired"]),
        (with_sas("st=2999-01-01T00:00:00Z"), 403, "AuthenticationFailed", False, ["not valid before"]),
        (with_sas("sp=l"), 403, "AuthorizationPermissionMismatch", True, ["sp=rl"]),
        (with_sas(), 403, "AuthorizationSourceIPMismatch", False, ["address range"]),
    ],
)
def test_a_refusal_names_the_identity_its_variable_and_the_causes_that_fit(
    share: Share,
    share_proxy: FaultProxy,
    endpoint: dict[str, str],
    dest: Path,
    env: dict[str, str],
    status: int,
    code: str,
    after_listing: bool,
    expected: list[str],
) -> None:
    refusal = Call(lambda _: error_reply(status, code))
    share_proxy.add(refusal, is_download if after_listing else bool, times=ALWAYS)

    result = quick(share.uri("m"), dest, endpoint | env)

    result.fails(Exit.DENIED, f"(from {next(iter(env))})", code, *expected)
    assert [cause for cause in CAUSES if cause in result.output and cause not in expected] == []


def test_the_clock_is_blamed_only_when_it_is_wrong(
    share: Share, share_proxy: FaultProxy, endpoint: dict[str, str], dest: Path
) -> None:
    headers = {"x-ms-error-code": "AuthenticationFailed", "date": formatdate(time.time() + 3600, usegmt=True)}
    share_proxy.add(Status(403, headers), times=ALWAYS)

    quick(share.uri("m"), dest, endpoint | WITH_KEY).fails(Exit.DENIED, "clock, which is 60 minutes")


@pytest.mark.parametrize(
    ("status", "kind", "body", "code"),
    [
        (
            404,
            "application/xml",
            b"<Error><Code>ShareNotFound</Code><Message>x</Message></Error>",
            Exit.NOT_FOUND,
        ),
        (400, "application/xml", b"<Error><Code>Odd</Code></Error>", Exit.BAD_CONFIG),
        (403, "application/xml", b'<?xml version="1.0" encoding="odd"?><Error', Exit.DENIED),
        (403, "application/json", b'{"error": {"code": 7, "message": []}}', Exit.DENIED),
        (403, "application/json", b"[" * 5000, Exit.DENIED),
        (403, "text/html", b"\xff\xfe<html>", Exit.DENIED),
        (
            503,
            "application/xml",
            b"<Error><Code>ServerBusy</Code><Message>x</Message></Error>",
            Exit.UNAVAILABLE,
        ),
        (304, "text/plain", b"", Exit.BAD_CONFIG),
    ],
    ids=[
        "code-in-body",
        "no-message",
        "bad-xml",
        "odd-json",
        "deep-json",
        "not-utf-8",
        "busy",
        "not-modified",
    ],
)
def test_any_error_reply_gets_a_documented_exit(
    share: Share,
    share_proxy: FaultProxy,
    endpoint: dict[str, str],
    dest: Path,
    status: int,
    kind: str,
    body: bytes,
    code: Exit,
) -> None:
    share_proxy.add(Status(status, {"content-type": kind}, body), times=ALWAYS)

    quick(share.uri("m/"), dest, endpoint | WITH_KEY | IMPATIENT).fails(code)
