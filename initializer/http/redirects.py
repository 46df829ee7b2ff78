"""Sends a file's later range requests straight to where its first one was redirected."""

import threading
from collections.abc import Callable, Mapping

from initializer.core.errors import Transient
from initializer.core.urls import Url
from initializer.http.client import HttpClient, origin_of
from initializer.http.response import Response

_MAX_LINKS = 256


class RedirectCache:
    """Remembers the signed link that each file redirects to.

    Hubs and registries limit the rate of requests to themselves, but not to the links that they hand out.
    """

    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._links: dict[Url, Url] = {}
        # Files whose link has served a second request, and those whose link would not.
        self._reused: set[Url] = set()
        self._single_use: set[Url] = set()

    def get(self, url: Url | str, ranged: Mapping[str, str], ask: Callable[[], Response]) -> Response:
        """Get the range that the headers `ranged` name, from the remembered link or else by calling `ask`.

        `ask` requests that range of `url` with credentials, which the link never receives.
        """
        if not ranged:
            return ask()
        url = Url(url)
        if response := self._from_link(url, ranged):
            return response
        response = ask()
        if (
            response.status == 206
            and response.address != url
            and not origin_of(url).shares_credentials_with(origin_of(response.address))
        ):
            with self._lock:
                if url not in self._single_use:
                    self._links[url] = response.address
                if len(self._links) > _MAX_LINKS:
                    del self._links[next(iter(self._links))]
        return response

    def _from_link(self, url: Url, ranged: Mapping[str, str]) -> Response | None:
        if not (link := self._links.get(url)):
            return None
        try:
            response = self._client.request("GET", link, ranged)
        except Transient:
            self._links.pop(url, None)
            raise
        if response.status == 206:
            self._reused.add(url)
            return response
        # It has expired, or it was signed for one range only.
        response.close()
        self._links.pop(url, None)
        if url not in self._reused:
            self._single_use.add(url)
        return None
