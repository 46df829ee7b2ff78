"""`hf://owner/name[:revision]`: a model repository on the Hugging Face Hub, at one commit."""

import os
import re
from collections.abc import Iterator
from urllib.parse import quote

from pydantic import AliasChoices, AliasPath, Field

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.http.response import Response
from initializer.sources import rest
from initializer.sources.base import Context, Source
from initializer.sources.credentials import Credential, credential_in, is_on, read_token
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.hubs.repository import IF_PRIVATE, HubRepository
from initializer.sources.objectstore import Page, pages

_NEXT_PAGE = re.compile(r'<[^<>?]*\?([^<>]+)>\s*;\s*rel="?next\b')
_NO_TOKEN = "HF_HUB_DISABLE_IMPLICIT_TOKEN"
_TOKEN_FIX = "set HF_TOKEN, or HF_TOKEN_PATH to a file, to a token that may read it."
_ENDPOINT_FIX = "check HF_ENDPOINT."


class _Revision(rest.Document):
    sha: str


class _TreeNode(rest.Document):
    type: str
    path: str
    oid: str = ""
    size: rest.ByteCount | None = Field(None, validation_alias=AliasChoices(AliasPath("lfs", "size"), "size"))
    lfs_oid: str | None = Field(None, validation_alias=AliasPath("lfs", "oid"))


def create(url: Url, context: Context) -> Source:
    return HuggingFaceSource(context, url)


class HuggingFaceSource(HubRepository):
    def __init__(self, context: Context, url: Url) -> None:
        self._endpoint = checked_endpoint(
            context.env.get("HF_ENDPOINT", "https://huggingface.co"), "HF_ENDPOINT"
        )
        credential = credential_in(self._endpoint, "HF_ENDPOINT", _ENDPOINT_FIX) or _token_credential(
            context.env
        )
        super().__init__(context, url, "main", credential)
        self._commit = self._revision
        self._api = f"{self._endpoint}/api/models/{quote(self._repository)}"
        self._files = f"{self._endpoint}/{quote(self._repository)}/resolve"
        self.origin = f"{self._endpoint}/{self._repository}"

    def _list(self) -> tuple[str, Iterator[Entry | None]]:
        url = f"{self._api}/revision/{quote(self._revision, safe='', errors='replace')}"
        document = self._context.retry(lambda: self._get(url).json())
        commit = rest.parsed(_Revision, document, f"the revision of {self.uri}", _ENDPOINT_FIX).sha
        if rest.hex_checksum("git-sha1", self._revision) and commit.lower() != self._revision.lower():
            raise NotFound(
                f"{self._endpoint} offers the commit {rest.excerpt(commit)} in place of {self._revision}",
                "use a mirror that keeps every revision, or name a commit that this one has.",
            )
        self._commit = quote(commit, safe="")
        listing = pages(self._context.retry, self._page, self.uri)
        return commit, (
            entry for page in listing for entry in (*page.entries, *[None] * len(page.directories))
        )

    def _page(self, query: str) -> Page:
        response = self._get(f"{self._api}/tree/{self._commit}?{query or 'recursive=true&expand=false'}")
        nodes = rest.parsed(list[_TreeNode], response.json(), f"the listing of {self.uri}", _ENDPOINT_FIX)
        # Only the link's query is taken, because a mirror may pass on a link to the Hub itself.
        following = _NEXT_PAGE.search(response.headers.get("link", ""))
        files = [_entry(node) for node in nodes if node.type == "file"]
        directories = [f"{node.path}/" for node in nodes if node.type != "file"]
        return Page(files, directories, following[1] if following else "")

    def _file_url(self, entry: Entry) -> str:
        return f"{self._files}/{self._commit}/{quote(entry.key)}"

    def _error_for(self, response: Response, subject: str) -> InitializerError:
        code = response.headers.get("x-error-code")
        detail = rest.excerpt(response.headers.get("x-error-message", ""))
        error = self._credential.error_for(response, subject, detail)
        asked = self._credential.how_we_asked
        if code == "GatedRepo":
            return Denied(
                f"{self.uri} is gated, and {asked}", f"accept its terms at {self.origin}, and {_TOKEN_FIX}"
            )
        if code == "RevisionNotFound":
            return NotFound(
                f"{self.uri} has no revision {self._revision}", "name a branch, a tag or a commit."
            )
        if code == "RepoNotFound":
            return NotFound(f"{self.uri} does not exist, or is private ({asked})", self._credential.fix)
        if response.status == 429 and isinstance(error, Transient):
            return Transient(
                error.cause,
                "set HF_TOKEN for a higher rate limit, or share one download through STORAGE_CACHE.",
                retry_after=error.retry_after,
            )
        return error


def _entry(file: _TreeNode) -> Entry:
    if file.lfs_oid is not None:
        # `file.oid` is then the pointer's. The content's hash is hidden until any terms are accepted.
        checksum = rest.hex_checksum("sha256", file.lfs_oid)
    else:
        checksum = rest.hex_checksum("git-sha1", file.oid) or rest.hex_checksum("git-sha256", file.oid)
    version = checksum.value.hex() if checksum else file.oid or None
    return Entry(file.path, file.path, file.size, version, checksum)


def _token_credential(env: Environment) -> Credential:
    """Return the token from the first place that has one, in huggingface_hub's order."""
    fix = IF_PRIVATE + _TOKEN_FIX
    if is_on(_NO_TOKEN, env.get(_NO_TOKEN, "")):
        return Credential.anonymous(f"{IF_PRIVATE}unset {_NO_TOKEN}.")
    for variable in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        if variable in env:
            return Credential.bearer(env[variable], variable, fix)
    cache = env.get("XDG_CACHE_HOME") or os.path.join(env.get("HOME", "/"), ".cache")
    path = env.get("HF_TOKEN_PATH") or os.path.join(env.get("HF_HOME", f"{cache}/huggingface"), "token")
    try:
        return Credential.bearer(read_token(path, "HF_TOKEN_PATH"), path, fix)
    except BadConfig:
        if "HF_TOKEN_PATH" in env:
            raise
        return Credential.anonymous(fix)
