"""Where an Azure URI's requests go, and which of the pod's credentials may go with them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from azure.core.utils import parse_connection_string
from azure.storage.blob import BlobServiceClient

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.redaction import hide
from initializer.net.transport import Transport, origin_of
from initializer.sources.azure.auth import Sas, SharedKey
from initializer.sources.azure.principal import Principal
from initializer.sources.base import Context
from initializer.sources.identity import ANONYMOUS, Bearer, Identity, Token

Service = Literal["blob", "file"]

_AZURE_HOST = re.compile(
    r"(?P<account>[^.]+?)(-secondary)?\.([^.]+\.)?(?P<service>blob|file)\."
    r"(core\.(windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)|storage\.azure\.net)"
)
# These choose what to read, and the others come along when a listing's URL is pasted. The rest is a SAS.
_SELECTORS = ("snapshot", "versionid", "sharesnapshot")
_OPERATION = ("restype", "comp")


@dataclass(frozen=True)
class Account:
    # With no query and no trailing slash.
    endpoint: str
    transport: Transport
    identities: Sequence[Identity]
    # The fix when there are none that work.
    how_to_sign_in: str = (
        "add a SAS token to the URI, or set AZURE_STORAGE_ACCESS_KEY, AZURE_STORAGE_CONNECTION_STRING "
        "or AZURE_CLIENT_ID."
    )


class Location(NamedTuple):
    # For messages and the manifest.
    uri: str
    # Or share.
    container: str
    path: str
    selectors: dict[str, str]


class Connection(NamedTuple):
    """What a connection string, or a service URL, says about one service."""

    account: str = ""
    endpoint: str = ""
    key: str = ""
    sas: str = ""

    @classmethod
    def from_url(cls, url: str, account: str = "") -> "Connection":
        url = url if "://" in url else f"https://{url}"
        known = _AZURE_HOST.fullmatch(origin_of(url).host)
        parts = urlsplit(url)
        endpoint = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        return cls(known["account"] if known else account, endpoint, sas=_sas_in(parts.query))

    @classmethod
    def from_string(cls, text: str, service: Service, where: str) -> "Connection":
        hide(text)
        text = ";".join(filter(None, map(str.strip, text.strip("'\"").split(";"))))
        try:
            terms = parse_connection_string(text)
            own = terms.get(f"{service}endpoint")
            if not own and "accountname" not in terms and terms.keys() & {"blobendpoint", "fileendpoint"}:
                return cls()
            # The Blob client reads only its own endpoint, and the last of two wins.
            client = BlobServiceClient.from_connection_string(f"{text};BlobEndpoint={own}" if own else text)
        except (ValueError, LookupError):
            raise BadConfig(
                f"{where} is not a connection string", "write it as AccountName=NAME;AccountKey=KEY."
            ) from None
        account = getattr(client.credential, "account_name", None) or terms.get("accountname", "")
        found = cls.from_url(own or client.url.replace(".blob.", f".{service}.", 1), account)
        key = getattr(client.credential, "account_key", "")
        return cls(
            account or found.account, found.endpoint, key, terms.get("sharedaccesssignature", found.sas)
        )


def locate(uri: str, service: Service, context: Context) -> tuple[Account, Location]:
    env = context.env
    # `#` is legal in a blob's name, so nothing is taken for a fragment.
    address, _, query = uri.partition("?")
    scheme, _, rest = address.partition("://")
    authority, _, full_path = rest.partition("/")
    container, _, path = full_path.lstrip("/").partition("/")
    named = Connection.from_url(f"{scheme}://{authority}")
    name = named.account or origin_of(named.endpoint).host.partition(".")[0]
    string, url = _configured(env, service, name)
    endpoint = url.endpoint or string.endpoint or named.endpoint
    transport = context.transport()

    signatures = dict.fromkeys(filter(None, (_sas_in(query), url.sas, string.sas)))
    identities: list[Identity] = [Sas(sas) for sas in signatures]
    identities += [SharedKey(name, string.key)] if string.key else []
    # A URI alone must not be able to draw the pod's credentials to a host that merely looks like Azure's.
    if url.endpoint or string.endpoint or named.account:
        key = env.first("AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_KEY")
        keys = [SharedKey(name, key)] if key else []
        tokens = _tokens(context, transport, endpoint)
        identities += [*tokens, *keys] if service == "blob" else [*keys, *tokens]
    identities += [ANONYMOUS] if service == "blob" else []

    selectors = {k.lower(): v for k, v in parse_qsl(query) if k.lower() in _SELECTORS}
    location = Location(f"{named.endpoint}/{full_path}", container, path, selectors)
    return Account(endpoint, transport, identities), location


def _configured(env: Environment, service: Service, account: str) -> tuple[Connection, Connection]:
    """The connection string and the service URL, each only if it could be this account's."""
    string = url = Connection()
    if text := env.get("AZURE_STORAGE_CONNECTION_STRING"):
        string = Connection.from_string(text, service, "AZURE_STORAGE_CONNECTION_STRING")
    if text := env.get("AZURE_SERVICE_URL"):
        url = Connection.from_url(text, env.get("AZURE_ACCOUNT_NAME", ""))
        if known := _AZURE_HOST.fullmatch(origin_of(url.endpoint).host):
            # On Azure's own hosts a path can only be a container, as in a container's SAS URL.
            root = urlsplit(url.endpoint)._replace(path="").geturl()
            url = url._replace(endpoint=root) if known["service"] == service else Connection()

    def if_ours(connection: Connection, variable: str) -> Connection:
        if connection.account in ("", account):
            return connection
        log.warning("%s is for the account %s, so %s does not use it", variable, connection.account, account)
        return Connection()

    return if_ours(string, "AZURE_STORAGE_CONNECTION_STRING"), if_ours(url, "AZURE_SERVICE_URL")


def _tokens(context: Context, transport: Transport, endpoint: str) -> list[Identity]:
    tokens: list[Identity] = []
    if (principal := Principal.from_environment(context.env)).client_id:
        tokens.append(principal.identity(context, transport))
    if token := context.env.get("AZURE_ACCESS_TOKEN"):
        tokens.append(Bearer("AZURE_ACCESS_TOKEN", lambda: Token(token, math.inf)))
    if tokens and not endpoint.startswith("https:"):
        log.warning("%s is not used, as %s is not https", tokens[0].name, endpoint)
        return []
    return tokens


def _sas_in(query: str) -> str:
    pairs = [p for p in query.split("&") if p.partition("=")[0].lower() not in (*_SELECTORS, *_OPERATION)]
    return "&".join(pairs) if any(pair.startswith("sig=") for pair in pairs) else ""
