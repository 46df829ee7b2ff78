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
from initializer.sources.azure.auth import Sas, SharedKey, key_or_sas
from initializer.sources.azure.principal import Principal
from initializer.sources.azure.sdk import Service
from initializer.sources.base import Context
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.identity import ANONYMOUS, Bearer, Identity, Token, Unusable
from initializer.sources.pins import one_version

_AZURE_HOST = re.compile(
    r"(?P<label>[a-z0-9-]+)\.([^.]+\.)?(?P<service>blob|file)\."
    r"(core\.(windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)|storage\.azure\.net)"
)
_STRING = "AZURE_STORAGE_CONNECTION_STRING"
_SERVICE_URL = "AZURE_SERVICE_URL"
# These choose what to read, and the others come along when a listing's URL is pasted. The rest is a SAS.
_SELECTORS = ("snapshot", "versionid", "sharesnapshot")
_OPERATION = ("restype", "comp")


@dataclass(frozen=True)
class Account:
    # With no query and no trailing slash.
    endpoint: str
    transport: HttpClient
    identities: Sequence[Identity]
    # The fix when there are none that work.
    how_to_sign_in: str = (
        f"add a SAS token to the URI, or set AZURE_STORAGE_ACCESS_KEY, {_STRING} or AZURE_CLIENT_ID."
    )


class Location(NamedTuple):
    # For messages and the manifest.
    uri: str
    # Or share.
    container: str
    path: str
    selectors: dict[str, str]


@dataclass(frozen=True)
class Connection:
    """What a connection string, or a service URL, says about one service."""

    # The setting that it came from.
    source: str = ""
    account: str = ""
    endpoint: str = ""
    key: str = field(default="", repr=False)
    sas: str = field(default="", repr=False)

    @classmethod
    def from_url(cls, text: str, source: str, account: str = "") -> "Connection":
        url = checked_endpoint(text, source)
        if known := _AZURE_HOST.fullmatch(origin_of(url).host):
            # The host's first label may also say "-secondary" or "-dualstack".
            account = sdk.client(cast(Service, known["service"]), known["label"]).account_name
        return cls(source, account, str(url).rstrip("/"), sas=_sas_in(url.reveal().partition("?")[2]))

    @classmethod
    def from_string(cls, text: str, service: Service, source: str) -> "Connection":
        register_secret(text, lasting=True)
        text = ";".join(filter(None, map(str.strip, text.strip("'\"").split(";"))))
        try:
            terms = parse_connection_string(text)
            account, key = terms.get("accountname", ""), terms.get("accountkey", "")
            endpoints = terms.keys() & {"blobendpoint", "fileendpoint"}
            if not account and endpoints and f"{service}endpoint" not in endpoints:
                return cls()  # It is only for the other service.
            client = sdk.client_from_string(service, text, account, key)
        except ValueError:
            raise BadConfig(
                f"{source} is not a connection string", "write it as AccountName=NAME;AccountKey=KEY."
            ) from None
        found = cls.from_url(client.url, f"the endpoint in {source}")
        return cls(
            source,
            client.credential.account_name or found.account,
            found.endpoint,
            client.credential.account_key,
            terms.get("sharedaccesssignature", found.sas),
        )

    def identities(self, service: Service, account: str) -> list[Identity]:
        signature: list[Identity] = [Sas(self.sas, self.source)] if self.sas else []
        return signature + ([SharedKey(service, account, self.key, self.source)] if self.key else [])


def locate(url: Url, service: Service, context: Context) -> tuple[Account, Location]:
    env = context.env
    # `#` is legal in a blob's name, so nothing is taken for a fragment.
    address, _, query = url.reveal().partition("?")
    authority, _, full_path = address.partition("://")[2].partition("/")
    container, _, path = full_path.lstrip("/").partition("/")
    named = replace(Connection.from_url(f"{url.scheme}://{authority}", "the URI"), sas=_sas_in(query))
    name = named.account or origin_of(named.endpoint).host.partition(".")[0]

    string, malformed = Connection(), []
    try:
        if _STRING in env:
            string = _if_for(name, Connection.from_string(env[_STRING], service, _STRING))
    except BadConfig as error:
        malformed.append(Unusable(error))  # KServe does not read it, so it must not stop what works there.
    given = _if_for(name, _service_url(env, service))
    endpoint = given.endpoint or string.endpoint or named.endpoint
    transport = context.transport()

    identities = [one for place in (named, given, string) for one in place.identities(service, name)]
    # A URI alone must not be able to draw the pod's credentials to a host that merely looks like Azure's.
    if given.endpoint or string.endpoint or named.account:
        variables = [
            variable for variable in ("AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_KEY") if variable in env
        ]
        keys = [key_or_sas(service, name, env[variable], variable) for variable in variables[:1]]
        tokens = _tokens(context, transport, endpoint)
        identities += [*tokens, *keys] if service == "blob" else [*keys, *tokens]
    identities += [*malformed, ANONYMOUS] if service == "blob" else malformed

    location = Location(f"{named.endpoint}/{full_path}", container, path, _selectors(query, service))
    return Account(endpoint, transport, identities), location


def _selectors(query: str, service: Service) -> dict[str, str]:
    """The parameter that names a past state, if any. Each service would ignore those of the other."""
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


def _service_url(env: Environment, service: Service) -> Connection:
    if _SERVICE_URL not in env:
        return Connection()
    given = Connection.from_url(env[_SERVICE_URL], _SERVICE_URL, env.get("AZURE_ACCOUNT_NAME", ""))
    if not (known := _AZURE_HOST.fullmatch(origin_of(given.endpoint).host)):
        return given
    # On Azure's own hosts a path can only be a container, as in a container's SAS URL.
    root = urlsplit(given.endpoint)._replace(path="").geturl()
    return replace(given, endpoint=root) if known["service"] == service else Connection()


def _if_for(account: str, connection: Connection) -> Connection:
    """Drop a setting that belongs to another account."""
    if connection.account in ("", account):
        return connection
    log.warning(
        "%s is for the account %s, so %s does not use it", connection.source, connection.account, account
    )
    return Connection()


def _tokens(context: Context, transport: HttpClient, endpoint: str) -> list[Identity]:
    tokens: list[Identity] = []
    if (principal := Principal.from_environment(context.env)).client_id:
        tokens.append(principal.identity(context, transport))
    if token := context.env.get("AZURE_ACCESS_TOKEN"):
        tokens.append(Bearer("the access token", "AZURE_ACCESS_TOKEN", lambda: Token(token, math.inf)))
    if tokens and not endpoint.startswith("https:"):
        log.warning("%s is not used, as %s is not https", tokens[0], endpoint)
        return []
    return tokens


def _sas_in(query: str) -> str:
    pairs = [p for p in query.split("&") if p.partition("=")[0].lower() not in (*_SELECTORS, *_OPERATION)]
    return "&".join(pairs) if any(pair.startswith("sig=") for pair in pairs) else ""
