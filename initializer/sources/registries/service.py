"""Requests to a registry's REST API."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import urlencode

from initializer.core.documents import to_json
from initializer.core.errors import NotFound
from initializer.core.text import abbreviate_list
from initializer.http.client import HttpClient
from initializer.http.response import Response
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import Credential

T = TypeVar("T")


@dataclass
class Service:
    context: Context
    transport: HttpClient
    # The API's root, without credentials.
    root: str
    credential: Credential
    # What to check if the address does not behave as a registry.
    setting: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def send(
        self, path: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> Response:
        sent = {**self.credential.headers, **self.headers, **(headers or {})}
        return self.transport.request("POST" if body else "GET", f"{self.root}/{path}", sent, body)

    def ask_once(self, kind: type[T], path: str, query: Mapping[str, object], *, post: bool = False) -> T:
        if post:
            response = self.send(path, {"Content-Type": "application/json"}, to_json(query).encode())
        else:
            response = self.send(f"{path}?{urlencode(query, errors='replace')}".rstrip("?"))
        subject, fix = f"{self.root}/{path}", f"check {self.setting}."
        if response.status == 200:
            return rest.parsed(kind, response.json(), f"the answer of {subject}", fix)
        detail = rest.error_message(response)
        if response.status == 404:
            raise NotFound(
                f"nothing found at {subject} ({detail or 'HTTP 404'})", f"check the URI and {self.setting}."
            )
        raise self.credential.error_for(response, subject, detail)

    def ask(self, kind: type[T], path: str, query: Mapping[str, object], *, post: bool = False) -> T:
        return self.context.retry(lambda: self.ask_once(kind, path, query, post=post))


def unknown(owner: str, kind: str, wanted: str, existing: Iterable[str]) -> NotFound:
    """Name what does exist, the most similar first."""
    from difflib import SequenceMatcher

    ranked = sorted(
        set(existing), key=lambda name: (-SequenceMatcher(None, wanted, name[:200]).ratio(), name)
    )
    return NotFound(
        f"{owner} has no {kind} {wanted}; it has {abbreviate_list(ranked) or 'none'}",
        f"name one that exists, or create that {kind} in the registry.",
    )
