"""A botocore session that takes its variables as an argument, and not from `os.environ`.

A run's variables differ from the process's when they come from STORAGE_CONFIG, from an rclone remote or
from `download(env=...)`. The SDK still decides what each variable means, and in which order they apply.
"""

from collections.abc import Mapping
from typing import Any

import botocore.session
from botocore import configprovider, credentials
from botocore.config import Config
from botocore.utils import InstanceMetadataFetcher, resolve_imds_endpoint_mode

from initializer.sources.s3.sdk_data import shared_loader

# Keys of a profile, and the variables that override them.
_WEB_IDENTITY_VARIABLES = {
    "web_identity_token_file": "AWS_WEB_IDENTITY_TOKEN_FILE",
    "role_arn": "AWS_ROLE_ARN",
    "role_session_name": "AWS_ROLE_SESSION_NAME",
}


class ConfiguredSession(botocore.session.Session):  # type: ignore[misc]
    """Reads its settings, endpoints and credentials from `variables` and from the files that they name."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        super().__init__()
        self._variables = dict(variables)
        self._read_settings_from_variables()
        self.register_component("data_loader", shared_loader())
        self.lazy_register_component("credential_provider", self._credential_chain)
        # These defaults also reach the clients that fetch credentials. Retrying is the run's job, and
        # `create_client` passes the endpoint, which the SDK would look up in `os.environ`.
        retries = {"total_max_attempts": 1, "mode": "standard"}
        self.set_default_client_config(Config(retries=retries, ignore_configured_endpoint_urls=True))

    def _read_settings_from_variables(self) -> None:
        factory = configprovider.ConfigChainFactory(self, environ=self._variables)

        def providers(table: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
            return {
                name: factory.create_config_chain(name, variable, profile_key, default, convert)
                for name, (profile_key, variable, default, convert) in table.items()
            }

        settings = providers(self.SESSION_VARIABLES)
        s3_settings = providers(configprovider.DEFAULT_S3_CONFIG_VARS)
        settings["s3"] = configprovider.SectionConfigProvider("s3", self, s3_settings)
        self.register_component("config_store", configprovider.ConfigValueStore(settings))
        for name in ("config_file", "credentials_file"):
            path = self.get_config_variable(name)
            if path.startswith("~/") and "HOME" in self._variables:
                self.set_config_variable(name, self._variables["HOME"] + path[1:])

    def configured_endpoint(self, service: str, variables: Mapping[str, str]) -> str | None:
        """Return the endpoint that `variables` or the config file give for a service, if any."""
        if self.get_config_variable("ignore_configured_endpoint_urls"):
            return None
        endpoint: str | None = configprovider.ConfiguredEndpointProvider(
            self.full_config, self.get_scoped_config(), service, environ=variables
        ).provide()
        return endpoint

    def create_client(self, service_name: str, *arguments: Any, **options: Any) -> Any:
        """Give the client its endpoint. Credential providers call this too, for STS and SSO."""
        if service_name != "s3":  # `S3Client` chooses that one, and may choose none.
            options["endpoint_url"] = self.configured_endpoint(service_name, self._variables)
        return super().create_client(service_name, *arguments, **options)

    def _credential_chain(self) -> Any:
        """Return the SDK's default chain, with our variables given to each provider that reads any."""
        variables, setting = self._variables, self.get_config_variable
        metadata_service = InstanceMetadataFetcher(
            timeout=setting("metadata_service_timeout"),
            num_attempts=setting("metadata_service_num_attempts"),
            env=variables,
            config={
                "ec2_metadata_service_endpoint": setting("ec2_metadata_service_endpoint"),
                "ec2_metadata_service_endpoint_mode": resolve_imds_endpoint_mode(self),
                "ec2_metadata_v1_disabled": setting("ec2_metadata_v1_disabled"),
                # As in the default chain: expired credentials are kept while the service has no new ones.
                "ec2_credential_refresh_window": 15 * 60,
            },
        )
        replacements = (
            credentials.EnvProvider(variables),
            self._web_identity_provider(),
            credentials.OriginalEC2Provider(variables),
            credentials.BotoProvider(variables),
            credentials.ContainerProvider(variables),
            credentials.InstanceMetadataProvider(metadata_service),
        )
        by_method = {provider.METHOD: provider for provider in replacements}
        default = credentials.create_credential_resolver(self).providers
        return credentials.CredentialResolver([by_method.get(one.METHOD, one) for one in default])

    def _web_identity_provider(self) -> Any:
        """Return the provider for IRSA. It takes no variables, so they are given as keys of the profile."""
        variables = self._variables
        overrides = {
            key: variables[name] for key, name in _WEB_IDENTITY_VARIABLES.items() if name in variables
        }
        return credentials.AssumeRoleWithWebIdentityProvider(
            load_config=lambda: {"profiles": {"run": self.get_scoped_config() | overrides}},
            client_creator=self.create_client,
            profile_name="run",
            cache={},
            disable_env_vars=True,
        )
