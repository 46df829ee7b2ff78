"""Google's application default credentials. google-auth loads them and gets their tokens.

Only the search is ours. `google.auth.default` runs gcloud, and off Google's cloud it waits nine seconds
for the metadata service before a public bucket can be read.
"""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import google.auth
from google.auth import compute_engine, environment_vars
from google.auth.credentials import with_scopes_if_required
from google.auth.transport.requests import Request

from initializer.core.errors import Denied, Transient
from initializer.core.log import register_secret
from initializer.core.urls import Url
from initializer.http.client import HttpClient
from initializer.http.response import Response
from initializer.sources.base import Context
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.identity import ANONYMOUS, Bearer, Identity, Token
from initializer.sources.sdk_environment import sdk_environment
from initializer.sources.sdk_session import ask_token_service, metadata_transport, signing_in

GIVE_CREDENTIALS = (
    "mount a service account key and name it in GOOGLE_APPLICATION_CREDENTIALS, or use Workload Identity."
)
_READ_OBJECTS = ("https://www.googleapis.com/auth/devstorage.read_only",)
_MAX_FILE = 2**20
_UNSTATED_LIFETIME = 3600.0


def default_identities(context: Context, transport: HttpClient) -> list[Identity]:
    """The pod's identity, and anonymous access for public buckets."""
    identity = pod_identity(context, transport)
    if not identity:
        return [ANONYMOUS]
    return [ANONYMOUS, identity] if identity.guessed else [identity, ANONYMOUS]


def pod_identity(
    context: Context, transport: HttpClient, scopes: Sequence[str] = _READ_OBJECTS
) -> Bearer | None:
    """Find the first credentials that exist, in the SDK's order."""
    env = context.env
    if path := env.get(environment_vars.CREDENTIALS):
        return from_file(path, environment_vars.CREDENTIALS, context, transport, scopes)
    with sdk_environment(env):
        gcloud = env.get(environment_vars.CLOUD_SDK_CONFIG_DIR) or os.path.expanduser("~/.config/gcloud")
    if os.path.isfile(path := os.path.join(gcloud, "application_default_credentials.json")):
        return from_file(path, "gcloud's login", context, transport, scopes)
    for variable in (environment_vars.GCE_METADATA_HOST, environment_vars.GCE_METADATA_ROOT):
        if variable in env:
            return _from_metadata(context, checked_endpoint(env[variable], variable, "http"), expected=True)
    with sdk_environment(env):
        if os.environ.get("NO_GCE_CHECK", "").lower() == "true":
            return None
    # A sandbox hides the machine's name, so the service is worth asking even then.
    expected = compute_engine.detect_gce_residency_linux()  # type: ignore[no-untyped-call]
    return _from_metadata(context, Url("http://metadata.google.internal"), expected=expected)


def from_file(
    path: str, setting: str, context: Context, transport: HttpClient, scopes: Sequence[str] = _READ_OBJECTS
) -> Bearer:
    if path.startswith("{"):
        register_secret(path)
        path = "<JSON, where the name of a file is expected>"
    source = f"{path}, by {setting}"

    def fetch() -> Token:
        try:
            with open(path, "rb") as file:
                text = file.read(_MAX_FILE)
        except OSError as error:
            cause = f"the Google credentials in {source} cannot be read ({error.strerror})"
            raise Denied(cause, GIVE_CREDENTIALS) from None
        return _json_token(text, source, context, transport, scopes)

    return Bearer("the Google credentials", source, fetch)


def from_json(text: str, source: str, context: Context, transport: HttpClient) -> Bearer:
    fetch = partial(_json_token, text, source, context, transport, _READ_OBJECTS)
    return Bearer("the Google credentials", source, fetch)


def _json_token(
    text: str | bytes, source: str, context: Context, transport: HttpClient, scopes: Sequence[str]
) -> Token:
    who = f"the Google credentials in {source}"
    try:
        info = json.loads(text, object_hook=_hiding_secrets)
    except (ValueError, RecursionError):
        raise Denied(f"{who} are not JSON", GIVE_CREDENTIALS) from None
    fix = "check that the file is whole, that its key is still enabled, and the node's clock."
    with signing_in(context.env, partial(ask_token_service, transport), who, fix) as session:
        request = Request(session)
        # Scopes come afterwards, as loading with them also looks up a project that we do not need.
        credentials, _ = google.auth.load_credentials_from_dict(info, request=request)  # type: ignore[no-untyped-call]
        credentials = with_scopes_if_required(credentials, list(scopes))  # type: ignore[no-untyped-call]
        credentials.refresh(request)
    return _token_of(credentials)


def _hiding_secrets(info: dict[str, Any]) -> dict[str, Any]:
    for field in ("private_key", "client_secret", "refresh_token"):
        register_secret(str(info.get(field) or ""), lasting=True)
    return info


def _from_metadata(context: Context, root: Url, *, expected: bool) -> Bearer:
    transport = metadata_transport(context)

    def send(method: str, url: Url, headers: dict[str, str], body: bytes | None) -> tuple[Response, bytes]:
        # The SDK reads the service's address once, as it is imported, and not for each run.
        target = urlsplit(url.reveal())._replace(scheme="", netloc="").geturl()
        try:
            return ask_token_service(transport, method, Url(root.reveal() + target), headers, body)
        except Transient as error:
            if not expected:
                raise Denied("no Google credentials were found", GIVE_CREDENTIALS) from None
            # GKE's service takes a few seconds to learn of a new pod.
            raise Transient(f"Google's metadata service gave no token: {error.cause}") from None

    def fetch() -> Token:
        fix = "bind the pod's service account to a Google identity that may read the model."
        with signing_in(context.env, send, "the pod's Google identity", fix) as session:
            credentials = compute_engine.Credentials().with_quota_project_from_environment()  # type: ignore[no-untyped-call]
            credentials.refresh(Request(session))
        return _token_of(credentials)

    return Bearer("the pod's Google identity", "the metadata service", fetch, guessed=not expected)


def _token_of(credentials: Any) -> Token:
    headers: dict[str, str] = {}
    credentials.apply(headers)
    value = headers.pop("authorization").removeprefix("Bearer ")
    lifetime = _UNSTATED_LIFETIME
    if credentials.expiry:
        lifetime = (credentials.expiry.replace(tzinfo=UTC) - datetime.now(UTC)).total_seconds()
    holder = getattr(credentials, "service_account_email", None) or ""
    return Token(value, lifetime, str(holder), {name: str(text) for name, text in headers.items()})
