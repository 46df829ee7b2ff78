"""One file at an http(s):// address."""

import hashlib
import re
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from urllib.parse import parse_qsl, unquote, urlsplit

from initializer.core.archive_names import is_archive
from initializer.core.errors import BadConfig, NotFound
from initializer.core.log import log
from initializer.core.redaction import hide
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.net.response import Response, changed, failure, pinned_body, range_header
from initializer.net.tls import Tls
from initializer.net.transport import basic_auth, origin_of
from initializer.sources.base import Body, Context, Source
from initializer.sources.http.checksums import checksum_in

# These differ between two signatures of one URL. Any other parameter may choose the file.
_SIGNING_PARAMETER = re.compile(
    r"x-amz-.*|x-goog-.*|signature|expires|awsaccesskeyid|googleaccessid|key-pair-id|policy"
    r"|sig|s[eprtv]|sk(oid|tid|[tesv])|spr",
    re.IGNORECASE,
)
_UNSTEADY_AFTER = 3


def create(url: Url, context: Context) -> Source:
    uri = url.reveal()
    variable = f"{origin_of(uri).host}-headers"
    headers = {name: str(value).strip() for name, value in context.env.json_object(variable).items()}
    return HttpSource(context, uri, headers, None)


class HttpSource(Source):
    kind = "web"

    def __init__(self, context: Context, url: str, headers: Mapping[str, str], tls: Tls | None) -> None:
        origin_of(url)
        parts = urlsplit(url)
        self._url = url
        self._allow_page = context.settings.allow_broken
        self._transport = context.transport(tls)
        self._headers = {name.lower(): value for name, value in headers.items()}
        for name, value in self._headers.items():
            if name not in ("accept", "content-type", "user-agent", "host"):
                hide(value)
                hide(value.rpartition(" ")[2])
        if parts.username:
            login = basic_auth(unquote(parts.username), unquote(parts.password or ""))
            self._headers.setdefault("authorization", login)
        self._name = unquote(parts.path).rpartition("/")[2]
        self._parameters = parse_qsl(parts.query, keep_blank_values=True)
        self._versions: set[str] = set()
        self.origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.uri = self.origin + parts.path
        self._key = parts.path
        if choosing := [pair for pair in self._parameters if not _SIGNING_PARAMETER.fullmatch(pair[0])]:
            self.origin += "#" + hashlib.sha256(ascii(choosing).encode()).hexdigest()[:16]
        if not self._name:
            raise BadConfig(f"{self.uri} names no file", "give the address of one file, or of an archive.")

    def snapshot(self) -> Snapshot:
        # A URL that is signed for GET refuses HEAD, so the first byte stands in for it.
        reply = self._get(range_header(0, 1))
        if reply.status in (400, 416, 501):
            reply.close()
            reply = self._get({})
        if reply.status not in (200, 206):
            fix = f"check the URL's signature, or the credentials in {origin_of(self._url).host}-headers."
            raise failure(reply, self.uri, denied_fix=fix)
        ranged = reply.status == 206
        if ranged:
            reply.error_text()
        reply.close()
        archive_name = self._archive_name(reply)
        is_page = reply.headers.get("content-type", "").lower().startswith("text/html")
        if is_page and not (archive_name or self._allow_page or self._name.endswith((".html", ".htm"))):
            raise NotFound(
                f"{self.uri} answers with a web page (text/html), not a model",
                "give the file's direct address, and the credentials that it needs.",
            )
        size = (reply.content_range or (0, 0, None))[2] if ranged else reply.length
        version = self._steady(_version_of(reply))
        inflate = reply.headers.get("content-encoding", "").lower() == "gzip" and not archive_name
        checksum = checksum_in(reply.headers, whole=not ranged) if version else None
        # With no version, the next reply may be another file, and brings its own length and checksum.
        entry = Entry(
            self._name,
            self._key,
            size if version else None,
            version,
            checksum,
            ranged,
            "gzip" if inflate else "plain",
        )
        return Snapshot((entry,), single=True, archive_name=archive_name)

    def _steady(self, version: str | None) -> str | None:
        """Servers behind one balancer may each have their own ETag. One unbroken read needs none."""
        if version:
            self._versions.add(version)
        if len(self._versions) > _UNSTEADY_AFTER:
            log.warning("%s has no steady version, so it is read in one stream", self.uri)
            return None
        return version

    def _archive_name(self, reply: Response) -> str | None:
        if is_archive(self._name):
            return self._name
        if re.search(r"\.(?!php$|aspx?$|jsp$|cgi$|do$)[A-Za-z]\w*$", self._name):
            return None
        given = re.search(r'filename="?([^";]+)', reply.headers.get("content-disposition", ""))
        names = [*(value or name for name, value in self._parameters), *([given[1]] if given else [])]
        return next((name.rpartition("/")[2] for name in names if is_archive(name)), None)

    def _get(self, headers: dict[str, str]) -> Response:
        return self._transport.request("GET", self._url, {"accept": "*/*"} | self._headers | headers)

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        headers = range_header(start, end)
        if headers and entry.version:
            headers["if-range"] = entry.version
        reply = self._get(headers)
        if reply.status in (200, 206) and entry.version and entry.version not in _validators(reply):
            reply.close()
            self._steady(_version_of(reply))
            raise changed(self.uri)
        if reply.status not in (200, 206) and not (entry.version and reply.status in (404, 410)):
            raise failure(reply, self.uri)
        body = pinned_body(reply, entry, start, end)
        if reply.status == 200:
            body.checksum = checksum_in(reply.headers, whole=True)
        return body


def _validators(reply: Response) -> tuple[str | None, ...]:
    return reply.headers.get("etag"), reply.headers.get("last-modified")


def _version_of(reply: Response) -> str | None:
    """A strong validator, as RFC 9110 defines one."""
    etag, modified = _validators(reply)
    if etag and not etag.startswith("W/"):
        return etag
    try:
        age = parsedate_to_datetime(reply.headers["date"]) - parsedate_to_datetime(modified or "")
    except (KeyError, ValueError, TypeError):
        return None
    # Within its second, the file may change again and keep the date.
    return modified if age.total_seconds() >= 1 else None
