"""Opens the source for each type of rclone remote. Each function imports only its own SDK."""

import csv
import json
import math
import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from typing_extensions import TypedDict

from initializer.core.documents import place_of
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log, register_secret
from initializer.http.tls import Tls
from initializer.sources.base import Context, Source
from initializer.sources.credentials import ANONYMOUS, AccessToken, OAuthCredential
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.rclone.config import Remote

if TYPE_CHECKING:
    from initializer.sources.azure.account import Account, ConnectionSettings
    from initializer.sources.azure.auth import Principal
    from initializer.sources.azure.sdk import Service

# These providers accept a bucket's name only in the host name.
_VIRTUAL_HOST_PROVIDERS = ("Alibaba", "HuaweiOBS", "Netease", "TencentCOS", "RackCorp")
_KEY_OPTIONS = ("access_key_id", "secret_access_key", "session_token")
_NO_AWS_FILES = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
_GOOGLE_ENDPOINT = "https://storage.googleapis.com"
_AZURE_CREDENTIAL = re.compile("AZURE_(CLIENT_|TENANT_|FEDERATED_|USERNAME|PASSWORD|TOKEN_CREDENTIALS)")


class _ServicePrincipal(TypedDict):
    """A service principal's file, as `az ad sp create-for-rbac` prints it."""

    appId: str
    tenant: str
    password: str


def s3(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.s3.config import S3Config, checked_region, endpoint_named, sdk_variables
    from initializer.sources.s3.source import S3Source
    from initializer.sources.s3.uri import bucket_and_path

    access_key, secret_key = remote.get("access_key_id"), remote.get("secret_access_key")
    if bool(access_key) != bool(secret_key):
        raise remote.missing("secret_access_key" if access_key else "access_key_id")
    # Whether the credentials come from the pod's AWS variables and role, and not from the remote.
    env_auth = remote.flag("env_auth") and not access_key
    sign_in = remote.how_to_sign_in("access_key_id", "env_auth")
    if not (access_key or env_auth):
        log.info("the remote %s is anonymous and ignores AWS variables", remote.target.name)

    inherited = context.env if env_auth else Environment({})
    variables = sdk_variables(inherited) if env_auth else _NO_AWS_FILES
    # rclone keeps the quotes around a region, and that works on stores that do not check the region.
    region = remote.get("region").strip("'\"") or inherited.get("AWS_REGION")
    own = {
        "AWS_DEFAULT_REGION": region and checked_region(region, remote.describe("region")),
        "AWS_USE_DUALSTACK_ENDPOINT": "true" if remote.flag("use_dual_stack") else "",
    }
    if env_auth:
        own["AWS_PROFILE"] = remote.get("profile")
        own["AWS_SHARED_CREDENTIALS_FILE"] = remote.file("shared_credentials_file")
    else:
        own |= {f"AWS_{option.upper()}": remote.get(option) for option in _KEY_OPTIONS}
    endpoints = {remote.describe("endpoint"): remote.get("endpoint")}
    endpoints |= {name: inherited.get(name, "") for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")}
    config = S3Config(
        variables=variables | {name: value for name, value in own.items() if value},
        endpoint=next((endpoint_named(text, setting) for setting, text in endpoints.items() if text), None),
        anonymous=not (access_key or env_auth),
        virtual_host=not remote.flag("force_path_style", True)
        or remote.get("provider") in _VIRTUAL_HOST_PROVIDERS,
        accelerate=remote.flag("use_accelerate_endpoint"),
        requester_pays=remote.flag("requester_pays"),
        signature_version="s3" if remote.flag("v2_auth") else None,
        tls=tls,
        keys_from="AWS_ACCESS_KEY_ID" if env_auth else f"the rclone remote {remote.target.name}",
        how_to_sign_in=S3Config.how_to_sign_in if env_auth else sign_in,
        how_to_be_anonymous="turn off env_auth.",
    )
    location = bucket_and_path(remote.target.path.lstrip("/")) or remote.bucket_and_path()
    return S3Source(context, config, *location)


def http(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.rclone.http import IndexSource

    if not (url := remote.get("url")):
        raise remote.missing("url")
    try:
        words = next(csv.reader(remote.get("headers").splitlines()[:1]), [])
    except csv.Error:
        words = [""]
    if len(words) % 2:
        raise BadConfig(f"{remote.describe('headers')} is not in pairs", "write it as Name,value,Name,value.")
    for value in words[1::2]:
        register_secret(value)
    headers = dict(zip(words[::2], words[1::2], strict=True))
    base = checked_endpoint(url, remote.describe("url"))
    return IndexSource(context, base, remote.target.path, headers, tls, no_slash=remote.flag("no_slash"))


def gcs(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.gcs import auth as gcs_auth
    from initializer.sources.gcs.client import GcsConfig
    from initializer.sources.gcs.source import GcsSource

    http_client = context.http_client(tls)
    if remote.flag("anonymous"):
        credentials = [ANONYMOUS]
    elif text := remote.get("service_account_credentials"):
        credentials = [
            gcs_auth.from_json(text, remote.describe("service_account_credentials"), context, http_client),
            ANONYMOUS,
        ]
    elif path := remote.file("service_account_file"):
        credentials = [
            gcs_auth.from_file(path, remote.describe("service_account_file"), context, http_client),
            ANONYMOUS,
        ]
    elif (token := remote.get("access_token")) and not remote.flag("env_auth"):
        credentials = [
            OAuthCredential(
                "the access token", remote.describe("access_token"), lambda: AccessToken(token, math.inf)
            ),
            ANONYMOUS,
        ]
    elif remote.target.name == "gs" and not (remote.get("anonymous") or remote.flag("env_auth")):
        credentials = [ANONYMOUS]  # As Seldon's image defines it.
    else:
        credentials = gcs_auth.default_credentials(context, http_client)
    config = GcsConfig(
        endpoint=checked_endpoint(remote.get("endpoint") or _GOOGLE_ENDPOINT, remote.describe("endpoint")),
        http=http_client,
        credentials=credentials,
        user_project=remote.get("user_project"),
        inflate=remote.flag("decompress"),
        prefers_directory=False,
        how_to_sign_in=remote.how_to_sign_in("service_account_credentials", "env_auth"),
    )
    return GcsSource(context, config, *remote.bucket_and_path())


def azure_blob(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.azure.account import AzureLocation
    from initializer.sources.azure.blob import BlobSource

    container, path = remote.bucket_and_path()
    location = AzureLocation(f"{remote.target.name}:{remote.target.path}", container, path, {})
    return BlobSource(
        context, _azure_account(remote, context, tls, "blob", container), location, inflate=False
    )


def azure_files(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.azure.account import AzureLocation
    from initializer.sources.azure.file import FileSource

    if not (share := remote.get("share_name")):
        raise remote.missing("share_name")
    location = AzureLocation(
        f"{remote.target.name}:{remote.target.path}", share, remote.target.path.lstrip("/"), {}
    )
    return FileSource(
        context, _azure_account(remote, context, tls, "file", share), location, keep_prefix=False
    )


def _azure_account(
    remote: Remote, context: Context, tls: Tls, service: "Service", container: str
) -> "Account":
    """Return the remote's account, with the first credentials that are set, in rclone's order."""
    from initializer.sources.azure.account import Account

    given = _azure_connection(remote, service, container)
    if not given.account and (given.key or not given.endpoint):
        raise remote.missing("account")
    endpoint = checked_endpoint(
        given.endpoint or f"{given.account}.{service}.core.windows.net",
        remote.describe("endpoint" if given.endpoint else "account"),
    )
    http_client = context.http_client(tls)
    credentials = given.credentials(service, given.account)
    if not credentials and (principal := _azure_principal(remote)):
        if endpoint.scheme != "https":
            raise BadConfig(f"a token cannot be sent to {endpoint}", "use an https:// endpoint.")
        credentials.append(principal.credential(context, http_client))
    credentials += [ANONYMOUS] if service == "blob" else []
    return Account(
        str(endpoint), http_client, credentials, remote.how_to_sign_in("key", "sas_url", "env_auth")
    )


def _azure_connection(remote: Remote, service: "Service", container: str) -> "ConnectionSettings":
    """Return the account, the endpoint, and the key or SAS token that the remote's options give."""
    from initializer.sources.azure.account import ConnectionSettings

    account, endpoint, key = remote.get("account"), remote.get("endpoint"), remote.get("key")
    if remote.flag("env_auth"):
        account, key = account or remote.env.get("AZURE_STORAGE_ACCOUNT_NAME", ""), ""
    elif remote.flag("use_emulator"):
        usual = ConnectionSettings.from_string("UseDevelopmentStorage=true", "blob", "use_emulator")
        account, endpoint, key = account or usual.account, endpoint or usual.endpoint, key or usual.key
    elif not (account and key):
        if url := remote.get("sas_url"):
            given = ConnectionSettings.from_url(url, remote.describe("sas_url"))
            account_url = given.endpoint.removesuffix(f"/{container}")
            if given.account and urlsplit(account_url).path:
                raise BadConfig(
                    f"{given.source} is not for {container}",
                    f"give a SAS URL for {container}, or name its own container in the URI.",
                )
            return replace(given, endpoint=account_url)
        if text := remote.get("connection_string"):
            return ConnectionSettings.from_string(text, service, remote.describe("connection_string"))
    return ConnectionSettings(remote.describe("key"), account, endpoint, key)


def _azure_principal(remote: Remote) -> "Principal | None":
    """Return the Microsoft Entra principal that the remote's options describe, if any."""
    from initializer.sources.azure.auth import Principal

    def principal(option: str, resource_id: str = "", **settings: str) -> Principal:
        """Return a principal with these settings in place of the pod's own credentials."""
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
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else f"it is not JSON{place_of(error)}"
        raise BadConfig(f"{path} cannot be read as a service principal ({reason})", fix) from None
    return parsed(_ServicePrincipal, document, f"the service principal in {path}", fix)
