"""Where a bucket's requests go and how they are signed, as the SDK resolved it once.

A whole call through the SDK costs several times the CPU of the rest of a small file's download.
"""

import functools
import time
from typing import Any
from urllib.parse import quote, urlsplit

import awscrt.auth
import awscrt.http
from botocore import UNSIGNED
from botocore.awsrequest import AWSRequest, AWSResponse
from botocore.exceptions import InvalidRegionError

from initializer.sources.s3.errors import S3ErrorResponse

_ANY_KEY = "key"
_OPERATION = "GetObject"


class _Resolved(Exception):
    """Stops a call at the point where the SDK would sign it."""


def stop_before_signing(request: Any, **event: Any) -> None:
    """The last handler of a client's `before-sign` event for GetObject, which `Route` relies on."""
    if not request.context.get("routed"):
        raise _Resolved(request, event["signature_version"], event["request_signer"])


class Route:
    def __init__(self, client: Any, credentials: Any, bucket: str) -> None:
        try:
            client.get_object(Bucket=bucket, Key=_ANY_KEY)
        except _Resolved as stop:
            request, self._signature_version, self._signer = stop.args
        self._client = client
        self._credentials = credentials
        self._bucket = bucket
        self._context = request.context | {"routed": True}
        signing = self._context.get("signing", {})
        self._service: str = signing.get("signing_name", "s3")
        self.region: str = signing.get("region", client.meta.region_name)
        self._scheme, host, path, *_ = urlsplit(request.url)
        self.host: str = host.removesuffix(":443" if self._scheme == "https" else ":80")
        # What comes before a key: "/bucket", or "" if the host names the bucket.
        self._path: str = path.removesuffix(f"/{_ANY_KEY}")
        # Outposts and Object Lambda have headers of their own.
        self._headers = {
            name.lower(): value
            for name, value in request.headers.items()
            if name.lower().startswith("x-amz-") and name.lower() != "x-amz-checksum-mode"
        }

    def signed(
        self, method: str, key: str | None, query: str, headers: dict[str, str]
    ) -> tuple[str, dict[str, str]]:
        """Return the URL and all headers of a request. With no key, it is for the bucket.

        Range and If-Match stay unsigned, as caches and peer-to-peer proxies replace them.
        """
        name = "" if key is None else quote(key)
        target = (self._path or "/") if key is None else f"{self._path}/{name}"
        target += f"?{query}" if query else ""
        url = f"{self._scheme}://{self.host}{target}"
        covered = self._headers | {"host": self.host}
        covered |= {header: value for header, value in headers.items() if header.startswith("x-amz-")}
        if self._signature_version == "s3v4":
            # This is the signer that botocore would call, without five times its cost in preparation.
            keys = self._credentials.get_frozen_credentials()
            request = awscrt.http.HttpRequest(method, target, awscrt.http.HttpHeaders(list(covered.items())))
            config = _signing_config(*keys[:3], self.region, self._service, int(time.time()))
            awscrt.auth.aws_sign_request(request, config).result()
            covered = dict(request.headers)
        elif self._signature_version is not UNSIGNED:
            auth_path = None if self._path else f"/{self._bucket}/{name}"
            request = AWSRequest(method, url, covered, auth_path=auth_path)
            request.context = dict(self._context)
            self._signer.sign(_OPERATION, request)
            covered = dict(request.headers.items())
        return url, headers | {header.lower(): value for header, value in covered.items()}

    def is_redirect(self, refusal: S3ErrorResponse) -> bool:
        """Show the SDK a refusal. If it is a redirect, the client's next Route has the new region."""
        context = self._context | {
            "s3_redirect": dict(self._context["s3_redirect"]),
            "signing": dict(self._context.get("signing", {})),
        }
        url, reply = f"{self._scheme}://{self.host}", refusal.response
        try:
            answers = self._client.meta.events.emit(
                f"needs-retry.s3.{_OPERATION}",
                request_dict={"url": url, "context": context},
                response=(AWSResponse(url, reply.status, reply.headers, None), refusal.parsed),
                operation=self._client.meta.service_model.operation_model(_OPERATION),
                attempts=1,
                caught_exception=None,
            )
        except InvalidRegionError:
            return False
        return any(answer is not None for _, answer in answers)


@functools.lru_cache(maxsize=4)
def _signing_config(
    access_key: str, secret_key: str, token: str | None, region: str, service: str, second: int
) -> Any:
    """A config carries the time at which it was made, so `second` limits how long it is reused."""
    return awscrt.auth.AwsSigningConfig(
        credentials_provider=awscrt.auth.AwsCredentialsProvider.new_static(access_key, secret_key, token),
        region=region,
        service=service,
        signed_body_value=awscrt.auth.AwsSignedBodyValue.EMPTY_SHA256,
        signed_body_header_type=awscrt.auth.AwsSignedBodyHeaderType.X_AMZ_CONTENT_SHA_256,
        use_double_uri_encode=False,
        should_normalize_uri_path=False,
    )
