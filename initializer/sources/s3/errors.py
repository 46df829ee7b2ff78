"""Turns an S3 error response into one of our errors, with only the fixes that can apply."""

import contextlib
import re
from collections.abc import Set
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from botocore.awsrequest import AWSResponse
from botocore.parsers import RestXMLParser
from botocore.retries.standard import RetryContext, ThrottledRetryableChecker, TransientRetryableChecker

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.log import redact
from initializer.http.client import REDIRECTS, origin_of, redirect_target
from initializer.http.response import Response
from initializer.http.status import error_for_response
from initializer.sources.s3.config import S3Config

Action = Literal["s3:ListBucket", "s3:GetObject", "s3:GetObjectVersion", "s3:PutObject"]

_CONSOLE_FIX = "set AWS_ENDPOINT_URL to the API's port (MinIO's is 9000), and not to a console's."

# MinIO's console says so with a 400 or a 403, in words that vary by release.
_WRONG_PORT = re.compile(r"\b(API|Console) port\b")
_TOKEN_FIX = "check AWS_SESSION_TOKEN, which must belong to these keys."
_FIXES = {
    "InvalidAccessKeyId": "check the key, and that the endpoint is the store that issued it.",
    "SignatureDoesNotMatch": "check its secret key, and that no proxy changes the Host header.",
    "RequestTimeTooSkewed": "set the clock of this node, or of the store.",
    "InvalidToken": _TOKEN_FIX,
    "InvalidTokenId": _TOKEN_FIX,
    "ExpiredToken": "renew AWS_SESSION_TOKEN, or use a role, whose credentials are refreshed.",
    "AuthorizationHeaderMalformed": "set the region that the store expects, in AWS_DEFAULT_REGION.",
}


class S3ErrorResponse(NamedTuple):
    """An error response, already read and closed."""

    response: Response
    # The permission that the request needed.
    action: Action
    # The text fields of the error document, such as Code and Message.
    fields: dict[str, str]

    @classmethod
    def read(cls, response: Response, action: Action) -> "S3ErrorResponse":
        head = {"status_code": response.status, "headers": response.headers}
        try:
            parsed = RestXMLParser().parse(head | {"body": response.error_text().encode()}, None)
        except (RecursionError, TypeError, AttributeError):  # The XML is not an error document.
            parsed = {}
        fields = parsed.get("Error")
        pairs = fields.items() if isinstance(fields, dict) else ()
        return cls(response, action, {name: value for name, value in pairs if isinstance(value, str)})

    @property
    def status(self) -> int:
        return self.response.status

    @property
    def code(self) -> str:
        """S3's error code, or "" if there is none, as in a response to HEAD."""
        code = self.fields.get("Code", "")  # With no body, the SDK's parser puts the status here.
        return self.response.headers.get("x-minio-error-code", "") if code in ("", str(self.status)) else code

    @property
    def detail(self) -> str:
        """The code and the store's message, safe to show."""
        message = self.fields.get("Message", "") if self.code == self.fields.get("Code") else ""
        # With no code, the response is a gateway's.
        return redact(": ".join(filter(None, (self.code, message))))[:400] or self.response.explanation


def is_retryable(parsed: dict[str, Any]) -> bool:
    """Whether the SDK would retry after this error, which has the form of `ClientError.response`."""
    status = parsed.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    context = RetryContext(1, parsed_response=parsed, http_response=AWSResponse("", status, {}, None))
    if status == 429 or context.get_error_code() == "IDPCommunicationError":
        return True
    return any(
        rule().is_retryable(context) for rule in (TransientRetryableChecker, ThrottledRetryableChecker)
    )


class ErrorContext(NamedTuple):
    """What is known about a failed request, from which the message and the fix are chosen."""

    config: S3Config
    bucket: str
    host: str
    on_amazon: bool
    # Who signed the request, and where the credentials came from.
    caller: str
    is_anonymous: bool
    # The actions that the store has allowed in this run.
    allowed_actions: Set[Action]
    # The SDK's, to be examined for mistakes if they are refused.
    credentials: Any = None


def error_for(failed: S3ErrorResponse, subject: str, context: ErrorContext) -> InitializerError:
    """Return the error for a failed request about `subject`."""
    code, detail = failed.code, failed.detail
    if code == "NoSuchBucket":
        return NotFound(
            f"nothing matches {subject}: {context.host} has no bucket {context.bucket}",
            "check the bucket's name and the endpoint.",
        )
    if code == "InvalidObjectState":
        return Denied(
            f"{subject} is archived (Glacier)", "restore it, or copy it to a storage class that is online."
        )
    if _WRONG_PORT.search(detail):
        return BadConfig(
            f"{context.host} is a console, and not S3's API: HTTP {failed.status} ({detail})", _CONSOLE_FIX
        )
    if failed.status in REDIRECTS:
        return _redirect_error(failed, subject)
    error = error_for_response(failed.response, subject, detail=detail)
    parsed = {"Error": failed.fields, "ResponseMetadata": {"HTTPStatusCode": failed.status}}
    if is_retryable(parsed) and not isinstance(error, Transient):
        return Transient(f"{subject}: {detail}")
    if code in _FIXES or isinstance(error, Denied):
        status = f"HTTP {failed.status}" + (f" ({detail})" if detail else "")
        error = Denied(
            f"access denied to {subject} for {context.caller}: {status} from {context.host}",
            _FIXES.get(code) or _permission_fix(failed, context),
        )
    is_about_keys = code in _FIXES or (failed.status in (400, 401, 403) and code != "AccessDenied")
    return _with_mistakes(error, context) if is_about_keys and not context.allowed_actions else error


def _with_mistakes(error: InitializerError, context: ErrorContext) -> InitializerError:
    from initializer.core.mistakes import explained

    if context.credentials is None:
        return error
    keys = context.credentials.get_frozen_credentials()
    given = {"the access key": keys.access_key, "its secret key": keys.secret_key, "its token": keys.token}
    return explained(error, given)


def _redirect_error(failed: S3ErrorResponse, subject: str) -> BadConfig:
    """Explain a redirect to no other region. It is not followed, as a signature covers the host and path."""
    response = failed.response
    outcome = f"HTTP {failed.status}" + (f" ({failed.detail})" if failed.detail else "")
    cause = f"{origin_of(response.address)} redirects the request for {subject}"
    with contextlib.suppress(BadConfig):
        if "location" in response.headers:
            asked, target = response.address, redirect_target(response)
            path = urlsplit(str(asked)).path
            endpoint = str(target).removesuffix(path)
            fix = (
                "set AWS_ENDPOINT_URL to the store's own address, and not to a console's or a sign-in page's."
            )
            if endpoint != str(target) and target != asked:
                fix = f"set AWS_ENDPOINT_URL to {endpoint}, if that is your store."
            return BadConfig(f"{cause} to {target}: {outcome}", fix)
    return BadConfig(
        f"{cause}: {outcome}",
        "set AWS_ENDPOINT_URL and AWS_DEFAULT_REGION to those of the bucket's own region.",
    )


def _permission_fix(failed: S3ErrorResponse, context: ErrorContext) -> str:
    """Name the permissions that may be missing, less those that the store has already granted."""
    if context.is_anonymous:
        return f"make the objects public, or {context.config.how_to_sign_in}"
    if "kms" in failed.detail.lower():
        return "allow it kms:Decrypt on the object's key."
    if failed.action != "s3:ListBucket":
        fix = f"allow it {failed.action} on the object"
        fix += ", and kms:Decrypt if that is under a KMS key." if context.on_amazon else "."
    else:
        fix = "allow it s3:ListBucket on this prefix."
        if "s3:GetObject" not in context.allowed_actions:
            fix += " If the URI names one object, check its name and allow s3:GetObject."
    if context.on_amazon and not context.allowed_actions and not context.config.requester_pays:
        fix += " A requester-pays bucket also needs S3_REQUESTER_PAYS=true."
    return fix
