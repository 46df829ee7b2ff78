"""Builds and signs S3 requests for listings and objects without going through an SDK call.

An SDK call costs over a millisecond of CPU, more than the rest of a small file's download. So the SDK
resolves the host, the path and the signing scope once, and each request only fills in its key.
"""

import functools
import time
from typing import Any
from urllib.parse import quote, urlsplit

import awscrt.auth
import awscrt.http
from botocore import UNSIGNED
from botocore.awsrequest import AWSRequest

from initializer.sources.s3.session import AwsSession

_PLACEHOLDER_KEY = "key"


class BucketRoute:
    """Where one bucket's requests go and how they are signed, as the SDK's client resolved it."""

    def __init__(self, session: AwsSession, client: Any, bucket: str) -> None:
        self._template = template = session.dry_run(client, bucket, _PLACEHOLDER_KEY)
        self.client = client
        self._credentials = session.credentials
        self._bucket = bucket
        signing = template.context.get("signing", {})
        self._service: str = signing.get("signing_name", "s3")
        self.region: str = signing.get("region", client.meta.region_name)
        self.scheme, host, path, *_ = urlsplit(template.url)
        self.host = host.removesuffix(":443" if self.scheme == "https" else ":80")
        # What comes before a key: "/bucket", or "" if the host names the bucket.
        self._path = path.removesuffix(f"/{_PLACEHOLDER_KEY}")
        # Outposts and Object Lambda need headers of their own.
        self._headers = {
            name.lower(): value
            for name, value in template.headers.items()
            if name.lower().startswith("x-amz-") and name.lower() != "x-amz-checksum-mode"
        }

    def signed(
        self, method: str, key: str | None, query: str, headers: dict[str, str]
    ) -> tuple[str, dict[str, str]]:
        """Return the URL and all headers of a request. With no key, the request is for the bucket.

        Range and If-Match stay unsigned, because caches and peer-to-peer proxies replace them.
        """
        name = "" if key is None else quote(key)
        target = (self._path or "/") if key is None else f"{self._path}/{name}"
        target += f"?{query}" if query else ""
        url = f"{self.scheme}://{self.host}{target}"
        signed = self._headers | {"host": self.host}
        signed |= {header: value for header, value in headers.items() if header.startswith("x-amz-")}
        if self._template.signature_version == "s3v4":
            # botocore calls this same signer, but spends five times as long on preparing for it.
            keys = self._credentials.get_frozen_credentials()
            request = awscrt.http.HttpRequest(method, target, awscrt.http.HttpHeaders(list(signed.items())))
            config = _signing_config(*keys[:3], self.region, self._service, int(time.time()))
            awscrt.auth.aws_sign_request(request, config).result()
            signed = dict(request.headers)
        elif self._template.signature_version is not UNSIGNED:
            # Signature Version 2, Version 4A for multi-region access points, or a directory bucket's session.
            auth_path = None if self._path else f"/{self._bucket}/{name}"
            request = AWSRequest(method, url, signed, auth_path=auth_path)
            request.context = dict(self._template.context)
            self._template.signer.sign("GetObject", request)
            signed = dict(request.headers.items())
        return url, headers | {header.lower(): value for header, value in signed.items()}


@functools.lru_cache(maxsize=4)
def _signing_config(
    access_key: str, secret_key: str, token: str | None, region: str, service: str, second: int
) -> Any:
    """Return the signer's settings. They hold the time, so `second` keeps a cached copy from being stale."""
    return awscrt.auth.AwsSigningConfig(
        credentials_provider=awscrt.auth.AwsCredentialsProvider.new_static(access_key, secret_key, token),
        region=region,
        service=service,
        signed_body_value=awscrt.auth.AwsSignedBodyValue.EMPTY_SHA256,
        signed_body_header_type=awscrt.auth.AwsSignedBodyHeaderType.X_AMZ_CONTENT_SHA_256,
        use_double_uri_encode=False,
        should_normalize_uri_path=False,
    )
