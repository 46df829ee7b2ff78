"""Sends requests to the address in --notify. Its path may hold a token, so messages show only its origin."""

import contextlib
import json
import re
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import parse_user_url, redact, register_secret
from initializer.core.urls import Url
from initializer.http.client import HttpClient, basic_auth, origin_of
from initializer.http.tls import Tls
from initializer.pipeline.setup import Job
from initializer.servers.base import ReloadRequest

# A server responds only once it has loaded the model.
_MAX_LOAD_SECONDS = 900.0
_MAX_DETAIL_CHARACTERS = 300
# Shorter parts of a path or a query are too common to remove from a server's text.
_MIN_SECRET_CHARACTERS = 4
# A process that ends closes its connections and its port at almost the same time.
_SECONDS_TO_CLOSE = 0.1
_PROBE_SECONDS = 1.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class NotifyResult(NamedTuple):
    """How one request ended."""

    # None if no response came.
    status: int | None
    # For the log.
    text: str
    # The server took the request, and its process ended before it responded.
    crashed: bool = False


class Endpoint:
    """The address in --notify, with the credential that it holds."""

    def __init__(self, job: Job, address: str) -> None:
        self._job = job
        self._url = parse_user_url(address)
        try:
            self.origin = origin_of(self._url)
        except BadConfig:
            raise BadConfig(
                "--notify (STORAGE_NOTIFY) is not a valid HTTP address",
                "write it as http://HOST:PORT for the server's reload API, or give a webhook's whole URL.",
            ) from None
        parts = urlsplit(self._url.reveal())
        # An address with no path is a server's base URL, and any other is a plain webhook.
        self.is_base_url = not parts.path.strip("/") and not parts.query
        if parts.path.strip("/") or parts.fragment:
            # The HTTP client's own messages name the whole address.
            register_secret(str(self._url), lasting=True)
        pieces = (parts.path, *re.split("[/&=]", f"{parts.path}/{parts.query}"))
        spellings = {
            text
            for piece in pieces
            for text in (piece, unquote(piece))
            if len(text) >= _MIN_SECRET_CHARACTERS
        }
        self._secrets = sorted(spellings, key=len, reverse=True)
        self._headers = {"content-type": "application/json"}
        if parts.password:
            user, password = unquote(parts.username or ""), unquote(parts.password)
            register_secret(password, lasting=True)
            self._headers["authorization"] = basic_auth(user, password) if user else f"Bearer {password}"

    def post(self, request: ReloadRequest) -> NotifyResult:
        """Send a request. A failure is returned and not raised, with any secret removed from its text."""
        was_closed = self._is_port_closed()
        try:
            with self._client(_MAX_LOAD_SECONDS) as client:
                body = json.dumps(request.body).encode()
                response = client.request(
                    "POST", self._url_of(request.path), self._headers, body, follow_redirects=False
                )
                detail = redact(_summary(response.error_text()))
        except InitializerError as error:
            if not was_closed and self._is_port_closed(after=_SECONDS_TO_CLOSE):
                return NotifyResult(None, f"{self.origin} stopped running before it answered", crashed=True)
            return NotifyResult(None, f"cannot notify {self.origin}: {error.cause}")
        for secret in self._secrets:  # A server may quote the path that it was asked for.
            detail = detail.replace(secret, "***")
        return NotifyResult(
            response.status,
            f"{self.origin} responded with HTTP {response.status}: {detail[:_MAX_DETAIL_CHARACTERS]}",
        )

    def get_json(self, path: str) -> object:
        """Return a parsed response, or None after any failure."""
        with (
            contextlib.suppress(InitializerError),
            self._client(self._job.settings.read_timeout) as client,
            client.request("GET", self._url_of(path), self._headers, follow_redirects=False) as response,
        ):
            return response.json() if response.status == 200 else None
        return None

    def _is_port_closed(self, after: float = 0) -> bool:
        """Whether the server's port is closed. Only in this pod does that show that its process has ended."""
        if self.origin.host not in _LOOPBACK:
            return False
        time.sleep(after)
        try:
            socket.create_connection((self.origin.host, self.origin.port), _PROBE_SECONDS).close()
        except OSError as error:
            return not isinstance(error, TimeoutError)
        return False

    def _url_of(self, path: str) -> Url:
        return Url(self._url.reveal().rstrip("/") + path) if path else self._url

    @contextlib.contextmanager
    def _client(self, read_timeout: float) -> Iterator[HttpClient]:
        # The server is usually in this pod, which the store's proxy cannot reach.
        proxies = Environment({}) if self.origin.host in _LOOPBACK else self._job.env
        settings = replace(self._job.settings, read_timeout=read_timeout)
        with contextlib.closing(HttpClient(proxies, settings, Tls.from_environment(self._job.env))) as client:
            yield client


def _summary(text: str) -> str:
    """Shorten an error response. MLServer sends a whole traceback, whose last line is the reason."""
    return text.rstrip().rpartition("\n")[2] if text.startswith("Traceback") else text
