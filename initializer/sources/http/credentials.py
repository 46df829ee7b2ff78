"""Decides which credentials a web server gets, at the first request and after each redirect."""

import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, unquote, urlsplit

from initializer.core.errors import Denied, InitializerError
from initializer.core.log import register_secret
from initializer.core.urls import Url
from initializer.http.client import basic_auth, origin_of
from initializer.http.response import Response
from initializer.http.status import error_for_response
from initializer.sources.base import Context
from initializer.sources.credentials import Netrc, host_headers

# These differ between two signatures of one URL. Any other parameter may choose the file.
SIGNING_PARAMETER = re.compile(
    r"x-amz-.*|x-goog-.*|signature|expires|awsaccesskeyid|googleaccessid|key-pair-id|policy"
    r"|sig|s[eprtv]|sk(oid|tid|[tesv])|spr",
    re.IGNORECASE,
)
_SIGNATURES = ("x-amz-signature", "x-goog-signature", "signature", "sig")


class HostCredentials:
    """Chooses the credential headers for each host that a URL leads to.

    A credential goes only to the host that it was given for: in the URL, in `HOST-headers` or in netrc.
    """

    def __init__(self, context: Context, url: Url, headers: Mapping[str, str]) -> None:
        self._env, self._origin, self._netrc = context.env, origin_of(url), Netrc(context.env)
        self.headers = _secret_headers(headers)
        self._what_to_check = (
            f"the URL's signature, or the credentials in {self._origin.host}-headers or NETRC"
        )
        if (parts := urlsplit(url.reveal())).username:
            credential = basic_auth(unquote(parts.username), unquote(parts.password or ""))
            self.headers.setdefault("authorization", credential)
        if not _is_signed(url):
            self.headers = self._from_netrc(url, or_default=not context.from_registry) | self.headers

    def after_redirect(self, url: Url) -> dict[str, str]:
        """Return the headers for the server that a redirect leads to."""
        first, origin = self._origin, origin_of(url)
        if (first.scheme, origin.scheme) == ("https", "http"):
            return {}
        if origin.host != first.host:
            headers = _secret_headers(host_headers(self._env, origin.host))
        else:
            # The same host has these already, and another port with the same scheme is another service.
            headers = self.headers if origin == first or origin.scheme != first.scheme else {}
        headers = self._from_netrc(url) | headers
        if _is_signed(url):
            headers.pop("authorization", None)  # A store refuses a request that is signed in two ways.
        return headers

    def error_for(self, response: Response, subject: str) -> InitializerError:
        """Return the error for a response, with a fix that fits the server which sent it."""
        error = error_for_response(response, subject, denied_fix=f"check {self._what_to_check}.")
        if not (isinstance(error, Denied) and response.dropped_headers):
            return error
        origin = origin_of(response.address)
        if _is_signed(response.address):
            return Denied(error.cause, f"check the link's signature, and let the pod reach {origin.host}.")
        if origin.host == self._origin.host or (self._origin.scheme, origin.scheme) == ("https", "http"):
            return error
        return Denied(error.cause, f"give the final address, or credentials for it in {origin.host}-headers.")

    def _from_netrc(self, url: Url, *, or_default: bool = False) -> dict[str, str]:
        credential = self._netrc.credential_for(origin_of(url).host, "", or_default=or_default)
        return {"authorization": credential.headers["Authorization"]} if credential else {}


def _secret_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers with names in lower case, and keep their values out of messages."""
    lowered = {name.lower(): value for name, value in headers.items()}
    for name, value in lowered.items():
        if name not in ("accept", "content-type", "user-agent", "host"):
            register_secret(value)
            register_secret(value.rpartition(" ")[2])
    return lowered


def _is_signed(url: Url) -> bool:
    return any(name.lower() in _SIGNATURES for name, _ in parse_qsl(url.reveal().partition("?")[2]))
