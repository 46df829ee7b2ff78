"""rclone's remotes for Google Cloud Storage and Azure. Each function imports only its own source."""

import json
import math
import re
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from typing_extensions import TypedDict

from initializer.core.errors import BadConfig
from initializer.http.tls import Tls
from initializer.sources.base import Context, Source
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.rclone.config import Remote

if TYPE_CHECKING:
    from initializer.sources.azure.account import Account, Connection
    from initializer.sources.azure.principal import Principal
    from initializer.sources.azure.sdk import Service


_GOOGLE = "https://storage.googleapis.com"
_AZURE_CREDENTIAL = re.compile("AZURE_(CLIENT_|TENANT_|FEDERATED_|USERNAME|PASSWORD|TOKEN_CREDENTIALS)")


class _ServicePrincipal(TypedDict):
    """As `az ad sp create-for-rbac` prints it."""

    appId: str
    tenant: str
    password: str


def gcs(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.gcs import auth as gcs_auth
    from initializer.sources.gcs.source import GcsConfig, GcsSource
    from initializer.sources.identity import ANONYMOUS, Bearer, Token

    transport = context.transport(tls)
    if remote.flag("anonymous"):
        identities = [ANONYMOUS]
    elif text := remote.get("service_account_credentials"):
        identities = [
            gcs_auth.from_json(text, remote.describe("service_account_credentials"), context, transport),
            ANONYMOUS,
        ]
    elif path := remote.file("service_account_file"):
        identities = [
            gcs_auth.from_file(path, remote.describe("service_account_file"), context, transport),
            ANONYMOUS,
        ]
    elif (token := remote.get("access_token")) and not remote.flag("env_auth"):
        identities = [
            Bearer("the access token", remote.describe("access_token"), lambda: Token(token, math.inf)),
            ANONYMOUS,
        ]
    elif remote.target.name == "gs" and not (remote.get("anonymous") or remote.flag("env_auth")):
        identities = [ANONYMOUS]  # As Seldon's image defines it.
    else:
        identities = gcs_auth.default_identities(context, transport)
    config = GcsConfig(
        endpoint=checked_endpoint(remote.get("endpoint") or _GOOGLE, remote.describe("endpoint")),
        transport=transport,
        identities=identities,
        user_project=remote.get("user_project"),
        inflate=remote.flag("decompress"),
        prefers_directory=False,
        how_to_sign_in=remote.how_to_sign_in("service_account_credentials", "env_auth"),
    )
    return GcsSource(context, config, *remote.bucket_and_path())


def azure_blob(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.azure.account import Location
    from initializer.sources.azure.blob import BlobSource

    container, path = remote.bucket_and_path()
    location = Location(f"{remote.target.name}:{remote.target.path}", container, path, {})
    return BlobSource(
        context, _azure_account(remote, context, tls, "blob", container), location, inflate=False
    )


def azure_files(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.azure.account import Location
    from initializer.sources.azure.file import FileSource

    if not (share := remote.get("share_name")):
        raise remote.missing("share_name")
    location = Location(
        f"{remote.target.name}:{remote.target.path}", share, remote.target.path.lstrip("/"), {}
    )
    return FileSource(
        context, _azure_account(remote, context, tls, "file", share), location, keep_prefix=False
    )


def _azure_account(
    remote: Remote, context: Context, tls: Tls, service: "Service", container: str
) -> "Account":
    """Take the first credentials that are set, in rclone's order."""
    from initializer.sources.azure.account import Account
    from initializer.sources.identity import ANONYMOUS

    given = _azure_connection(remote, service, container)
    if not given.account and (given.key or not given.endpoint):
        raise remote.missing("account")
    endpoint = checked_endpoint(
        given.endpoint or f"{given.account}.{service}.core.windows.net",
        remote.describe("endpoint" if given.endpoint else "account"),
    )
    transport = context.transport(tls)
    identities = given.identities(service, given.account)
    if not identities and (principal := _azure_principal(remote)):
        if endpoint.scheme != "https":
            raise BadConfig(f"a token cannot be sent to {endpoint}", "use an https:// endpoint.")
        identities.append(principal.identity(context, transport))
    identities += [ANONYMOUS] if service == "blob" else []
    return Account(str(endpoint), transport, identities, remote.how_to_sign_in("key", "sas_url", "env_auth"))


def _azure_connection(remote: Remote, service: "Service", container: str) -> "Connection":
    from initializer.sources.azure.account import Connection

    account, endpoint, key = remote.get("account"), remote.get("endpoint"), remote.get("key")
    if remote.flag("env_auth"):
        account, key = account or remote.env.get("AZURE_STORAGE_ACCOUNT_NAME", ""), ""
    elif remote.flag("use_emulator"):
        usual = Connection.from_string("UseDevelopmentStorage=true", "blob", "use_emulator")
        account, endpoint, key = account or usual.account, endpoint or usual.endpoint, key or usual.key
    elif not (account and key):
        if url := remote.get("sas_url"):
            given = Connection.from_url(url, remote.describe("sas_url"))
            root = given.endpoint.removesuffix(f"/{container}")
            if given.account and urlsplit(root).path:
                raise BadConfig(f"{given.source} is not for {container}", "make the two agree.")
            return replace(given, endpoint=root)
        if text := remote.get("connection_string"):
            return Connection.from_string(text, service, remote.describe("connection_string"))
    return Connection(remote.describe("key"), account, endpoint, key)


def _azure_principal(remote: Remote) -> "Principal | None":
    from initializer.sources.azure.principal import Principal

    def principal(option: str, resource_id: str = "", **settings: str) -> Principal:
        """Give the SDK these settings in place of the pod's own credentials."""
        kept = {name: text for name, text in remote.env.items() if not _AZURE_CREDENTIAL.match(name)}
        named = {f"AZURE_{name.upper()}": text for name, text in settings.items() if text}
        return Principal(kept | named, remote.describe(option), resource_id)

    if remote.flag("env_auth"):
        return Principal.from_environment(remote.env)
    if remote.get("client_secret") or remote.get("client_certificate_path"):
        if absent := [option for option in ("tenant", "client_id") if not remote.get(option)]:
            raise remote.missing(absent[0])
        return principal(
            "client_id",
            client_id=remote.get("client_id"),
            tenant_id=remote.get("tenant"),
            client_secret=remote.get("client_secret"),
            client_certificate_path=remote.file("client_certificate_path"),
            client_send_certificate_chain="true" if remote.flag("client_send_certificate_chain") else "",
        )
    if path := remote.file("service_principal_file"):
        made = _service_principal(path)
        return principal(
            "service_principal_file",
            client_id=made["appId"],
            tenant_id=made["tenant"],
            client_secret=made["password"],
        )
    if remote.flag("use_msi"):
        return principal(
            "use_msi",
            remote.get("msi_mi_res_id"),
            client_id=remote.get("msi_client_id"),
            token_credentials="ManagedIdentityCredential",
        )
    if remote.get("msi_client_id"):
        raise BadConfig(
            f"{remote.describe('msi_client_id')} is not supported without use_msi", "set use_msi to true."
        )
    return None


def _service_principal(path: str) -> _ServicePrincipal:
    from initializer.sources.rest import parsed

    fix = "give JSON with appId, tenant and password."
    try:
        with open(path, "rb") as file:
            document = json.loads(file.read(2**20))
    except (OSError, ValueError, RecursionError):
        raise BadConfig(f"{path} cannot be read as a service principal", fix) from None
    return parsed(_ServicePrincipal, document, f"the service principal in {path}", fix)
