"""Lends the Google and Azure SDKs our transport, so that they obey our CA, proxy and timeout settings."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any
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
from initializer.http.response import Response, failure
from initializer.sources.base import Context
from initializer.sources.sdk_environment import sdk_environment

# Takes a method, a URL, headers in lower case and a body. Returns a reply, and its body already read.
Send = Callable[[str, Url, dict[str, str], bytes | None], tuple[Response, bytes]]

_TRANSPORTS_OWN = ("accept-encoding", "connection", "content-length", "user-agent")
_SECRET_FIELDS = (
    "assertion",
    "client_assertion",
    "client_secret",
    "password",
    "refresh_token",
    "subject_token",
)
_MAX_TOKEN_REPLY = 2**20
_MAX_REASON = 400
_METADATA_CONNECT_SECONDS = 3.0

# Without a handler, their warnings would reach stderr unredacted.
for _library in ("azure", "msal", "google"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


class SdkSession(requests.Session):
    """Passes each request to `send`. What that raises goes past the SDK's own retries."""

    def __init__(self, send: Send) -> None:
        super().__init__()
        self.trust_env = False
        self._adapter = _Adapter(send)

    @property
    def failure(self) -> Exception | None:
        """What the last request raised, for an SDK that wraps it in a class of its own."""
        return self._adapter.failure

    def get_adapter(self, url: str) -> BaseAdapter:
        return self._adapter

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Follow no redirect, because a token request's body holds a secret."""


def metadata_transport(context: Context) -> HttpClient:
    """Reach the node's metadata service, which knows a pod by its address and so is never behind a proxy."""
    settings = replace(context.settings, connect_timeout=_METADATA_CONNECT_SECONDS)
    return replace(context, env=Environment({}), settings=settings).transport()


def ask_token_service(
    transport: HttpClient, method: str, url: Url, headers: dict[str, str], body: bytes | None
) -> tuple[Response, bytes]:
    """Send a token request. An outage is raised, and a refusal is left for the SDK to explain."""
    if body and headers.get("content-type", "").startswith("application/x-www-form-urlencoded"):
        # A token file that was written with `echo` ends in a newline, which the SDKs would send.
        form = [(name, value.strip()) for name, value in parse_qsl(body.decode(), keep_blank_values=True)]
        for name, value in form:
            if name in _SECRET_FIELDS:
                register_secret(value)
        body = urlencode(form).encode()
    response = transport.request(method, url, headers, body, follow_redirects=False)
    content = response.read(_MAX_TOKEN_REPLY)
    if isinstance(error := failure(response, f"the token service {url}"), Transient):
        raise error
    return response, content


@contextlib.contextmanager
def signing_in(variables: Mapping[str, str], send: Send, who: str, fix: str) -> Iterator[SdkSession]:
    """Run an SDK's credential code with these variables, and turn its failure into one of our errors."""
    session = SdkSession(send)
    try:
        with sdk_environment(variables), warnings.catch_warnings(action="ignore"):
            yield session
    except Exception as error:  # Bad files and settings fail in the SDKs with almost any class.
        text = str(error.args[0] if error.args and not isinstance(error, OSError) else error)
        reason = redact(" ".join(text.split()))[:_MAX_REASON] or type(error).__name__
        raise session.failure or Denied(f"{who} got no token ({reason})", fix) from None


class _Adapter(BaseAdapter):
    def __init__(self, send: Send) -> None:
        self._send = send
        self.failure: Exception | None = None

    def send(self, request: requests.PreparedRequest, *_: Any, **__: Any) -> requests.Response:
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() not in _TRANSPORTS_OWN
        }
        body = request.body.encode() if isinstance(request.body, str) else request.body
        assert body is None or isinstance(body, bytes)
        self.failure = None
        try:
            ours, content = self._send(request.method or "GET", Url(request.url or ""), headers, body)
        except (InitializerError, Cancelled) as error:
            self.failure = error
            raise
        theirs = requests.Response()
        theirs.request, theirs.url, theirs.status_code = request, str(ours.address), ours.status
        theirs.headers = CaseInsensitiveDict(ours.headers)
        theirs.raw = HTTPResponse(io.BytesIO(content), status=ours.status, preload_content=False)
        return theirs

    def close(self) -> None:
        """Leave the connections open, as they are the run's."""
