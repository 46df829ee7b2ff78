"""Servers whose replies disagree with each other, end early or trickle."""

import base64
import gzip
import hashlib
import io
import itertools
from pathlib import Path

import pytest

from tests.support.certificates import loopback
from tests.support.command import IMPATIENT, Exit, manifest, tree
from tests.support.proxy import ALWAYS, Call, FaultProxy, Flip, Reply, Request, Rewrite
from tests.support.quick import quick
from tests.support.samples import MIB, noise, tar_of
from tests.support.stand_ins import WebFile
from tests.support.wire import Scripted, chunk, head

CONTENT = noise(1000)
PROBED = head(206, {"content-range": "bytes 0-0/1000", "content-length": 1}) + CONTENT[:1]
NOW, OLD, NEWER = (f"Wed, {day} Oct 2015 07:28:00 GMT" for day in (21, 7, 14))


def is_probe(request: Request) -> bool:
    return request.headers.get("range") == "bytes=0-0"


SHORT = {
    "unsized": head(200, {}) + CONTENT[:400],
    "empty": head(200, {"content-length": 0}),
    "part-of-it": head(206, {"content-range": "bytes 0-399/1000", "content-length": 400}) + CONTENT[:400],
}


@pytest.mark.parametrize("short", SHORT.values(), ids=SHORT)
def test_a_body_shorter_than_the_probe_said_is_read_again(dest: Path, short: bytes) -> None:
    reads = iter([short, head(200, {}) + CONTENT])
    with Scripted(lambda request: [PROBED if is_probe(request) else next(reads)]) as web:
        quick(f"{web.url}/w.bin", dest).ok()

    assert tree(dest) == {"w.bin": CONTENT}


def unsized(body: bytes) -> bytes:
    """Only the closed connection ends it, and `Scripted` does not close TLS first."""
    return head(200, {}) + body


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
@pytest.mark.parametrize("sizes", [(), (5000,), (5000, 9000, 5000, 5000), (9000, 5000), (100, 200)])
def test_a_body_that_ends_at_the_close_is_confirmed_by_another(
    dest: Path, secure: bool, sizes: tuple[int, ...]
) -> None:
    content, cuts = noise(9000), iter(sizes)
    with Scripted(
        lambda request: [unsized(content[: None if is_probe(request) else next(cuts, None)])]
    ) as web:
        quick(f"{web.tls_url if secure else web.url}/w.bin", dest, {"SSL_CERT_FILE": loopback().ca}).ok()

    assert tree(dest) == {"w.bin": content}


@pytest.mark.parametrize(
    "evidence",
    [
        head(206, {"content-range": "bytes 399-999/*", "content-length": 601}) + CONTENT[399:],
        head(200, {"content-length": 1000}) + CONTENT,
        head(200, {"transfer-encoding": "chunked"}) + chunk(CONTENT) + chunk(b""),
        head(503, {"content-length": 0}),
    ],
    ids=["range", "length", "chunked", "outage"],
)
def test_a_body_whose_end_is_never_confirmed_is_not_published(dest: Path, evidence: bytes) -> None:
    with Scripted(lambda request: [evidence if request.offset else unsized(CONTENT[:400])]) as web:
        env = {"SSL_CERT_FILE": loopback().ca, "STORAGE_RETRY_SECONDS": 0.2}
        quick(f"{web.tls_url}/w.bin", dest, env).fails(Exit.UNAVAILABLE).left_unpublished(dest)


def test_an_archive_that_is_made_anew_for_each_request_lands(dest: Path) -> None:
    def generate(_: Request) -> list[bytes]:
        number, packed = next(numbers), io.BytesIO()
        with gzip.GzipFile("x" * number, "wb", fileobj=packed, mtime=number) as file:
            file.write(tar_of({"w.bin": CONTENT}))
        return [unsized(packed.getvalue())]

    numbers = itertools.count(1)
    with Scripted(generate) as web:
        quick(f"{web.url}/model.tar.gz", dest, IMPATIENT).ok()

    assert tree(dest) == {"w.bin": CONTENT}


@pytest.mark.parametrize("etag", [False, True])
def test_a_digest_in_the_fragment_is_checked(dest: Path, etag: bool) -> None:
    with FaultProxy(WebFile(CONTENT, etag=etag)) as web:
        quick(f"{web.url}/w.bin#sha256={hashlib.sha256(CONTENT).hexdigest()}", dest).ok()
        assert manifest(dest)["files"][0]["verified_by"] == "sha256"

        quick(f"{web.url}/w.bin#sha256={'0' * 64}", dest).fails(Exit.CORRUPT)
        quick(f"{web.url}/w.bin#sha256=0123", dest).fails(Exit.BAD_CONFIG, "#sha256=HEX")


def test_a_file_that_shrinks_after_the_probe_is_delivered(dest: Path) -> None:
    server = WebFile(CONTENT, etag=False)
    with FaultProxy(server) as web:
        web.add(Rewrite(lambda *_: setattr(server, "content", b"smaller")))
        quick(f"{web.url}/w.bin", dest).ok()

    assert tree(dest) == {"w.bin": b"smaller"}


def test_a_200_that_streams_no_body_is_no_model(dest: Path) -> None:
    with FaultProxy(lambda _: Reply(200, {"transfer-encoding": "chunked"})) as web:
        quick(f"{web.url}/w.bin", dest, IMPATIENT).fails(Exit.UNAVAILABLE, "0 bytes").left_unpublished(dest)


def test_a_trickle_does_not_count_as_progress(dest: Path) -> None:
    def trickle(request: Request):
        first, last = request.offset, 0 if is_probe(request) else 99_999
        headers = {"content-range": f"bytes {first}-{last}/100000", "content-length": last - first + 1}
        return itertools.chain(
            [head(206, headers | {"etag": '"1"'})], itertools.repeat(b"x", last - first + 1)
        )

    with Scripted(trickle, pause=0.05) as web:
        result = quick(f"{web.url}/w.bin", dest, IMPATIENT | {"STORAGE_READ_TIMEOUT": 0.3})

    result.fails(Exit.UNAVAILABLE, "timed out").left_unpublished(dest)


@pytest.mark.parametrize("size", [1000, 9 * MIB], ids=["stream", "parts"])
@pytest.mark.parametrize("etag_of_ranges", ['"1"', 'W/"1"'])
def test_a_cdn_that_inflates_under_a_weak_etag_delivers_the_file(
    dest: Path, size: int, etag_of_ranges: str
) -> None:
    content, dated = noise(size), {"date": NOW, "last-modified": OLD}
    stored = WebFile(gzip.compress(content, 0), dated | {"content-encoding": "gzip", "etag": etag_of_ranges})

    def cdn(request: Request) -> Reply:
        if is_probe(request):
            return stored(request)
        return Reply(200, dated | {"etag": 'W/"1"', "transfer-encoding": "chunked"}, content)

    with FaultProxy(cdn) as web:
        quick(f"{web.url}/vocab.txt", dest).ok()

    assert tree(dest) == {"vocab.txt": content}


def test_a_ranges_own_digest_is_checked(dest: Path) -> None:
    def add_digest(_: Request, reply: Reply) -> None:
        reply.headers["content-digest"] = (
            f"sha-256=:{base64.b64encode(hashlib.sha256(reply.body).digest()).decode()}:"
        )

    with FaultProxy(WebFile(noise(9 * MIB))) as web:
        web.add(Rewrite(add_digest), times=ALWAYS)
        flip = web.add(Flip(at=5 * MIB))
        quick(f"{web.url}/w.bin", dest).ok()

    assert flip.hits == 1
    assert tree(dest) == {"w.bin": noise(9 * MIB)}


def test_a_new_date_under_the_same_etag_is_a_new_file(dest: Path) -> None:
    server = WebFile(b"old", {"etag": '"1"', "date": NOW, "last-modified": OLD})
    with FaultProxy(server) as web:
        quick(f"{web.url}/w.bin", dest).ok()
        server.content, server.headers["last-modified"] = b"new", NEWER
        quick(f"{web.url}/w.bin", dest).ok()

    assert tree(dest) == {"w.bin": b"new"}


@pytest.mark.parametrize(("name", "values"), [("etag", ('"a"', '"b"')), ("last-modified", (OLD, NEWER))])
def test_two_servers_behind_a_balancer_still_deliver(dest: Path, name: str, values: tuple[str, str]) -> None:
    turns = itertools.cycle([*values, values[1], values[1], values[0], values[0]])
    with FaultProxy(WebFile(CONTENT, {"date": NOW})) as web:
        web.add(Rewrite(lambda _, reply: reply.headers.update({name: next(turns)})), times=ALWAYS)
        quick(f"{web.url}/w.bin", dest).ok()

    assert tree(dest) == {"w.bin": CONTENT}


def test_a_file_that_was_just_written_has_its_date_from_the_start(dest: Path) -> None:
    server = WebFile(CONTENT, {"etag": '"1"', "date": OLD, "last-modified": OLD})
    with FaultProxy(server) as web:
        web.add(Call(lambda _: server.headers.update(date=NOW)), skip=1)
        result = quick(f"{web.url}/w.bin", dest).ok()

    assert "fetching what differs" not in result.output
    assert manifest(dest)["files"][0]["modified"]
