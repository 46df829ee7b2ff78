"""Odd, slow and malformed responses give the body or one clear error."""

import contextlib
import itertools
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.errors import BadConfig, Transient
from initializer.core.urls import Url
from initializer.http.client import redirect_target
from initializer.http.response import Head, Response
from initializer.http.status import error_for_response
from tests.support.certificates import loopback
from tests.support.forward_proxy import ForwardProxy
from tests.support.proxy import FaultProxy, Reply
from tests.support.samples import MIB, noise
from tests.support.wire import Listener, Scripted, chunk, head, reset

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
CHUNKS = b"\r\n" + chunk(b"bo") + chunk(b"dy") + chunk(b"")
SIZED = head(200, {"content-length": 4}) + b"body"

WHOLE = {
    "chunked-twice": OK + CHUNKED + CHUNKED + CHUNKS,
    "chunked-twice-on-one-line": OK + b"Transfer-Encoding: chunked, chunked\r\n" + CHUNKS,
    "trailers": OK + CHUNKED + b"\r\n" + chunk(b"body") + b"0\r\nx-late: 1\r\n\r\n",
    "interim-responses": head(100, {}) + head(102, {}) + head(103, {"content-length": 9}) + SIZED,
    "length-twice": OK + b"Content-Length: 4\r\nContent-Length: 4\r\n\r\nbody",
    "ends-with-the-connection": b"HTTP/1.0 200 OK\r\n\r\nbody",
    "bare-line-feeds": b"HTTP/1.1 200\nContent-Length: 4\n\nbody",
}
BROKEN = {
    "nothing": b"",
    "not-http": b"SSH-2.0-OpenSSH\r\n\r\n",
    "cut-in-the-headers": OK + b"Content-Le",
    "cut-in-the-body": SIZED[:-1],
    "no-last-chunk": OK + CHUNKED + b"\r\n" + chunk(b"body"),
    "two-lengths": OK + b"Content-Length: 4\r\nContent-Length: 3\r\n\r\nbody",
    "huge-length": head(200, {"content-length": "9" * 5000}) + b"body",
    "negative-length": head(200, {"content-length": -4}) + b"body",
    "endless-headers": OK + b"x-a: b\r\n" * 100_000,
    "endless-trailers": OK + CHUNKED + b"\r\n" + chunk(b"body") + b"0\r\n" + b"x-a: b\r\n" * 200_000,
}
ENDLESS = {
    "interim-responses": (b"", head(102, {})),
    "headers": (OK, b"x-a: b\r\n"),
    "sized-body": (head(200, {"content-length": 10**6}), b"x"),
    "body-after-a-fast-start": (head(200, {"content-length": 10**6}) + bytes(5000), b"x"),
    "chunked-body": (OK + CHUNKED + b"\r\n", chunk(b"x")),
    "silence": (head(200, {"content-length": 4}), b""),
}


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
@pytest.mark.parametrize("sent", WHOLE.values(), ids=WHOLE)
def test_an_unusual_response_gives_its_body(connect, sent: bytes, secure: bool) -> None:
    with Scripted(lambda _: [sent]) as web:
        response = connect({"SSL_CERT_FILE": loopback().ca}).request(
            "GET", web.tls_url if secure else web.url
        )

        assert (response.status, response.read()) == (200, b"body")


@pytest.mark.parametrize("sent", BROKEN.values(), ids=BROKEN)
def test_a_broken_response_is_a_failed_attempt(connect, sent: bytes) -> None:
    with Scripted(lambda _: [sent]) as web, pytest.raises(Transient) as caught:
        connect().request("GET", f"{web.url}/m?sig=it's canary").read()

    assert web.address in str(caught.value)
    assert "canary" not in str(caught.value)


@pytest.mark.parametrize("proxy_scheme", [None, "http", "https"])
def test_a_long_unsized_body_may_end_without_closing_tls(connect, proxy_scheme: str | None) -> None:
    content = noise(2 * MIB + 1)
    with Scripted(lambda _: [head(200, {}) + content]) as web, ForwardProxy() as gateway:
        variables = {"HTTPS_PROXY": f"{proxy_scheme}://{gateway.address}"} if proxy_scheme else {}
        response = connect(variables | {"SSL_CERT_FILE": loopback().ca}).request("GET", web.tls_url)

        assert response.ends_at_close
        assert response.read() == content


@pytest.mark.parametrize("name", ["nothing", "cut-in-the-headers", "cut-in-the-body", "no-last-chunk"])
def test_any_other_response_that_ends_without_closing_tls_is_cut(connect, name: str) -> None:
    with Scripted(lambda _: [BROKEN[name]]) as web, pytest.raises(Transient, match="closed early"):
        connect({"SSL_CERT_FILE": loopback().ca}).request("GET", web.tls_url).read()


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
def test_a_reset_does_not_end_an_unsized_body(connect, secure: bool) -> None:
    headers_seen = threading.Event()

    class Resetting(Listener):
        def handle(self, request, client) -> bool:
            client.sendall(head(200, {}) + b"body")
            headers_seen.wait(30)
            reset(client)
            return False

    with Resetting() as web:
        url = web.tls_url if secure else web.url
        response = connect({"SSL_CERT_FILE": loopback().ca}).request("GET", url)
        headers_seen.set()
        with pytest.raises(Transient):
            response.read()


@pytest.mark.parametrize(("first", "again"), ENDLESS.values(), ids=ENDLESS)
def test_a_response_that_trickles_times_out(connect, first: bytes, again: bytes) -> None:
    with (
        Scripted(lambda _: itertools.chain([first], itertools.repeat(again)), pause=0.03) as web,
        pytest.raises(Transient, match="timed out"),
    ):
        connect(read_timeout=0.3).request("GET", web.url).read()


def test_an_error_whose_body_trickles_is_still_reported(connect) -> None:
    pieces = itertools.chain([head(503, {"content-length": 10**6})], itertools.repeat(b"x"))
    with Scripted(lambda _: pieces, pause=0.03) as web:
        assert "HTTP 503" in str(error_for_response(connect(read_timeout=0.3).request("GET", web.url), "m"))


def test_time_that_the_reader_spends_elsewhere_is_no_stall(connect) -> None:
    content = noise(4 * MIB)
    with FaultProxy(lambda _: Reply(body=content)) as web:
        response = connect(read_timeout=1).request("GET", web.url)
        first = bytes(next(response.chunks(1)))
        time.sleep(1.1)

        assert first + response.read() == content


def test_repeated_and_folded_headers_are_joined(connect) -> None:
    with Scripted(lambda _: [OK + b"X-A: 1\r\nx-a: 2\r\nX-B: one\r\n two\r\nX-C:\r\n\r\n"]) as web:
        assert connect().request("GET", web.url).headers == {"x-a": "1, 2", "x-b": "one two", "x-c": ""}


def response_with(status: int, headers: dict[str, str]) -> Response:
    return Response(Url("http://host/a/m?sig=canary"), Head(status, list(headers.items())), None, print)


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (503, {"retry-after": "7"}, 7),
        (429, {"ratelimit": '"resolvers";r=0;t=60'}, 60),
        (429, {"ratelimit": "limit=100, remaining=0, reset=45"}, 45),
        (429, {"ratelimit-reset": "30"}, 30),
        (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "1800000090"}, 90),
        (429, {"retry-after": "Fri, 15 Jan 2027 08:00:20 GMT"}, 20),
        (503, {"ratelimit": '"api";r=499;t=280'}, None),
        (503, {"retry-after": "9" * 5000}, None),
        (503, {"retry-after": "1e999"}, None),
        (503, {"retry-after": "Fri, 15 Jan 99999999999 08:00:20 GMT"}, None),
    ],
)
def test_a_stated_reset_is_passed_to_the_retry_policy(monkeypatch, status, headers, seconds) -> None:
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000)

    assert error_for_response(response_with(status, headers), "m").retry_after == seconds


@pytest.mark.parametrize(
    "location", ["http://[oops/x?canary", "http://host:99999/", "ftp://host/", "http://a b/"]
)
def test_a_malformed_redirect_is_refused_without_quoting_it(location: str) -> None:
    with pytest.raises(BadConfig, match="http://host/a/m redirects") as caught:
        redirect_target(response_with(302, {"location": location}))

    assert "canary" not in str(caught.value)


PIECES = ["bytes ", "http://", "t=", "9" * 30, "²", "é", "Fri, 15 Jan ", *"019-/*,.:[]@%? "]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_no_header_value_raises_an_unexpected_error(value: str) -> None:
    for name in (
        "content-length",
        "content-range",
        "retry-after",
        "ratelimit",
        "ratelimit-reset",
        "location",
    ):
        response = response_with(429, {name: value})
        assert all(0 <= (n or 0) <= 10**18 for n in (response.length, *(response.content_range or ())))
        assert isinstance(error_for_response(response, "m"), Transient)
        with contextlib.suppress(BadConfig):
            assert redirect_target(response).scheme == "http"
