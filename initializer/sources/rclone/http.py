"""The source for rclone's http remote: one file, or a directory in a web server's index pages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from html.parser import HTMLParser
from urllib.parse import quote, unquote, urljoin, urlsplit

from initializer.core.errors import BadConfig, NotFound
from initializer.core.paths import clean_path, too_many_files
from initializer.core.threads import map_in_parallel
from initializer.core.types import Entry, Snapshot
from initializer.core.urls import Url
from initializer.http.client import REDIRECTS, HttpClient, basic_auth
from initializer.http.status import error_for_response
from initializer.http.tls import Tls
from initializer.sources.base import Body, Context, Source
from initializer.sources.dates import StoreClock
from initializer.sources.http.source import HttpSource

_MAX_PARALLEL_REQUESTS = 8


@dataclass(kw_only=True)
class _SharedClientContext(Context):
    """A context that gives every file's source the same HTTP client, so that they share connections."""

    shared_client: HttpClient

    def http_client(self, tls: Tls | None = None) -> HttpClient:
        return self.shared_client


class _Links(HTMLParser):
    """Collects the targets of a page's links."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def parse_marked_section(self, i: int, report: object = True) -> int:
        # Some Pythons raise for an unknown `<![word`; browsers take it for a comment.
        return self.parse_bogus_comment(i)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found += [value for name, value in attrs if name == "href" and value]


class IndexSource(Source):
    """Finds files through index pages, and reads each with an `HttpSource` of its own."""

    def __init__(
        self, context: Context, url: Url, path: str, headers: Mapping[str, str], tls: Tls, *, no_slash: bool
    ) -> None:
        """`no_slash` is for servers whose links to directories do not end in `/`."""
        self._http = context.http_client(tls)
        values = {field.name: getattr(context, field.name) for field in fields(Context)}
        self._context = _SharedClientContext(**values, shared_client=self._http)
        self._headers, self._tls, self._no_slash = dict(headers), tls, no_slash
        if (parts := urlsplit(url.reveal())).username:
            self._headers["authorization"] = basic_auth(
                unquote(parts.username), unquote(parts.password or "")
            )
        self._base, self._path = str(url).rstrip("/") + "/", path.lstrip("/")
        self._files: dict[str, tuple[Source, str]] = {}
        self._clock = StoreClock()
        self.origin, self.uri = self._base, self._base + self._path

    def snapshot(self) -> Snapshot:
        if not self._context.retry(partial(self._is_directory, self._path)):
            return Snapshot((self._describe(self._path.rpartition("/")[0], self._path),), single=True)
        top = f"{self._path.rstrip('/')}/".lstrip("/")
        keys = sorted(self._crawl(top))
        if not keys:
            raise NotFound(f"the index of {self.uri} links to no files", "check the path.")
        return Snapshot(tuple(map_in_parallel(partial(self._describe, top), keys, _MAX_PARALLEL_REQUESTS)))

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        source, own_key = self._files[entry.key]
        return source.open(replace(entry, key=own_key), start, end)

    def now(self) -> float | None:
        return self._clock.now()

    def _describe(self, top: str, key: str) -> Entry:
        # A file's source is kept, because it learns across listings whether the server's ETags are stable.
        known = self._files.get(key)
        source = known[0] if known else HttpSource(self._context, self._url(key), self._headers, self._tls)
        (entry,) = self._context.retry(source.snapshot).entries
        self._files[key] = source, entry.key
        return replace(entry, key=key, path=key.removeprefix(top).lstrip("/"))

    def _url(self, key: str) -> str:
        return self._base + quote(key, errors="replace")

    def _is_directory(self, key: str) -> bool:
        if not key or key.endswith("/"):
            return True
        with self._http.request("HEAD", self._url(key), self._headers, follow_redirects=False) as response:
            if response.status in REDIRECTS:
                return response.headers.get("location", "").endswith("/")
            if response.status == 429 or response.status > 501:
                raise error_for_response(response, self._url(key))
            is_page = response.headers.get("content-type", "").startswith("text/html")
            return response.status == 404 or (self._no_slash and is_page and response.status == 200)

    def _crawl(self, top: str) -> Iterator[str]:
        """Yield the key of every file below a directory."""
        settings, directories, count = self._context.settings, [top], 0
        while directories:
            directory = directories.pop()
            for name in self._context.retry(partial(self._index, directory)):
                key, count = directory + name, count + 1
                clean_path(key, settings.max_depth)
                if count > settings.max_files:
                    raise too_many_files(self.uri, settings.max_files)
                if name.endswith("/") or (
                    self._no_slash and self._context.retry(partial(self._is_directory, key))
                ):
                    directories.append(key.rstrip("/") + "/")
                else:
                    yield key

    def _index(self, directory: str) -> set[str]:
        """Return the names directly below a directory that its page links to."""
        url = self._url(directory)
        response = self._http.request("GET", url, self._headers)
        if response.status != 200:
            raise error_for_response(response, url)
        if not response.headers.get("content-type", "").startswith("text/html"):
            response.close()
            raise BadConfig(
                f"{url} is not an HTML index", "name one file, or turn on the server's index pages."
            )
        self._clock.update(response.headers)
        links = _Links()
        links.feed(response.read().decode(errors="replace"))
        return {name for link in links.found if (name := child_name(url, link))}


def child_name(directory_url: str, link: str) -> str | None:
    """Return the name that a link leads to, or None unless that is directly below the directory."""
    try:
        directory, target = urlsplit(directory_url), urlsplit(urljoin(directory_url, link))
    except ValueError:
        return None
    parent, path = unquote(directory.path), unquote(target.path)
    # A link with a query only sorts the page.
    if target.query or target[:2] != directory[:2] or not path.startswith(parent):
        return None
    name = path[len(parent) :]
    return None if "/" in name.removesuffix("/") or name.strip("/") in ("", ".", "..") else name
