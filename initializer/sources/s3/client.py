"""Signed requests to one bucket: its address, its region, and what its errors mean."""

import os
import re
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlsplit

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.log import log
from initializer.net.response import Response, failure
from initializer.sources.base import Context
from initializer.sources.s3.config import S3Config
from initializer.sources.s3.signing import Keys, sign

if TYPE_CHECKING:
    from initializer.sources.s3.sdk import Sdk

_FIRST_REGION = "us-east-1"
_REGION = re.compile(r"[\w.-]{1,64}", re.ASCII)
_HOSTABLE_BUCKET = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_GLOBAL_ENDPOINT = re.compile(r"https?://s3\.amazonaws\.com")
_REGIONAL_ENDPOINT = re.compile(r"https?://s3[.-]([a-z]{2}-[a-z-]+-\d+)\.amazonaws\.com(\.cn)?")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_FIXES = {
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID, and that the endpoint is the store that issued it.",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY, and that no proxy changes the Host header.",
    "RequestTimeTooSkewed": "set this node's clock.",
    "InvalidToken": "check AWS_SESSION_TOKEN.",
    "InvalidTokenId": "check AWS_SESSION_TOKEN.",
    "ExpiredToken": "renew AWS_SESSION_TOKEN, or use a role, whose credentials are refreshed.",
}


class Refusal(NamedTuple):
    """A reply that is no success, already read and closed."""

    response: Response
    code: str
    message: str


class _Address(NamedTuple):
    region: str
    scheme: str
    host: str
    # What comes before a key: "/bucket", or "" if the host names the bucket.
    path: str


class S3Client:
    def __init__(self, context: Context, config: S3Config, bucket: str) -> None:
        self._context = context
        self._config = config
        self._bucket = bucket
        self._transport = context.transport(config.tls)
        self._lock = threading.Lock()
        self._sdk: Sdk | None = None
        self._anonymous = config.anonymous
        self._last_expiry: Keys | None = None
        self._fixed_keys = None
        if config.access_key and config.secret_key:
            self._fixed_keys = Keys(config.access_key, config.secret_key, config.session_token)
        self.endpoint = config.endpoint or self._from_profile("endpoint_url")
        self._regional = _REGIONAL_ENDPOINT.fullmatch(self.endpoint or "")
        region = config.region or self._from_profile("region") or (self._regional and self._regional[1])
        if region and not _REGION.fullmatch(region):
            raise BadConfig(f"{region!r} is not a region", "correct AWS_DEFAULT_REGION or AWS_REGION.")
        self._address = self._locate(region or _FIRST_REGION, moved=False)

    def _load_sdk(self) -> "Sdk":
        with self._lock:
            if self._sdk is None:
                from initializer.sources.s3.sdk import Sdk

                self._sdk = Sdk(self._config, self._context.env, self._context.settings)
            return self._sdk

    def _from_profile(self, name: str) -> str | None:
        env = self._context.env
        location = env.get("AWS_CONFIG_FILE") or os.path.join(env.get("HOME", "/"), ".aws/config")
        return self._load_sdk().profile_setting(name) if os.path.isfile(location) else None

    def _locate(self, region: str, *, moved: bool) -> _Address:
        config, bucket, endpoint = self._config, self._bucket, self.endpoint
        hostable = bool(_HOSTABLE_BUCKET.fullmatch(bucket))
        if endpoint and not _GLOBAL_ENDPOINT.fullmatch(endpoint) and not (moved and self._regional):
            scheme, host, path, *_ = urlsplit(endpoint)
            host = host.removesuffix(":443" if scheme == "https" else ":80")
            if config.virtual_host and not re.fullmatch(r"[\d.:]+|\[.*", host):
                return _Address(region, scheme, f"{bucket}.{host}", path.rstrip("/"))
            return _Address(region, scheme, host, f"{path.rstrip('/')}/{quote(bucket)}")
        scheme = urlsplit(endpoint).scheme if endpoint else "https"
        if config.accelerate and hostable:
            return _Address(region, scheme, f"{bucket}.s3-accelerate.amazonaws.com", "")
        host = self._load_sdk().aws_host(region)
        # AWS's certificate does not cover a bucket with dots in its name.
        return _Address(
            region, scheme, *((f"{bucket}.{host}", "") if hostable else (host, f"/{quote(bucket)}"))
        )

    def _keys(self) -> Keys | None:
        if self._anonymous:
            return None
        keys = self._fixed_keys or self._load_sdk().keys()
        if keys is None:
            self._anonymous = True
            log.info("no AWS credentials were found, so S3 is read anonymously")
        return keys

    def request(
        self, method: str, key: str | None, query: Mapping[str, str], headers: dict[str, str]
    ) -> Response | Refusal:
        """With no key, the request is for the bucket."""
        encoded_query = "&".join(f"{name}={quote(query[name], safe='')}" for name in sorted(query))
        if self._config.requester_pays:
            headers = headers | {"x-amz-request-payer": "requester"}
        for last_try in (False, False, True):
            address, keys = self._address, self._keys()
            path = (address.path or "/") if key is None else f"{address.path}/{quote(key)}"
            sent = headers | {"host": address.host}
            if keys:
                now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
                sent = sign(method, path, encoded_query, sent, keys, address.region, now)
            url = f"{address.scheme}://{address.host}{path}" + (f"?{encoded_query}" if query else "")
            response = self._transport.request(method, url, sent, follow_redirects=False)
            if response.status in (200, 206):
                return response
            text = response.error_text()
            region = response.headers.get("x-amz-bucket-region") or _element(text, "Region")
            misdirected = response.status in (301, 302, 307, 400) and _REGION.fullmatch(region)
            if last_try or not misdirected or region == address.region:
                break
            log.info("the bucket %s is in %s", self._bucket, region)
            self._address = self._locate(region, moved=True)
        code = _element(text, "Code") or response.headers.get("x-minio-error-code", "")
        if code in _EXPIRED and keys and self._sdk and not self._fixed_keys:
            if keys != self._last_expiry:
                self._last_expiry = keys
                self._sdk.forget_keys()
            raise Transient("the AWS credentials have expired", "check the provider that should renew them.")
        return Refusal(response, code, _element(text, "Message"))

    def error(self, refusal: Refusal, subject: str) -> InitializerError:
        response, code, message = refusal
        detail = ": ".join(filter(None, (code, message[:200])))
        if code == "NoSuchBucket":
            return NotFound(
                f"nothing matches {subject}: {self._address.host} has no bucket {self._bucket}",
                "check the bucket's name and AWS_ENDPOINT_URL.",
            )
        if code == "InvalidObjectState":
            return Denied(
                f"{subject} is archived (Glacier)",
                "restore it, or copy it to a storage class that is online.",
            )
        if code == "RequestTimeout":
            return Transient(f"{subject}: {detail}")
        if code in _FIXES:
            return Denied(f"access denied to {subject} ({detail})", _FIXES[code])
        if self._config.anonymous:
            fix = "anonymous access is configured; give credentials in its place, or make the objects public."
        elif self._anonymous:
            fix = "this was anonymous; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or attach a role."
        else:
            fix = (
                "allow s3:GetObject on it, s3:ListBucket for a folder and kms:Decrypt if it is encrypted. "
                "A missing key looks the same without s3:ListBucket, and so does a requester-pays bucket "
                "without S3_REQUESTER_PAYS=true."
            )
        return failure(response, subject, detail=detail, denied_fix=fix)


def _element(text: str, name: str) -> str:
    """By pattern, as an error's body may be cut short, or a proxy's page."""
    match = re.search(f"<{name}>([^<]*)</{name}>", text)
    return match[1] if match else ""
