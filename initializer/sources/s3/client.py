"""Signed requests to one bucket, which follow it to its region and outlive their credentials."""

import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from botocore import UNSIGNED
from botocore.config import Config
from botocore.handlers import validate_bucket_name

from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.log import log, register_secret
from initializer.http.response import Response, range_header
from initializer.sources.base import Context
from initializer.sources.s3.config import S3Config
from initializer.sources.s3.errors import Action, ErrorContext, S3ErrorResponse, error_for
from initializer.sources.s3.route import Route, stop_before_signing
from initializer.sources.s3.session import AwsSession

_GLOBAL_ENDPOINT = re.compile(r"https?://s3\.amazonaws\.com")
_REGIONAL_ENDPOINT = re.compile(r"https?://s3[.-]([a-z]{2}-[a-z-]+-\d+)\.amazonaws\.com(\.cn)?")
# A load balancer or an instance has a name under amazonaws.com too, and may lead to any store.
_S3_HOST = re.compile(r"(.+\.)?s3[\w-]*\.(?!(.+\.)?elb\.)(.+\.)?(amazonaws\.com(\.cn)?|api\.aws)")
_SPECIAL_HOST = re.compile(r"\.s3(express-|-outposts|-object-lambda)|--o[lp]-s3\.")
_REDIRECTS = (301, 302, 307, 400)
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_TOKEN_HEADERS = ("x-amz-security-token", "x-amz-s3session-token")
# Enough for the SDK's redirect, ours, and the request that succeeds.
_MAX_SENDS = 3


class S3Client:
    """Thread-safe. It looks for credentials on the first request, which is made under `Context.retry`."""

    def __init__(self, context: Context, config: S3Config, bucket: str) -> None:
        self._context = context
        self._config = config
        self._bucket = bucket
        self._lock = threading.Lock()
        self._session = AwsSession(context, config)
        self._route: Route | None = None
        self._allowed: set[Action] = set()
        self._head_is_refused = False
        self.endpoint = self._session.s3_endpoint()

    def request(
        self, method: str, key: str | None, query: Mapping[str, str], headers: dict[str, str]
    ) -> Response | S3ErrorResponse:
        """With no key, the request is for the bucket."""
        encoded = "&".join(f"{name}={quote(query[name], safe='')}" for name in sorted(query))
        if self._config.requester_pays:
            headers = headers | {"x-amz-request-payer": "requester"}
        action: Action = "s3:GetObjectVersion" if "versionId" in query else "s3:GetObject"
        action = "s3:ListBucket" if key is None else action
        for sends in range(1, _MAX_SENDS + 1):
            route, session = self.route(), self._session
            with session.translated():
                url, sent = route.signed(method, key, encoded, headers)
            response = session.transport.request(method, url, sent, follow_redirects=False)
            if response.status in (200, 206, 404):
                self._allowed.add(action)
            if response.status in (200, 206):
                return response
            for name in _TOKEN_HEADERS:
                register_secret(sent.get(name))  # Errors quote it.
            refusal = S3ErrorResponse.read(response, action)
            # A request that waited too long on its way looks like a wrong clock, so it is signed anew.
            again = refusal.code == "RequestTimeTooSkewed" or self._follow(route, method, refusal)
            if not again or sends == _MAX_SENDS:
                break
        if refusal.code in _EXPIRED and self._renew(route):
            raise Transient("the AWS credentials have expired", "check the provider that should renew them.")
        return refusal

    def head(self, key: str, query: Mapping[str, str], headers: dict[str, str]) -> Response | S3ErrorResponse:
        """An object's headers, in a closed reply.

        A refused HEAD is asked again as a GET. Only a body says what was wrong, and a cache that turns
        HEAD into GET breaks the signature.
        """
        reply = None if self._head_is_refused else self.request("HEAD", key, query, headers)
        if reply is None or reply.status in (301, 302, 307, 400, 403, 405, 501):
            # A ranged reply has no checksum, a part is a range already, and an empty object has no range.
            whole = "partNumber" in query or "x-amz-checksum-mode" in headers
            refused = reply is not None and reply.status in (403, 405, 501)
            reply = self.request("GET", key, query, headers | ({} if whole else range_header(0, 1)))
            if reply.status == 416 and not whole:
                reply = self.request("GET", key, query, headers)
            self._head_is_refused |= refused and isinstance(reply, Response)
        if isinstance(reply, Response):
            reply.close()
        return reply

    def error(self, refusal: S3ErrorResponse, subject: str) -> InitializerError:
        host, identity = self.route().host, self._session.identity()
        known = ErrorContext(self._config, self._bucket, host, self.is_on_amazon, identity, self._allowed)
        return error_for(refusal, subject, known)

    @property
    def is_on_amazon(self) -> bool:
        return bool(_S3_HOST.fullmatch(self.route().host))

    @property
    def is_special_bucket(self) -> bool:
        """Whether it is a directory bucket, an Outpost or an Object Lambda, whose ETags are no MD5s."""
        return self.is_on_amazon and bool(_SPECIAL_HOST.search(self.route().host))

    def reply_shape(self, operation: str) -> Any:
        """For the SDK's parser."""
        return self._sdk.meta.service_model.operation_model(operation).output_shape

    def route(self) -> Route:
        """Where requests go now."""
        if route := self._route:
            return route
        with self._lock:
            if not self._route:
                regional = _REGIONAL_ENDPOINT.fullmatch(self.endpoint or "")
                region = self._session.setting("region") or (regional and regional[1])
                route = self._connect(None if self._needs_another_host() else self.endpoint, region)
                self._check_identity(route)
                self._route = route
            return self._route

    def _check_identity(self, route: Route) -> None:
        """Refuse to go to Amazon for want of a Secret. There, a bucket's name may be anybody's."""
        config, credentials = self._config, self._session.credentials
        if config.anonymous:
            return
        has_own = credentials is not None and credentials.method != "iam-role"
        if config.unused_remotes and not (has_own or self.endpoint):
            raise BadConfig(
                f"no rclone remote is named s3 (the remotes for S3 are {', '.join(config.unused_remotes)}), "
                f"so the bucket {self._bucket} would be looked for on Amazon",
                f"write the URI as {config.unused_remotes[0]}:{self._bucket}/PATH, or name the remote s3.",
            )
        if credentials is not None:
            return
        if _S3_HOST.fullmatch(route.host) and not config.anonymous_by_default:
            del self._session.credentials  # The next attempt looks for them again.
            raise Denied(
                f"no AWS credentials were found for the bucket {self._bucket} on Amazon",
                f"give the pod its Secret: set AWS_ENDPOINT_URL if the store is not Amazon's, and "
                f"{config.how_to_sign_in} For a public bucket on Amazon, {config.how_to_be_anonymous}",
            )
        log.info("no AWS credentials were found, so S3 is read anonymously")

    def _needs_another_host(self) -> bool:
        """Whether another setting overrules one of Amazon's general endpoints."""
        if self._config.accelerate and self._is_general_endpoint:
            return True
        variants = map(self._session.setting, ("use_fips_endpoint", "use_dualstack_endpoint"))
        is_global = _GLOBAL_ENDPOINT.fullmatch(self.endpoint or "")
        return bool(is_global) and (self._config.prefers_region or any(variants))

    @property
    def _is_general_endpoint(self) -> bool:
        return any(
            pattern.fullmatch(self.endpoint or "") for pattern in (_GLOBAL_ENDPOINT, _REGIONAL_ENDPOINT)
        )

    def _connect(self, endpoint: str | None, region: str | None) -> Route:
        config, credentials = self._config, self._session.credentials
        options: dict[str, object] = {}
        # As in KServe: the global endpoint serves another region's bucket only under the bucket's own name.
        if config.virtual_host or (
            _GLOBAL_ENDPOINT.fullmatch(endpoint or "") and region not in (None, "us-east-1")
        ):
            options["addressing_style"] = "virtual"
        if config.accelerate and endpoint:
            log.warning("transfer acceleration does not apply to the endpoint %s", endpoint)
        elif config.accelerate:
            options["use_accelerate_endpoint"] = True
        # The SDK's client refuses a `_` in a host or a region, as Compose's names have, but its rules do not.
        self._sdk = self._session.client(
            "s3",
            endpoint_url=endpoint and endpoint.replace("_", "-"),
            region_name=region and re.sub(r"[_.]", "-", region),
            use_ssl=not (self.endpoint or "").startswith("http:"),
            config=Config(
                s3=options,
                signature_version=config.signature_version if credentials else UNSIGNED,
                ignore_configured_endpoint_urls=True,
            ),
        )

        def as_written(builtins: dict[str, Any], **_: object) -> None:
            builtins["SDK::Endpoint"] = endpoint
            if region and re.search(r"[_.]", region):
                builtins["AWS::Region"] = region

        events = self._sdk.meta.events
        events.register_first("before-endpoint-resolution.s3", as_written)
        events.register_last("before-sign.s3.GetObject", stop_before_signing)
        # Ceph's `tenant:bucket` is no name on Amazon, and the URI's form has been checked.
        events.unregister("before-parameter-build.s3", validate_bucket_name)
        return self._resolve()

    def _resolve(self) -> Route:
        with self._session.translated():
            return Route(self._sdk, self._session.credentials, self._bucket)

    def _follow(self, route: Route, method: str, refusal: S3ErrorResponse) -> bool:
        """Return whether the bucket turns out to be elsewhere."""
        # Given no region, the SDK would ask for the bucket's, which a policy on a prefix forbids.
        is_mute = method == "HEAD" and "x-amz-bucket-region" not in refusal.response.headers
        if refusal.status not in _REDIRECTS or is_mute:
            return False
        with self._lock:
            if self._route is not route:
                return True
            with self._session.translated():
                if not route.is_redirect(refusal):
                    return False
            moved = self._resolve()
            if (moved.host, moved.region) == (route.host, route.region):
                if not self._is_general_endpoint:
                    return False
                # The SDK never leaves an endpoint that it was given, even one that cannot serve the bucket.
                moved = self._connect(None, moved.region)
            log.info("the bucket %s is in %s, at %s", self._bucket, moved.region, moved.host)
            self._route = moved
        return True

    def _renew(self, route: Route) -> bool:
        """Forget credentials that the store calls expired, whatever their provider thinks."""
        with self._lock:
            if self._route is route:
                credentials = self._session.credentials
                if credentials is None or credentials.method == "env":
                    return False
                self._session, self._route = AwsSession(self._context, self._config), None
        return True
