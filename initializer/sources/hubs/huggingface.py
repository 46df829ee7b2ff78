"""`hf://owner/name[:revision]`: a model repository on the Hugging Face Hub, at one commit."""

import os
import re
from collections.abc import Iterator
from urllib.parse import quote

from pydantic import AliasChoices, AliasPath, Field

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.redaction import hide, redact_url
from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.net.response import Response, failure
from initializer.sources import replies
from initializer.sources.base import Context, Source
from initializer.sources.hubs.repository import HubRepository
from initializer.sources.paging import Page, pages

_NEXT_PAGE = re.compile(r'<[^<>?]*\?([^<>]+)>\s*;\s*rel="?next\b')
_SECONDS_TO_RESET = re.compile(r";\s*t\s*=\s*(\d+)")
_TOKEN_FIX = "set HF_TOKEN, or HF_TOKEN_PATH to a file, to a token that may read it."
_ENDPOINT_FIX = "check HF_ENDPOINT."


class _Revision(replies.Document):
    sha: str


class _Node(replies.Document):
    type: str
    path: str
    oid: str = ""
    size: replies.ByteCount | None = Field(
        None, validation_alias=AliasChoices(AliasPath("lfs", "size"), "size")
    )
    lfs_oid: str | None = Field(None, validation_alias=AliasPath("lfs", "oid"))


def create(url: Url, context: Context) -> Source:
    return HuggingFaceSource(context, url)


class HuggingFaceSource(HubRepository):
    def __init__(self, context: Context, url: Url) -> None:
        token = _token(context.env)
        super().__init__(context, url, "main", {"Authorization": f"Bearer {token}"} if token else {})
        self._commit = self._revision
        self._endpoint = replies.endpoint_url(context.env.get("HF_ENDPOINT", "https://huggingface.co"))
        self._api = f"{self._endpoint}/api/models/{quote(self._repository)}"
        self.origin = redact_url(f"{self._endpoint}/{self._repository}")

    def _list(self) -> tuple[str, Iterator[Entry]]:
        url = f"{self._api}/revision/{quote(self._revision, safe='')}"
        document = self._context.retry(lambda: self._get(url).json())
        commit = replies.parsed(_Revision, document, f"the revision of {self.uri}", _ENDPOINT_FIX).sha
        self._commit = quote(commit, safe="")
        listing = pages(self._context.retry, self._page, self.uri)
        return commit, (entry for page in listing for entry in page.entries)

    def _page(self, query: str) -> Page:
        response = self._get(f"{self._api}/tree/{self._commit}?{query or 'recursive=true&expand=false'}")
        nodes = replies.parsed(list[_Node], response.json(), f"the listing of {self.uri}", _ENDPOINT_FIX)
        # Only the link's query is taken, because a mirror may pass on a link to the Hub itself.
        following = _NEXT_PAGE.search(response.headers.get("link", ""))
        files = [_entry(node) for node in nodes if node.type == "file"]
        folders = [f"{node.path}/" for node in nodes if node.type != "file"]
        return Page(files, folders, following[1] if following else "")

    def _file_url(self, entry: Entry) -> str:
        return f"{self._endpoint}/{quote(self._repository)}/resolve/{self._commit}/{quote(entry.key)}"

    def _failure(self, response: Response, subject: str) -> InitializerError:
        code = response.headers.get("x-error-code")
        detail = replies.excerpt(response.headers.get("x-error-message", ""))
        # To a stranger the Hub answers 401 for a private repository and for a missing one alike.
        fix = _TOKEN_FIX if self._headers else f"check the name; if it is private, {_TOKEN_FIX}"
        error = failure(response, subject, detail=detail, denied_fix=fix)
        if code == "GatedRepo":
            return Denied(f"{self.uri} is gated", f"accept its terms at {self.origin}, and {_TOKEN_FIX}")
        if code == "RevisionNotFound":
            return NotFound(
                f"{self.uri} has no revision {self._revision}", "name a branch, a tag or a commit."
            )
        if code == "RepoNotFound":
            return NotFound(
                f"{self.uri} does not exist, or is private", f"check the name; if it is private, {_TOKEN_FIX}"
            )
        if response.status == 429 and isinstance(error, Transient):
            reset = _SECONDS_TO_RESET.search(response.headers.get("ratelimit", ""))
            return Transient(
                error.cause,
                "set HF_TOKEN for a higher rate limit, or raise STORAGE_RETRY_SECONDS above 300.",
                retry_after=float(reset[1]) if reset else error.retry_after,
            )
        return error


def _entry(file: _Node) -> Entry:
    if file.lfs_oid is not None:
        # `file.oid` is then the pointer's. The content's hash is masked until a gate is passed.
        checksum = replies.hex_checksum("sha256", file.lfs_oid)
    else:
        checksum = replies.hex_checksum("git-sha1", file.oid) or replies.hex_checksum("git-sha256", file.oid)
    version = checksum.value.hex() if checksum else file.oid or None
    return Entry(file.path, file.path, file.size, version, checksum)


def _token(env: Environment) -> str | None:
    if token := env.first("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        return token
    cache = env.get("XDG_CACHE_HOME") or os.path.join(env.get("HOME", "/"), ".cache")
    path = env.get("HF_TOKEN_PATH") or os.path.join(env.get("HF_HOME", f"{cache}/huggingface"), "token")
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            token = file.read(2**16).strip()
    except OSError as error:
        if "HF_TOKEN_PATH" not in env:
            return None
        raise BadConfig(
            f"HF_TOKEN_PATH names {path}, which cannot be read ({error.strerror})",
            "mount the token there, readable by this UID.",
        ) from None
    hide(token)
    return token
