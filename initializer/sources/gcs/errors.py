"""Explains Cloud Storage's error replies, with only the causes that fit."""

from google.api_core import exceptions
from typing_extensions import TypedDict

from initializer.core.errors import Denied, Transient
from initializer.http.response import Response, failure
from initializer.sources import rest
from initializer.sources.identity import ANONYMOUS, Attempt

# Downloads explain a failure in plain text, with no code, so these are matched against the message.
_FOR_ANY_IDENTITY = {
    "requester pays": (
        "is in a requester-pays bucket",
        "name the project to bill in GOOGLE_CLOUD_QUOTA_PROJECT (for rclone, user_project).",
    ),
    "customer-supplied encryption key": (
        "is encrypted with a customer-supplied key",
        "store it under a Google-managed or Cloud KMS key.",
    ),
}
_WIDEN_SCOPES = "give the node the storage-ro access scope, or use Workload Identity."
_FIXES = {
    "serviceusage.services.use": "grant it roles/serviceusage.serviceUsageConsumer on the billed project.",
    "vpcservicecontrols": "admit it to the VPC Service Controls perimeter.",
    "billing account": "enable billing for the project.",
    "scope(s) are not authorized": _WIDEN_SCOPES,
    "insufficient authentication scopes": _WIDEN_SCOPES,
    "cloud kms": "enable the Cloud KMS key, and let Cloud Storage's service agent decrypt with it.",
}


class _Error(TypedDict):
    message: str


class _ErrorBody(TypedDict):
    error: _Error


def judge(subject: str, permission: str, how_to_sign_in: str, attempt: Attempt) -> Denied | None:
    """An `identity.Judge` for a request that needs `permission`."""
    response, identity = attempt.response, attempt.identity
    message = _message(response)
    said = message.lower()
    error = exceptions.from_http_status(response.status, message)  # type: ignore[no-untyped-call]
    if isinstance(error, exceptions.NotFound):
        return None
    for phrase, (state, fix) in _FOR_ANY_IDENTITY.items():
        if isinstance(error, exceptions.BadRequest) and phrase in said:
            raise Denied(f"{subject} {state}", fix)
    if not isinstance(error, exceptions.Unauthorized | exceptions.Forbidden):
        raise failure(response, subject, detail=message)
    status = f"HTTP {response.status}" + (f" ({message})" if message else "")
    if "rate limit exceeded" in said:
        raise Transient(f"{subject}: {status}")
    if identity is ANONYMOUS:
        fix = how_to_sign_in
    elif isinstance(error, exceptions.Unauthorized):
        fix = "give current credentials; Google does not accept this token."
    else:
        grant = f"grant it {permission} on the bucket, which roles/storage.objectViewer includes."
        fix = next((fix for phrase, fix in _FIXES.items() if phrase in said), grant)
    return Denied(f"access to {subject} is denied to {identity}: {status}", fix)


def _message(response: Response) -> str:
    text = response.error_text().strip()
    if body := rest.optional(_ErrorBody, text):
        return rest.excerpt(body["error"]["message"])
    return "" if text.startswith(("<", "{")) else rest.excerpt(text)
