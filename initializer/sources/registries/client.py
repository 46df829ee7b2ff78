"""Requests to a registry's REST API."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import urlencode

from initializer.core.documents import to_json
from initializer.core.errors import BadConfig, NotFound
from initializer.core.text import abbreviate_list
from initializer.core.urls import Url
from initializer.http.client import HttpClient, origin_of
from initializer.http.response import Response
from initializer.http.tls import Tls
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import Credential, Netrc, credential_in
from initializer.sources.endpoints import checked_endpoint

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


# MERGED: Connects to an MLflow server with the variables that MLflow's own client reads.

TRACKING, REGISTRY = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"

_USER, _PASSWORD, _TOKEN = "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"
_FIX = f"set {_TOKEN}, or {_USER} and {_PASSWORD}, to an identity that may read it."


def address(context: Context, variable: str) -> Url:
    given = Url.typed(context.env.get(variable, ""))
    if given.scheme not in ("http", "https"):
        raise BadConfig(
            f"{variable} is not " + ("an HTTP address" if given.reveal() else "set"),
            "set it to the MLflow server, such as http://mlflow:5000. Databases and Databricks are not read.",
        )
    return checked_endpoint(given.reveal(), variable)


def connect(context: Context, variable: str = TRACKING) -> Service:
    env, server = context.env, address(context, variable)
    if _USER in env and _PASSWORD in env:
        credential = Credential.basic(env[_USER], env[_PASSWORD], _USER, _FIX)
    else:
        credential = credential_in(server, variable, _FIX) or Credential.bearer(env.get(_TOKEN), _TOKEN, _FIX)
    if not credential.headers:
        credential = Netrc(env).credential_for(origin_of(server).host, _FIX, or_default=True) or credential
    tls = Tls.from_environment(env)
    tls = replace(
        tls,
        verify=not env.flag("MLFLOW_TRACKING_INSECURE_TLS"),
        ca_file=env.get("MLFLOW_TRACKING_SERVER_CERT_PATH") or tls.ca_file,
        client_cert=env.get("MLFLOW_TRACKING_CLIENT_CERT_PATH"),
    )
    workspace = {"X-MLFLOW-WORKSPACE": env["MLFLOW_WORKSPACE"]} if "MLFLOW_WORKSPACE" in env else {}
    return Service(context, context.transport(tls), f"{server}/api/2.0", credential, variable, workspace)


def connect_at(context: Context, server: Url) -> Service:
    """Connect to a server that a location names. Only the tracking server gets our credentials."""
    root = f"{server}/api/2.0"
    tracking = Url.typed(context.env.get(TRACKING, ""))
    if tracking.scheme in ("http", "https") and (
        origin_of(address(context, TRACKING)).shares_credentials_with(origin_of(root))
    ):
        return replace(connect(context), root=root)
    fix = f"set {TRACKING} to {server}; MLflow's credentials are sent to no other server."
    credential = (
        credential_in(server, "the URI", fix)
        or Netrc(context.env).credential_for(origin_of(root).host, fix, or_default=not context.from_registry)
        or Credential.anonymous(fix)
    )
    return Service(context, context.transport(), root, credential, "the server's address")
