"""Finds Google's application default credentials. google-auth loads them and gets their tokens.

Only the search is ours, because `google.auth.default` reads `os.environ`, runs gcloud, and outside Google's
cloud waits nine seconds for the metadata service before a public bucket can be read.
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
from initializer.sources.base import Context
from initializer.sources.credentials import ANONYMOUS, AccessToken, Credential, OAuthCredential
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.sdk_session import ReadResponse, metadata_client, send_token_request, token_session

GIVE_CREDENTIALS = (
    "mount a service account key and name it in GOOGLE_APPLICATION_CREDENTIALS, or use Workload Identity."
)
QUOTA_PROJECT = "GOOGLE_CLOUD_QUOTA_PROJECT"
_STORAGE_SCOPE = "https://www.googleapis.com/auth/devstorage"
_MAX_FILE_BYTES = 2**20
# A longer value is the key itself, in base64.
_MAX_PATH_CHARACTERS = 1000
_DEFAULT_TOKEN_SECONDS = 3600.0


def default_credentials(context: Context, http: HttpClient) -> list[Credential]:
    """Return the pod's credential and anonymous access, in the order in which to try them."""
    credential = pod_credential(context, http)
    if not credential:
        return [ANONYMOUS]
    return [ANONYMOUS, credential] if credential.guessed else [credential, ANONYMOUS]


def pod_credential(context: Context, http: HttpClient, scopes: Sequence[str] = ()) -> OAuthCredential | None:
    """Return the first credential that exists, in the SDK's order. With no `scopes`, it is for storage."""
    env = context.env
    if path := env.get(environment_vars.CREDENTIALS):
        return from_file(path, environment_vars.CREDENTIALS, context, http, scopes)
    home = env.get("HOME") or os.path.expanduser("~")
    gcloud = env.get(environment_vars.CLOUD_SDK_CONFIG_DIR) or os.path.join(home, ".config/gcloud")
    if os.path.isfile(path := os.path.join(gcloud, "application_default_credentials.json")):
        return from_file(path, "gcloud's login", context, http, scopes)
    for variable in (environment_vars.GCE_METADATA_HOST, environment_vars.GCE_METADATA_ROOT):
        if variable in env:
            return _from_metadata(context, checked_endpoint(env[variable], variable, "http"), expected=True)
    # A process that has turned the metadata service off keeps it off when `download` is given `env`.
    if env.get("NO_GCE_CHECK", os.environ.get("NO_GCE_CHECK", "")).lower() == "true":
        return None
    # A sandbox hides that the machine is Google's, so the service is worth asking in either case.
    expected = compute_engine.detect_gce_residency_linux()  # type: ignore[no-untyped-call]
    return _from_metadata(context, Url("http://metadata.google.internal"), expected=expected)


def from_file(
    path: str, setting: str, context: Context, http: HttpClient, scopes: Sequence[str] = ()
) -> OAuthCredential:
    """Return the credential in a JSON file, which `setting` names. The file is read on first use."""
    if "{" in path or len(path) > _MAX_PATH_CHARACTERS:
        register_secret(path)
        path = "<JSON, where the name of a file is expected>"
    source = f"{path}, by {setting}"

    def fetch() -> AccessToken:
        try:
            with open(path, "rb") as file:
                text = file.read(_MAX_FILE_BYTES)
        except OSError as error:
            cause = f"the Google credentials in {source} cannot be read ({error.strerror})"
            raise Denied(cause, GIVE_CREDENTIALS) from None
        return _token_from_json(text, source, context, http, scopes)

    return OAuthCredential("the Google credentials", source, fetch)


def from_json(text: str, source: str, context: Context, http: HttpClient) -> OAuthCredential:
    """Return the credential whose JSON is in the setting `source` itself."""
    fetch = partial(_token_from_json, text, source, context, http, ())
    return OAuthCredential("the Google credentials", source, fetch)


def _token_from_json(
    text: str | bytes, source: str, context: Context, http: HttpClient, scopes: Sequence[str]
) -> AccessToken:
    who = f"the Google credentials in {source}"
    scopes = scopes or [f"{_STORAGE_SCOPE}.{'read_write' if context.writes else 'read_only'}"]
    try:
        info = json.loads(text, object_hook=_register_secrets)
    except (ValueError, RecursionError):
        from initializer.core.mistakes import explained

        raise explained(Denied(f"{who} are not JSON", GIVE_CREDENTIALS), {"the text": text}) from None
    fix = "check that the file is whole, that its key is still enabled, and the node's clock."
    with token_session(partial(send_token_request, http), who, fix) as session:
        request = Request(session)
        # Scopes are added afterwards, because loading with them also looks up a project, which is not needed.
        credentials, _ = google.auth.load_credentials_from_dict(  # type: ignore[no-untyped-call]
            info, quota_project_id=context.env.get(QUOTA_PROJECT), request=request
        )
        credentials = with_scopes_if_required(credentials, list(scopes))  # type: ignore[no-untyped-call]
        credentials.refresh(request)
    return _token_of(credentials)


def _register_secrets(info: dict[str, Any]) -> dict[str, Any]:
    for field in ("private_key", "client_secret", "refresh_token"):
        register_secret(str(info.get(field) or ""), lasting=True)
    return info


def _from_metadata(context: Context, service: Url, *, expected: bool) -> OAuthCredential:
    """Return the credential of the metadata service. Unless it is `expected`, its absence is no outage."""
    http = metadata_client(context)

    def send(method: str, url: Url, headers: dict[str, str], body: bytes | None) -> ReadResponse:
        # The SDK takes no argument for the service's address. It reads it from `os.environ` on import.
        path = urlsplit(url.reveal())._replace(scheme="", netloc="").geturl()
        try:
            return send_token_request(http, method, Url(service.reveal() + path), headers, body)
        except Transient as error:
            if not expected:
                raise Denied("no Google credentials were found", GIVE_CREDENTIALS) from None
            # GKE's service takes a few seconds to learn of a new pod.
            raise Transient(f"Google's metadata service gave no token: {error.cause}") from None

    def fetch() -> AccessToken:
        fix = "bind the pod's service account to a Google identity that may read the model."
        with token_session(send, "the pod's Google identity", fix) as session:
            project = context.env.get(QUOTA_PROJECT)
            credentials = compute_engine.Credentials(quota_project_id=project)  # type: ignore[no-untyped-call]
            credentials.refresh(Request(session))  # type: ignore[no-untyped-call]
        return _token_of(credentials)

    return OAuthCredential("the pod's Google identity", "the metadata service", fetch, guessed=not expected)


def _token_of(credentials: Any) -> AccessToken:
    """Return the token of refreshed SDK credentials, with the other headers that they would send."""
    headers: dict[str, str] = {}
    credentials.apply(headers)
    value = headers.pop("authorization").removeprefix("Bearer ")
    lifetime = _DEFAULT_TOKEN_SECONDS
    if credentials.expiry:
        lifetime = (credentials.expiry.replace(tzinfo=UTC) - datetime.now(UTC)).total_seconds()
    holder = getattr(credentials, "service_account_email", None) or ""
    return AccessToken(value, lifetime, str(holder), {name: str(text) for name, text in headers.items()})
