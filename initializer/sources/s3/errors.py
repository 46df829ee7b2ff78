"""What an S3 error reply means, and which causes fit it."""

from collections.abc import Set
from typing import Any, Literal, NamedTuple

from botocore.awsrequest import AWSResponse
from botocore.parsers import RestXMLParser
from botocore.retries.standard import RetryContext, ThrottledRetryableChecker, TransientRetryableChecker

from initializer.core.errors import Denied, InitializerError, NotFound, Transient
from initializer.core.log import redact
from initializer.http.response import Response, failure
from initializer.sources.s3.config import S3Config

Action = Literal["s3:ListBucket", "s3:GetObject", "s3:GetObjectVersion"]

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


class Identity(NamedTuple):
    # Who it is and where it came from.
    name: str
    signed: bool = True


class S3ErrorResponse(NamedTuple):
    """A reply that is no success, already read and closed."""

    response: Response
    action: Action
    # As the SDK parses it.
    parsed: dict[str, Any]

    @classmethod
    def read(cls, response: Response, action: Action) -> "S3ErrorResponse":
        reply = {"status_code": response.status, "headers": response.headers}
        try:
            parsed = RestXMLParser().parse(reply | {"body": response.error_text().encode()}, None)
        except (RecursionError, TypeError, AttributeError):  # XML that is no error document.
            parsed = {}
        fields = parsed.get("Error")
        pairs = fields.items() if isinstance(fields, dict) else ()
        metadata = {"HTTPStatusCode": response.status, "HTTPHeaders": response.headers}
        error = {name: value for name, value in pairs if isinstance(value, str)}
        return cls(response, action, {"Error": error, "ResponseMetadata": metadata})

    @property
    def status(self) -> int:
        return self.response.status

    @property
    def code(self) -> str:
        """Empty if the reply has none, as a reply to HEAD has not. The SDK then gives the status."""
        code: str = self.parsed["Error"].get("Code", "")
        return self.response.headers.get("x-minio-error-code", "") if code in ("", str(self.status)) else code

    @property
    def detail(self) -> str:
        message = (
            self.parsed["Error"].get("Message", "") if self.code == self.parsed["Error"].get("Code") else ""
        )
        return redact(": ".join(filter(None, (self.code, message))))[:400]


def is_retryable(parsed: dict[str, Any]) -> bool:
    """Whether the SDK would try again after this error."""
    status = parsed.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    context = RetryContext(1, parsed_response=parsed, http_response=AWSResponse("", status, {}, None))
    if status == 429 or context.get_error_code() == "IDPCommunicationError":
        return True
    return any(
        rule().is_retryable(context) for rule in (TransientRetryableChecker, ThrottledRetryableChecker)
    )


class ErrorContext(NamedTuple):
    """What is known when a request is refused."""

    config: S3Config
    bucket: str
    host: str
    on_amazon: bool
    identity: Identity
    # The actions that the store has allowed in this run.
    allowed: Set[Action]


def error_for(refusal: S3ErrorResponse, subject: str, known: ErrorContext) -> InitializerError:
    code, detail = refusal.code, refusal.detail
    if code == "NoSuchBucket":
        return NotFound(
            f"nothing matches {subject}: {known.host} has no bucket {known.bucket}",
            "check the bucket's name and the endpoint.",
        )
    if code == "InvalidObjectState":
        return Denied(
            f"{subject} is archived (Glacier)", "restore it, or copy it to a storage class that is online."
        )
    error = failure(refusal.response, subject, detail=detail)
    if is_retryable(refusal.parsed) and not isinstance(error, Transient):
        return Transient(f"{subject}: {detail}")
    if code in _FIXES or isinstance(error, Denied):
        answer = f"HTTP {refusal.status}" + (f" ({detail})" if detail else "")
        return Denied(
            f"access denied to {subject} for {known.identity.name}: {answer} from {known.host}",
            _FIXES.get(code) or _permission_fix(refusal, known),
        )
    return error


def _permission_fix(refusal: S3ErrorResponse, known: ErrorContext) -> str:
    if not known.identity.signed:
        return f"make the objects public, or {known.config.how_to_sign_in}"
    if "kms" in refusal.detail.lower():
        return "allow it kms:Decrypt on the object's key."
    if refusal.action != "s3:ListBucket":
        fix = f"allow it {refusal.action} on the object"
        fix += ", and kms:Decrypt if that is under a KMS key." if known.on_amazon else "."
    else:
        fix = "allow it s3:ListBucket on this prefix."
        if "s3:GetObject" not in known.allowed:
            fix += " If the URI names one object, check its name and allow s3:GetObject."
    if known.on_amazon and not known.allowed and not known.config.requester_pays:
        fix += " A requester-pays bucket also needs S3_REQUESTER_PAYS=true."
    return fix
