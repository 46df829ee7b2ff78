"""A `requests` session that gives the Google and Azure SDKs our HTTP client.

Through it their requests obey the same CA, proxy and timeout settings as all others.
"""

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

import requests
from requests.adapters import BaseAdapter
from requests.structures import CaseInsensitiveDict
from urllib3 import HTTPResponse

from initializer.core.environment import Environment
from initializer.core.errors import Denied, InitializerError, Transient
from initializer.core.log import redact, register_secret
from initializer.core.retry import Cancelled
from initializer.core.urls import Url
from initializer.http.client import HttpClient
from initializer.http.response import Response
from initializer.http.status import error_for_response
from initializer.sources.base import Context

_SET_BY_HTTP_CLIENT = ("accept-encoding", "connection", "content-length", "user-agent")
_SECRET_FIELDS = (
    "assertion",
    "client_assertion",
    "client_secret",
    "password",
    "refresh_token",
    "subject_token",
)
_MAX_TOKEN_RESPONSE_BYTES = 2**20
_MAX_REASON_CHARACTERS = 400
_METADATA_CONNECT_SECONDS = 3.0

# Without a handler, the SDKs' warnings would reach stderr unredacted.
for _library in ("azure", "msal", "google"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


class ReadResponse(NamedTuple):
    """A closed response, and its body."""

    response: Response
    content: bytes


# Sends a request, given its method, its URL, its headers in lower case and its body.
Send = Callable[[str, Url, dict[str, str], bytes | None], ReadResponse]


class _LastRequest(threading.local):
    """The outcome of this thread's last request."""

    received: ReadResponse | None = None
    error: Exception | None = None


class SdkSession(requests.Session):
    """Passes each request to `send`. The SDKs do not retry the errors that it raises."""

    def __init__(self, send: Send) -> None:
        super().__init__()
        self.trust_env = False
        # An SDK may wrap our error in its own class, or fail on an odd body. This keeps what really happened.
        self.last = _LastRequest()
        self._adapter = _Adapter(send, self.last)

    def get_adapter(self, url: str) -> BaseAdapter:
        return self._adapter

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Leave redirects to `send`. A token request must follow none, because its body holds a secret."""


class _Adapter(BaseAdapter):
    """Converts between the requests and responses of `requests` and ours."""

    def __init__(self, send: Send, last: _LastRequest) -> None:
        self._send = send
        self._last = last

    def send(self, request: requests.PreparedRequest, *_: Any, **__: Any) -> requests.Response:
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() not in _SET_BY_HTTP_CLIENT
        }
        body = request.body.encode() if isinstance(request.body, str) else request.body
        assert body is None or isinstance(body, bytes)
        self._last.received = self._last.error = None
        try:
            self._last.received = self._send(request.method or "GET", Url(request.url or ""), headers, body)
        except (InitializerError, Cancelled) as error:
            self._last.error = error
            raise
        ours, content = self._last.received
        theirs = requests.Response()
        theirs.request, theirs.url, theirs.status_code = request, str(ours.address), ours.status
        theirs.headers = CaseInsensitiveDict(ours.headers)
        theirs.raw = HTTPResponse(io.BytesIO(content), status=ours.status, preload_content=False)
        return theirs

    def close(self) -> None:
        """Leave the connections open, as they belong to the run."""


def metadata_client(context: Context) -> HttpClient:
    """Return a client for the node's metadata service. A proxy would hide the pod's address from it."""
    settings = replace(context.settings, connect_timeout=_METADATA_CONNECT_SECONDS)
    return replace(context, env=Environment({}), settings=settings).http_client()


def send_token_request(
    http: HttpClient, method: str, url: Url, headers: dict[str, str], body: bytes | None
) -> ReadResponse:
    """Send a request to a token service. An outage is raised, and any other error is left to the SDK."""
    if body and headers.get("content-type", "").startswith("application/x-www-form-urlencoded"):
        # A token file that was written with `echo` ends in a newline, which the SDKs would send.
        form = [(name, value.strip()) for name, value in parse_qsl(body.decode(), keep_blank_values=True)]
        for name, value in form:
            if name in _SECRET_FIELDS:
                register_secret(value)
        body = urlencode(form).encode()
    response = http.request(method, url, headers, body, follow_redirects=False)
    content = response.read(_MAX_TOKEN_RESPONSE_BYTES)
    if isinstance(error := error_for_response(response, f"the token service {url}"), Transient):
        raise error
    return ReadResponse(response, content)


@contextlib.contextmanager
def token_session(send: Send, who: str, fix: str) -> Iterator[SdkSession]:
    """Yield a session for an SDK to get a token with, and turn any failure into one of our errors."""
    session = SdkSession(send)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield session
    except Exception as error:  # Bad files and settings fail in the SDKs with almost any class.
        text = str(error.args[0] if error.args and not isinstance(error, OSError) else error)
        reason = redact(" ".join(text.split()))[:_MAX_REASON_CHARACTERS] or type(error).__name__
        raise session.last.error or Denied(f"{who} got no token ({reason})", fix) from None
