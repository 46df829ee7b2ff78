"""gcp-storage-emulator, and a front that adds what Cloud Storage documents and the emulator lacks.

Tests take the fixtures `gcs_bucket` (new and empty) and `gcs_proxy`, a FaultProxy before `gcs_front`:

    gcs_bucket.put({"model/a.bin": b"..."})
    run(gcs_bucket.uri("model"), dest, env=gcs_bucket.env(gcs_proxy.url))
"""

import contextlib
import gzip
import http.client
import json
import re
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from tests.support import tools
from tests.support.wire import Reply, Request, is_pointer

HOST = "storage.googleapis.com"


def is_listing(request: Request) -> bool:
    return request.target.partition("?")[0].endswith("/o")


def is_download(request: Request) -> bool:
    return request.query.get("alt") == "media" and not is_pointer(request)


def error_reply(status: int, message: str) -> Reply:
    body = json.dumps({"error": {"code": status, "message": message}}).encode()
    return Reply(status, {"content-type": "application/json"}, body)


class Emulator:
    def __init__(self, folder: Path) -> None:
        port = tools.free_port()
        program = tools.python_env("gcp-storage-emulator==2026.7.19") / "bin/gcp-storage-emulator"
        command = [program, "start", "--host", "127.0.0.1", "--port", port, "--in-memory", "--quiet"]
        self.server = tools.Server(command, port=port, log=folder / "gcs.log", cwd=folder)
        self.url = self.server.url
        # It serves one request at a time, and drops connections when more than five wait.
        self._turn = threading.Lock()

    def ask(
        self, method: str, target: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> Reply:
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=120)
        with self._turn, contextlib.closing(connection):
            connection.request(method, target, body, dict(headers or {}))
            response = connection.getresponse()
            return Reply(response.status, dict(response.headers), response.read())

    def call(self, method: str, target: str, body: bytes | dict[str, Any] | None = None) -> None:
        kind = "application/json" if isinstance(body, dict) else "application/octet-stream"
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        reply = self.ask(method, target, {"content-type": kind}, data)
        assert reply.status < 300, f"{method} {target}: {reply}"

    def bucket(self, name: str | None = None) -> "Bucket":
        name = name or f"bucket-{secrets.token_hex(6)}"
        self.call("POST", "/storage/v1/b", {"name": name})
        return Bucket(self, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.server.stop()


@dataclass(frozen=True)
class Bucket:
    emulator: Emulator
    name: str

    def uri(self, path: str = "") -> str:
        return f"gs://{self.name}/{path}"

    def env(self, endpoint: str | None = None) -> dict[str, str]:
        return {"STORAGE_EMULATOR_HOST": endpoint or self.emulator.url}

    def put(self, files: Mapping[str, bytes], prefix: str = "", **metadata: str) -> None:
        """`prefix` is a folder, and `metadata` are the JSON API's fields."""
        for path, content in files.items():
            key = quote(f"{prefix}/{path}" if prefix else path, safe="")
            head = json.dumps(metadata).encode()
            boundary = secrets.token_hex(16)
            parts = [(b"application/json", head), (b"application/octet-stream", content)]
            body = b"".join(
                b"--%b\r\ncontent-type: %b\r\n\r\n%b\r\n" % (boundary.encode(), *p) for p in parts
            )
            target = f"/upload/storage/v1/b/{self.name}/o?name={key}&uploadType="
            if content and not metadata:
                self.emulator.call("POST", target + "media", content)
                continue
            kind = {"content-type": f'multipart/related; boundary="{boundary}"'}
            reply = self.emulator.ask("POST", target + "multipart", kind, body + f"--{boundary}--".encode())
            assert reply.status == 200, reply

    def delete(self, *keys: str) -> None:
        for key in keys:
            self.emulator.call("DELETE", f"/storage/v1/b/{self.name}/o/{quote(key, safe='')}")


class Front:
    """An upstream for a FaultProxy that adds paging, pins, conditions, transcoding and access checks."""

    def __init__(self, emulator: Emulator) -> None:
        self._emulator = emulator
        self.page_size = 1000
        # Makes a condition and its write one step.
        self._writing = threading.Lock()
        # The object's name for each resumable upload's ID.
        self._uploads: dict[str, str] = {}
        self.allows: Callable[[Request], object] = lambda request: True

    def __call__(self, request: Request) -> Reply:
        if not self.allows(request):
            status = 403 if "authorization" in request.headers else 401
            return error_reply(status, "The caller does not have storage.objects.get access.")
        if request.method in ("POST", "PUT"):
            with self._writing:
                return self._write(request)
        if is_listing(request):
            return self._page(request)
        if "/o/" not in request.target:
            return self._forward(request)
        described = self._emulator.ask("GET", request.target.partition("?")[0].removeprefix("/download"))
        item = json.loads(described.body) if described.status == 200 else {}
        if not item or request.query.get("generation", item["generation"]) != item["generation"]:
            return error_reply(404, "No such object")
        if not (is_download(request) or is_pointer(request)):
            return self._forward(request)
        stored_gzip = item.get("contentEncoding") == "gzip"
        if stored_gzip and "gzip" not in request.headers.get("accept-encoding", ""):
            request.headers.pop("range", None)
            return Reply(200, {"transfer-encoding": "chunked"}, gzip.decompress(self._forward(request).body))
        reply = self._forward(request)
        reply.headers["x-goog-generation"] = item["generation"]
        reply.headers["x-goog-hash"] = f"crc32c={item['crc32c']}, md5={item['md5Hash']}"
        if stored_gzip:
            reply.headers |= {"content-encoding": "gzip", "x-goog-stored-content-encoding": "gzip"}
        return reply

    def _write(self, request: Request) -> Reply:
        """Check `ifGenerationMatch`, which the emulator ignores, at each request of an upload or a copy."""
        bucket, name = re.findall(r"/b/([^/]+)/o", request.path)[-1], self._name_in(request)
        described = self._emulator.ask("GET", f"/storage/v1/b/{bucket}/o/{quote(name, safe='')}")
        generation = json.loads(described.body)["generation"] if described.status == 200 else "0"
        if request.query.get("ifGenerationMatch", generation) != generation:
            return error_reply(412, "At least one of the pre-conditions you specified did not hold.")
        reply = self._forward(request)
        # Cloud Storage ignores the bytes of a chunk that it already has, where the emulator refuses them.
        if held := re.search(rb"Content-Range start: expected ([1-9]\d*)", reply.body):
            return Reply(308, {"range": f"bytes=0-{int(held[1]) - 1}"})
        if location := reply.headers.get("location"):
            session = Request("PUT", "/" + location.split("/", 3)[3], {})
            self._uploads[session.query["upload_id"]] = name
            scheme = "https" if request.secure else "http"
            reply.headers["location"] = f"{scheme}://{request.headers['host']}{session.target}"
        return reply

    def _name_in(self, request: Request) -> str:
        if "upload_id" in request.query:
            return self._uploads[request.query["upload_id"]]
        if "/rewriteTo/" in request.target:
            return unquote(request.target.partition("?")[0].rpartition("/o/")[2])
        return json.loads(re.search(rb'"name": ("(?:[^"\\]|\\.)*")', request.body)[1])

    def _forward(self, request: Request) -> Reply:
        reply = self._emulator.ask(request.method, request.target, request.headers, request.body or None)
        # Clients follow an object's link, which would lead past this front.
        if not (is_download(request) or is_pointer(request)):
            reply.body = reply.body.replace(
                self._emulator.url.encode(), f"http://{request.headers['host']}".encode()
            )
        return reply

    def _page(self, request: Request) -> Reply:
        reply = self._forward(request)
        if reply.status == 200:
            page, first = json.loads(reply.body), int(request.query.get("pageToken") or 0)
            if (following := first + self.page_size) < len(page["items"]):
                page["nextPageToken"] = str(following)
            page["items"] = page["items"][first:following]
            reply.body = json.dumps({name: value for name, value in page.items() if value}).encode()
        return reply
