"""Upstreams for a FaultProxy, for what MinIO refuses to store or to say."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote_plus
from xml.sax.saxutils import escape

from tests.support.proxy import Status
from tests.support.wire import Reply, Request


def s3_error(status: int, code: str, headers: Mapping[str, str] | None = None, **fields: str) -> Status:
    details = "".join(f"<{name}>{escape(value)}</{name}>" for name, value in fields.items())
    body = f"<Error><Code>{code}</Code><Message>{code}.</Message>{details}</Error>"
    return Status(status, {"content-type": "application/xml", **(headers or {})}, body.encode())


def _etag(content: bytes) -> str:
    return f'"{hashlib.md5(content).hexdigest()}"'


def _file_reply(request: Request, content: bytes, headers: Mapping[str, str], *, ranges: bool) -> Reply:
    etag = headers.get("etag")
    if request.headers.get("if-match", etag) != etag:
        return Reply(412)
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    validators = (None, etag, headers.get("last-modified"))
    if not (ranges and wanted and request.headers.get("if-range") in validators):
        return Reply(200, dict(headers), content)
    start, end = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
    if start >= len(content):
        return Reply(416, {"content-range": f"bytes */{len(content)}"})
    return Reply(
        206, {**headers, "content-range": f"bytes {start}-{end - 1}/{len(content)}"}, content[start:end]
    )


@dataclass
class WebFile:
    """A web server that has this content at every path."""

    content: bytes
    headers: Mapping[str, str] = field(default_factory=dict)
    ranges: bool = True
    etag: bool = True

    def __call__(self, request: Request) -> Reply:
        headers = {"content-type": "application/octet-stream"}
        headers |= {"etag": _etag(self.content)} if self.etag else {}
        headers |= {"accept-ranges": "bytes"} if self.ranges else {}
        return _file_reply(request, self.content, headers | dict(self.headers), ranges=self.ranges)


@dataclass
class AnyKeyS3:
    """One bucket that holds any key, as Amazon's does."""

    objects: Mapping[str, bytes]
    page_size: int = 1000
    name: str = "odd"

    def __call__(self, request: Request) -> Reply:
        virtual_host = request.headers["host"].startswith(f"{self.name}.")
        key = request.path.removeprefix("" if virtual_host else f"/{self.name}").removeprefix("/")
        if not key:
            return self._listing(request.query)
        if key not in self.objects:
            return Reply(404, body=s3_error(404, "NoSuchKey").body)
        return _file_reply(request, self.objects[key], {"etag": _etag(self.objects[key])}, ranges=True)

    def _listing(self, query: Mapping[str, str]) -> Reply:
        keys = [key for key in sorted(self.objects) if key.startswith(query.get("prefix", ""))]
        keys = [key for key in keys if key > query.get("marker", "")]
        start = int(query.get("continuation-token", "0+/=").removesuffix("+/="))
        end = start + self.page_size
        encoded = query.get("encoding-type") == "url"
        parts = ["<EncodingType>url</EncodingType>"] if encoded else []
        parts.append(f"<IsTruncated>{str(end < len(keys)).lower()}</IsTruncated>")
        if end < len(keys) and "list-type" in query:
            parts.append(f"<NextContinuationToken>{end}+/=</NextContinuationToken>")
        for key in keys[start:end]:
            parts.append(
                f"<Contents><Key>{quote_plus(key, '/') if encoded else escape(key)}</Key>"
                f"<LastModified>2025-01-01T00:00:00.000Z</LastModified><ETag>{_etag(self.objects[key])}</ETag>"
                f"<Size>{len(self.objects[key])}</Size><StorageClass>STANDARD</StorageClass></Contents>"
            )
        opening = '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
        return Reply(200, body=f"{opening}{''.join(parts)}</ListBucketResult>".encode())


def odd_env(endpoint: str) -> dict[str, str]:
    return {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "any", "AWS_SECRET_ACCESS_KEY": "any-secret"}
