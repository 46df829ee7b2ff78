"""Azure Storage's two credentials that need no token service: the account key and a SAS token."""

import time
from typing import Any
from urllib.parse import parse_qsl
from wsgiref.handlers import format_date_time

from azure.core.credentials import AzureNamedKeyCredential
from azure.core.exceptions import AzureError
from azure.core.pipeline import PipelineContext, PipelineRequest
from azure.core.rest import HttpRequest

from initializer.core.errors import BadConfig
from initializer.core.log import register_secret
from initializer.core.urls import Url
from initializer.sources.azure import sdk
from initializer.sources.identity import Identity


def key_or_sas(service: sdk.Service, account: str, secret: str, source: str) -> Identity:
    """Let the SDK tell which of the two a secret is, as KServe takes both in one variable."""
    register_secret(secret, lasting=True)
    if sdk.client(service, credential=secret).credential is None:
        return Sas(secret, source)
    return SharedKey(service, account, secret, source)


class SharedKey(Identity):
    """Signs with the SDK's own policy."""

    name = "the account key"

    def __init__(self, service: sdk.Service, account: str, key: str, source: str) -> None:
        register_secret(key, lasting=True)
        self.source = source
        self._policy: Any = sdk.client(service, credential=AzureNamedKeyCredential(account, key)).credential

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        headers["x-ms-date"] = format_date_time(time.time())
        request = HttpRequest(method, url, headers=headers)
        try:
            self._policy.on_request(PipelineRequest(request, PipelineContext(None)))
        except AzureError:
            raise BadConfig(
                f"{self} is not base64",
                "copy key1, key2 or a SAS token from the account, and encode it only once in the Secret.",
            ) from None
        headers["authorization"] = request.headers["Authorization"]
        return Url(url)


class Sas(Identity):
    """Is sent whole. The SDK would drop a term that is newer than itself, and so break the signature."""

    name = "the SAS token"

    def __init__(self, query: str, source: str) -> None:
        self.source = source
        # Azure reads a `+` as a space, and a signature never holds one: it is base64 that lost its escapes.
        pairs = query.lstrip("?").split("&")
        self._query = "&".join(p.replace("+", "%2B") if p.startswith("sig=") else p for p in pairs)
        # What it allows, and for how long.
        self.terms = dict(parse_qsl(self._query))
        register_secret(self.terms.pop("sig", None), lasting=True)

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        return Url(f"{url}{'&' if '?' in url else '?'}{self._query}")
