"""Sends requests to one bucket, follows the bucket to its region, and renews expired credentials."""

import re
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.parsers import ResponseParserError

from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.log import log, register_secret
from initializer.core.retry import Cancelled
from initializer.core.urls import Url
from initializer.http.response import Head, Response, range_header
from initializer.sources.base import Context
from initializer.sources.s3.config import S3Config
from initializer.sources.s3.errors import Action, ErrorContext, S3ErrorResponse, error_for
from initializer.sources.s3.route import BucketRoute
from initializer.sources.s3.session import TOKEN_HEADERS, AwsSession, s3_client

_GLOBAL_ENDPOINT = re.compile(r"https?://s3\.amazonaws\.com")
_REGIONAL_ENDPOINT = re.compile(r"https?://s3[.-]([a-z]{2}-[a-z-]+-\d+)\.amazonaws\.com(\.cn)?")
# A load balancer or an instance has a name under amazonaws.com too, and may lead to any store.
_S3_HOST = re.compile(r"(.+\.)?s3[\w-]*\.(?!(.+\.)?elb\.)(.+\.)?(amazonaws\.com(\.cn)?|api\.aws)")
_SPECIAL_HOST = re.compile(r"\.s3(express-|-outposts|-object-lambda)|--o[lp]-s3\.")
_REGION = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,62}")
_REDIRECT_STATUSES = (301, 302, 307)
_WRONG_REGION_CODES = ("PermanentRedirect", "IllegalLocationConstraintException")
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")
# Enough for a change of region, a change of host, and the request that succeeds.
_MAX_SENDS = 3


class S3Client:
    """A thread-safe client for one bucket.

    `request` and `head` serve the requests that are made for every file, and `call` has boto3 make the
    rest. Credentials are looked for on the first request, so that the run's retries cover the search.
    """

    def __init__(self, context: Context, config: S3Config, bucket: str) -> None:
        self._context = context
        self._config = config
        self._bucket = bucket
        self._lock = threading.Lock()
        self._session = AwsSession(context, config)
        self._route: BucketRoute | None = None
        self._boto3_client: Any = None
        # The clients that write, by whether they sign a request's body.
        self._writers: dict[bool, Any] = {}
        self._allowed_actions: set[Action] = set()
        self._head_is_refused = False
        self.endpoint = self._session.s3_endpoint()

    def request(
        self, method: str, key: str | None, query: Mapping[str, str], headers: dict[str, str]
    ) -> Response | S3ErrorResponse:
        """Send a request for an object, or with no key for the bucket. The caller closes the response."""
        action: Action = "s3:GetObjectVersion" if "versionId" in query else "s3:GetObject"
        action = "s3:ListBucket" if key is None else action
        for sends in range(1, _MAX_SENDS + 1):
            route = self.route()
            response = self._send(route, method, key, query, headers)
            if response.status in (200, 206, 404):
                self._allowed_actions.add(action)
            if response.status in (200, 206):
                return response
            error = S3ErrorResponse.read(response, action)
            # A request that was delayed on its way looks like a wrong clock, so it is signed again.
            again = error.code == "RequestTimeTooSkewed" or self._follow_redirect(route, method, error)
            if not again or sends == _MAX_SENDS:
                break
        if error.code in _EXPIRED_CODES and self._renew_credentials(route):
            raise Transient("the AWS credentials have expired", "check the provider that should renew them.")
        return error

    def _send(
        self,
        route: BucketRoute,
        method: str,
        key: str | None,
        query: Mapping[str, str],
        headers: dict[str, str],
    ) -> Response:
        encoded = "&".join(f"{name}={quote(query[name], safe='')}" for name in sorted(query))
        if self._config.requester_pays:
            headers = headers | {"x-amz-request-payer": "requester"}
        with self._session.translate_errors():
            url, sent = route.signed(method, key, encoded, headers)
        response = self._session.http.request(method, url, sent, follow_redirects=False)
        if response.status not in (200, 206):
            for name in TOKEN_HEADERS:
                register_secret(sent.get(name))  # An error response may quote the token.
        return response

    def head(self, key: str, query: Mapping[str, str], headers: dict[str, str]) -> Response | S3ErrorResponse:
        """Return an object's headers, in a closed response.

        A HEAD that fails is repeated as a GET, because only a body says what was wrong, and because a
        cache that turns HEAD into GET breaks the signature.
        """
        response = None if self._head_is_refused else self.request("HEAD", key, query, headers)
        if response is None or response.status in (*_REDIRECT_STATUSES, 400, 403, 405, 501):
            # A ranged response has no checksum, a part is a range already, and an empty object has no range.
            whole = "partNumber" in query or "x-amz-checksum-mode" in headers
            refused = response is not None and response.status in (403, 405, 501)
            response = self.request("GET", key, query, headers | ({} if whole else range_header(0, 1)))
            if response.status == 416 and not whole:
                response = self.request("GET", key, query, headers)
            self._head_is_refused |= refused and isinstance(response, Response)
        if isinstance(response, Response):
            response.close()
        return response

    def call(self, operation: str, **parameters: Any) -> tuple[int, dict[str, Any]]:
        """Have boto3 make an optional call on the bucket, and return the HTTP status and the result.

        The result is empty after an error, or if the store does not know the call and sends something else.
        """
        self.route()
        with self._lock:
            client = self._boto3_client = self._boto3_client or self._new_client(self._session.client)
        return self._call(client, operation, parameters)

    def call_botocore(self, operation: str, **parameters: Any) -> tuple[int, dict[str, Any]]:
        """Like `call`, with the route's client. It is for common calls, as boto3 is slow to import."""
        return self._call(self.route().client, operation, parameters)

    def _call(self, client: Any, operation: str, parameters: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        if self._config.requester_pays:
            parameters["RequestPayer"] = "requester"
        try:
            return 200, getattr(client, operation)(Bucket=self._bucket, **parameters)
        except ClientError as error:
            return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), {}
        except (InitializerError, Cancelled):
            raise
        except Exception as error:  # The SDK's parser fails on a foreign document with almost any class.
            log.debug("the response to %s cannot be read (%s)", operation, type(error).__name__)
            return 0, {}

    def write(
        self, operation: str, parameters: dict[str, Any], *, signs_body: bool
    ) -> dict[str, Any] | S3ErrorResponse:
        """Have botocore make one attempt at a call that writes to the bucket, and return its result."""
        route = self.route()
        with self._lock:
            if not (client := self._writers.get(signs_body)):
                options = {**(self._sdk_config.s3 or {}), "payload_signing_enabled": signs_body}
                config = self._sdk_config.merge(Config(s3=options))
                client = self._writers[signs_body] = self._new_client(
                    self._session.core_client, config=config
                )
        parameters = parameters | {"Bucket": self._bucket}
        if self._config.requester_pays:
            parameters["RequestPayer"] = "requester"
        with self._session.translate_errors():
            try:
                result: dict[str, Any] = getattr(client, operation)(**parameters)
                return result
            except ResponseParserError:
                raise Transient(
                    f"the response to {operation} cannot be read", "check the endpoint."
                ) from None
            except ClientError as failure:
                if failure.operation_name != client.meta.method_to_api_mapping[operation]:
                    raise  # It is a token service's.
                error = _error_response(failure.response, route)
        if self._follow_redirect(route, "PUT", error):
            raise Transient(f"the bucket {self._bucket} is in another region")
        if error.code in _EXPIRED_CODES and self._renew_credentials(route):
            raise Transient("the AWS credentials have expired", "check the provider that should renew them.")
        return error

    def error(self, response: S3ErrorResponse, subject: str) -> InitializerError:
        """Return the error to raise for an error response about `subject`."""
        context = ErrorContext(
            config=self._config,
            bucket=self._bucket,
            host=self.route().host,
            on_amazon=self.is_on_amazon,
            caller=self._session.describe_credentials(),
            is_anonymous=self._session.credentials is None,
            allowed_actions=self._allowed_actions,
            credentials=self._session.credentials,
        )
        return error_for(response, subject, context)

    @property
    def is_on_amazon(self) -> bool:
        return bool(_S3_HOST.fullmatch(self.route().host))

    @property
    def is_special_bucket(self) -> bool:
        """Whether it is a directory bucket, an Outpost or an Object Lambda, whose ETags are not MD5s."""
        return self.is_on_amazon and bool(_SPECIAL_HOST.search(self.route().host))

    def route(self) -> BucketRoute:
        """Return where requests go now. The first call finds the credentials and resolves the endpoint."""
        if route := self._route:
            return route
        with self._lock:
            if not self._route:
                self._check_not_meant_for_rclone()
                regional = _REGIONAL_ENDPOINT.fullmatch(self.endpoint or "")
                region = self._session.setting("region") or (regional and regional[1])
                route = self._resolve(None if self._endpoint_is_overruled() else self.endpoint, region)
                if self._session.credentials is None and not self._config.anonymous:
                    self._check_anonymous_fallback(route)
                self._route = route
            return self._route

    def _check_not_meant_for_rclone(self) -> None:
        """Fail if the pod's only S3 settings are rclone remotes with other names than the URI's."""
        config, credentials = self._config, self._session.credentials
        has_own_credentials = credentials is not None and credentials.method != "iam-role"
        if config.unused_remotes and not (config.anonymous or has_own_credentials or self.endpoint):
            raise BadConfig(
                f"no rclone remote is named s3 (the remotes for S3 are {', '.join(config.unused_remotes)}), "
                f"so the bucket {self._bucket} would be looked for on Amazon",
                f"write the URI as {config.unused_remotes[0]}:{self._bucket}/PATH, or name the remote s3.",
            )

    def _check_anonymous_fallback(self, route: BucketRoute) -> None:
        """Fail if a pod without its Secret would read from Amazon, where the bucket may be a stranger's."""
        config = self._config
        if _S3_HOST.fullmatch(route.host) and not config.anonymous_by_default:
            del self._session.credentials  # The next attempt looks for them again.
            raise Denied(
                f"no AWS credentials were found for the bucket {self._bucket} on Amazon",
                f"give the pod its Secret: set AWS_ENDPOINT_URL if the store is not Amazon's, and "
                f"{config.how_to_sign_in} For a public bucket on Amazon, {config.how_to_be_anonymous}",
            )
        log.info("no AWS credentials were found, so S3 is read anonymously")

    def _endpoint_is_overruled(self) -> bool:
        """Whether the endpoint merely names Amazon, and another setting asks for a particular host there."""
        if self._config.accelerate and _is_amazons_general_endpoint(self.endpoint):
            return True
        variants = map(self._session.setting, ("use_fips_endpoint", "use_dualstack_endpoint"))
        is_global = _GLOBAL_ENDPOINT.fullmatch(self.endpoint or "")
        return bool(is_global) and (self._config.prefers_region or any(variants))

    def _resolve(self, endpoint: str | None, region: str | None) -> BucketRoute:
        """Return the route that the SDK chooses for this endpoint and region, and use both from now on."""
        config, options = self._config, dict[str, object]()
        # As in KServe: the global endpoint serves another region's bucket only under the bucket's own name.
        if config.virtual_host or (
            _GLOBAL_ENDPOINT.fullmatch(endpoint or "") and region not in (None, "us-east-1")
        ):
            options["addressing_style"] = "virtual"
        if config.accelerate and endpoint:
            log.warning("transfer acceleration does not apply to the endpoint %s", endpoint)
        elif config.accelerate:
            options["use_accelerate_endpoint"] = True
        signature_version = config.signature_version if self._session.credentials else UNSIGNED
        self._sdk_config = Config(s3=options, signature_version=signature_version)
        self._new_client = partial(
            s3_client,
            endpoint=endpoint,
            region=region,
            use_ssl=not (self.endpoint or "").startswith("http:"),
            config=self._sdk_config,
        )
        self._client_endpoint, self._boto3_client, self._writers = endpoint, None, {}
        return BucketRoute(self._session, self._new_client(self._session.core_client), self._bucket)

    def _follow_redirect(self, route: BucketRoute, method: str, error: S3ErrorResponse) -> bool:
        """Move to the region that an error response points to. Return whether to send the request again."""
        if not (region := self._region_named_by(route, method, error)):
            return False
        with self._lock:
            if self._route is not route:
                return True  # Another thread has followed it.
            # A client never leaves the endpoint that it was given, even one that cannot serve the bucket.
            needs_other_host = error.status in _REDIRECT_STATUSES or region == route.region
            if needs_other_host and _is_amazons_general_endpoint(self._client_endpoint):
                self._route = self._resolve(None, region)
            elif region != route.region:
                self._route = self._resolve(self._client_endpoint, region)
            else:
                return False
            log.info("the bucket %s is in %s, at %s", self._bucket, self._route.region, self._route.host)
        return True

    def _region_named_by(self, route: BucketRoute, method: str, error: S3ErrorResponse) -> str | None:
        """Return the bucket's region if the error is one that boto3 would take for a redirect."""
        is_redirect = (
            error.status in _REDIRECT_STATUSES
            or error.code in _WRONG_REGION_CODES
            or (error.code == "AuthorizationHeaderMalformed" and "Region" in error.fields)
        )
        if not is_redirect or self._bucket.startswith("arn:"):  # An ARN holds its own region.
            return None
        region = error.response.headers.get("x-amz-bucket-region") or error.fields.get("Region")
        # A policy on a prefix forbids HeadBucket, so after a HEAD the GET that repeats it is awaited first.
        if not region and method != "HEAD":
            with self._send(route, "HEAD", None, {}, {}) as response:
                region = response.headers.get("x-amz-bucket-region")
        return region if _REGION.fullmatch(region or "") else None

    def _renew_credentials(self, route: BucketRoute) -> bool:
        """Drop credentials that the store calls expired. Return whether their provider can give new ones."""
        with self._lock:
            if self._route is route:
                credentials = self._session.credentials
                if credentials is None or credentials.method == "env":
                    return False
                self._session, self._route = AwsSession(self._context, self._config), None
        return True


def _error_response(parsed: dict[str, Any], route: BucketRoute) -> S3ErrorResponse:
    """Return our form of the error that botocore has read for a write."""
    metadata = parsed.get("ResponseMetadata", {})
    head = Head(metadata.get("HTTPStatusCode", 0), list(metadata.get("HTTPHeaders", {}).items()))
    fields = {name: text for name, text in parsed.get("Error", {}).items() if isinstance(text, str)}
    response = Response(Url(f"{route.scheme}://{route.host}"), head, None, lambda _: None)
    return S3ErrorResponse(response, "s3:PutObject", fields)


def _is_amazons_general_endpoint(endpoint: str | None) -> bool:
    return any(pattern.fullmatch(endpoint or "") for pattern in (_GLOBAL_ENDPOINT, _REGIONAL_ENDPOINT))
