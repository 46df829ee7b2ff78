"""Reads one version of an object, and finds the checksum that its bytes must match."""

from collections.abc import Mapping
from dataclasses import replace

from botocore.parsers import ResponseParserError, RestXMLParser

from initializer.core.errors import SourceChanged, UnsafeContent, changed
from initializer.core.types import Checksum, Entry
from initializer.http.response import Response, pinned_body, range_header
from initializer.sources.s3.checksums import Offered, are_md5s, bare_etag, is_minio, readings, uploaders_md5
from initializer.sources.s3.client import S3Client
from initializer.sources.s3.errors import S3ErrorResponse
from initializer.sources.s3.listing import parse_page

_WITH_CHECKSUM = {"x-amz-checksum-mode": "ENABLED"}
_AS_STORED = {"accept-encoding": "gzip"}
# An ETag begins with this when a CDN may have changed the bytes, and so does the entry's version then.
_WEAK = "W/"
_MAX_ATTRIBUTES = 2**20
# Those of the AWS CLI and boto3, of the Go SDK and rclone, and of mc.
_USUAL_PART_SIZES = (8 * 2**20, 5 * 2**20, 16 * 2**20)


class Objects:
    def __init__(self, client: S3Client, bucket: str) -> None:
        self._client = client
        self._bucket = bucket
        # A CDN before the store has sent an object otherwise than it is listed.
        self.are_transformed = False

    def open(self, entry: Entry, start: int, end: int | None) -> Response:
        whole = start == 0 and end is None
        headers = _pin(entry) | (_WITH_CHECKSUM if whole else range_header(start, end))
        reply = self._same(entry, self._client.request("GET", entry.key, _version(entry), headers))
        try:
            body = pinned_body(reply, entry, start, end)
            if (version_id := body.headers.get("x-amz-version-id")) != "null":
                body.version_id = version_id
            body.checksum = self._likeliest(entry, body.headers) if whole else None
        except BaseException:
            reply.close()
            raise
        return body

    def head(self, entry: Entry, headers: Mapping[str, str] | None = None) -> Response:
        return self._same(
            entry, self._client.head(entry.key, _version(entry), {**_pin(entry), **(headers or {})})
        )

    def _same(self, entry: Entry, reply: Response | S3ErrorResponse) -> Response:
        """Some stores ignore If-Match, so the ETag is compared here too."""
        subject = f"s3://{self._bucket}/{entry.key}"
        if isinstance(reply, S3ErrorResponse):
            if reply.status in (404, 405):
                raise SourceChanged(f"{subject} is listed, but was not found (HTTP {reply.status})")
            if reply.status == 412 and _is_weak(self._client.head(entry.key, _version(entry), {})):
                self.are_transformed = True  # A weak ETag never satisfies If-Match.
            raise self._client.error(reply, subject)
        if not entry.version:
            return reply
        if bare_etag(reply.headers.get("etag", entry.version)) != bare_etag(entry.version):
            reply.close()
            raise changed(subject)
        if _is_weak(reply) and not entry.version.startswith(_WEAK) and size_of(reply) != entry.size:
            reply.close()
            self.are_transformed = True
            raise SourceChanged(f"a proxy or CDN sends {subject} otherwise than it is stored")
        return reply

    def as_served(self, entry: Entry) -> Entry:
        """Describe an object as it arrives through a CDN that inflates those that are stored gzip-encoded.

        It lands inflated, as it does for any other client. Where the CDN will pass on the stored
        bytes, they are fetched and verified first.
        """
        plain = self._client.head(entry.key, _version(entry), {})
        if not _is_weak(plain):
            return entry
        entry = replace(entry, version=f"{_WEAK}{entry.version}")
        stored = self._client.head(entry.key, _version(entry), _AS_STORED)
        if isinstance(stored, Response) and not _is_weak(stored) and "content-encoding" in stored.headers:
            return replace(entry, size=size_of(stored), encoding="gzip")
        first_byte = self._client.request("GET", entry.key, _version(entry), range_header(0, 1))
        if isinstance(first_byte, Response):
            first_byte.close()
            # Nothing serves a range of bytes that it makes as it goes.
            if first_byte.status == 206 and entry.size in (None, size_of(first_byte)):
                return replace(entry, size=size_of(first_byte))
        return replace(entry, size=None, ranged=False)

    def checksum(self, entry: Entry) -> Checksum | None:
        return self._likeliest(entry, self.head(entry, _WITH_CHECKSUM).headers)

    def other_checksums(self, entry: Entry, failed: Checksum) -> list[Checksum]:
        headers = self.head(entry, _WITH_CHECKSUM).headers
        offered = self._readings(headers)
        is_etag = failed.algorithm == "md5"
        if is_etag and len(failed.part_sizes) > 1 and is_minio(headers) and self._computes_md5s(entry):
            offered = [reading._replace(hint=False, may_be_random=False) for reading in offered]
        if is_etag or failed.hint:
            offered = self._from_attributes(entry) + offered
        found = [self._with_parts(entry, reading, ask_each=True) for reading in dict.fromkeys(offered)]
        if is_etag and not failed.part_sizes:
            found += self._as_multipart(entry, failed)
        # A checksum that `_likeliest` made a hint must not come back as one that the store vouches for.
        tried = (failed,) if is_etag else (failed, replace(failed, hint=False))
        return [one for one in dict.fromkeys([*found, uploaders_md5(headers)]) if one and one not in tried]

    def _computes_md5s(self, entry: Entry) -> bool:
        """Whether MinIO runs without --no-compat. A multipart ETag does not show that, but others do."""
        directory = entry.key[: entry.key.rfind("/") + 1]
        for prefix in dict.fromkeys((directory, "")):
            query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
            response = self._client.request("GET", None, query, {})
            if isinstance(response, S3ErrorResponse):
                if response.status >= 429:
                    raise self._client.error(response, f"s3://{self._bucket}/{prefix}")
                return False
            try:
                listed = parse_page(response.read()).entries
            except ValueError:
                return False
            if (report := are_md5s(other.version or "" for other in listed if other.size)) is not None:
                return report
        return False

    def _as_multipart(self, entry: Entry, etag: Checksum) -> list[Checksum]:
        """Read an ETag as that of a multipart upload, from which lakeFS and others drop the `-N`."""
        total = entry.size or 0
        first = self._part_size(entry, 1) if total > min(_USUAL_PART_SIZES) else None
        guesses = _USUAL_PART_SIZES if etag.hint and not etag.may_be_random else ()
        sizes = (first,) if first and min(_USUAL_PART_SIZES) <= first < total else guesses
        return [
            replace(etag, part_sizes=tuple(min(size, total - start) for start in range(0, total, size)))
            for size in sizes
        ]

    def _readings(self, headers: Mapping[str, str]) -> list[Offered]:
        offered = readings(headers, on_amazon=self._client.is_on_amazon)
        if self._client.is_special_bucket:
            return [one._replace(hint=True) if one.algorithm == "md5" else one for one in offered]
        return offered

    def _likeliest(self, entry: Entry, headers: Mapping[str, str]) -> Checksum | None:
        if entry.size is None and (entry.version or "").startswith(_WEAK):
            return None  # It arrives inflated.
        offered = self._readings(headers)
        checksum = self._with_parts(entry, offered[0], ask_each=False) if offered else None
        is_unmarked = len(offered) > 1 and not offered[0].parts and "x-amz-checksum-type" not in headers
        if checksum and is_unmarked and self._part_size(entry, 1) in (None, entry.size):
            return replace(checksum, hint=True)  # It may be composite, and that could not be checked.
        return checksum or uploaders_md5(headers)

    def _with_parts(self, entry: Entry, offered: Offered, *, ask_each: bool) -> Checksum | None:
        """Unless `ask_each`, guess that all parts but the last have the size of the first."""
        whole = Checksum(
            offered.algorithm, offered.value, hint=offered.hint, may_be_random=offered.may_be_random
        )
        if not offered.parts:
            return whole
        total, count = entry.size or 0, offered.parts
        first = self._part_size(entry, 1) if count > 1 else total
        if first is None or (first == total and count > 2):
            return None  # This store does not say where the parts begin.
        sizes = [first] * (count - 1)
        if ask_each or not 0 < total - sum(sizes) <= first:
            sizes[1:] = (self._part_size(entry, number) or 0 for number in range(2, count))
        last = total - sum(sizes)
        if last < 0 or (last == 0 and count > 1 and self._part_size(entry, count) != 0):
            return None
        return replace(whole, part_sizes=(*sizes, last))

    def _part_size(self, entry: Entry, number: int) -> int | None:
        """Not pinned to the ETag, as Ceph gives a part its own. A wrong size can only cause a mismatch."""
        query = _version(entry) | {"partNumber": str(number)}
        reply = self._client.head(entry.key, query, {})
        if isinstance(reply, Response) and reply.length == entry.size:
            reply = self._client.request("GET", entry.key, query, {})  # SeaweedFS knows parts only in a GET.
        if isinstance(reply, Response):
            reply.close()
            return reply.length
        if reply.status in (400, 403, 404, 405, 416, 501):
            return None
        raise self._client.error(reply, f"s3://{self._bucket}/{entry.key}")

    def _from_attributes(self, entry: Entry) -> list[Offered]:
        """GetObjectAttributes has the checksum even where a cache or a gateway drops its header."""
        query, asked = _version(entry) | {"attributes": ""}, {"x-amz-object-attributes": "ETag,Checksum"}
        reply = self._client.request("GET", entry.key, query, asked)
        if isinstance(reply, S3ErrorResponse):
            if reply.status in (429, 502, 503, 504):
                raise self._client.error(reply, f"s3://{self._bucket}/{entry.key}")
            return []
        try:
            document = {"status_code": 200, "headers": {}, "body": reply.read(_MAX_ATTRIBUTES)}
            attributes = RestXMLParser().parse(document, self._client.reply_shape("GetObjectAttributes"))
        except (ResponseParserError, UnsafeContent, ValueError):
            return []  # A store that does not know the request sends the object.
        etag = bare_etag(attributes.get("ETag", ""))
        if etag != bare_etag(entry.version or ""):
            return []
        stated = attributes.get("Checksum", {}).items()
        headers = {f"x-amz-checksum-{name.removeprefix('Checksum').lower()}": text for name, text in stated}
        return [reading for reading in readings(headers | {"etag": etag}) if not reading.hint]


def size_of(reply: Response) -> int | None:
    return reply.content_range[2] if reply.content_range else reply.length


def _is_weak(reply: Response | S3ErrorResponse) -> bool:
    return isinstance(reply, Response) and reply.headers.get("etag", "").startswith(_WEAK)


def _version(entry: Entry) -> dict[str, str]:
    return {"versionId": entry.version_id} if entry.version_id else {}


def _pin(entry: Entry) -> dict[str, str]:
    """The headers that ask for this entry's bytes and no others."""
    if entry.encoding == "gzip":
        return _AS_STORED
    is_strong = entry.version and not entry.version.startswith(_WEAK)
    return {"if-match": f'"{entry.version}"'} if is_strong else {}
