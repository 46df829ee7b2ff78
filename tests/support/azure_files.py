"""A stand-in for one Azure Files share, which no emulator offers. It is an upstream for a FaultProxy.

Microsoft's own signer checks each signature, and the differential test has Microsoft's client read from it.
"""

import base64
import hashlib
import re
from collections.abc import Mapping
from types import SimpleNamespace
from urllib.parse import quote
from xml.sax.saxutils import escape

from tests.support.azurite import ACCOUNT, KEY
from tests.support.wire import Reply, Request

HOST = f"{ACCOUNT}.file.core.windows.net"
SAS = "sv=2023-11-03&sr=s&sp=rl&sig=c2hhcmUtc2lnbmF0dXJl%2B"
TOKEN = "a-token-for-the-share"


def error_reply(status: int, code: str) -> Reply:
    body = f"<?xml version='1.0'?><Error><Code>{code}</Code><Message>Refused.</Message></Error>"
    return Reply(status, {"x-ms-error-code": code, "content-type": "application/xml"}, body.encode())


class Share:
    name = "share"

    def __init__(self) -> None:
        self.page_size = 5000
        # An NFS share needs a recent API version, and lists no ETags or dates.
        self.nfs = False
        self.modified = "Mon, 01 Jan 2024 00:00:00 GMT"
        # Headers that an uploader set on a file, such as a Content-MD5 that is out of date.
        self.properties: dict[str, dict[str, str]] = {}
        self._files: dict[str, tuple[bytes, bytes]] = {}

    def replace(self, files: Mapping[str, bytes]) -> None:
        self._files = {path: (content, hashlib.md5(content).digest()) for path, content in files.items()}

    def uri(self, path: str = "") -> str:
        return f"https://{HOST}/{self.name}/{path}"

    def env(self, endpoint: str) -> dict[str, str]:
        string = f"AccountName={ACCOUNT};AccountKey={KEY};FileEndpoint={endpoint}"
        return {"AZURE_STORAGE_CONNECTION_STRING": string}

    def __call__(self, request: Request) -> Reply:
        if not _is_authorized(request):
            return error_reply(403, "AuthenticationFailed")
        share, _, path = request.path[1:].partition("/")
        if share != self.name:
            return error_reply(404, "ShareNotFound")
        if self.nfs and request.headers["x-ms-version"] < "2025-05-05":
            return error_reply(400, "FeatureVersionMismatch")
        if self.nfs and ("include" in request.query or "x-ms-file-extended-info" in request.headers):
            return error_reply(400, "InvalidQueryParameterValue")
        if request.headers.get("x-ms-allow-trailing-dot") != "true":
            path = path.rstrip(".")
        if request.query.get("comp") == "list":
            return self._listing(request, f"{path.rstrip('/')}/".lstrip("/"))
        if path not in self._files:
            return error_reply(404, "ResourceNotFound")
        content, md5 = self._files[path]
        headers = {"etag": _etag(md5), "last-modified": self.modified, "content-length": str(len(content))}
        headers |= {"content-md5": _base64(md5)} | self.properties.get(path, {})
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("x-ms-range", ""))
        if not span:
            return Reply(200, headers, content if request.method == "GET" else b"")
        if not (part := content[int(span[1]) : int(span[2] or len(content)) + 1]):
            return error_reply(416, "InvalidRange")
        headers["content-range"] = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(content)}"
        headers["x-ms-content-md5"] = headers.pop("content-md5")
        if request.headers.get("x-ms-range-get-content-md5") == "true":
            if len(part) > 4 * 2**20:
                return error_reply(400, "OutOfRangeInput")
            headers["content-md5"] = _base64(hashlib.md5(part).digest())
        return Reply(206, headers, part)

    def _listing(self, request: Request, folder: str) -> Reply:
        below = (path.removeprefix(folder) for path in self._files if path.startswith(folder))
        names = sorted({path.partition("/")[0] for path in below})
        if folder and not names:
            return error_reply(404, "ResourceNotFound")
        first = int(request.query.get("marker") or 0)
        items = [self._item(request, folder, name) for name in names[first : first + self.page_size]]
        following = first + self.page_size if first + self.page_size < len(names) else ""
        body = (
            f'<?xml version="1.0" encoding="utf-8"?><EnumerationResults ServiceEndpoint="https://{HOST}/" '
            f'ShareName="{self.name}" DirectoryPath="{quote(folder)}"><Prefix/><Entries>{"".join(items)}'
            f"</Entries><NextMarker>{following}</NextMarker></EnumerationResults>"
        )
        return Reply(200, {"content-type": "application/xml"}, body.encode("utf-8-sig"))

    def _item(self, request: Request, folder: str, name: str) -> str:
        tag = (
            f'<Name Encoded="true">{quote(name)}</Name>'
            if "\uffff" in name
            else f"<Name>{escape(name)}</Name>"
        )
        if folder + name not in self._files:
            return f"<Directory>{tag}<Properties/></Directory>"
        content, md5 = self._files[folder + name]
        included = request.query.get("include", "").lower().split(",")
        etag = f"<Etag>{_etag(md5)}</Etag>" if "etag" in included else ""
        date = f"<Last-Modified>{self.modified}</Last-Modified>" if "timestamps" in included else ""
        size = f"<Content-Length>{len(content)}</Content-Length>"
        return f"<File>{tag}<Properties>{size}{date}{etag}</Properties></File>"


def _base64(digest: bytes) -> str:
    return base64.b64encode(digest).decode()


def _etag(md5: bytes) -> str:
    return f'"0x{md5.hex()[:15].upper()}"'


def _is_authorized(request: Request) -> bool:
    from azure.core.pipeline.transport import HttpRequest
    from azure.storage.blob._shared.authentication import SharedKeyCredentialPolicy

    given = request.headers.get("authorization")
    if given == f"Bearer {TOKEN}":
        return request.headers.get("x-ms-file-request-intent") == "backup"
    if given is None:
        return request.query.get("sig") == "c2hhcmUtc2lnbmF0dXJl+"
    copy = HttpRequest(request.method, f"https://{HOST}{request.target}", request.headers)
    signing = SimpleNamespace(http_request=copy, context=SimpleNamespace(transport=None))
    SharedKeyCredentialPolicy(ACCOUNT, KEY).on_request(signing)
    return given == copy.headers["Authorization"]
