"""An upstream for a FaultProxy that plays Amazon's S3 and STS behind a CloudProxy.

It knows their host names, redirects to a bucket's region as the S3 manual describes, and checks each
signature with botocore's own code. Whatever the bucket is called, it holds `objects`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.stand_ins import AnyKeyS3, s3_error
from tests.support.wire import Reply, Request

USER = Credentials("AKIAUSER", "secret-of-the-user")
ROLE = Credentials("ASIAROLE", "secret-of-the-role", "token-of-the-role")
SESSION = Credentials("EXPRESS", "secret-of-the-session", "token-of-the-session")
KEYS = {"AWS_ACCESS_KEY_ID": USER.access_key, "AWS_SECRET_ACCESS_KEY": USER.secret_key}
WEB_TOKEN = "web-identity-canary"

_AUTHORIZATION = re.compile(
    r"\S+ Credential=(\w+)/\d+/(\S+)/(\S+)/aws4_request, SignedHeaders=(\S+), Signature=(\w+)"
)


def credentials_document(keys: Credentials) -> dict[str, str]:
    return {
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "SessionToken": keys.token,
        "Expiration": f"{datetime.now(UTC) + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}",
    }


def _issue(keys: Credentials, *tags: str) -> Reply:
    text = "".join(f"<{name}>{value}</{name}>" for name, value in credentials_document(keys).items())
    for tag in ("Credentials", *tags):
        text = f"<{tag}>{text}</{tag}>"
    return Reply(200, body=text.encode())


def _error(status: int, code: str, headers: Mapping[str, str] | None = None, **fields: str) -> Reply:
    error = s3_error(status, code, headers, **fields)
    return Reply(status, dict(error.headers), error.body)


@dataclass
class Amazon:
    objects: Mapping[str, bytes]
    region: str = "us-east-2"
    accelerated: bool = False
    public: bool = False
    # The access keys that have read an object; "" is nobody.
    readers: set[str] = field(default_factory=set)

    def __call__(self, request: Request) -> Reply:
        host = request.headers["host"]
        if request.method == "POST" and not re.search(r"\bsts\b", host):
            return _error(405, "MethodNotAllowed")
        if request.method == "POST":
            return self._token_service(dict(parse_qsl(request.body.decode())))
        in_path = host.startswith(("s3.", "s3-", "bucket.vpce-"))
        named = re.search(r"\b[a-z]{2}-[a-z]+-\d\b", host)
        here = {"x-amz-bucket-region": self.region}
        if (named[0] if named else "us-east-1" if in_path else self.region) != self.region:
            return _error(301, "PermanentRedirect", here)
        if "s3-accelerate" in host and not self.accelerated:
            return _error(400, "InvalidRequest")
        if refusal := self._check_signature(request):
            return refusal
        if "session" in request.query:
            return _issue(SESSION, "CreateSessionResult")
        target = re.sub(r"^/[^/?]*", "", request.target) if in_path else request.target
        reply = AnyKeyS3(self.objects)(
            replace(request, target=target, headers=request.headers | {"host": "odd."})
        )
        if request.method == "GET" and "etag" in reply.headers:
            signed = re.search(r"Credential=(\w+)", request.headers.get("authorization", ""))
            self.readers.add(signed[1] if signed else "")
        return reply

    def _token_service(self, form: Mapping[str, str]) -> Reply:
        if form.get("WebIdentityToken", WEB_TOKEN) != WEB_TOKEN:
            body = f"<Code>InvalidIdentityToken</Code><Message>{form['WebIdentityToken']}</Message>"
            return Reply(400, body=f"<ErrorResponse><Error>{body}</Error></ErrorResponse>".encode())
        return _issue(ROLE, f"{form['Action']}Result", f"{form['Action']}Response")

    def _check_signature(self, request: Request) -> Reply | None:
        headers = request.headers
        if "authorization" not in headers:
            return None if self.public else _error(403, "AccessDenied")
        if headers["authorization"].startswith("AWS4-ECDSA-P256-SHA256 "):
            return None  # A multi-region access point's, which nothing here can check.
        key, region, service, names, signature = _AUTHORIZATION.fullmatch(headers["authorization"]).groups()
        if not (keys := {known.access_key: known for known in (USER, ROLE, SESSION)}.get(key)):
            return _error(403, "InvalidAccessKeyId")
        if region != self.region:
            here = {"x-amz-bucket-region": self.region}
            return _error(400, "AuthorizationHeaderMalformed", here, Region=self.region)
        if headers.get("x-amz-s3session-token" if keys is SESSION else "x-amz-security-token") != keys.token:
            return _error(400, "InvalidToken")
        if any(name.startswith("x-amz-") and name not in names.split(";") for name in headers):
            return _error(403, "AccessDenied")
        url = f"https://{headers['host']}{request.target}"
        again = AWSRequest(request.method, url, {name: headers[name] for name in names.split(";")})
        again.context["timestamp"] = headers["x-amz-date"]
        signer = S3SigV4Auth(keys, service, region)
        expected = signer.signature(signer.string_to_sign(again, signer.canonical_request(again)), again)
        return None if signature == expected else _error(403, "SignatureDoesNotMatch")
