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

_UNSTEADY_AFTER = 2


def create(url: Url, context: Context) -> Source:
    return HttpSource(context, url, host_headers(context.env, origin_of(url).host), None)


class HttpSource(Source):
    kind = "web"

    def __init__(self, context: Context, url: Url | str, headers: Mapping[str, str], tls: Tls | None) -> None:
        self._url = Url(url)
        origin_of(url)
        parts = urlsplit(self._url.reveal())
        self._allow_page = context.settings.allow_broken
        self._transport = context.transport(tls)
        self._credentials = HostCredentials(context, self._url, headers)
        self._pinned = digest_in_fragment(parts.fragment)
        self._name = unquote(parts.path).rpartition("/")[2]
        self._parameters = parse_qsl(parts.query, keep_blank_values=True)
        self._version = _Steadiness(_UNSTEADY_AFTER)
        self._date = _Steadiness(1)
        self._pause = context.retry.pause
        # The version whose date has been given time to settle.
        self._awaited: str | None = None
        # What the last probe's reply said. Until a read disagrees with it, probes ask for one byte.
        self._probed = _Form(None, "identity")
        self._probe_range = range_header(0, 1)
        self.origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.uri = self.origin + parts.path
        self._key = parts.path
        if choosing := [pair for pair in self._parameters if not SIGNING_PARAMETER.fullmatch(pair[0])]:
            self.origin += "#" + hashlib.sha256(ascii(choosing).encode()).hexdigest()[:16]
        if self._pinned:
            # A copy that was not held to this digest must not be reused.
            self.origin += f"#{self._pinned.value.hex()}"
        unpack = context.settings.unpack
        self._unpacks = self.kind in context.profile.unpacks if unpack is None else unpack
        self._end = EndCheck(self.uri, self._get, unpacked=False)
        if not self._name:
            raise BadConfig(f"{self.uri} names no file", "give the address of one file, or of an archive.")

    def snapshot(self) -> Snapshot:
        reply = self._probe()
        if _date_is_fresh(reply) and _version_of(reply) not in (None, self._awaited):
            # A file that was just written has a settled date a second later. A generated reply never has.
            self._awaited = _version_of(reply)
            self._pause(1)
            reply = self._probe()
        archive_name = self._archive_name(reply)
        is_page = reply.headers.get("content-type", "").lower().startswith("text/html")
        if is_page and not (archive_name or self._allow_page or self._name.endswith((".html", ".htm"))):
            note = reply.redirect_note and f" ({reply.redirect_note})"
            raise NotFound(
                f"{self.uri} answers with a web page (text/html), not a model{note}",
                "give the file's direct address, and the credentials that it needs.",
            )
        ranged = reply.status == 206
        encoding: Encoding = "gzip" if self._probed.encoding == "gzip" and not archive_name else "plain"
        unpacked = encoding == "gzip" or bool(archive_name and self._unpacks)
        self._end = EndCheck(self.uri, self._get, unpacked=unpacked)
        if self._pinned and encoding == "gzip":
            raise BadConfig(
                f"{self.uri} is sent gzip-encoded, so the digest in its address cannot be checked",
                "remove the fragment, and pin the file with --lock.",
            )
        version = _version_of(reply)
        if version and not self._version.holds(version):
            log.warning("%s has no steady version, so it is read in one stream", self.uri)
            version = None
        if version:
            checksum, date = self._checksum(reply), _settled_date(reply)
            modified = date if date and self._date.holds(date) else None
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
            # The next reply may be another file, and brings its own length and checksum.
            entry = Entry(self._name, self._key, None, None, self._pinned, ranged, encoding)
        return Snapshot((entry,), single=True, archive_name=archive_name)

    def _checksum(self, reply: Response) -> Checksum | None:
        return self._pinned or checksum_in(reply.headers, whole=reply.status == 200)

    def _probe(self) -> Response:
        """A URL that is signed for GET refuses HEAD, so the first byte stands in for it. Closes the reply."""
        reply = self._get(self._probe_range)
        if reply.status in (400, 416, 501):
            reply.close()
            reply = self._get({})
        if reply.status not in (200, 206):
            raise self._credentials.error_for(reply, self.uri)
        if reply.status == 206:
            reply.error_text()
        reply.close()
        self._probed = _form_of(reply)
        return reply

    def _archive_name(self, reply: Response) -> str | None:
        if is_archive(self._name):
            return self._name
        if re.search(r"\.(?!php$|aspx?$|jsp$|cgi$|do$)[A-Za-z]\w*$", self._name):
            return None
        given = re.search(r'filename="?([^";]+)', reply.headers.get("content-disposition", ""))
        names = [*(value or name for name, value in self._parameters), *([given[1]] if given else [])]
        return next((name.rpartition("/")[2] for name in names if is_archive(name)), None)

    def _get(self, headers: dict[str, str]) -> Response:
        sent = {"accept": "*/*"} | self._credentials.headers | headers
        return self._transport.request(
            "GET", self._url, sent, credentials_for=self._credentials.after_redirect
        )

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        headers = range_header(start, end)
        if headers and entry.version:
            headers["if-range"] = entry.version
        reply = self._get(headers)
        if reply.status in (200, 206) and not self._is_as_probed(reply, entry):
            reply.close()
            raise changed(self.uri)
        if reply.status not in (200, 206) and not (entry.version and reply.status in (404, 410)):
            raise self._credentials.error_for(reply, self.uri)
        pinned_body(reply, entry, start, end).checksum = self._checksum(reply)
        if entry.size is None:
            # An empty body of no stated length is how a streaming server fails after its headers.
            least = self._probed.size if self._probed.size is not None else int(reply.length is None)
            return CheckedBody(reply, self.uri, least, self._probe, self._confirmation(reply, entry))
        return CheckedBody(reply, self.uri, 0, self._probe) if digest_of_range(reply) else reply

    def _confirmation(self, reply: Response, entry: Entry) -> Callable[[int, bytes], None] | None:
        """The check that a body's end needs, if neither its framing nor a checksum would show a cut."""
        checksum = reply.checksum or entry.checksum
        if not reply.ends_at_close or (checksum and not checksum.hint and checksum.algorithm != "md5"):
            return None
        return partial(self._end.confirm, stated=self._probed.size)

    def _is_as_probed(self, reply: Response, entry: Entry) -> bool:
        etag, modified = _validators(reply)
        if _form_of(reply).encoding != self._probed.encoding or etag == f"W/{entry.version}":
            # A CDN passes ranges on as they are stored, and inflates or compresses whole replies.
            self._probe_range = {}
            return False
        if entry.version and entry.version not in (etag, modified):
            self._version.holds(_version_of(reply))
            return False
        return True


class _Form(NamedTuple):
    size: int | None
    encoding: str


class _Steadiness:
    """Servers behind one balancer may each have their own ETag or date. One unbroken read needs neither."""

    def __init__(self, changes: int) -> None:
        self._changes_left = changes
        self._last: object = None

    def holds(self, value: object) -> bool:
        self._changes_left -= self._last not in (None, value)
        self._last = value
        return self._changes_left >= 0


def _form_of(reply: Response) -> _Form:
    size = (reply.content_range or (0, 0, None))[2] if reply.status == 206 else reply.length
    return _Form(size, reply.headers.get("content-encoding", "").lower() or "identity")


def _validators(reply: Response) -> tuple[str | None, ...]:
    return reply.headers.get("etag"), reply.headers.get("last-modified")


def _version_of(reply: Response) -> str | None:
    """A strong validator, as RFC 9110 defines one."""
    etag, modified = _validators(reply)
    if etag and not etag.startswith("W/"):
        return etag
    return modified if _settled_date(reply) else None


def _date_is_fresh(reply: Response) -> bool:
    return "last-modified" in reply.headers and reply.headers["last-modified"] == reply.headers.get("date")


def _settled_date(reply: Response) -> float | None:
    """Last-Modified, once it is a second old. Within its second, the file may change and keep the date."""
    now, date = http_date(reply.headers.get("date")), http_date(reply.headers.get("last-modified"))
    return date if now and date and now - date >= 1 else None
