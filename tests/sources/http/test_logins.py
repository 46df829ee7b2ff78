"""Where a web server's credentials come from, and how far they follow a redirect."""

import base64
import json
from collections.abc import Callable
from pathlib import Path

import pytest

from initializer.http.origin import origin_of
from tests.support.certificates import loopback
from tests.support.command import Exit, tree
from tests.support.proxy import ALWAYS, FaultProxy, Reply, Request, Status
from tests.support.quick import quick
from tests.support.stand_ins import WebFile
from tests.support.tunnel import Tunnel
from tests.support.warm import forked

PASSWORD = "canary-5d0e"
BASIC = f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"
LANDED = {"w.bin": b"weights"}


def demanding(name: str, value: str | None) -> Callable[[Request], Reply]:
    return lambda request: WebFile(b"weights")(request) if request.headers.get(name) == value else Reply(401)


def netrc(folder: Path, machine: str) -> dict[str, object]:
    (folder / "netrc").write_text(f"{machine} login me password {PASSWORD}\n")
    return {"NETRC": folder / "netrc", "SSL_CERT_FILE": loopback().ca}


def redirect(server: FaultProxy, target: str) -> None:
    server.add(Status(308, {"location": target}), times=ALWAYS)


@pytest.mark.parametrize(
    ("login", "name", "value"), [(f"me:{PASSWORD}@", "authorization", BASIC), ("", "x-api-key", "key-1234")]
)
def test_a_login_follows_the_upgrade_to_tls(login: str, name: str, value: str, dest: Path) -> None:
    with (
        FaultProxy(demanding(name, value)) as secure,
        Tunnel({"models.test": secure.url}) as tunnel,
        FaultProxy() as plain,
    ):
        redirect(plain, "https://models.test/w.bin")
        env = tunnel.env() | {"HTTP_PROXY": plain.url, "models.test-headers": '{"X-Api-Key": "key-1234"}'}
        quick(f"http://{login}models.test/w.bin", dest, env).ok()

    assert tree(dest) == LANDED


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("http://a", "https://a", True),
        ("http://a:8080", "https://a:8080", True),
        ("http://a:8080", "https://a", False),
        ("http://a", "https://b", False),
        ("http://a", "http://a:443", False),
        ("https://a", "http://a", False),
        ("https://a:80", "https://a", False),
    ],
)
def test_only_an_upgrade_counts_as_the_same_server(first: str, second: str, shared: bool) -> None:
    assert origin_of(first).shares_credentials_with(origin_of(second)) is shared


def test_a_login_follows_an_upgrade_to_another_port_unless_the_link_is_signed(dest: Path) -> None:
    for query, expected in (("", BASIC), ("?X-Amz-Signature=1", None)):
        with FaultProxy(demanding("authorization", expected)) as secure, FaultProxy() as plain:
            redirect(plain, f"https://{secure.address}/w.bin{query}")
            quick(f"http://me:{PASSWORD}@{plain.address}/w.bin", dest, {"SSL_CERT_FILE": loopback().ca}).ok()

        assert tree(dest) == LANDED


@pytest.mark.parametrize("machine", ["machine 127.0.0.1", "default"])
def test_a_login_in_netrc_is_sent_and_not_shown(machine: str, dest: Path, tmp_path: Path) -> None:
    with FaultProxy(demanding("authorization", BASIC)) as web:
        env = netrc(tmp_path, machine) | {"STORAGE_LOG_LEVEL": "debug"}
        result = forked(f"{web.url}/w.bin", dest, env=env).ok()

    assert tree(dest) == LANDED
    assert PASSWORD not in result.output


@pytest.mark.parametrize(("machine", "query"), [("machine other.test", ""), ("default", "?Signature=1")])
def test_netrc_is_not_for_another_host_or_a_signed_url(
    machine: str, query: str, dest: Path, tmp_path: Path
) -> None:
    with FaultProxy(demanding("authorization", None)) as web:
        quick(f"{web.url}/w.bin{query}", dest, netrc(tmp_path, machine)).ok()

    assert tree(dest) == LANDED


def test_a_malformed_netrc_is_named_and_not_quoted(dest: Path, tmp_path: Path) -> None:
    with FaultProxy(WebFile(b"weights")) as web:
        result = quick(f"{web.url}/w.bin", dest, netrc(tmp_path, "machine 127.0.0.1 canary-77b1"))

    assert "canary" not in result.ok("is not a valid netrc file").output


@pytest.mark.parametrize(("machine", "sent"), [("machine localhost", BASIC), ("default", None)])
def test_a_redirect_gets_only_a_login_that_names_its_host(
    machine: str, sent: str | None, dest: Path, tmp_path: Path
) -> None:
    with FaultProxy(demanding("authorization", sent)) as other, FaultProxy() as web:
        redirect(web, f"{other.tls_url}/w.bin")
        quick(f"{web.url}/w.bin", dest, netrc(tmp_path, machine)).ok()

    assert tree(dest) == LANDED


def test_no_login_follows_a_redirect_out_of_tls(dest: Path, tmp_path: Path) -> None:
    with FaultProxy(demanding("authorization", BASIC)) as web:
        web.add(
            Status(302, {"location": f"http://localhost:{web.port}/w.bin"}), lambda r: r.secure, times=ALWAYS
        )
        result = quick(f"{web.tls_url}/w.bin", dest, netrc(tmp_path, "machine localhost"))

    result.fails(Exit.DENIED, "Authorization did not follow the redirect")
    assert web.seen(lambda request: "authorization" in request.headers and not request.secure) == []


def test_a_dropped_header_is_named_as_the_cause_and_its_fix_works(dest: Path) -> None:
    headers = json.dumps({"X-Api-Key": "key-1234"})
    with FaultProxy(demanding("x-api-key", "key-1234")) as other, FaultProxy() as web:
        redirect(web, f"http://localhost:{other.port}/w.bin")
        quick(f"{web.url}/w.bin", dest, {"127.0.0.1-headers": headers}).fails(
            Exit.DENIED,
            f"X-Api-Key did not follow the redirect to http://localhost:{other.port}",
            "localhost-headers",
        )
        quick(f"{web.url}/w.bin", dest, {"localhost-headers": headers}).ok()

    assert tree(dest) == LANDED
