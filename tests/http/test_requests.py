"""What is sent, and where: targets, methods, redirects, names, proxies and certificates."""

import contextlib
import logging
import os
import resource
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trustme

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, Transient
from initializer.core.retry import Cancelled
from initializer.http import tls as tls_module
from initializer.http.proxy import as_botocore_reads
from initializer.http.tls import NotTls, Tls
from tests.support.certificates import loopback
from tests.support.forward_proxy import ForwardProxy, SocksProxy
from tests.support.proxy import ALWAYS, Call, FaultProxy, Reply, Stall, Status
from tests.support.tools import free_port
from tests.support.wire import head


@pytest.fixture
def web():
    with FaultProxy(lambda _: Reply(body=b"body")) as server:
        yield server


@pytest.mark.parametrize("target", ["//a/./b/../c", "/a%3Ab%2f%7E?x=%2f&y=a+b&z", "/?", "/[1]/%7B"])
def test_a_signed_target_goes_out_as_given(connect, web, target: str) -> None:
    connect().request("GET", web.url + target).read()

    assert web.requests[0].target == target


def test_one_connection_carries_each_method_with_only_our_headers(connect, web) -> None:
    client, form = connect(), b"a\0b" * 500_000
    calls = [("POST", form), ("HEAD", None), ("POST", None), ("GET", None), ("PUT", b"x"), ("GET", None)]

    bodies = [client.request(method, web.url, {"X-Empty": ""}, body).read() for method, body in calls]

    assert bodies == [b"body", b"", b"body", b"body", b"body", b"body"]
    assert [(request.method, request.body) for request in web.requests] == [(m, b or b"") for m, b in calls]
    names = {name for request in web.requests for name in request.headers}
    assert names == {"host", "user-agent", "accept-encoding", "content-length", "x-empty"}


def test_a_line_break_in_a_header_is_refused(connect, web) -> None:
    with pytest.raises(BadConfig, match="HTTP forbids"):
        connect().request("GET", web.url, {"authorization": "a\r\nx-planted: 1"})

    assert web.requests == []


def test_a_redirects_cookie_goes_only_to_its_host_and_only_along_that_chain(connect, web) -> None:
    cookie = {"set-cookie": "ticket=1; Path=/; Expires=Fri, 01 Jan 2100 00:00:00 GMT", "location": "/2"}
    web.add(Status(302, cookie), lambda request: request.path == "/1")
    web.add(Status(302, {"location": f"http://other.localhost:{web.port}/3"}), lambda r: r.path == "/2")
    client = connect()

    client.request("GET", f"{web.url}/1", {"Cookie": "mine=0"}).read()
    client.request("GET", f"{web.url}/4").read()

    assert [r.headers.get("cookie") for r in web.requests] == ["mine=0", "mine=0; ticket=1", None, None]


def test_a_name_is_looked_up_once_and_again_after_a_failure(connect, web, monkeypatch) -> None:
    asked, real = [], socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: asked.append(host) or real("127.0.0.1", *a, **k)
    )
    web.add(Status(200, {"connection": "close"}), times=ALWAYS)
    client = connect()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: client.request("GET", f"http://störe.test:{web.port}").read(), range(40)))
    assert asked == ["xn--stre-6qa.test"]

    for _ in range(2):
        with pytest.raises(Transient, match="cannot connect"):
            client.request("GET", f"http://störe.test:{free_port()}")
    assert len(asked) == 2


def test_closing_breaks_a_wait_and_leaves_no_descriptor(connect, web) -> None:
    def eventfds() -> int:
        return sum("eventfd" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())

    before, client = eventfds(), connect()
    client.request("GET", f"http://localhost:{web.port}").read()
    web.add(Call(lambda _: client.close()))
    web.add(Stall())

    with pytest.raises(Cancelled):
        client.request("GET", web.url)
    assert eventfds() <= before


def test_a_socket_above_the_limit_of_select_is_waited_for(connect, web) -> None:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))

        assert connect().request("GET", web.url).read() == b"body"


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_gets_its_credential_and_is_named_when_it_refuses(
    connect, web, scheme: str, secure: bool
) -> None:
    url, variable = (web.tls_url, "HTTPS_PROXY") if secure else (web.url, "HTTP_PROXY")
    with ForwardProxy("me:can/ary#pw") as gateway:

        def through(credential: str) -> bytes:
            variables = {
                variable: f"{scheme}://{credential}@{gateway.address}",
                "SSL_CERT_FILE": loopback().ca,
            }
            return connect(variables).request("GET", url).read()

        assert through("me:can/ary#pw") == b"body"
        with pytest.raises(Denied, match=f"{gateway.address} .from {variable}.*407") as caught:
            through("me:wrong/canary")

    assert "canary" not in str(caught.value)
    assert {request.secure for request in gateway.requests} == {scheme == "https"}


def test_an_https_proxy_is_verified(connect, web) -> None:
    with ForwardProxy() as gateway, pytest.raises(Denied, match="certificate"):
        connect({"HTTP_PROXY": gateway.tls_url}).request("GET", web.url)

    assert gateway.requests == []


def test_a_socks_proxy_is_used(connect, web) -> None:
    url = f"http://store.test:{web.port}"
    with SocksProxy("me:pw") as socks:
        assert (
            connect({"ALL_PROXY": f"socks5h://me:pw@{socks.address}"}).request("GET", url).read() == b"body"
        )
        with pytest.raises(Denied, match="ALL_PROXY"):
            connect({"ALL_PROXY": f"socks5h://me:no@{socks.address}"}).request("GET", url)

    assert socks.hosts == ["store.test"]


def test_for_botocore_only_a_socks_all_proxy_is_dropped() -> None:
    kept = {"all_proxy": "http://p", "HTTPS_PROXY": "socks5://p"}

    assert dict(as_botocore_reads(Environment(kept | {"ALL_PROXY": "socks5://p"}))) == kept


@pytest.mark.parametrize(
    "value", ["ftp://me:canary@localhost", "http://me:canary@localhost:port", "http://[x"]
)
def test_a_malformed_proxy_names_its_variable(connect, web, value: str) -> None:
    with pytest.raises(BadConfig, match="http_proxy") as caught:
        connect({"http_proxy": value}).request("GET", web.url)

    assert "canary" not in str(caught.value)


def test_the_processs_own_proxy_and_ca_variables_play_no_part(connect, web, monkeypatch) -> None:
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("SSL_CERT_FILE", str(loopback().ca))

    with pytest.raises(Denied, match="certificate"):
        connect().request("GET", web.tls_url)


def test_a_certificate_for_another_name_is_refused_unless_checks_are_off(connect, web) -> None:
    url = f"https://a.b.localhost:{web.port}"

    with pytest.raises(Denied, match="certificate"):
        connect({"SSL_CERT_FILE": loopback().ca}).request("GET", url)
    assert connect(tls=Tls(verify=False)).request("GET", url).read() == b"body"


def test_a_plain_port_is_told_from_a_bad_certificate(connect) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(connect().request, "GET", f"https://127.0.0.1:{server.getsockname()[1]}")
        with server.accept()[0] as client:
            client.sendall(head(400, {}))
            assert isinstance(sending.exception(), NotTls)


def test_a_client_certificate_is_presented(connect, web, tmp_path: Path) -> None:
    authority, pem = trustme.CA(), str(tmp_path / "client.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(web._tls)
    web._tls.verify_mode = ssl.CERT_REQUIRED

    def send(certificate: str | None) -> bytes:
        return (
            connect(tls=Tls(ca_file=str(loopback().ca), client_cert=certificate))
            .request("GET", web.tls_url)
            .read()
        )

    assert send(pem) == b"body"
    with pytest.raises(Transient):
        send(None)
    with pytest.raises(BadConfig, match="client certificate"):
        send(str(loopback().ca))


def serve_with(web: FaultProxy, authority: trustme.CA) -> None:
    web._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(web._tls)


def test_an_intermediate_ca_is_trusted_without_its_root(connect, web, tmp_path: Path) -> None:
    root = trustme.CA()
    intermediate, sibling = root.create_child_ca(), root.create_child_ca()
    intermediate.cert_pem.write_to_path(str(tmp_path / "ca.pem"))

    serve_with(web, intermediate)
    assert connect({"SSL_CERT_FILE": tmp_path / "ca.pem"}).request("GET", web.tls_url).read() == b"body"
    serve_with(web, sibling)
    with pytest.raises(Denied, match="certificate"):
        connect({"SSL_CERT_FILE": tmp_path / "ca.pem"}).request("GET", web.tls_url)


@pytest.fixture
def system_roots(tmp_path: Path, monkeypatch):
    """Replaces the system's bundle and its hashed directory with ones that hold the given CAs."""

    def forget() -> None:
        for name in ("_public_roots", "_load_added", "_trust_store"):
            getattr(tls_module, name).cache_clear()

    def install(in_bundle: list[trustme.CA], in_directory: list[trustme.CA]) -> None:
        bundle, directory = tmp_path / "cert.pem", tmp_path / "certs"
        bundle.write_bytes(b"".join(authority.cert_pem.bytes() for authority in in_bundle))
        directory.mkdir()
        for number, authority in enumerate(in_directory):
            authority.cert_pem.write_to_path(str(directory / f"{number}.pem"))
        subprocess.run(["openssl", "rehash", directory], check=True)
        paths = ssl.get_default_verify_paths()._replace(
            openssl_cafile=str(bundle), openssl_capath=str(directory)
        )
        monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
        forget()

    yield install
    forget()


@pytest.mark.parametrize(
    ("in_bundle", "in_directory", "in_each_connection"),
    [("abc", "abc", 1), ("abc", "ab", 1), ("abc", "", 3), ("ab", "abc", 2)],
    ids=["usual", "longer-bundle-mounted", "no-hashed-directory", "shorter-bundle-mounted"],
)
def test_the_systems_bundle_decides_which_roots_are_trusted(
    connect, web, system_roots, in_bundle: str, in_directory: str, in_each_connection: int
) -> None:
    authorities = {name: trustme.CA() for name in "abc"}
    system_roots([authorities[name] for name in in_bundle], [authorities[name] for name in in_directory])
    trusted = ""

    for name, authority in authorities.items():
        serve_with(web, authority)
        with contextlib.suppress(Denied):
            connect().request("GET", web.tls_url).read()
            trusted += name

    assert trusted == in_bundle
    assert Tls().trust_store().pem.count(b"BEGIN") == in_each_connection


def roots_in(tls: Tls) -> set[bytes]:
    directory, pem = tls.trust_store()
    hashed = [path.read_text() for path in Path(directory).glob("*.[0-9]")] if directory else []
    context = ssl.create_default_context(cadata="\n".join([pem.decode(), *hashed]))
    return set(context.get_ca_certs(binary_form=True))


@pytest.mark.parametrize("in_a_directory", [False, True])
def test_a_company_ca_as_windows_saves_it_adds_to_the_public_roots(
    tmp_path: Path, in_a_directory: bool
) -> None:
    pem = loopback().ca.read_text()
    (tmp_path / "ca.crt").write_bytes(pem.replace("\n", "\r\n").encode("utf-8-sig"))
    public = roots_in(Tls())

    trusted = roots_in(Tls(ca_file=str(tmp_path if in_a_directory else tmp_path / "ca.crt")))

    assert len(public) > 50
    assert trusted == public | {ssl.PEM_cert_to_DER_cert(pem)}


@pytest.mark.parametrize(
    "text", ["", "junk", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"]
)
def test_a_bad_bundle_warns_if_mounted_and_fails_if_named(tmp_path: Path, caplog, text: str) -> None:
    (tmp_path / "cabundle.crt").write_text(text)
    mounted = {"CA_BUNDLE_CONFIGMAP_NAME": "ca", "CA_BUNDLE_VOLUME_MOUNT_POINT": str(tmp_path)}

    with caplog.at_level(logging.WARNING):
        assert roots_in(Tls.from_environment(Environment(mounted))) == roots_in(Tls())
    assert "cabundle.crt" in caplog.text
    with pytest.raises(BadConfig, match="no valid certificate"):
        Tls.from_environment(
            Environment({"REQUESTS_CA_BUNDLE": str(tmp_path / "cabundle.crt")})
        ).trust_store()
