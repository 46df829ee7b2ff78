"""What Azure's Blob and Files services share: requests, errors and listings in XML."""

import base64
import io
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.types import Checksum, Entry
from initializer.net.response import Response, changed, failure, pinned_body, range_header
from initializer.sources.azure.account import Account, Location
from initializer.sources.azure.auth import Sas, SharedKey
from initializer.sources.base import Context
from initializer.sources.identity import ANONYMOUS, Identities, Identity
from initializer.sources.objectstore import ObjectStore

API_VERSION = "2023-11-03"
_CONTAINER = re.compile(r"\$?[a-z0-9][a-z0-9-]*")
_LARGEST_PAGE = 64 * 2**20


class AzureStore(ObjectStore):
    # "container" or "share", for messages.
    noun: str
    # The role that lets a token read.
    reader_role: str
    service_headers: Mapping[str, str] = {}

    def __init__(self, context: Context, account: Account, location: Location) -> None:
        super().__init__(context, location.path)
        if not _CONTAINER.fullmatch(location.container):
            raise BadConfig(
                f"{location.uri} names no valid {self.noun}",
                f"begin the path with the {self.noun}, whose name has only small letters, digits and '-'.",
            )
        if not account.identities:
            raise Denied(f"{location.uri} cannot be read without credentials", account.how_to_sign_in)
        self.uri = location.uri
        self.origin = f"{account.endpoint}/{location.container}"
        self.selectors = location.selectors
        self.account = account
        self.container = location.container
        self._identities = Identities(account.transport, account.identities, self._refusal)

    def request(
        self, method: str, key: str, query: Mapping[str, str], headers: Mapping[str, str] | None = None
    ) -> Response:
        """An empty key is the container itself."""
        url = self.origin + ("/" + quote(key, errors="replace") if key else "")
        if pairs := {name: value for name, value in (self.selectors | dict(query)).items() if value}:
            url += "?" + urlencode(pairs, quote_via=quote, errors="replace")
        return self.send(method, url, headers or {}, key)

    def send(self, method: str, url: str, headers: Mapping[str, str], key: str) -> Response:
        sent = {"x-ms-version": API_VERSION, **self.service_headers, **headers}
        return self._identities.request(method, url, sent, self._subject(key))

    def read_version(
        self, method: str, entry: Entry, query: Mapping[str, str], headers: Mapping[str, str]
    ) -> Response:
        """The reply for a listed entry, if it is still the one that was listed."""
        response = self.request(method, entry.key, query, headers)
        if response.status not in (200, 206, 404):
            raise self.failure(response, entry.key)
        # A past version's own ID is its pin.
        if response.status == 404 or not (entry.version_id or etag_of(response) == entry.version):
            response.close()
            raise changed(entry.key)
        return response

    def read_range(
        self, entry: Entry, start: int, end: int | None, query: Mapping[str, str], headers: Mapping[str, str]
    ) -> Response:
        span = {f"x-ms-{name.lower()}": value for name, value in range_header(start, end).items()}
        return pinned_body(self.read_version("GET", entry, query, {**headers, **span}), entry, start, end)

    def listed(self, response: Response, *tags: str) -> Iterator[ElementTree.Element]:
        """A listing's elements with these tags. Each is emptied after use: a page's tree takes 30 MiB."""
        if response.status != 200:
            raise self.failure(response, "")
        element, depth = None, 0
        document = io.BytesIO(response.read(_LARGEST_PAGE))
        try:
            for event, element in ElementTree.iterparse(document, ("start", "end")):
                depth += 1 if event == "start" else -1
                # Deeper down are the names of a user's metadata, which may be any of these too.
                if event == "end" and depth <= 2 and element.tag in tags:
                    yield element
                    element.clear()
        except (ElementTree.ParseError, LookupError, ValueError):
            raise self.garbled() from None
        if element is None or element.tag != "EnumerationResults":
            raise self.garbled()

    def listed_size(self, item: ElementTree.Element) -> int:
        if not (text := item.findtext("Properties/Content-Length", "")).isdecimal():
            raise self.garbled()
        return int(text)

    def garbled(self) -> Transient:
        return Transient(f"{self.origin} does not answer as Azure Storage does", "check the endpoint.")

    def failure(self, response: Response, key: str) -> InitializerError:
        code, subject = error_code(response), self._subject(key)
        error = failure(response, subject, detail=code)
        if code in ("ContainerNotFound", "ShareNotFound"):
            return NotFound(
                f"the {self.noun} of {self.uri} does not exist",
                f"check the {self.noun}'s name.",
            )
        if code in ("BlobArchived", "BlobBeingRehydrated"):
            return Denied(f"{subject} is archived", "move it to an online tier, and wait until that ends.")
        if code == "BlobUsesCustomerSpecifiedEncryption":
            return Denied(
                f"{subject} is encrypted with a customer-provided key", "store it under an encryption scope."
            )
        if code in ("SharingViolation", "ClientCacheFlushDelay", "FileLockConflict"):
            return Transient(f"{subject} is in use by an SMB client ({code})", "close it there.")
        return changed(subject) if code == "DeletePending" else error

    def _subject(self, key: str) -> str:
        return f"{self.container}/{key}" if key else self.uri

    def _refusal(self, response: Response, identity: Identity, subject: str) -> Denied | None:
        code = error_code(response)
        # To strangers, a private container is "not found" and a private account is a conflict.
        hidden = identity is ANONYMOUS and code in ("ResourceNotFound", "PublicAccessNotPermitted")
        if response.status not in (401, 403) and not hidden:
            return None
        response.error_text()
        if identity is ANONYMOUS:
            fix = self.account.how_to_sign_in
        elif isinstance(identity, Sas):
            fix = identity.fix()
        elif isinstance(identity, SharedKey):
            fix = "check that the key is this account's, that the account allows keys, and the node's clock."
        elif response.status == 401:
            fix = "give a current token from the account's own tenant."
        else:
            fix = f"give it the role {self.reader_role}."
        if code == "AuthorizationFailure":
            fix += " The account's firewall must also admit this network."
        status = f"HTTP {response.status} {code}".rstrip()
        return Denied(f"access to {subject} is denied to {identity.name}: {status}", fix)


def error_code(response: Response) -> str:
    return response.headers.get("x-ms-error-code", "")[:80]


def etag_of(response: Response) -> str:
    """Without its quotes, which listings may leave out."""
    return response.headers.get("etag", "").strip('"')


def listed_etag(item: ElementTree.Element) -> str:
    return item.findtext("Properties/Etag", "").strip('"')


def listed_name(item: ElementTree.Element) -> str:
    """A name that XML cannot hold comes percent-encoded."""
    name = item.find("Name")
    text = "" if name is None else name.text or ""
    return unquote(text) if name is not None and name.get("Encoded") == "true" else text


def md5_checksum(text: str | None) -> Checksum | None:
    """The property is whatever the uploader set, and some set a hex digest or nonsense."""
    try:
        value = base64.b64decode(text or "", validate=True)
    except ValueError:
        return None
    return Checksum("md5", value) if len(value) == 16 else None
