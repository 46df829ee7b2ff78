"""One function for each type of rclone remote, which imports only that type's source."""

import csv
import json
import math
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.redaction import hide
from initializer.net.tls import Tls
from initializer.net.transport import origin_of
from initializer.sources.base import Context, Source
from initializer.sources.rclone.config import Remote

if TYPE_CHECKING:
    from initializer.sources.azure.account import Account, Service
    from initializer.sources.azure.principal import Principal

# rclone puts the bucket in the host name for many providers; these take no other form.
_VIRTUAL_HOST_PROVIDERS = ("Alibaba", "HuaweiOBS", "Netease", "TencentCOS", "RackCorp")


def s3(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.s3.config import S3Config
    from initializer.sources.s3.source import S3Source

    access_key, secret_key = remote.get("access_key_id"), remote.get("secret_access_key")
    if bool(access_key) != bool(secret_key):
        raise remote.missing("secret_access_key" if access_key else "access_key_id")
    ambient = remote.flag("env_auth") and not access_key
    if not (access_key or ambient):
        fix = remote.how_to_sign_in("access_key_id", "env_auth")
        log.info(
            "the remote %s is anonymous and ignores AWS variables; if it is refused, %s",
            remote.target.name,
            fix,
        )
    inherited = context.env if ambient else {}
    endpoint = (
        remote.get("endpoint") or inherited.get("AWS_ENDPOINT_URL_S3") or inherited.get("AWS_ENDPOINT_URL")
    )
    config = S3Config(
        endpoint=_with_scheme(endpoint) if endpoint else None,
        region=remote.get("region") or inherited.get("AWS_REGION") or inherited.get("AWS_DEFAULT_REGION"),
        access_key=access_key or inherited.get("AWS_ACCESS_KEY_ID"),
        secret_key=secret_key or inherited.get("AWS_SECRET_ACCESS_KEY"),
        session_token=inherited.get("AWS_SESSION_TOKEN") if ambient else remote.get("session_token") or None,
        profile=(remote.get("profile") or inherited.get("AWS_PROFILE")) if ambient else None,
        anonymous=not (access_key or ambient),
        virtual_host=not remote.flag("force_path_style", True)
        or remote.get("provider") in _VIRTUAL_HOST_PROVIDERS,
        accelerate=remote.flag("use_accelerate_endpoint"),
        requester_pays=remote.flag("requester_pays"),
        tls=tls,
    )
    return S3Source(context, config, *_bucket_and_path(remote))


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
        endpoint=_with_scheme(remote.get("endpoint") or ENDPOINT),
        transport=transport,
        identities=identities,
        user_project=remote.get("user_project"),
        inflate=remote.flag("decompress"),
        prefers_folder=False,
        how_to_sign_in=remote.how_to_sign_in("service_account_credentials", "env_auth"),
    )
    return GcsSource(context, config, *_bucket_and_path(remote))


def azure_blob(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.azure.account import Location
    from initializer.sources.azure.blob import BlobSource

    container, path = _bucket_and_path(remote)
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


def http(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.rclone.http import IndexSource

    if not (url := remote.get("url")):
        raise remote.missing("url")
    words = next(csv.reader(remote.get("headers").splitlines()[:1]), [])
    if len(words) % 2:
        raise BadConfig(f"{remote.describe('headers')} is not in pairs", "write it as Name,value,Name,value.")
    for value in words[1::2]:
        hide(value)
    headers = dict(zip(words[::2], words[1::2], strict=True))
    return IndexSource(context, url, remote.target.path, headers, tls, no_slash=remote.flag("no_slash"))


def _bucket_and_path(remote: Remote) -> tuple[str, str]:
    bucket, _, path = remote.target.path.lstrip("/").partition("/")
    if not bucket:
        name = remote.target.name
        raise BadConfig(f"{name}: names no bucket or container", f"write the URI as {name}:BUCKET/PATH.")
    return bucket, path


def _with_scheme(endpoint: str) -> str:
    url = (endpoint if "://" in endpoint else f"https://{endpoint}").rstrip("/")
    origin_of(url)
    return url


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
    endpoint = _with_scheme(given.endpoint or f"{given.account}.{service}.core.windows.net")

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
