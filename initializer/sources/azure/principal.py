"""Microsoft Entra identities. DefaultAzureCredential chooses among them and gets the tokens."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from azure.core.exceptions import ClientAuthenticationError

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, Transient
from initializer.core.log import register_secret
from initializer.core.urls import Url
from initializer.http.client import HttpClient
from initializer.http.response import Response
from initializer.sources.base import Context
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.identity import Bearer, Token
from initializer.sources.sdk_session import SdkSession, ask_token_service, metadata_transport, signing_in

_STORAGE = "https://storage.azure.com/.default"
# For messages: what each variable makes of the client ID. With none of them it is a managed identity.
_KINDS = {
    "AZURE_CLIENT_SECRET": "service principal",
    "AZURE_CLIENT_CERTIFICATE_PATH": "service principal",
    "AZURE_USERNAME": "user of the application",
    "AZURE_FEDERATED_TOKEN_FILE": "workload identity",
}
# These run other programs or read a desktop's keyring, and KServe's image has none of them.
_DEVELOPER_TOOLS = (
    "cli",
    "developer_cli",
    "powershell",
    "visual_studio_code",
    "shared_token_cache",
    "broker",
)


@dataclass(frozen=True)
class Principal:
    # What the SDK reads, under its own names.
    variables: Mapping[str, str] = field(repr=False)
    # The setting that it came from.
    source: str
    # Names a managed identity in place of a client ID.
    resource_id: str = ""

    @classmethod
    def from_environment(cls, env: Environment) -> "Principal":
        """KFServing's AZ_ names win over the SDK's, as they do in KServe."""
        names = ("TENANT_ID", "CLIENT_ID", "CLIENT_SECRET")
        renamed = {f"AZURE_{name}": env[f"AZ_{name}"] for name in names if f"AZ_{name}" in env}
        source = next((name for name in ("AZ_CLIENT_ID", "AZURE_CLIENT_ID") if name in env), "the node")
        return cls({**env, **renamed}, source)

    @property
    def client_id(self) -> str:
        return self.variables.get("AZURE_CLIENT_ID", "")

    def identity(self, context: Context, transport: HttpClient, scope: str = _STORAGE) -> Bearer:
        register_secret(self.variables.get("AZURE_CLIENT_SECRET"), lasting=True)
        kind = next((kind for name, kind in _KINDS.items() if name in self.variables), "")
        name = f"the {kind or 'managed identity'} {self.client_id}".rstrip()
        who = f"{name} (from {self.source})"
        direct = metadata_transport(context)

        def send(
            method: str, url: Url, headers: dict[str, str], body: bytes | None
        ) -> tuple[Response, bytes]:
            # Entra takes only https, so plain HTTP is for the node's service.
            local = url.scheme == "http"
            response, content = ask_token_service(direct if local else transport, method, url, headers, body)
            if local and response.status in (404, 410):
                raise Transient(f"the node's identity service is being updated: HTTP {response.status}")
            return response, content

        def fetch() -> Token:
            fix = "check its tenant, its client ID, and its secret, certificate or federated credential."
            variables = self._checked_variables()
            try:
                with signing_in(variables, send, who, fix if kind else "assign it to the node.") as session:
                    return self._token(session, scope)
            except (Denied, Transient):
                # The SDK passes over an incomplete principal, and reports that the node has no identity.
                if kind and not (self.client_id and "AZURE_TENANT_ID" in variables):
                    raise Denied(f"{who} is incomplete", "set AZURE_TENANT_ID and AZURE_CLIENT_ID.") from None
                raise

        return Bearer(name, self.source, fetch)

    def _checked_variables(self) -> Mapping[str, str]:
        name = "AZURE_AUTHORITY_HOST"
        if name not in self.variables:
            return self.variables
        authority = checked_endpoint(self.variables[name], name)
        if authority.scheme != "https":
            raise BadConfig(f"{name} is not an https address", "write it as https://host.")
        return {**self.variables, name: authority.reveal()}

    def _token(self, session: SdkSession, scope: str) -> Token:
        import azure.identity  # Most runs use a key or a SAS token, and need none of it.

        options: dict[str, object] = {f"exclude_{tool}_credential": True for tool in _DEVELOPER_TOOLS}
        # The authority is the operator's own setting, and asking Microsoft about it fails in closed networks.
        options["disable_instance_discovery"] = True
        if self.resource_id:
            options["identity_config"] = {"resource_id": self.resource_id}
        # A new credential each time, as an old one would answer from its cache.
        credential = azure.identity.DefaultAzureCredential(session=session, retry_total=0, **options)
        try:
            token = credential.get_token(scope)
        except ClientAuthenticationError as error:
            # It lists each kind that it passed over, and only the last one's reason is of use.
            last = error.message.rpartition("\n\t")[2].partition("\nTo mitigate")[0]
            raise ClientAuthenticationError(last) from None
        return Token(token.token, token.expires_on - time.time())
