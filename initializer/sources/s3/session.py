"""A botocore session that reads the run's variables and sends its requests over the run's transport."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs

import botocore.exceptions
import botocore.session
import urllib3
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.parsers import ResponseParserError

from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.log import log, register_secret
from initializer.core.retry import Cancelled
from initializer.core.urls import Url
from initializer.http.proxy import as_botocore_reads
from initializer.http.tls import Tls
from initializer.sources.base import Context
from initializer.sources.s3.config import S3Config, endpoint_named, is_amazon, sdk_variables
from initializer.sources.s3.errors import Identity, is_retryable
from initializer.sources.s3.sdk_data import shared_loader
from initializer.sources.sdk_environment import sdk_environment

_PROFILE_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
_TRANSPORTS_OWN = ("content-length", "user-agent")
_MAX_REPLY = 2**20


class AwsSession:
    """Raises only the classes in `errors`, and so does any call to the SDK inside `translated`."""

    def __init__(self, context: Context, config: S3Config) -> None:
        self._context = replace(context, env=as_botocore_reads(context.env))
        self._config = config
        self._variables = dict(config.variables)
        self._last_service = ""
        self._role = config.variables.get("AWS_ROLE_ARN")
        with self.translated():
            self._session = self._open()
            self._profile = self._session.get_scoped_config()
        self._role = self._role or self._profile.get("role_arn")
        tls = config.tls
        if not tls.ca_file and (in_profile := self._profile.get("ca_bundle")):
            tls = replace(tls, extra_ca_files=(*tls.extra_ca_files, in_profile))
        self._tls = tls
        self.transport = self._context.transport(tls)

    def _open(self) -> Any:
        with sdk_environment(self._variables):
            session = botocore.session.Session()
            named, known = session.get_config_variable("profile"), session.available_profiles
        if named not in (None, *known) and (self._config.anonymous or "AWS_ACCESS_KEY_ID" in self._variables):
            log.warning("the AWS profile %s does not exist; going on without it", named)
            self._variables = {n: v for n, v in self._variables.items() if n not in _PROFILE_VARIABLES}
            return self._open()
        session.register_component("data_loader", shared_loader())
        session.register("before-send", self._send)
        # Retrying is the run's job. These defaults also reach the clients that fetch credentials.
        session.set_default_client_config(Config(retries={"total_max_attempts": 1, "mode": "standard"}))
        create_client = session.create_client

        def create_in_environment(*arguments: Any, **options: Any) -> Any:
            # A credential provider may make its client at any later time, from any thread.
            with sdk_environment(self._variables):
                return create_client(*arguments, **options)

        session.create_client = create_in_environment
        return session

    def client(self, service: str, **options: Any) -> Any:
        with self.translated():
            return self._session.create_client(service, **options)

    def setting(self, name: str) -> Any:
        """A setting by its name in the SDK, from a variable or from the config file."""
        with self.translated():
            return self._session.get_config_variable(name)

    def s3_endpoint(self) -> str | None:
        if self._config.endpoint or self.setting("ignore_configured_endpoint_urls"):
            return self._config.endpoint
        with self.translated():
            found = ConfiguredEndpointProvider(self._session.full_config, self._profile, "s3", {}).provide()
        return found and endpoint_named(found, f"endpoint_url in {self.setting('config_file')}")

    @cached_property
    def credentials(self) -> Any:
        """What the SDK's chain finds, or None. They renew themselves."""
        if self._config.anonymous:
            return None
        with self.translated(), sdk_environment(self._variables):
            return self._session.get_credentials()

    def identity(self) -> Identity:
        """Who the requests are sent as, for a message."""
        if (credentials := self.credentials) is None:
            why = "as configured" if self._config.anonymous else "as no AWS credentials were found"
            return Identity(f"an anonymous request ({why})", signed=False)
        profile = f"the AWS profile {self.setting('profile') or 'default'}"
        if credentials.method == "assume-role-with-web-identity":
            return Identity(f"the role {self._role} from the pod's web identity token")
        if credentials.method == "assume-role":
            return Identity(f"the role {self._profile.get('role_arn')} from {profile}")
        origins = {
            "env": self._config.keys_from,
            "container-role": "the container credentials endpoint (the pod's role)",
            "iam-role": "the instance metadata service (the node's role)",
        }
        with self.translated():
            key = credentials.get_frozen_credentials().access_key
        # One that is longer than any store's may be a secret in the wrong place.
        shown = key if len(key) <= 32 else f"{key[:4]}..."
        origin = origins.get(credentials.method) or f"{profile} ({credentials.method})"
        return Identity(f"the access key {shown} from {origin}")

    def _send(self, request: Any, event_name: str, **_: object) -> Any:
        url, service = Url(request.url), event_name.split(".")[1]
        self._last_service = service
        headers = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower() not in _TRANSPORTS_OWN
        }
        body = request.body.encode() if isinstance(request.body, str) else request.body
        for token in parse_qs((body or b"").decode()).get("WebIdentityToken", ()):
            register_secret(token)
        transport = self.transport
        if not self._tls.verify and service != "s3" and is_amazon(url):
            # S3_VERIFY_SSL is about the store, and a pod's token must not go to an impostor.
            transport = self._context.transport(replace(self._tls, verify=True))
        response = transport.request(request.method, url, headers, body, follow_redirects=False)
        raw = urllib3.HTTPResponse(io.BytesIO(response.read(_MAX_REPLY)), preload_content=False)
        return AWSResponse(request.url, response.status, response.headers, raw)

    @contextlib.contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except (InitializerError, Cancelled):
            raise
        except Exception as error:  # Providers also raise OSError, KeyError, ValueError and RuntimeError.
            raise self._error_for(error) from None

    def _error_for(self, error: Exception) -> InitializerError:
        known = botocore.exceptions
        cause = f"cannot get AWS credentials: {error}"
        fix = f"check the trust policy and the permissions of {self._role or 'this identity'}."
        store = self._variables.get("AWS_ENDPOINT_URL")
        if store and self._last_service == "sts" and "AWS_ENDPOINT_URL_STS" not in self._variables:
            fix += f" The token service was taken to be {store}; name another in AWS_ENDPOINT_URL_STS."
        if isinstance(error, ResponseParserError):  # Its text quotes the reply, which may hold keys.
            return Denied("cannot get AWS credentials: the token service's reply is not XML", fix)
        if isinstance(error, known.ClientError):
            if error.operation_name == "CreateSession":
                fix = "check the bucket's name, and allow s3express:CreateSession on it."
            return Transient(cause) if is_retryable(error.response) else Denied(cause, fix)
        if isinstance(error, known.CredentialRetrievalError):
            return Denied(cause, "check the provider that it names.")
        if isinstance(error, known.PartialCredentialsError):
            return BadConfig(
                f"S3 has half of a key pair: {error.kwargs['cred_var']} is not set", "set both, or neither."
            )
        if isinstance(error, known.ConfigParseError):
            return BadConfig(str(error), "write it in INI form, as UTF-8 with no byte order mark.")
        return BadConfig(
            f"the AWS SDK cannot use its settings: {error}",
            "correct the URI, the AWS variables, the profile or the token file.",
        )


def call_aws(context: Context, service: str, region: str, operation: str, **parameters: Any) -> Any:
    """Call another AWS service once with the pod's identity. Return None if the pod has none."""
    config = S3Config(variables=sdk_variables(context.env), tls=Tls.from_environment(context.env))
    session = AwsSession(context, config)
    if session.credentials is None:
        return None
    client = session.client(service, region_name=region)
    with session.translated():
        return getattr(client, operation)(**parameters)
