"""What we ask of the AWS SDK: its credential chain, its config files and its table of endpoints."""

import threading
from typing import Any

import botocore.exceptions
import botocore.session
from botocore.config import Config

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, InitializerError, Transient
from initializer.core.redaction import hide
from initializer.core.settings import Settings
from initializer.net.tls import Tls
from initializer.sources.s3.config import S3Config
from initializer.sources.s3.signing import Keys


class Sdk:
    def __init__(self, config: S3Config, env: Environment, settings: Settings) -> None:
        self._config = config
        self._env = env
        self._settings = settings
        self._lock = threading.Lock()
        self._session = self._new_session()
        self._credentials: Any = None
        self._resolved = False

    def _new_session(self) -> Any:
        session = botocore.session.Session(profile=self._config.profile)
        for variable, name in (
            ("AWS_CONFIG_FILE", "config_file"),
            ("AWS_SHARED_CREDENTIALS_FILE", "credentials_file"),
        ):
            if variable in self._env:
                session.set_config_variable(name, self._env[variable])
        if self._config.region:
            session.set_config_variable("region", self._config.region)
        create_client = session.create_client

        def create_identity_client(service_name: str, **options: Any) -> Any:
            # AWS_ENDPOINT_URL names the store. Sent there, an STS request would fail or leak a token.
            own = Config(
                ignore_configured_endpoint_urls=True,
                connect_timeout=self._settings.connect_timeout,
                read_timeout=self._settings.read_timeout,
                retries={"total_max_attempts": 1},
            )
            options["config"] = options["config"].merge(own) if options.get("config") else own
            if endpoint := self._env.get(f"AWS_ENDPOINT_URL_{service_name.upper().replace('-', '_')}"):
                options |= {"endpoint_url": endpoint, "verify": _verify(self._config.tls)}
            return create_client(service_name, **options)

        session.create_client = create_identity_client
        return session

    def profile_setting(self, name: str) -> str | None:
        try:
            value = self._session.get_scoped_config().get(name)
        except botocore.exceptions.BotoCoreError as error:
            raise _translated(error) from None
        return value if isinstance(value, str) and value else None

    def keys(self) -> Keys | None:
        """Refreshed before they expire. None if the chain finds no identity."""
        try:
            with self._lock:
                if not self._resolved:
                    # Keys in the environment were read already, with stray spaces and empty values dropped.
                    self._session.get_component("credential_provider").remove("env")
                    self._credentials = self._session.get_credentials()
                    self._resolved = True
                credentials = self._credentials
            if credentials is None:
                return None
            frozen = credentials.get_frozen_credentials()
        except Exception as error:  # Providers also raise OSError, ValueError and RuntimeError.
            raise _translated(error) from None
        hide(frozen.secret_key)
        hide(frozen.token)
        return Keys(frozen.access_key, frozen.secret_key, frozen.token)

    def forget_keys(self) -> None:
        """The store says that they have expired, whatever their provider thinks."""
        with self._lock:
            if self._resolved:
                self._session, self._resolved = self._new_session(), False

    def aws_host(self, region: str) -> str:
        from botocore.regions import EndpointResolver

        resolver = EndpointResolver(self._session.get_component("data_loader").load_data("endpoints"))
        try:
            found = resolver.construct_endpoint(
                "s3",
                region,
                use_dualstack_endpoint=bool(self._env.flag("AWS_USE_DUALSTACK_ENDPOINT")),
                use_fips_endpoint=bool(self._env.flag("AWS_USE_FIPS_ENDPOINT")),
            )
        except botocore.exceptions.BotoCoreError as error:
            raise _translated(error) from None
        if not found:
            raise BadConfig(
                f"AWS has no region named {region}", "correct it, or set AWS_ENDPOINT_URL for another store."
            )
        return str(found["hostname"])


def _verify(tls: Tls) -> bool | str | None:
    return tls.ca_file if tls.verify else False


def _translated(error: Exception) -> InitializerError:
    known = botocore.exceptions
    cause = f"cannot get AWS credentials: {error}"
    if isinstance(error, known.SSLError):
        return Denied(cause, "name the identity service's CA in AWS_CA_BUNDLE.")
    if isinstance(error, known.ConnectionError | known.HTTPClientError):
        return Transient(cause, "check that the identity service can be reached.")
    if isinstance(error, known.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = error.response.get("Error", {}).get("Code", "")
        if status >= 500 or status == 429 or code in ("Throttling", "IDPCommunicationError"):
            return Transient(cause)
        return Denied(cause, "check the role's ARN and its trust policy.")
    if isinstance(error, known.CredentialRetrievalError):
        return Denied(cause, "check the provider that it names.")
    return BadConfig(cause, "correct the AWS variables, profile or token file.")
