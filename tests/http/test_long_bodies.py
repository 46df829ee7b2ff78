"""A long body arrives whole, however it is read."""

import itertools
import threading

import pytest

from initializer.core.errors import Transient
from initializer.core.retry import Cancelled
from tests.support.certificates import loopback
from tests.support.samples import MIB, noise
from tests.support.wire import Scripted, chunk, head

BODY = noise(5 * MIB) + b"an end"
SIZED = head(200, {"content-length": len(BODY)})
CHUNKS = chunk(BODY) + chunk(b"")
RESPONSES = {
    "sized": [SIZED + BODY],
    "in-pieces": [SIZED, BODY[:300_000], BODY[300_000:-1], BODY[-1:]],
    "more-than-stated": [SIZED + BODY + bytes(MIB)],
    "chunked": [head(200, {"transfer-encoding": "chunked"}) + CHUNKS],
    "chunked-with-a-false-length": [
        head(200, {"content-length": MIB, "transfer-encoding": "chunked"}) + CHUNKS
    ],
}


def read(response, size: int = MIB) -> bytes:
    return b"".join(map(bytes, response.chunks(size)))


@pytest.mark.parametrize("size", [1, 100_000, MIB, len(BODY) + 1])
@pytest.mark.parametrize("sent", RESPONSES.values(), ids=RESPONSES)
def test_every_byte_arrives(connect, sent, size: int) -> None:
    with Scripted(lambda _: sent, pause=0.01) as web:
        client = connect({"SSL_CERT_FILE": loopback().ca})
        for url in (web.url, web.tls_url):
            with client.request("GET", url) as response:
                assert read(response, size) == BODY


def test_a_closed_response_yields_nothing_more(connect) -> None:
    with Scripted(lambda _: [SIZED + BODY]) as web:
        response = connect().request("GET", web.url)
        chunks = response.chunks(1000)
        next(chunks)
        response.close()

        assert list(chunks) == []


def test_what_came_before_a_cut_is_handed_out(connect) -> None:
    received = bytearray()
    with Scripted(lambda _: [SIZED + BODY[: 3 * MIB]]) as web, pytest.raises(Transient, match="closed early"):
        for piece in connect().request("GET", web.url).chunks(MIB):
            received += piece

    assert received == BODY[: 3 * MIB]


@pytest.mark.parametrize("again", [b"", b"x"], ids=["silence", "trickle"])
def test_a_stall_after_a_fast_start_times_out(connect, again: bytes) -> None:
    pieces = itertools.chain([SIZED + BODY[:MIB]], itertools.repeat(again))
    with Scripted(lambda _: pieces, pause=0.03) as web, pytest.raises(Transient, match="timed out"):
        read(connect(read_timeout=0.3).request("GET", web.url))


@pytest.mark.parametrize("again", [b"", b"x"], ids=["silence", "trickle"])
def test_closing_the_client_breaks_a_read(connect, again: bytes) -> None:
    client, pieces = connect(read_timeout=3600), itertools.chain([SIZED], itertools.repeat(again))
    with Scripted(lambda _: pieces, pause=0.03) as web, client.request("GET", web.url) as response:
        threading.Timer(0.1, client.close).start()
        with pytest.raises(Cancelled):
            response.read()
