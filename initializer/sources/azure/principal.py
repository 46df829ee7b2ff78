"""Which Microsoft Entra identity a pod has. Only asking for its token imports azure-identity."""

from dataclasses import dataclass, field

from initializer.core.environment import Environment
from initializer.core.errors import Denied
from initializer.core.redaction import hide
from initializer.net.transport import Transport
from initializer.sources.base import Context
from initializer.sources.identity import Bearer, Token, link_local_transport

_METADATA_CONNECT_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Principal:
    """With no secret, certificate or token file, it is the node's managed identity."""

    client_id: str = ""
    tenant: str = ""
    secret: str = field(default="", repr=False)
    certificate_file: str = ""
    certificate_password: str = field(default="", repr=False)
    send_chain: bool = False
    token_file: str = ""
    resource_id: str = ""
    authority: str | None = None

    @classmethod
    def from_environment(cls, env: Environment) -> "Principal":
        """KFServing's AZ_ names win over the SDK's, as they do in KServe."""
        return cls(
            client_id=env.first("AZ_CLIENT_ID", "AZURE_CLIENT_ID") or "",
            tenant=env.first("AZ_TENANT_ID", "AZURE_TENANT_ID") or "",
            secret=env.first("AZ_CLIENT_SECRET", "AZURE_CLIENT_SECRET") or "",
            certificate_file=env.get("AZURE_CLIENT_CERTIFICATE_PATH", ""),
            certificate_password=env.get("AZURE_CLIENT_CERTIFICATE_PASSWORD", ""),
            send_chain=bool(env.flag("AZURE_CLIENT_SEND_CERTIFICATE_CHAIN")),
            token_file=env.get("AZURE_FEDERATED_TOKEN_FILE", ""),
            authority=env.get("AZURE_AUTHORITY_HOST"),
        )

    @property
    def is_managed(self) -> bool:
        return not (self.secret or self.certificate_file or self.token_file)

    @property
    def name(self) -> str:
        kind = "managed identity" if self.is_managed else "service principal"
        return f"the {kind} {self.client_id}".rstrip()

    def identity(self, context: Context, transport: Transport) -> Bearer:
        hide(self.secret)
        if self.is_managed:
            transport = link_local_transport(context, _METADATA_CONNECT_SECONDS)

        def fetch() -> Token:
            if not (self.is_managed or (self.tenant and self.client_id)):
                raise Denied(f"{self.name} is incomplete", "set AZURE_TENANT_ID and AZURE_CLIENT_ID.")
            from initializer.sources.azure.tokens import fetch_token

            return fetch_token(self, transport)

        return Bearer(self.name, fetch)
