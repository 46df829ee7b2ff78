"""Google's application default credentials, with every token request sent over our transport."""

import json
import os
import warnings
from datetime import UTC, datetime
from functools import partial
from typing import Any

import google.auth
from google.auth.credentials import with_scopes_if_required
from google.auth.transport.requests import Request

from initializer.core.errors import Denied, Transient
from initializer.core.redaction import hide
from initializer.net.transport import Transport
from initializer.sources.base import Context
from initializer.sources.identity import ANONYMOUS, Bearer, Identity, Token, link_local_transport
from initializer.sources.sdk_session import token_session

GIVE_CREDENTIALS = (
    "mount a service account key and name it in GOOGLE_APPLICATION_CREDENTIALS, or use Workload Identity."
)

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]
_TOKEN_PATH = "/computeMetadata/v1/instance/service-accounts/default/token"
_METADATA_CONNECT_SECONDS = 3.0
_UNSTATED_LIFETIME = 3600.0


def default_identities(context: Context, transport: Transport) -> list[Identity]:
    """In the SDK's order, with anonymous access for public buckets."""
    env = context.env
    gcloud = env.get("CLOUDSDK_CONFIG") or os.path.join(env.get("HOME", "/"), ".config", "gcloud")
    login = os.path.join(gcloud, "application_default_credentials.json")
    if path := env.get("GOOGLE_APPLICATION_CREDENTIALS", login if os.path.exists(login) else ""):
        return [from_file(path, transport), ANONYMOUS]
    host = env.first("GCE_METADATA_HOST", "GCE_METADATA_ROOT")
    if not host and env.get("NO_GCE_CHECK", "").lower() == "true":
        return [ANONYMOUS]
    expected = bool(host) or _is_google_machine()
    direct = link_local_transport(context, _METADATA_CONNECT_SECONDS)
    fetch = partial(_metadata_token, direct, host or "metadata.google.internal", expected=expected)
    workload = Bearer("the pod's Google identity", fetch, guessed=not expected)
    # Sandboxes hide the machine's name, so the service is still asked, but a public bucket need not wait.
    return [workload, ANONYMOUS] if expected else [ANONYMOUS, workload]


def from_file(path: str, transport: Transport) -> Identity:
    try:
        with open(path, errors="replace") as file:
            return from_json(file.read(2**20), path, transport)
    except OSError as error:
        return _Unusable(f"the Google credentials in {path} cannot be read ({error.strerror})")


def from_json(text: str, where: str, transport: Transport) -> Identity:
    try:
        info = json.loads(text)
    except (ValueError, RecursionError):
        info = None
    if not isinstance(info, dict):
        return _Unusable(f"the Google credentials in {where} are not a JSON object")
    for field in ("private_key", "client_secret", "refresh_token"):
        hide(str(info.get(field) or ""))
    name = str(info.get("client_email") or f"the credentials in {where}")
    billed = {"x-goog-user-project": str(project)} if (project := info.get("quota_project_id")) else {}
    return Bearer(name, partial(_sdk_token, info, where, transport), billed)


class _Unusable(Identity):
    """Broken credentials fail only if the bucket needs them."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> str:
        raise Denied(self._cause, GIVE_CREDENTIALS)


def _is_google_machine() -> bool:
    try:
        with open("/sys/class/dmi/id/product_name", "rb") as file:
            return file.read(6) == b"Google"
    except OSError:
        return False


def _metadata_token(transport: Transport, host: str, *, expected: bool) -> Token:
    # The SDK's module for this fixes the host as it loads, and sleeps through retries of its own.
    try:
        response = transport.request("GET", f"http://{host}{_TOKEN_PATH}", {"metadata-flavor": "Google"})
    except Transient:
        if expected:
            raise  # GKE's service takes a few seconds to learn of a new pod.
        raise Denied(
            "the bucket is not public, and no Google credentials were found", GIVE_CREDENTIALS
        ) from None
    if response.status != 200:
        cause = (
            f"Google's metadata service gave no token: HTTP {response.status} {response.error_text()[:200]}"
        )
        if response.status == 429 or response.status >= 500:
            raise Transient(cause)
        raise Denied(cause, "bind the pod's service account to a Google identity that may read the bucket.")
    answer = response.json()
    try:
        return Token(str(answer["access_token"]), float(answer["expires_in"]))
    except (KeyError, TypeError, ValueError):
        raise Denied(f"{host} is not Google's metadata service", GIVE_CREDENTIALS) from None


def _sdk_token(info: dict[str, Any], where: str, transport: Transport) -> Token:
    session = token_session(transport)
    request = Request(session)
    try:
        with warnings.catch_warnings(action="ignore"):
            # Scopes come afterwards, as loading with them also looks up a project that we do not need.
            credentials, _ = google.auth.load_credentials_from_dict(info, request=request)  # type: ignore[no-untyped-call]
            credentials = with_scopes_if_required(credentials, _SCOPES)  # type: ignore[no-untyped-call]
            credentials.refresh(request)
    except Exception as error:  # A malformed file fails in the SDK with almost any class.
        reason = str(error.args[0] if error.args else type(error).__name__)[:300]
        raise session.failure or Denied(
            f"the Google credentials in {where} gave no token ({reason})",
            "check that the file is whole, that its key is still enabled, and the node's clock.",
        ) from None
    if not credentials.expiry:
        return Token(credentials.token, _UNSTATED_LIFETIME)
    lifetime = credentials.expiry.replace(tzinfo=UTC) - datetime.now(UTC)
    return Token(credentials.token, lifetime.total_seconds())
