"""Lends the cloud SDKs our transport, so that their requests obey the same CA, proxy and timeout settings."""

import io
import logging
from collections.abc import Callable
from typing import Any

import requests
from requests.adapters import BaseAdapter
from requests.structures import CaseInsensitiveDict
from urllib3 import HTTPResponse

from initializer.core.errors import InitializerError, Transient
from initializer.net.response import Response
from initializer.net.transport import Transport

# Takes a method, a URL, headers in lower case and a body.
Send = Callable[[str, str, dict[str, str], bytes | None], Response]

_TRANSPORTS_OWN = ("accept-encoding", "connection", "content-length", "user-agent")

# Without a handler, their warnings would reach stderr unredacted.
for _library in ("azure", "msal", "google"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


class SdkSession(requests.Session):
    """For small documents, which it holds in memory. What `send` raises goes past the SDK's retries."""

    def __init__(self, send: Send) -> None:
        super().__init__()
        self.trust_env = False
        self._adapter = _Adapter(send)

    @property
    def failure(self) -> InitializerError | None:
        """The last that `send` raised, for an SDK that wraps it in a class of its own."""
        return self._adapter.failure

    def get_adapter(self, url: str) -> BaseAdapter:
        return self._adapter

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Redirects are the transport's, which drops credentials between origins."""


def token_session(transport: Transport, also_transient: tuple[int, ...] = ()) -> SdkSession:
    def send(method: str, url: str, headers: dict[str, str], body: bytes | None) -> Response:
        response = transport.request(method, url, headers, body, follow_redirects=False)
        if response.status in (408, 429, *also_transient) or response.status >= 500:
            response.error_text()
            raise Transient(f"the token service {url} answered HTTP {response.status}")
        return response

    return SdkSession(send)


class _Adapter(BaseAdapter):
    def __init__(self, send: Send) -> None:
        self._send = send
        self.failure: InitializerError | None = None

    def send(self, request: requests.PreparedRequest, *_: Any, **__: Any) -> requests.Response:
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() not in _TRANSPORTS_OWN
        }
        body = request.body.encode() if isinstance(request.body, str) else request.body
        assert body is None or isinstance(body, bytes)
        try:
            ours = self._send(request.method or "GET", request.url or "", headers, body)
            content = ours.read()
        except InitializerError as error:
            self.failure = error
            raise
        theirs = requests.Response()
        theirs.request, theirs.url, theirs.status_code = request, ours.url, ours.status
        theirs.headers = CaseInsensitiveDict(ours.headers)
        theirs.raw = HTTPResponse(io.BytesIO(content), status=ours.status, preload_content=False)
        return theirs

    def close(self) -> None:
        """The connections are the run's."""
