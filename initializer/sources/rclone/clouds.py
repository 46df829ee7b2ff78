"""rclone's remotes for Google Cloud Storage and Azure. Each function imports only its own source."""

import json
import math
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from initializer.core.errors import BadConfig
from initializer.net.tls import Tls
from initializer.sources.base import Context, Source
from initializer.sources.rclone.config import Remote, with_scheme

if TYPE_CHECKING:
    from initializer.sources.azure.account import Account, Service
    from initializer.sources.azure.principal import Principal


def gcs(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.gcs import auth as gcs_auth
    from initializer.sources.gcs.source import ENDPOINT, GcsConfig, GcsSource
    from initializer.sources.identity import ANONYMOUS, Bearer, Token

    transport = context.transport(tls)
    if remote.flag("anonymous"):
        identities = [ANONYMOUS]
    elif text := remote.get("service_account_credentials"):
        identities = [gcs_auth.from_json(text, "service_account_credentials", transport), ANONYMOUS]
    elif path := remote.file("service_account_file"):
        identities = [gcs_auth.from_file(path, transport), ANONYMOUS]
    elif (token := remote.get("access_token")) and not remote.flag("env_auth"):
        identities = [Bearer("the remote's access_token", lambda: Token(token, math.inf)), ANONYMOUS]
    elif remote.target.name == "gs" and not (remote.get("anonymous") or remote.flag("env_auth")):
        identities = [ANONYMOUS]  # As Seldon's image defines it.
    else:
        identities = gcs_auth.default_identities(context, transport)
    config = GcsConfig(
        endpoint=with_scheme(remote.get("endpoint") or ENDPOINT),
        transport=transport,
        identities=identities,
        user_project=remote.get("user_project"),
        inflate=remote.flag("decompress"),
        prefers_folder=False,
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
    """Takes the first credentials that are set, in rclone's order."""
    from initializer.sources.azure.account import Account, Connection
    from initializer.sources.azure.auth import Sas, SharedKey
    from initializer.sources.identity import ANONYMOUS, Identity

    transport = context.transport(tls)
    ambient = remote.flag("env_auth")
    given = Connection(remote.get("account"), remote.get("endpoint"), remote.get("key"))
    if ambient:
        given = Connection(given.account or context.env.get("AZURE_STORAGE_ACCOUNT_NAME", ""), given.endpoint)
    elif remote.flag("use_emulator"):
        usual = Connection.from_string("UseDevelopmentStorage=true", "blob", "use_emulator")
        given = Connection(*(own or default for own, default in zip(given, usual, strict=True)))
    elif not (given.account and given.key):
        if url := remote.get("sas_url"):
            given = Connection.from_url(url)
            endpoint = given.endpoint.removesuffix(f"/{container}")
            if given.account and urlsplit(endpoint).path:
                raise BadConfig(f"{remote.describe('sas_url')} is not for {container}", "make the two agree.")
            given = given._replace(endpoint=endpoint)
        elif text := remote.get("connection_string"):
            given = Connection.from_string(text, service, remote.describe("connection_string"))
    if not given.account and (given.key or not given.endpoint):
        raise remote.missing("account")
    endpoint = with_scheme(given.endpoint or f"{given.account}.{service}.core.windows.net")

    identities: list[Identity] = []
    if given.key or given.sas:
        identities.append(SharedKey(given.account, given.key) if given.key else Sas(given.sas))
    elif principal := _azure_principal(remote):
        if not endpoint.startswith("https:"):
            raise BadConfig(f"a token cannot be sent to {endpoint}", "use an https:// endpoint.")
        identities.append(principal.identity(context, transport))
    identities += [ANONYMOUS] if service == "blob" else []
    return Account(endpoint, transport, identities, remote.how_to_sign_in("key", "sas_url", "env_auth"))


def _azure_principal(remote: Remote) -> "Principal | None":
    from initializer.sources.azure.principal import Principal

    authority = remote.env.get("AZURE_AUTHORITY_HOST")
    if remote.flag("env_auth"):
        return Principal.from_environment(remote.env)
    if remote.get("client_secret") or remote.get("client_certificate_path"):
        if absent := [option for option in ("tenant", "client_id") if not remote.get(option)]:
            raise remote.missing(absent[0])
        return Principal(
            client_id=remote.get("client_id"),
            tenant=remote.get("tenant"),
            secret=remote.get("client_secret"),
            certificate_file=remote.file("client_certificate_path"),
            send_chain=remote.flag("client_send_certificate_chain"),
            authority=authority,
        )
    if path := remote.file("service_principal_file"):
        try:
            with open(path) as file:
                made = json.load(file)
            client_id, tenant, secret = (str(made[name]) for name in ("appId", "tenant", "password"))
        except (OSError, ValueError, KeyError, TypeError):
            raise BadConfig(
                f"{path} cannot be read as a service principal", "give JSON with appId, tenant and password."
            ) from None
        return Principal(client_id=client_id, tenant=tenant, secret=secret, authority=authority)
    if remote.flag("use_msi"):
        return Principal(client_id=remote.get("msi_client_id"), resource_id=remote.get("msi_mi_res_id"))
    if remote.get("msi_client_id"):
        raise BadConfig(
            f"{remote.describe('msi_client_id')} is not supported without use_msi", "set use_msi to true."
        )
    return None
