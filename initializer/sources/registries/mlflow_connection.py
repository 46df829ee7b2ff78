"""Connects to an MLflow server with the variables that MLflow's own client reads."""

from dataclasses import replace

from initializer.core.errors import BadConfig
from initializer.core.urls import Url
from initializer.http.client import origin_of
from initializer.http.tls import Tls
from initializer.sources.base import Context
from initializer.sources.credentials import Credential, Netrc, credential_in
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.registries.service import Service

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
