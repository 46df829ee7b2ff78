"""Sets up the AWS SDK with one run's variables and HTTP client. Every SDK event hook is here."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import parse_qs

import botocore.exceptions
import urllib3
from botocore.awsrequest import AWSResponse
from botocore.handlers import validate_bucket_name
from botocore.parsers import ResponseParserError

from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.log import log, register_secret
from initializer.core.retry import Cancelled
from initializer.core.urls import Url
from initializer.http.proxy import as_botocore_reads
from initializer.http.tls import Tls
from initializer.sources.base import Context
from initializer.sources.s3.config import S3Config, endpoint_named, is_amazon, sdk_variables
from initializer.sources.s3.errors import is_retryable
from initializer.sources.s3.sdk_config import ConfiguredSession

TOKEN_HEADERS = ("x-amz-security-token", "x-amz-s3session-token")

_PROFILE_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
_SET_BY_HTTP_CLIENT = ("content-length", "expect", "user-agent")
_MAX_RESPONSE_BYTES = 2**21


class DryRun(NamedTuple):
    """A GetObject request as the SDK built it, just before signing."""

    url: str
    headers: dict[str, str]
    signature_version: Any
    # botocore's RequestSigner, and the request context from which it takes the region and the service.
    signer: Any
    context: dict[str, Any]


class AwsSession:
    """An SDK session whose methods raise our errors, as does any SDK call inside `translate_errors`."""

    def __init__(self, context: Context, config: S3Config) -> None:
        self._context = replace(context, env=as_botocore_reads(context.env))
        self._config = config
        self._last_service = ""
        self._role = config.variables.get("AWS_ROLE_ARN")
        with self.translate_errors():
            self._botocore = self._botocore_session(config.variables)
            self._botocore.register("before-send", self._send)
            self._profile = self._botocore.get_scoped_config()
        self._role = self._role or self._profile.get("role_arn")
        self._tls = config.tls
        if not self._tls.ca_file and (in_profile := self._profile.get("ca_bundle")):
            self._tls = replace(self._tls, extra_ca_files=(*self._tls.extra_ca_files, in_profile))
        self.http = self._context.http_client(self._tls)

    def _botocore_session(self, variables: Mapping[str, str]) -> ConfiguredSession:
        """Create the session. A missing profile is dropped if the credentials do not depend on it."""
        session = ConfiguredSession(variables)
        profile = session.get_config_variable("profile")
        is_missing = profile not in (None, *session.available_profiles)
        if not (is_missing and (self._config.anonymous or "AWS_ACCESS_KEY_ID" in variables)):
            return session
        log.warning("the AWS profile %s does not exist; going on without it", profile)
        return ConfiguredSession({n: value for n, value in variables.items() if n not in _PROFILE_VARIABLES})

    @cached_property
    def _boto3(self) -> Any:
        import boto3  # With s3transfer it adds a tenth to a small model's time, and most runs need neither.

        return boto3.Session(botocore_session=self._botocore)

    def client(self, service: str, **options: Any) -> Any:
        """Create a boto3 client."""
        with self.translate_errors():
            return self._boto3.client(service, **options)

    def core_client(self, service: str, **options: Any) -> Any:
        """Create a botocore client, which is enough to resolve an endpoint and to sign."""
        with self.translate_errors():
            return self._botocore.create_client(service, **options)

    def dry_run(self, client: Any, bucket: str, key: str) -> DryRun:
        """Return the GetObject request that `client` builds. `_send` answers it without the network.

        A presigned URL would not do: the SDK presigns for the global host, and by default with Signature
        Version 2, where its real requests use the regional host and Version 4.
        """
        built: list[DryRun] = []

        def record(request: Any, signature_version: Any, request_signer: Any, **_: object) -> None:
            headers, context = dict(request.headers.items()), dict(request.context)
            built.append(DryRun(request.url, headers, signature_version, request_signer, context))

        client.meta.events.register_last("before-sign.s3.GetObject", record)
        try:
            with self.translate_errors():
                client.get_object(Bucket=bucket, Key=key)
        finally:
            client.meta.events.unregister("before-sign.s3.GetObject", record)
        return built[0]

    def setting(self, name: str) -> Any:
        """Return a setting by its name in the SDK, from a variable or from the config file."""
        with self.translate_errors():
            return self._botocore.get_config_variable(name)

    def s3_endpoint(self) -> str | None:
        """Return the endpoint from our own settings, or else from the SDK's config file."""
        if self._config.endpoint:
            return self._config.endpoint
        with self.translate_errors():
            found = self._botocore.configured_endpoint("s3", variables={})
        return found and endpoint_named(found, f"endpoint_url in {self.setting('config_file')}")

    @cached_property
    def credentials(self) -> Any:
        """The credentials that the SDK's chain finds, or None. They renew themselves."""
        if self._config.anonymous:
            return None
        with self.translate_errors():
            return self._botocore.get_credentials()

    def describe_credentials(self) -> str:
        """Say who signs the requests and where the credentials came from, for an error message."""
        if (credentials := self.credentials) is None:
            why = "as configured" if self._config.anonymous else "as no AWS credentials were found"
            return f"an anonymous request ({why})"
        profile = f"the AWS profile {self.setting('profile') or 'default'}"
        if credentials.method == "assume-role-with-web-identity":
            return f"the role {self._role} from the pod's web identity token"
        if credentials.method == "assume-role":
            return f"the role {self._profile.get('role_arn')} from {profile}"
        origins = {
            "env": self._config.keys_from,
            "container-role": "the container credentials endpoint (the pod's role)",
            "iam-role": "the instance metadata service (the node's role)",
        }
        with self.translate_errors():
            key = credentials.get_frozen_credentials().access_key
        # A key ID that is longer than any store's may be a secret key in the wrong variable.
        shown = key if len(key) <= 32 else f"{key[:4]}..."
        origin = origins.get(credentials.method) or f"{profile} ({credentials.method})"
        return f"the access key {shown} from {origin}"

    def _send(self, request: Any, event_name: str, **_: object) -> Any:
        """Send the SDK's request with our HTTP client, so that our CA, proxy and timeout settings apply."""
        service, operation = event_name.split(".")[1:]
        if operation == "GetObject":  # Only `dry_run` calls it.
            return _aws_response(request.url, 200, {}, b"")
        self._last_service = service
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() not in _SET_BY_HTTP_CLIENT
        }
        body = request.body.encode() if isinstance(request.body, str) else request.body
        if isinstance(body, io.BytesIO):  # The SDK wraps an object's bytes.
            body = body.getvalue()
        elif body and service != "s3":
            for token in parse_qs(body.decode()).get("WebIdentityToken", ()):
                register_secret(token)
        url, http = Url(request.url), self.http
        if not self._tls.verify and service != "s3" and is_amazon(url):
            # S3_VERIFY_SSL covers only the store. The pod's token must not go to an impostor.
            http = self._context.http_client(replace(self._tls, verify=True))
        response = http.request(request.method, url, headers, body, follow_redirects=False)
        content = response.read(_MAX_RESPONSE_BYTES)
        if response.status >= 300:
            for name in TOKEN_HEADERS:
                register_secret(headers.get(name))  # An error response may quote the token.
        return _aws_response(request.url, response.status, response.headers, content)

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn what the SDK raises about its settings or credentials into one of our errors."""
        try:
            yield
        except (InitializerError, Cancelled):
            raise
        except Exception as error:  # Providers also raise OSError, KeyError, ValueError and RuntimeError.
            raise self._error_for(error) from None

    def _error_for(self, error: Exception) -> InitializerError:
        sdk_errors, variables = botocore.exceptions, self._config.variables
        cause = f"cannot get AWS credentials: {error}"
        fix = f"check the trust policy and the permissions of {self._role or 'this identity'}."
        store = variables.get("AWS_ENDPOINT_URL")
        if store and self._last_service == "sts" and "AWS_ENDPOINT_URL_STS" not in variables:
            fix += f" The token service was taken to be {store}; name another in AWS_ENDPOINT_URL_STS."
        if isinstance(error, ResponseParserError):  # Its text quotes the response, which may hold keys.
            return Denied("cannot get AWS credentials: the token service's response is not XML", fix)
        if isinstance(error, sdk_errors.ClientError):
            if error.operation_name == "CreateSession":
                fix = "check the bucket's name, and allow s3express:CreateSession on it."
            return Transient(cause) if is_retryable(error.response) else Denied(cause, fix)
        if isinstance(error, sdk_errors.CredentialRetrievalError):
            return Denied(cause, "check the provider that it names.")
        if isinstance(error, sdk_errors.PartialCredentialsError):
            return BadConfig(
                f"S3 has half of a key pair: {error.kwargs['cred_var']} is not set", "set both, or neither."
            )
        if isinstance(error, sdk_errors.ConfigParseError):
            return BadConfig(str(error), "write it in INI form, as UTF-8 with no byte order mark.")
        return BadConfig(
            f"the AWS SDK cannot use its settings: {error}",
            "correct the URI, the AWS variables, the profile or the token file.",
        )


def s3_client(create: Callable[..., Any], endpoint: str | None, region: str | None, **options: Any) -> Any:
    """Have `create` make an S3 client that also accepts names which are valid only outside Amazon."""
    # A client rejects a `_` in a host or a region, as Compose's service names have, though its endpoint
    # rules accept one. So it is given a valid spelling, and the real one is put back for the rules.
    valid_region = region and region.replace("_", "-").replace(".", "-")
    client = create(
        "s3", endpoint_url=endpoint and endpoint.replace("_", "-"), region_name=valid_region, **options
    )

    def restore_spelling(builtins: dict[str, Any], **_: object) -> None:
        builtins["SDK::Endpoint"] = endpoint
        if region != valid_region:
            builtins["AWS::Region"] = region

    client.meta.events.register_first("before-endpoint-resolution.s3", restore_spelling)
    # Ceph's `tenant:bucket` is not a valid name on Amazon. The URI's form has been checked already.
    client.meta.events.unregister("before-parameter-build.s3", validate_bucket_name)
    return client


def _aws_response(url: str, status: int, headers: Mapping[str, str], content: bytes) -> Any:
    return AWSResponse(url, status, headers, urllib3.HTTPResponse(io.BytesIO(content), preload_content=False))


def call_aws(context: Context, service: str, region: str, operation: str, **parameters: Any) -> Any:
    """Call another AWS service once with the pod's credentials. Return None if the pod has none."""
    config = S3Config(variables=sdk_variables(context.env), tls=Tls.from_environment(context.env))
    session = AwsSession(context, config)
    if session.credentials is None:
        return None
    client = session.client(service, region_name=region)
    with session.translate_errors():
        return getattr(client, operation)(**parameters)
