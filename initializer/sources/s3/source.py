"""s3://, on AWS or any store that speaks its protocol."""

import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote, unquote_plus, urlencode

from initializer.core.errors import BadConfig, NotFound, SourceChanged, Transient
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.net.response import Response, changed, pinned_body, range_header
from initializer.sources.base import Body, Context, Source
from initializer.sources.objectstore import ObjectStore
from initializer.sources.paging import Page, pages
from initializer.sources.s3.checksums import Offered, bare_etag, offered_checksum
from initializer.sources.s3.client import Refusal, S3Client
from initializer.sources.s3.config import S3Config

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

_URI = re.compile(
    r"s3:/+(?:(?P<endpoint>https?://[^/]+|[^/@]+:\d+)/+)?(?P<bucket>[\w.-]+)(?:/(?P<path>.*?))?"
    r"(?:\?versionId=(?P<version>[^&/]+))?",
    re.DOTALL | re.ASCII,
)
_WITH_CHECKSUM = {"x-amz-checksum-mode": "ENABLED"}
# MinIO stores no key with "//" or "..", and refuses to look for one.
_IMPOSSIBLE_NAME = ("XMinioInvalidObjectName", "XMinioInvalidResourceName", "KeyTooLongError")


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    match = _URI.fullmatch(uri)
    if not match:
        raise BadConfig(
            f"{uri} names no bucket", "write s3://bucket/path, and give credentials in variables."
        )
    config = S3Config.from_environment(context.env, match["endpoint"])
    version_id = unquote(match["version"]) if match["version"] else None
    source = S3Source(context, config, match["bucket"], match["path"] or "", version_id)
    if match["endpoint"]:
        source.uri = f"s3://{match['endpoint']}/{source.uri.removeprefix('s3://')}"
    return source


class S3Source(ObjectStore):
    kind = "s3"

    def __init__(
        self, context: Context, config: S3Config, bucket: str, path: str, version_id: str | None = None
    ) -> None:
        super().__init__(context, path)
        if bucket.endswith("--x-s3"):
            raise BadConfig(f"{bucket} is a directory bucket, which is not supported", "use a general one.")
        self._client = S3Client(context, config, bucket)
        self._bucket = bucket
        self._version_id = version_id
        self.uri = f"s3://{bucket}/{path}" + (f"?versionId={version_id}" if version_id else "")
        self.origin = f"{self._client.endpoint or 's3:/'}/{bucket}"

    def snapshot(self) -> Snapshot:
        if not self._version_id:
            return super().snapshot()
        for key in dict.fromkeys((self.path, self.path.strip("/"), unquote(self.path))):
            if key and (found := self._object(key)) and found.single:
                return found
        raise NotFound(f"nothing matches {self.uri}", "check the key and its version id.")

    def stat(self, key: str) -> Entry | None:
        reply = self._head(key, self._version_id, {})
        if isinstance(reply, Refusal):
            no_such_version = self._version_id and reply.response.status in (400, 405)
            if reply.code != "NoSuchBucket" and (
                reply.response.status == 404 or reply.code in _IMPOSSIBLE_NAME or no_such_version
            ):
                return None
            raise self._client.error(reply, self.uri)
        if reply.headers.get("content-type", "").startswith("text/html") and "etag" not in reply.headers:
            raise self._not_s3()
        size = reply.content_range[2] if reply.content_range else reply.length
        return Entry(
            "", key, size, bare_etag(reply.headers.get("etag", "")) or None, version_id=self._version_id
        )

    def _head(
        self, key: str, version_id: str | None, headers: dict[str, str], **query: str
    ) -> Response | Refusal:
        if version_id:
            query["versionId"] = version_id
        reply = self._client.request("HEAD", key, query, headers)
        if isinstance(reply, Refusal) and reply.response.status == 400 and not reply.code:
            # Only a body says whether that is an expired token, a wrong region or something else.
            first_byte = {} if "partNumber" in query else range_header(0, 1)
            reply = self._client.request("GET", key, query, headers | first_byte)
        if isinstance(reply, Response):
            reply.close()
        return reply

    def walk(self, prefix: str) -> Iterator[Entry]:
        for page in pages(self.context.retry, partial(self._page, {"prefix": prefix}), self.uri):
            yield from page.entries

    def children(self, prefix: str) -> list[str]:
        return self._page({"prefix": prefix, "delimiter": "/"}, "").names()

    def _page(self, query: dict[str, str], position: str) -> Page:
        page = self._document(query | dict(parse_qsl(position)))
        decode = unquote_plus if page.findtext("EncodingType") == "url" else str
        entries = []
        for item in page.iterfind("Contents"):
            key, size = decode(item.findtext("Key", "")), item.findtext("Size", "")
            version = bare_etag(item.findtext("ETag", "")) or None
            entries.append(Entry("", key, int(size) if size.isdecimal() else None, version))
        folders = [decode(name.text or "") for name in page.iterfind("CommonPrefixes/Prefix")]
        if page.findtext("IsTruncated", "").lower() != "true":
            return Page(entries, folders, "")
        token, last = page.findtext("NextContinuationToken"), entries[-1].key if entries else ""
        # A store that knows only the first listing API takes a marker, and a later one start-after.
        following = {"continuation-token": token} if token else {"marker": last, "start-after": last}
        return Page(entries, folders, urlencode(following))

    def _document(self, query: dict[str, str]) -> "Element":
        from xml.etree import ElementTree

        reply = self._client.request("GET", None, query | {"list-type": "2", "encoding-type": "url"}, {})
        if isinstance(reply, Refusal):
            if reply.code in _IMPOSSIBLE_NAME:
                return ElementTree.Element("ListBucketResult")
            raise self._client.error(reply, self.uri)
        text = reply.read()
        if b"<ListBucketResult" not in text[:1024] or b"<!DOCTYPE" in text[:1024]:
            raise self._not_s3() if text else Transient(f"the listing of {self.uri} is empty of XML")
        try:
            return ElementTree.fromstring(re.sub(rb' xmlns="[^"]*"', b"", text, count=1))
        except ElementTree.ParseError:
            raise Transient(f"the listing of {self.uri} is not well-formed XML") from None

    def _not_s3(self) -> BadConfig:
        return BadConfig(
            f"{self._client.endpoint} does not answer as S3 does",
            "set AWS_ENDPOINT_URL to the API's port (MinIO's is 9000), and not to a console's.",
        )

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        whole = start == 0 and end is None
        headers = _pin(entry) | (_WITH_CHECKSUM if whole else range_header(start, end))
        query = {"versionId": entry.version_id} if entry.version_id else {}
        body = pinned_body(
            self._same(entry, self._client.request("GET", entry.key, query, headers)), entry, start, end
        )
        if (version_id := body.headers.get("x-amz-version-id")) != "null":
            body.version_id = version_id
        try:
            body.checksum = self._with_parts(entry, offered_checksum(body.headers), False) if whole else None
        except BaseException:
            body.close()
            raise
        return body

    def _same(self, entry: Entry, reply: Response | Refusal) -> Response:
        """Some stores ignore If-Match, so the ETag is compared here too."""
        subject = f"s3://{self._bucket}/{entry.key}"
        if isinstance(reply, Refusal):
            if reply.response.status in (404, 405):
                raise SourceChanged(f"{subject} is listed, but was not found (HTTP {reply.response.status})")
            raise self._client.error(reply, subject)
        if entry.version and bare_etag(reply.headers.get("etag", entry.version)) != entry.version:
            reply.close()
            raise changed(subject)
        return reply

    def probe(self, entry: Entry) -> None:
        self._same(entry, self._head(entry.key, entry.version_id, _pin(entry)))

    def checksum(self, entry: Entry, *, thorough: bool = False) -> Checksum | None:
        reply = self._same(entry, self._head(entry.key, entry.version_id, _pin(entry) | _WITH_CHECKSUM))
        return self._with_parts(entry, offered_checksum(reply.headers), thorough)

    def _with_parts(self, entry: Entry, offered: Offered | None, thorough: bool) -> Checksum | None:
        if offered is None or not offered.parts:
            return Checksum(offered.algorithm, offered.value) if offered else None
        total, count = entry.size or 0, offered.parts
        first = self._part_size(entry, 1) if count > 1 else total
        if first is None or (first == total and count > 2):
            return None  # This store does not say where the parts begin.
        sizes = [first] * (count - 1)
        if thorough or not 0 < total - sum(sizes) <= first:
            sizes[1:] = (self._part_size(entry, number) or 0 for number in range(2, count))
        last = total - sum(sizes)
        if last < 0 or (last == 0 and count > 1 and self._part_size(entry, count) != 0):
            return None
        return Checksum(offered.algorithm, offered.value, (*sizes, last))

    def _part_size(self, entry: Entry, number: int) -> int | None:
        reply = self._head(entry.key, entry.version_id, _pin(entry), partNumber=str(number))
        if isinstance(reply, Refusal) and reply.response.status in (400, 403, 416, 501):
            return None
        return self._same(entry, reply).length


def _pin(entry: Entry) -> dict[str, str]:
    return {"if-match": f'"{entry.version}"'} if entry.version else {}
