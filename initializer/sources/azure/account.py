"""Decides where an Azure URI's requests go, and which of the pod's credentials may go with them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast
from urllib.parse import parse_qsl, urlsplit

from azure.core.utils import parse_connection_string

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log, register_secret
from initializer.core.urls import Url
from initializer.http.client import HttpClient, origin_of
from initializer.sources.azure import sdk
from initializer.sources.azure.auth import Principal, SasToken, account_key, key_or_sas
from initializer.sources.azure.sdk import Service
from initializer.sources.base import Context
from initializer.sources.credentials import (
    ANONYMOUS,
    AccessToken,
    Credential,
    MalformedCredential,
    OAuthCredential,
    bare_token,
)
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.pins import one_version

_AZURE_HOST = re.compile(
    r"(?P<label>[a-z0-9-]+)\.([^.]+\.)?(?P<service>blob|file)\."
    r"(core\.(windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)|storage\.azure\.net)"
)
_CONNECTION_STRING = "AZURE_STORAGE_CONNECTION_STRING"
_KEY_VARIABLES = ("AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_KEY")
_SERVICE_URL = "AZURE_SERVICE_URL"
# Query parameters that choose a past state of a blob or a share.
_SELECTORS = ("snapshot", "versionid", "sharesnapshot")
# These come along when a listing's URL is pasted. All other parameters belong to a SAS token.
_OPERATION = ("restype", "comp")


@dataclass(frozen=True)
class Account:
    """How to reach one storage account, and the credentials to try, in order."""

    # With no query and no trailing slash.
    endpoint: str
    http: HttpClient
    credentials: Sequence[Credential]
    # The fix to suggest when no credential is set, or anonymous access is denied.
    how_to_sign_in: str = (
        "add a SAS token to the URI, or set AZURE_STORAGE_ACCESS_KEY, "
        f"{_CONNECTION_STRING} or AZURE_CLIENT_ID."
    )


class AzureLocation(NamedTuple):
    """What a URI names within an account."""

    # For messages and the manifest.
    uri: str
    # The container or the share.
    container: str
    path: str
    # The query parameter that chooses a snapshot or a version, if any.
    selectors: dict[str, str]


@dataclass(frozen=True)
class ConnectionSettings:
    """What a connection string, or a service URL, says about one service."""

    # The setting that it came from.
    source: str = ""
    account: str = ""
    endpoint: str = ""
    key: str = field(default="", repr=False)
    sas: str = field(default="", repr=False)

    @classmethod
    def from_url(cls, text: str, source: str, account: str = "") -> "ConnectionSettings":
        url = checked_endpoint(text, source)
        if known := _AZURE_HOST.fullmatch(origin_of(url).host):
            # The host's first label may also say "-secondary" or "-dualstack".
            account = sdk.service_client(cast(Service, known["service"]), known["label"]).account_name
        return cls(source, account, str(url).rstrip("/"), sas=_sas_in(url.reveal().partition("?")[2]))

    @classmethod
    def from_string(cls, text: str, service: Service, source: str) -> "ConnectionSettings":
        register_secret(text, lasting=True)
        text = ";".join(filter(None, map(str.strip, text.strip("'\"").split(";"))))
        try:
            terms = parse_connection_string(text)
            account, key = terms.get("accountname", ""), terms.get("accountkey", "")
            endpoints = terms.keys() & {"blobendpoint", "fileendpoint"}
            if not account and endpoints and f"{service}endpoint" not in endpoints:
                return cls()  # It is only for the other service.
            client = sdk.service_client_from_string(service, text, account, key)
        except ValueError:
            from initializer.core.mistakes import explained

            fix = "write it as AccountName=NAME;AccountKey=KEY."
            raise explained(BadConfig(f"{source} is not a connection string", fix), {"it": text}) from None
        found = cls.from_url(client.url, f"the endpoint in {source}")
        return cls(
            source,
            client.credential.account_name or found.account,
            found.endpoint,
            client.credential.account_key,
            terms.get("sharedaccesssignature", found.sas),
        )

    def credentials(self, service: Service, account: str) -> list[Credential]:
        """Return its SAS token and then its key, as far as it has them."""
        signature: list[Credential] = [SasToken(self.sas, self.source)] if self.sas else []
        return signature + ([account_key(service, account, self.key, self.source)] if self.key else [])


def locate(url: Url, service: Service, context: Context) -> tuple[Account, AzureLocation]:
    """Parse a URI, and choose its endpoint and its credentials from the pod's variables."""
    env = context.env
    # `#` is legal in a blob's name, so nothing is taken for a fragment.
    address, _, query = url.reveal().partition("?")
    authority, _, full_path = address.partition("://")[2].partition("/")
    container, _, path = full_path.lstrip("/").partition("/")
    in_uri = replace(
        ConnectionSettings.from_url(f"{url.scheme}://{authority}", "the URI"), sas=_sas_in(query)
    )
    name = in_uri.account or origin_of(in_uri.endpoint).host.partition(".")[0]

    in_string, malformed = ConnectionSettings(), []
    try:
        if text := env.get(_CONNECTION_STRING):
            in_string = ConnectionSettings.from_string(text, service, _CONNECTION_STRING)
    except BadConfig as error:
        # KServe does not read this variable, so it must not stop a pod that works there.
        malformed.append(MalformedCredential(error))
    in_string = _if_for_account(name, in_string)
    in_service_url = _if_for_account(name, _service_url(env, service))
    endpoint = in_service_url.endpoint or in_string.endpoint or in_uri.endpoint
    http = context.http_client()

    credentials = [
        one for place in (in_uri, in_service_url, in_string) for one in place.credentials(service, name)
    ]
    # The pod's credentials go only to Azure's own hosts or to a configured endpoint, never to a look-alike.
    if in_service_url.endpoint or in_string.endpoint or in_uri.account:
        variables = [variable for variable in _KEY_VARIABLES if variable in env]
        keys = [key_or_sas(service, name, env[variable], variable) for variable in variables[:1]]
        tokens = _tokens(context, http, endpoint)
        credentials += [*tokens, *keys] if service == "blob" else [*keys, *tokens]
    credentials += [*malformed, ANONYMOUS] if service == "blob" else malformed

    location = AzureLocation(f"{in_uri.endpoint}/{full_path}", container, path, _selectors(query, service))
    return Account(endpoint, http, credentials), location


def _selectors(query: str, service: Service) -> dict[str, str]:
    """Return the parameter that names a past state, if any. Reject the other service's, which is ignored."""
    pairs = parse_qsl(query.replace("&amp;", "&").replace("?", "&"), keep_blank_values=True)
    found = [(name, value) for key, value in pairs if (name := re.sub("[-_]", "", key.lower())) in _SELECTORS]
    if not found:
        return {}
    name, version = found[0][0], one_version(value for _, value in found)
    if (name == "sharesnapshot") != (service == "file"):
        raise BadConfig(
            f"Azure {'Files' if service == 'file' else 'Blob'} does not know the URI's parameter {name}",
            "use sharesnapshot for a share, and snapshot or versionid for a blob.",
        )
    return {name: version}


def _service_url(env: Environment, service: Service) -> ConnectionSettings:
    """Read AZURE_SERVICE_URL, unless it is unset or names the other service."""
    if _SERVICE_URL not in env:
        return ConnectionSettings()
    settings = ConnectionSettings.from_url(env[_SERVICE_URL], _SERVICE_URL, env.get("AZURE_ACCOUNT_NAME", ""))
    if not (known := _AZURE_HOST.fullmatch(origin_of(settings.endpoint).host)):
        return settings
    # On Azure's own hosts a path can only be a container, as in a container's SAS URL.
    account_url = urlsplit(settings.endpoint)._replace(path="").geturl()
    return replace(settings, endpoint=account_url) if known["service"] == service else ConnectionSettings()


def _if_for_account(account: str, connection: ConnectionSettings) -> ConnectionSettings:
    """Drop a setting that belongs to another account."""
    if connection.account in ("", account):
        return connection
    log.warning(
        "%s is for the account %s, so %s does not use it", connection.source, connection.account, account
    )
    return ConnectionSettings()


def _tokens(context: Context, http: HttpClient, endpoint: str) -> list[Credential]:
    """Return the pod's bearer tokens, unless they would be sent in the clear."""
    tokens: list[Credential] = []
    if (principal := Principal.from_environment(context.env)).client_id:
        tokens.append(principal.credential(context, http))
    if token := bare_token(context.env.get("AZURE_ACCESS_TOKEN", "")):
        tokens.append(
            OAuthCredential("the access token", "AZURE_ACCESS_TOKEN", lambda: AccessToken(token, math.inf))
        )
    if tokens and not endpoint.startswith("https:"):
        log.warning("%s is not used, as %s is not https", tokens[0], endpoint)
        return []
    return tokens


def _sas_in(query: str) -> str:
    """Return the SAS token in a query, or "" if it has none."""
    pairs = [p for p in query.split("&") if p.partition("=")[0].lower() not in (*_SELECTORS, *_OPERATION)]
    return "&".join(pairs) if any(pair.startswith("sig=") for pair in pairs) else ""
