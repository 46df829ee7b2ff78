"""Reads one version of an object, and finds the checksum that its bytes must match."""

from collections.abc import Mapping
from dataclasses import replace

from initializer.core.errors import SourceChanged, Transient, UnsafeContent, changed
from initializer.core.types import Checksum, Entry
from initializer.http.response import Response, pinned_body, range_header
from initializer.sources.s3.checksums import (
    ChecksumCandidate,
    are_md5s,
    bare_etag,
    is_minio,
    readings,
    uploaders_md5,
)
from initializer.sources.s3.client import S3Client
from initializer.sources.s3.errors import S3ErrorResponse
from initializer.sources.s3.listing import parse_page

_WITH_CHECKSUM = {"x-amz-checksum-mode": "ENABLED"}
_AS_STORED = {"accept-encoding": "gzip"}
# Marks a weak ETag: a CDN may have changed the bytes. `as_served` puts it before such an entry's version.
_WEAK = "W/"
# The default part sizes of the AWS CLI and boto3, of the Go SDK and rclone, and of mc.
_USUAL_PART_BYTES = (8 * 2**20, 5 * 2**20, 16 * 2**20)


class ObjectReader:
    """Reads the objects of one bucket, each at exactly the version that was listed."""

    def __init__(self, client: S3Client, bucket: str) -> None:
        self._client = client
        self._bucket = bucket
        # Set once a CDN in front of the store has sent an object with other bytes than the stored ones.
        self.are_transformed = False

    def open(self, entry: Entry, start: int, end: int | None) -> Response:
        whole = start == 0 and end is None
        headers = _pin_headers(entry) | (_WITH_CHECKSUM if whole else range_header(start, end))
        response = self._check_version(
            entry, self._client.request("GET", entry.key, _version_query(entry), headers)
        )
        try:
            body = pinned_body(response, entry, start, end)
            if (version_id := body.headers.get("x-amz-version-id")) != "null":
                body.version_id = version_id
            body.checksum = self._likeliest(entry, body.headers) if whole else None
        except BaseException:
            response.close()
            raise
        return body

    def head(self, entry: Entry, headers: Mapping[str, str] | None = None) -> Response:
        return self._check_version(
            entry,
            self._client.head(entry.key, _version_query(entry), {**_pin_headers(entry), **(headers or {})}),
        )

    def _check_version(self, entry: Entry, response: Response | S3ErrorResponse) -> Response:
        """Return the response if its ETag is the listed one. Some stores ignore If-Match."""
        subject = f"s3://{self._bucket}/{entry.key}"
        if isinstance(response, S3ErrorResponse):
            if response.status in (404, 405):
                raise SourceChanged(f"{subject} is listed, but was not found (HTTP {response.status})")
            if response.status == 412 and _is_weak(self._client.head(entry.key, _version_query(entry), {})):
                self.are_transformed = True  # A weak ETag never satisfies If-Match.
            raise self._client.error(response, subject)
        if not entry.version:
            return response
        if bare_etag(response.headers.get("etag", entry.version)) != bare_etag(entry.version):
            response.close()
            raise changed(subject)
        if _is_weak(response) and not entry.version.startswith(_WEAK) and size_of(response) != entry.size:
            response.close()
            self.are_transformed = True
            raise SourceChanged(f"a proxy or CDN sends {subject} otherwise than it is stored")
        return response

    def as_served(self, entry: Entry) -> Entry:
        """Return the entry as it arrives through a CDN that inflates gzip-encoded objects.

        The file is written inflated, as any other client would write it. If the CDN can also send the
        stored bytes, those are downloaded and verified, and inflated afterwards.
        """
        plain = self._client.head(entry.key, _version_query(entry), {})
        if not _is_weak(plain):
            return entry
        entry = replace(entry, version=f"{_WEAK}{entry.version}")
        stored = self._client.head(entry.key, _version_query(entry), _AS_STORED)
        if isinstance(stored, Response) and not _is_weak(stored) and "content-encoding" in stored.headers:
            return replace(entry, size=size_of(stored), encoding="gzip")
        first_byte = self._client.request("GET", entry.key, _version_query(entry), range_header(0, 1))
        if isinstance(first_byte, Response):
            first_byte.close()
            # A CDN that inflates on the fly cannot serve a range, so these are the stored bytes.
            if first_byte.status == 206 and entry.size in (None, size_of(first_byte)):
                return replace(entry, size=size_of(first_byte))
        return replace(entry, size=None, ranged=False)

    def checksum(self, entry: Entry) -> Checksum | None:
        return self._likeliest(entry, self.head(entry, _WITH_CHECKSUM).headers)

    def other_checksums(self, entry: Entry, failed: Checksum) -> list[Checksum]:
        """Return the checksums to try after a mismatch: other interpretations of it, and better ones."""
        headers = self.head(entry, _WITH_CHECKSUM).headers
        candidates = self._candidates(headers)
        is_etag = failed.algorithm == "md5"
        if is_etag and len(failed.part_sizes) > 1 and is_minio(headers) and self._computes_md5s(entry):
            candidates = [one._replace(hint=False, may_be_random=False) for one in candidates]
        if is_etag or failed.hint:
            candidates = self._from_attributes(entry) + candidates
        found = [self._with_parts(entry, one, ask_each=True) for one in dict.fromkeys(candidates)]
        if is_etag and not failed.part_sizes:
            found += self._as_multipart(entry, failed)
        # A checksum that `_likeliest` made a hint must not come back as a guaranteed one.
        tried = (failed,) if is_etag else (failed, replace(failed, hint=False))
        return [one for one in dict.fromkeys([*found, uploaders_md5(headers)]) if one and one not in tried]

    def _computes_md5s(self, entry: Entry) -> bool:
        """Whether MinIO's ETags are MD5s, as they are without --no-compat. Only single-part ETags show it."""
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
            if (found := are_md5s(other.version or "" for other in listed if other.size)) is not None:
                return found
        return False

    def _as_multipart(self, entry: Entry, etag: Checksum) -> list[Checksum]:
        """Interpret an ETag as that of a multipart upload, from which lakeFS and others drop the `-N`."""
        total = entry.size or 0
        first = self._part_size(entry, 1) if total > min(_USUAL_PART_BYTES) else None
        guesses = _USUAL_PART_BYTES if etag.hint and not etag.may_be_random else ()
        sizes = (first,) if first and min(_USUAL_PART_BYTES) <= first < total else guesses
        return [
            replace(etag, part_sizes=tuple(min(size, total - start) for start in range(0, total, size)))
            for size in sizes
        ]

    def _candidates(self, headers: Mapping[str, str]) -> list[ChecksumCandidate]:
        candidates = readings(headers, on_amazon=self._client.is_on_amazon)
        if self._client.is_special_bucket:
            return [one._replace(hint=True) if one.algorithm == "md5" else one for one in candidates]
        return candidates

    def _likeliest(self, entry: Entry, headers: Mapping[str, str]) -> Checksum | None:
        """Return the checksum to try first."""
        if entry.size is None and (entry.version or "").startswith(_WEAK):
            return None  # It arrives inflated.
        candidates = self._candidates(headers)
        checksum = self._with_parts(entry, candidates[0], ask_each=False) if candidates else None
        is_unmarked = len(candidates) > 1 and not candidates[0].parts and "x-amz-checksum-type" not in headers
        if checksum and is_unmarked and self._part_size(entry, 1) in (None, entry.size):
            return replace(checksum, hint=True)  # It may be composite, and that could not be checked.
        return checksum or uploaders_md5(headers)

    def _with_parts(self, entry: Entry, candidate: ChecksumCandidate, *, ask_each: bool) -> Checksum | None:
        """Complete a checksum with its part sizes, or return None if the store does not give them.

        Unless `ask_each`, guess that all parts but the last have the size of the first.
        """
        whole = Checksum(
            candidate.algorithm, candidate.value, hint=candidate.hint, may_be_random=candidate.may_be_random
        )
        if not candidate.parts:
            return whole
        total, count = entry.size or 0, candidate.parts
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
        """Ask for a part's size, or return None if the store does not tell.

        It sends no If-Match, as Ceph gives each part its own ETag. A wrong size can only cause a mismatch.
        """
        query = _version_query(entry) | {"partNumber": str(number)}
        response = self._client.head(entry.key, query, {})
        if isinstance(response, Response) and response.length == entry.size:
            response = self._client.request(
                "GET", entry.key, query, {}
            )  # SeaweedFS knows parts only in a GET.
        if isinstance(response, Response):
            response.close()
            return response.length
        if response.status in (400, 403, 404, 405, 416, 501):
            return None
        raise self._client.error(response, f"s3://{self._bucket}/{entry.key}")

    def _from_attributes(self, entry: Entry) -> list[ChecksumCandidate]:
        """Ask GetObjectAttributes, which has the checksum even if a cache or a gateway drops its header."""
        version = {"VersionId": entry.version_id} if entry.version_id else {}
        try:
            status, attributes = self._client.call(
                "get_object_attributes", Key=entry.key, ObjectAttributes=["ETag", "Checksum"], **version
            )
        except UnsafeContent:
            return []  # A store that does not know the call sends the object, which was too long to read.
        if status in (429, 502, 503, 504):
            raise Transient(f"s3://{self._bucket}/{entry.key}: HTTP {status}")
        etag = bare_etag(attributes.get("ETag", ""))
        if etag != bare_etag(entry.version or ""):
            return []
        stated = attributes.get("Checksum", {}).items()
        headers = {f"x-amz-checksum-{name.removeprefix('Checksum').lower()}": text for name, text in stated}
        return [one for one in readings(headers | {"etag": etag}) if not one.hint]


def size_of(response: Response) -> int | None:
    """Return the whole object's size, even from a ranged response."""
    return response.content_range[2] if response.content_range else response.length


def _is_weak(response: Response | S3ErrorResponse) -> bool:
    return isinstance(response, Response) and response.headers.get("etag", "").startswith(_WEAK)


def _version_query(entry: Entry) -> dict[str, str]:
    return {"versionId": entry.version_id} if entry.version_id else {}


def _pin_headers(entry: Entry) -> dict[str, str]:
    """Return the headers that ask for this entry's bytes and no others."""
    if entry.encoding == "gzip":
        return _AS_STORED
    is_strong = entry.version and not entry.version.startswith(_WEAK)
    return {"if-match": f'"{entry.version}"'} if is_strong else {}
