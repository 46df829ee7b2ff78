"""Web servers, well and badly behaved."""

import base64
import gzip
import json
from pathlib import Path

import pytest

from tests.support.certificates import loopback
from tests.support.command import IMPATIENT, MANIFEST, Exit, manifest_files, run, tree
from tests.support.forward_proxy import ForwardProxy
from tests.support.minio import ADMIN, Bucket
from tests.support.proxy import ALWAYS, Call, Cut, FaultProxy, Reply, Request, Rewrite, Status
from tests.support.samples import KIB, MIB, digests, noise, tar_of, zip_of
from tests.support.stand_ins import WebFile

EMPTY_PTH = {"model.pth": b""}
TAR, ZIP = tar_of(EMPTY_PTH, "gz"), zip_of(EMPTY_PTH)
LARGE = noise(20 * MIB)

LANDINGS = {
    "query": ("/model.joblib?foo=bar", "octet-stream", b"1", {"model.joblib": b"1"}),
    "x-tar": ("/model.tar.gz", "x-tar", TAR, EMPTY_PTH),
    "signed-gzip": ("/model.tar.gz?Signature=x.zip", "gzip", TAR, EMPTY_PTH),
    "zip": ("/model.zip?foo=bar", "x-zip-compressed", ZIP, EMPTY_PTH),
    "name-in-the-query": ("/download?path=/20210530/model.zip", "zip", ZIP, EMPTY_PTH),
    "wrong-content-type": ("/model.tar.gz", "zip", TAR, EMPTY_PTH),
    "compressed-file": ("/x.bin.gz", "gzip", gzip.compress(b"1"), {"x.bin": b"1"}),
    "encoded-name": ("/a/my%20mod%C3%A8le.bin#top", "octet-stream", b"1", {"my modèle.bin": b"1"}),
    "empty-file": ("/empty.txt", "octet-stream", b"", {"empty.txt": b""}),
}


def is_get(request: Request) -> bool:
    return request.method == "GET" and request.headers.get("range") != "bytes=0-0"


@pytest.mark.parametrize(("target", "kind", "content", "expected"), LANDINGS.values(), ids=LANDINGS)
def test_what_lands(dest: Path, target: str, kind: str, content: bytes, expected: dict[str, bytes]) -> None:
    with FaultProxy(WebFile(content, {"content-type": f"application/{kind}"})) as web:
        run("--allow-broken", web.url + target, dest).ok()

    assert tree(dest) == expected


NO_MODEL = {
    "404": ("/model.bin", Status(404), Exit.NOT_FOUND),
    "html": (
        "/model.bin",
        Status(200, {"content-type": "text/html; charset=utf-8"}, b"<html>Sign in</html>"),
        Exit.NOT_FOUND,
    ),
    "trailing-slash": ("/models/", Status(200, body=b"1"), Exit.BAD_CONFIG),
    "401": ("/model.bin", Status(401), Exit.DENIED),
    "204": ("/model.bin", Status(204), Exit.BAD_CONFIG),
    "redirect-loop": ("/model.bin", Status(302, {"location": "/model.bin"}), Exit.BAD_CONFIG),
    "redirect-to-file": (
        "/model.bin",
        Status(302, {"location": "file:///nonexistent/model.bin"}),
        Exit.BAD_CONFIG,
    ),
}


@pytest.mark.parametrize(("target", "answer", "code"), NO_MODEL.values(), ids=NO_MODEL)
def test_what_is_no_model_fails(dest: Path, target: str, answer: Status, code: Exit) -> None:
    with FaultProxy() as web:
        web.add(answer, times=ALWAYS)
        run(web.url + target, dest, env=IMPATIENT).fails(code, "Fix:").left_unpublished(dest)


def test_a_server_cannot_choose_a_path_outside(tmp_path: Path, dest: Path) -> None:
    with FaultProxy(WebFile(b"1", {"content-disposition": 'attachment; filename="../planted"'})) as web:
        result = run(f"{web.url}/..%2Fplanted", dest)

    assert result.code in (0, Exit.UNSAFE_CONTENT, Exit.BAD_CONFIG)
    assert not (tmp_path / "planted").exists()


def test_a_presigned_url_refuses_head_and_is_read_in_ranges(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    bucket.put({"w.bin": LARGE})
    signer = bucket.minio.client_for(ADMIN, endpoint=proxy.url)
    url = signer.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "w.bin"})

    result = run(url, dest, env={"STORAGE_LOG_LEVEL": "debug"}).ok()

    assert digests(tree(dest)) == digests({"w.bin": LARGE})
    assert len(proxy.seen(lambda request: is_get(request) and request.status == 206)) > 1
    assert url.rpartition("X-Amz-Signature=")[2] not in result.output + (dest / MANIFEST).read_text()


def test_a_url_signed_anew_is_the_same_model(dest: Path) -> None:
    with FaultProxy(WebFile(b"weights")) as web:
        run(f"{web.url}/w.bin?Signature=one", dest).ok()
        web.forget()
        run(f"{web.url}/w.bin?Signature=two", dest).ok()

        assert web.sent(is_get) == 0


def test_host_headers_follow_redirects_only_within_their_origin(dest: Path) -> None:
    headers = {"Authorization": "Bearer canary-4c1f", "X-Api-Key": "canary-9e2b"}
    with FaultProxy(WebFile(b"weights")) as cdn, FaultProxy() as web:
        web.add(Status(301, {"location": "/moved/w.bin"}), lambda r: r.path == "/w.bin", times=ALWAYS)
        web.add(Status(307, {"location": f"{cdn.url}/blob?sig=canary-77aa"}), times=ALWAYS)

        env = {"127.0.0.1-headers": json.dumps(headers), "STORAGE_LOG_LEVEL": "debug"}
        result = run(f"{web.url}/w.bin", dest, env=env).ok()

    assert tree(dest) == {"w.bin": b"weights"}
    assert {request.path for request in web.seen()} == {"/w.bin", "/moved/w.bin"}
    sent = {
        (request.headers.get("authorization"), request.headers.get("x-api-key")) for request in web.seen()
    }
    assert sent == {tuple(headers.values())}
    assert "canary" not in str([request.headers for request in cdn.seen()])
    assert "canary" not in result.output + (dest / MANIFEST).read_text()


def test_broken_host_headers_are_named_and_not_quoted(dest: Path) -> None:
    with FaultProxy(WebFile(b"1")) as web:
        result = run(f"{web.url}/w.bin", dest, env={"127.0.0.1-headers": "Authorization: canary-4c1f"})

    assert "canary" not in result.fails(Exit.BAD_CONFIG, "127.0.0.1-headers").output


def test_a_password_in_the_url_is_sent_and_not_shown(dest: Path) -> None:
    with FaultProxy(WebFile(b"1")) as web:
        result = run(
            f"http://me:canary%40pw@{web.address}/w.bin", dest, env={"STORAGE_LOG_LEVEL": "debug"}
        ).ok()

    assert web.seen()[-1].headers["authorization"] == f"Basic {base64.b64encode(b'me:canary@pw').decode()}"
    assert "canary" not in result.output + (dest / MANIFEST).read_text()


LIMITED_SERVERS = {
    "no-ranges": WebFile(LARGE, ranges=False),
    "claims-ranges-and-ignores-them": WebFile(LARGE, {"accept-ranges": "bytes"}, ranges=False),
    "no-length": WebFile(LARGE, {"transfer-encoding": "chunked"}, ranges=False, etag=False),
    "no-validator": WebFile(LARGE, etag=False),
    "weak-etag": WebFile(LARGE, {"etag": 'W/"1"'}),
    "only-a-date": WebFile(LARGE, {"last-modified": "Wed, 21 Oct 2015 07:28:00 GMT"}, etag=False),
}


@pytest.mark.parametrize("server", LIMITED_SERVERS.values(), ids=LIMITED_SERVERS)
def test_a_limited_server_that_cuts_the_stream_still_delivers(dest: Path, server: WebFile) -> None:
    with FaultProxy(server) as web:
        cut = web.add(Cut(at=15 * MIB), is_get)
        run(f"{web.url}/w.bin", dest).ok()

    assert cut.hits == 1
    assert digests(tree(dest)) == digests({"w.bin": LARGE})
    assert manifest_files(dest)["w.bin"]["size"] == len(LARGE)


def test_without_a_validator_nothing_is_resumed_or_reused(dest: Path) -> None:
    server = WebFile(noise(200 * KIB, "first"), etag=False)
    with FaultProxy(server) as web:
        web.add(Cut(at=100 * KIB), is_get)
        web.add(Call(lambda _: setattr(server, "content", noise(200 * KIB, "second"))), is_get, skip=1)
        run(f"{web.url}/w.bin", dest).ok()
        assert digests(tree(dest)) == digests({"w.bin": noise(200 * KIB, "second")})

        server.content = noise(200 * KIB, "third")
        run(f"{web.url}/w.bin", dest).ok()

    assert digests(tree(dest)) == digests({"w.bin": server.content})


def test_the_wrong_range_is_not_accepted(dest: Path) -> None:
    def start_from_zero(request: Request) -> None:
        request.headers["range"] = "bytes=0-"

    content = noise(200 * KIB)
    with FaultProxy(WebFile(content)) as web:
        web.add(Cut(at=100 * KIB), is_get)
        wrong = web.add(Call(start_from_zero), lambda request: request.offset > 0)
        run(f"{web.url}/w.bin", dest).ok()

    assert wrong.hits == 1
    assert digests(tree(dest)) == digests({"w.bin": content})


def test_a_server_that_compresses_when_allowed_delivers_the_file_itself(dest: Path) -> None:
    def compress(_: Request, reply: Reply) -> None:
        reply.body, reply.headers["content-encoding"] = gzip.compress(reply.body), "gzip"

    with FaultProxy(WebFile(b"text" * 100, ranges=False)) as web:
        web.add(Rewrite(compress), lambda r: r.headers.get("accept-encoding") != "identity", times=ALWAYS)
        run(f"{web.url}/vocab.txt", dest).ok()

    assert tree(dest) == {"vocab.txt": b"text" * 100}


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"])
def test_each_ca_variable_applies(dest: Path, variable: str) -> None:
    with FaultProxy(WebFile(b"1")) as web:
        run(f"{web.tls_url}/w.bin", dest, env={variable: loopback().ca}).ok()

    assert tree(dest) == {"w.bin": b"1"}


def test_a_proxys_password_is_sent_to_it_alone(dest: Path) -> None:
    with FaultProxy(WebFile(b"1")) as web, ForwardProxy("me:canary-pw") as gateway:
        env = {"SSL_CERT_FILE": loopback().ca, "STORAGE_LOG_LEVEL": "debug"}
        url = f"{web.tls_url}/w.bin"
        run(url, dest, env=env | {"HTTPS_PROXY": gateway.url}).fails(Exit.DENIED, "proxy")
        result = run(url, dest, env=env | {"HTTPS_PROXY": f"http://me:canary-pw@{gateway.address}"}).ok()

    assert "canary" not in result.output
    assert not web.seen(lambda request: "proxy-authorization" in request.headers)


def test_no_proxy_is_obeyed(dest: Path) -> None:
    with FaultProxy(WebFile(b"1")) as web, ForwardProxy() as gateway:
        run(f"{web.url}/w.bin", dest, env={"HTTP_PROXY": gateway.url, "NO_PROXY": ".svc, 127.0.0.0/8"}).ok()

    assert gateway.requests == []
