"""Azure Storage's credentials: an account key, a SAS token, and a Microsoft Entra principal."""

import base64
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl
from wsgiref.handlers import format_date_time

from azure.core import credentials as sdk_credentials
from azure.core.exceptions import ClientAuthenticationError
from azure.core.pipeline import PipelineContext, PipelineRequest
from azure.core.rest import HttpRequest

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, Transient
from initializer.core.log import register_secret
from initializer.core.urls import Url, unquoted
from initializer.http.client import HttpClient
from initializer.sources.azure import sdk
from initializer.sources.base import Context
from initializer.sources.credentials import AccessToken, Credential, MalformedCredential, OAuthCredential
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.sdk_session import (
    ReadResponse,
    SdkSession,
    metadata_client,
    send_token_request,
    token_session,
)

_STORAGE_SCOPE = "https://storage.azure.com/.default"
_DEFAULT_AUTHORITY = "https://login.microsoftonline.com"
_DEFAULT_NODE_SERVICE = "http://169.254.169.254"
# For messages: what each variable makes of the client ID. With none of them it is a managed identity.
_KINDS = {
    "AZURE_CLIENT_SECRET": "service principal",
    "AZURE_CLIENT_CERTIFICATE_PATH": "service principal",
    "AZURE_USERNAME": "user of the application",
    "AZURE_FEDERATED_TOKEN_FILE": "workload identity",
}
# The members of DefaultAzureCredential other than the managed identity.
_OTHER_THAN_MANAGED = (
    *("environment", "workload_identity", "cli", "developer_cli", "powershell"),
    *("visual_studio_code", "shared_token_cache", "interactive_browser", "broker"),
)


def key_or_sas(service: sdk.Service, account: str, secret: str, source: str) -> Credential:
    """Let the SDK tell which of the two a secret is, as KServe takes both in one variable."""
    register_secret(secret := unquoted(secret), lasting=True)
    if sdk.service_client(service, credential=secret).credential is None:
        return SasToken(secret, source)
    return account_key(service, account, secret, source)


def account_key(service: sdk.Service, account: str, key: str, source: str) -> Credential:
    """Return the credential for an account key. One that is not base64 fails when it is first used."""
    register_secret(key, lasting=True)
    try:
        base64.b64decode(key.encode())
    except ValueError:
        fix = "copy key1, key2 or a SAS token from the account, and encode it only once in the Secret."
        return MalformedCredential(BadConfig(f"the account key (from {source}) is not base64", fix))
    return AccountKey(service, account, key, source)


class AccountKey(Credential):
    """Signs each request with the account's key, using the SDK's signing policy."""

    def __init__(self, service: sdk.Service, account: str, key: str, source: str) -> None:
        super().__init__("the account key", source, given={"the key": key})
        self.for_sdk = sdk_credentials.AzureNamedKeyCredential(account, key)
        self._policy = sdk.service_client(service, credential=self.for_sdk).credential

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        headers["x-ms-date"] = format_date_time(time.time())
        request = HttpRequest(method, url, headers=headers)
        self._policy.on_request(PipelineRequest(request, PipelineContext(None)))
        headers["authorization"] = request.headers["Authorization"]
        return Url(url)


class SasToken(Credential):
    """A shared access signature, which is added to each request's query.

    It is never given to the SDK as text, because the SDK would drop any field that is newer than itself,
    and so break the signature.
    """

    def __init__(self, query: str, source: str) -> None:
        super().__init__("the SAS token", source)
        # Azure reads a `+` as a space. A signature holds no spaces, so its `+` is base64 that was unescaped.
        pairs = query.lstrip("?").split("&")
        self._query = "&".join(p.replace("+", "%2B") if p.startswith("sig=") else p for p in pairs)
        self.for_sdk = sdk_credentials.AzureSasCredential(self._query)
        # The fields other than the signature, which say what it allows and for how long.
        self.fields = dict(parse_qsl(self._query))
        register_secret(self.fields.pop("sig", None), lasting=True)

    def authorize(self, method: str, url: str, headers: dict[str, str]) -> Url:
        return Url(f"{url}{'&' if '?' in url else '?'}{self._query}")


class _FixedToken:
    """The SDK's TokenCredential interface, for a token that we already hold and will renew ourselves."""

    def __init__(self, token: str) -> None:
        self._token = token

    def get_token(self, *_: str, **__: Any) -> sdk_credentials.AccessToken:
        return sdk_credentials.AccessToken(self._token, int(time.time()) + 3600)


def for_sdk(credential: Credential) -> Any:
    """Return a credential in the form that the SDK's clients take. Raise if it cannot be used."""
    if isinstance(credential, AccountKey | SasToken):
        return credential.for_sdk
    if isinstance(credential, OAuthCredential):
        return _FixedToken(credential.token().value)
    if isinstance(credential, MalformedCredential):
        raise credential.error
    return None


@dataclass(frozen=True)
class Principal:
    """A Microsoft Entra service principal, workload identity or managed identity."""

    # Its settings, under the names of azure-identity's variables.
    variables: Mapping[str, str] = field(repr=False)
    # The setting that it came from.
    source: str
    # Names a managed identity in place of a client ID.
    resource_id: str = ""

    @classmethod
    def from_environment(cls, env: Environment) -> "Principal":
        """Read the pod's variables. As in KServe, KFServing's AZ_ names win over the SDK's."""
        names = ("TENANT_ID", "CLIENT_ID", "CLIENT_SECRET")
        renamed = {f"AZURE_{name}": env[f"AZ_{name}"] for name in names if f"AZ_{name}" in env}
        source = next((name for name in ("AZ_CLIENT_ID", "AZURE_CLIENT_ID") if name in env), "the node")
        return cls({**env, **renamed}, source)

    @property
    def client_id(self) -> str:
        return self.variables.get("AZURE_CLIENT_ID", "")

    def credential(self, context: Context, http: HttpClient, scope: str = _STORAGE_SCOPE) -> OAuthCredential:
        """Return a credential that gets this principal's tokens for `scope`."""
        register_secret(self.variables.get("AZURE_CLIENT_SECRET"), lasting=True)
        kind = next((kind for name, kind in _KINDS.items() if name in self.variables), "")
        name = f"the {kind or 'managed identity'} {self.client_id}".rstrip()
        who = f"{name} (from {self.source})"
        direct = metadata_client(context)

        def send(method: str, url: Url, headers: dict[str, str], body: bytes | None) -> ReadResponse:
            if url.scheme != "http":  # Entra takes only https, so plain HTTP is for the node's service.
                return send_token_request(http, method, url, headers, body)
            received = send_token_request(direct, method, self._node_service_url(url), headers, body)
            if (status := received.response.status) in (404, 410):
                raise Transient(f"the node's identity service is being updated: HTTP {status}")
            return received

        def fetch() -> AccessToken:
            fix = "check its tenant, its client ID, and its secret, certificate or federated credential."
            authority = self._authority()
            try:
                with token_session(send, who, fix if kind else "assign it to the node.") as session:
                    return self._token(session, authority, scope)
            except (Denied, Transient):
                # An incomplete principal is skipped, and the error is then about the node's identity.
                if kind and not (self.client_id and "AZURE_TENANT_ID" in self.variables):
                    raise Denied(f"{who} is incomplete", "set AZURE_TENANT_ID and AZURE_CLIENT_ID.") from None
                raise

        credential = OAuthCredential(name, self.source, fetch)
        names = ("AZURE_CLIENT_SECRET", "AZURE_CLIENT_ID", "AZURE_TENANT_ID")
        credential.given = {name: self.variables.get(name, "") for name in names}
        return credential

    def _node_service_url(self, url: Url) -> Url:
        """Apply AZURE_POD_IDENTITY_AUTHORITY_HOST, which the SDK reads only from `os.environ`."""
        service = self.variables.get("AZURE_POD_IDENTITY_AUTHORITY_HOST")
        if not (service and url.reveal().startswith(f"{_DEFAULT_NODE_SERVICE}/")):
            return url
        return Url(service.rstrip("/") + url.reveal().removeprefix(_DEFAULT_NODE_SERVICE))

    def _authority(self) -> str:
        name = "AZURE_AUTHORITY_HOST"
        authority = checked_endpoint(self.variables.get(name, _DEFAULT_AUTHORITY), name)
        if authority.scheme != "https":
            raise BadConfig(f"{name} is not an https address", "write it as https://host.")
        return authority.reveal()

    def _token(self, session: SdkSession, authority: str, scope: str) -> AccessToken:
        # The authority is the operator's own setting, and asking Microsoft about it fails in closed networks.
        options = {"session": session, "authority": authority, "disable_instance_discovery": True}
        # A new SDK credential each time, because an old one would return the token in its cache.
        credential = self._sdk_credential(retry_total=0, **options)
        try:
            token = credential.get_token(scope)
        except ClientAuthenticationError as error:
            # DefaultAzureCredential surrounds the reason with a heading and a link.
            reason = error.message.rpartition("\n\t")[2].partition("\nTo mitigate")[0]
            raise ClientAuthenticationError(reason) from None
        return AccessToken(token.token, token.expires_on - time.time())

    def _sdk_credential(self, **options: Any) -> Any:
        """Choose a credential as DefaultAzureCredential would, but from our variables and not `os.environ`.

        Developer tools such as the Azure CLI are left out: they run other programs or read a desktop's
        keyring, and KServe's image has none of them.
        """
        from azure import identity  # Most runs use a key or a SAS token, and need none of it.

        def setting(name: str) -> str:
            return self.variables.get(f"AZURE_{name}", "")

        def allows(kind: str) -> bool:
            return setting("TOKEN_CREDENTIALS").lower() in ("", "prod", kind.lower())

        tenant, client = setting("TENANT_ID"), self.client_id
        if client and allows("EnvironmentCredential"):
            if tenant and (secret := setting("CLIENT_SECRET")):
                return identity.ClientSecretCredential(tenant, client, secret, **options)
            if tenant and (path := setting("CLIENT_CERTIFICATE_PATH")):
                options["password"] = setting("CLIENT_CERTIFICATE_PASSWORD") or None
                options["send_certificate_chain"] = bool(setting("CLIENT_SEND_CERTIFICATE_CHAIN"))
                return identity.CertificateCredential(tenant, client, path, **options)
            if (user := setting("USERNAME")) and (password := setting("PASSWORD")):
                options["tenant_id"] = tenant or None
                return identity.UsernamePasswordCredential(client, user, password, **options)
        if tenant and client and setting("FEDERATED_TOKEN_FILE") and allows("WorkloadIdentityCredential"):
            return identity.WorkloadIdentityCredential(
                tenant_id=tenant, client_id=client, token_file_path=setting("FEDERATED_TOKEN_FILE"), **options
            )
        if not allows("ManagedIdentityCredential"):
            raise ValueError("AZURE_TOKEN_CREDENTIALS allows none of the credentials that are set")
        # ManagedIdentityCredential alone would prefer a workload identity that it finds in `os.environ`.
        options |= {f"exclude_{other}_credential": True for other in _OTHER_THAN_MANAGED}
        if self.resource_id:
            options["identity_config"] = {"resource_id": self.resource_id}
        return identity.DefaultAzureCredential(
            exclude_managed_identity_credential=False, managed_identity_client_id=client or None, **options
        )
