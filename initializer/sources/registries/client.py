"""The client for a model registry's REST API, and how to set one up for MLflow."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import urlencode

from initializer.core.documents import to_json
from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound
from initializer.core.log import abbreviate_list
from initializer.core.urls import Url
from initializer.http.client import HttpClient, origin_of
from initializer.http.response import Response
from initializer.http.tls import Tls
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import Credential, Netrc, credential_in
from initializer.sources.endpoints import checked_endpoint

T = TypeVar("T")
TRACKING_URI, REGISTRY_URI = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"

_USER, _PASSWORD, _TOKEN = "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"
_MLFLOW_FIX = f"set {_TOKEN}, or {_USER} and {_PASSWORD}, to a credential that may read it."


class HostRefused(Denied):
    """MLflow does not answer to this host name. By default it takes only localhost and private addresses."""


@dataclass
class RestClient:
    """Calls one server's JSON API with one credential."""

    context: Context
    http: HttpClient
    # Without credentials.
    base_url: str
    credential: Credential
    # The setting to name in an error, if the address does not behave as a registry.
    setting: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def send(
        self, path: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> Response:
        """Send a GET, or a POST if there is a body, and return the response whatever its status."""
        sent = {**self.credential.headers, **self.headers, **(headers or {})}
        return self.http.request("POST" if body else "GET", f"{self.base_url}/{path}", sent, body)

    def call_once(self, kind: type[T], path: str, query: Mapping[str, object], *, post: bool = False) -> T:
        """Call the API in one attempt, and return its JSON response as a `kind`."""
        if post:
            response = self.send(path, {"Content-Type": "application/json"}, to_json(query).encode())
        else:
            response = self.send(f"{path}?{urlencode(query, errors='replace')}".rstrip("?"))
        subject, fix = f"{self.base_url}/{path}", f"check {self.setting}."
        if response.status == 200:
            return rest.parsed(kind, response.json(), f"the response of {subject}", fix)
        if response.status == 404:
            # The explanation hides whatever was in the query.
            asked = "".join(f" for {name} {value}" for name, value in query.items() if name.endswith("_id"))
            raise NotFound(
                f"nothing found at {subject}{asked} ({response.explanation or 'HTTP 404'})",
                f"check the URI and {self.setting}.",
            )
        raise self.error_for(response, subject)

    def error_for(self, response: Response, subject: str) -> InitializerError:
        """Return the error for an error response. Closes the response."""
        if response.status != 403 or not response.explanation.startswith("Invalid Host header"):
            return self.credential.error_for(response, subject)
        origin = origin_of(response.address)
        # As in the Host header, which MLflow compares whole.
        host = str(origin).removesuffix(":443" if origin.scheme == "https" else ":80").partition("://")[2]
        return HostRefused(
            f"MLflow does not answer to the name {host}: HTTP 403 ({response.explanation})",
            f"add {host} to the server's --allowed-hosts (MLFLOW_SERVER_ALLOWED_HOSTS).",
        )

    def call(self, kind: type[T], path: str, query: Mapping[str, object], *, post: bool = False) -> T:
        """Like `call_once`, with retries."""
        return self.context.retry(lambda: self.call_once(kind, path, query, post=post))


def not_found_among(owner: str, kind: str, wanted: str, existing: Iterable[str]) -> NotFound:
    """Return a NotFound that lists the names which do exist, the most similar first."""
    from difflib import SequenceMatcher

    ranked = sorted(
        set(existing), key=lambda name: (-SequenceMatcher(None, wanted, name[:200]).ratio(), name)
    )
    return NotFound(
        f"{owner} has no {kind} {wanted}; it has {abbreviate_list(ranked) or 'none'}",
        f"name one that exists, or create that {kind} in the registry.",
    )


def mlflow_address(context: Context, variable: str) -> Url:
    given = Url.typed(context.env.get(variable, ""))
    if given.scheme not in ("http", "https"):
        raise BadConfig(
            f"{variable} is not " + ("an HTTP address" if given.reveal() else "set"),
            "set it to the MLflow server's HTTP address. Databases and Databricks are not read.",
        )
    return checked_endpoint(given.reveal(), variable)


def connect_to_mlflow(context: Context, variable: str = TRACKING_URI) -> RestClient:
    """Connect to the server that `variable` names, with the variables that MLflow's own client reads."""
    env, server = context.env, mlflow_address(context, variable)
    if _USER in env and _PASSWORD in env:
        credential = Credential.basic(env[_USER], env[_PASSWORD], _USER, _MLFLOW_FIX)
    else:
        credential = credential_in(server, variable, _MLFLOW_FIX) or Credential.bearer(
            env.get(_TOKEN), _TOKEN, _MLFLOW_FIX
        )
    if not credential.headers:
        credential = (
            Netrc(env).credential_for(origin_of(server).host, _MLFLOW_FIX, or_default=True) or credential
        )
    tls = Tls.from_environment(env)
    tls = replace(
        tls,
        verify=not env.flag("MLFLOW_TRACKING_INSECURE_TLS"),
        ca_file=env.get("MLFLOW_TRACKING_SERVER_CERT_PATH") or tls.ca_file,
        client_cert=env.get("MLFLOW_TRACKING_CLIENT_CERT_PATH"),
    )
    workspace = {"X-MLFLOW-WORKSPACE": env["MLFLOW_WORKSPACE"]} if "MLFLOW_WORKSPACE" in env else {}
    return RestClient(context, context.http_client(tls), f"{server}/api/2.0", credential, variable, workspace)


def connect_to_mlflow_at(context: Context, server: Url) -> RestClient:
    """Connect to a server that a location names. Only the tracking server gets our credentials."""
    base_url = f"{server}/api/2.0"
    tracking = Url.typed(context.env.get(TRACKING_URI, ""))
    if tracking.scheme in ("http", "https") and (
        origin_of(mlflow_address(context, TRACKING_URI)).shares_credentials_with(origin_of(base_url))
    ):
        return replace(connect_to_mlflow(context), base_url=base_url)
    fix = f"set {TRACKING_URI} to {server}; MLflow's credentials are sent to no other server."
    credential = (
        credential_in(server, "the URI", fix)
        or Netrc(context.env).credential_for(
            origin_of(base_url).host, fix, or_default=not context.from_registry
        )
        or Credential.anonymous(fix)
    )
    return RestClient(context, context.http_client(), base_url, credential, "the server's address")
