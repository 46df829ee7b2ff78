"""One file at an http(s):// address."""

import hashlib
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from initializer.core.errors import BadConfig, NotFound, changed
from initializer.core.log import log
from initializer.core.paths import is_archive
from initializer.core.types import Checksum, Encoding, Entry, Snapshot
from initializer.core.urls import Url
from initializer.http.client import origin_of
from initializer.http.response import Response, pinned_body, range_header
from initializer.http.tls import Tls
from initializer.sources.base import Body, Context, Source
from initializer.sources.credentials import host_headers
from initializer.sources.dates import http_date
from initializer.sources.http.body import CheckedBody, EndCheck
from initializer.sources.http.checksums import checksum_in, digest_in_fragment, digest_of_range
from initializer.sources.http.credentials import SIGNING_PARAMETER, HostCredentials

_MAX_VERSION_CHANGES = 2
_MAX_DATE_CHANGES = 1


def create(url: Url, context: Context) -> Source:
    return HttpSource(context, url, host_headers(context.env, origin_of(url).host), None)


class HttpSource(Source):
    """One file on a web server. A snapshot is a probe: a request for the file's first byte."""

    kind = "web"

    def __init__(self, context: Context, url: Url | str, headers: Mapping[str, str], tls: Tls | None) -> None:
        self._url = Url(url)
        origin_of(url)
        parts = urlsplit(self._url.reveal())
        self._allow_page = context.settings.allow_broken
        self._http = context.http_client(tls)
        self._credentials = HostCredentials(context, self._url, headers)
        self._pinned_digest = digest_in_fragment(parts.fragment)
        self._name = unquote(parts.path).rpartition("/")[2]
        self._parameters = parse_qsl(parts.query, keep_blank_values=True)
        self._version_changes = _ChangeCounter(_MAX_VERSION_CHANGES)
        self._date_changes = _ChangeCounter(_MAX_DATE_CHANGES)
        self._pause = context.retry.pause
        # The version for which we have already waited a second, so that its date can be trusted.
        self._waited_for: str | None = None
        # What the last probe's response said. Until a read disagrees with it, probes ask for one byte.
        self._probed = _Representation(None, "identity")
        self._probe_range = range_header(0, 1)
        self.origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.uri = self.origin + parts.path
        self._key = parts.path
        if selecting := [pair for pair in self._parameters if not SIGNING_PARAMETER.fullmatch(pair[0])]:
            self.origin += "#" + hashlib.sha256(ascii(selecting).encode()).hexdigest()[:16]
        if self._pinned_digest:
            # A copy that was not checked against this digest must not be reused.
            self.origin += f"#{self._pinned_digest.value.hex()}"
        unpack = context.settings.unpack
        self._unpacks = self.kind in context.profile.unpacks if unpack is None else unpack
        self._end_check = EndCheck(self.uri, self._get, unpacked=False)
        if not self._name:
            raise BadConfig(f"{self.uri} names no file", "give the address of one file, or of an archive.")

    def snapshot(self) -> Snapshot:
        response = self._probe()
        if _date_is_fresh(response) and _version_of(response) not in (None, self._waited_for):
            # A new file's date can be trusted a second later. A generated response is always dated now.
            self._waited_for = _version_of(response)
            self._pause(1)
            response = self._probe()
        archive_name = self._archive_name(response)
        is_page = _is_html(response)
        # Some servers send every file as text/html, and no archive starts as a page does.
        may_be_archive = archive_name and not (is_page and response.error_text().lstrip()[:1] in "<")
        if is_page and not (may_be_archive or self._allow_page or self._name.endswith((".html", ".htm"))):
            note = response.redirect_note and f" ({response.redirect_note})"
            raise NotFound(
                f"{self.uri} answers with a web page (text/html), not a model{note}",
                "give the file's direct address, and the credentials that it needs.",
            )
        ranged = response.status == 206
        encoding: Encoding = "gzip" if self._probed.encoding == "gzip" and not archive_name else "plain"
        unpacked = encoding == "gzip" or bool(archive_name and self._unpacks)
        self._end_check = EndCheck(self.uri, self._get, unpacked=unpacked)
        if self._pinned_digest and encoding == "gzip":
            raise BadConfig(
                f"{self.uri} is sent gzip-encoded, so the digest in its address cannot be checked",
                "remove the fragment, and pin the file with --lock.",
            )
        version = _version_of(response)
        if version and not self._version_changes.is_stable(version):
            log.warning("%s has no steady version, so it is read in one stream", self.uri)
            version = None
        if version:
            checksum, date = self._checksum(response), _settled_date(response)
            modified = date if date and self._date_changes.is_stable(date) else None
            entry = Entry(
                self._name,
                self._key,
                self._probed.size,
                version,
                checksum,
                ranged,
                encoding,
                modified=modified,
            )
        else:
            # The next response may be another file, and brings its own length and checksum.
            entry = Entry(self._name, self._key, None, None, self._pinned_digest, ranged, encoding)
        return Snapshot((entry,), single=True, archive_name=archive_name)

    def _checksum(self, response: Response) -> Checksum | None:
        return self._pinned_digest or checksum_in(response.headers, whole=response.status == 200)

    def _probe(self) -> Response:
        """Request the first byte, and return the closed response. A URL signed for GET refuses HEAD."""
        response = self._get(self._probe_range)
        if response.status in (400, 416, 501):
            response.close()
            response = self._get({})
        if response.status not in (200, 206):
            raise self._credentials.error_for(response, self.uri)
        if response.status == 206 or _is_html(response):
            response.error_text()
        response.close()
        self._probed = _representation_of(response)
        return response

    def _archive_name(self, response: Response) -> str | None:
        """Return the file's name if it is an archive, from the path, the query or Content-Disposition."""
        if is_archive(self._name):
            return self._name
        if re.search(r"\.(?!php$|aspx?$|jsp$|cgi$|do$)[A-Za-z]\w*$", self._name):
            return None
        given = re.search(r'filename="?([^";]+)', response.headers.get("content-disposition", ""))
        names = [*(value or name for name, value in self._parameters), *([given[1]] if given else [])]
        return next((name.rpartition("/")[2] for name in names if is_archive(name)), None)

    def _get(self, headers: dict[str, str]) -> Response:
        sent = {"accept": "*/*"} | self._credentials.headers | headers
        return self._http.request("GET", self._url, sent, credentials_for=self._credentials.after_redirect)

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        headers = range_header(start, end)
        if headers and entry.version:
            headers["if-range"] = entry.version
        response = self._get(headers)
        if response.status in (200, 206) and not self._matches_probe(response, entry):
            response.close()
            raise changed(self.uri)
        if response.status not in (200, 206) and not (entry.version and response.status in (404, 410)):
            raise self._credentials.error_for(response, self.uri)
        pinned_body(response, entry, start, end).checksum = self._checksum(response)
        if entry.size is None:
            # An empty body of no stated length is how a streaming server fails after its headers.
            min_size = self._probed.size if self._probed.size is not None else int(response.length is None)
            return CheckedBody(
                response, self.uri, min_size, self._probe, self._end_check_for(response, entry)
            )
        return CheckedBody(response, self.uri, 0, self._probe) if digest_of_range(response) else response

    def _end_check_for(self, response: Response, entry: Entry) -> Callable[[int, bytes], None] | None:
        """Return the check for a body's end, if neither its framing nor a checksum would show truncation."""
        checksum = response.checksum or entry.checksum
        if not response.ends_at_close or (checksum and not checksum.hint and checksum.algorithm != "md5"):
            return None
        return partial(self._end_check.confirm, stated=self._probed.size)

    def _matches_probe(self, response: Response, entry: Entry) -> bool:
        """Whether a response has the encoding and version that the probe saw. If not, record the change."""
        etag, modified = _validators(response)
        if _representation_of(response).encoding != self._probed.encoding or etag == f"W/{entry.version}":
            # A CDN passes ranges on as they are stored, and inflates or compresses whole responses.
            self._probe_range = {}
            return False
        if entry.version and entry.version not in (etag, modified):
            self._version_changes.is_stable(_version_of(response))
            return False
        return True


class _Representation(NamedTuple):
    """The size and the Content-Encoding of the whole file, as one response gives them."""

    size: int | None
    encoding: str


class _ChangeCounter:
    """Counts how often a validator changes, to tell when it is of no use.

    Servers behind one load balancer may each have their own ETag or date. One unbroken read needs neither.
    """

    def __init__(self, max_changes: int) -> None:
        self._changes_left = max_changes
        self._last: object = None

    def is_stable(self, value: object) -> bool:
        """Record the latest value, and return whether the changes are still within the limit."""
        self._changes_left -= self._last not in (None, value)
        self._last = value
        return self._changes_left >= 0


def _representation_of(response: Response) -> _Representation:
    size = (response.content_range or (0, 0, None))[2] if response.status == 206 else response.length
    return _Representation(size, response.headers.get("content-encoding", "").lower() or "identity")


def _is_html(response: Response) -> bool:
    return response.headers.get("content-type", "").lower().startswith("text/html")


def _validators(response: Response) -> tuple[str | None, ...]:
    return response.headers.get("etag"), response.headers.get("last-modified")


def _version_of(response: Response) -> str | None:
    """Return the response's strong validator, as RFC 9110 defines one, or None."""
    etag, modified = _validators(response)
    if etag and not etag.startswith("W/"):
        return etag
    return modified if _settled_date(response) else None


def _date_is_fresh(response: Response) -> bool:
    return "last-modified" in response.headers and response.headers["last-modified"] == response.headers.get(
        "date"
    )


def _settled_date(response: Response) -> float | None:
    """Return Last-Modified once it is a second old. Until then, the file may change and keep its date."""
    now, date = http_date(response.headers.get("date")), http_date(response.headers.get("last-modified"))
    return date if now and date and now - date >= 1 else None
