"""`modelscope://owner/name[:revision]`: a model repository on ModelScope."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from urllib.parse import quote, urlencode

from pydantic import AliasPath, ConfigDict, Field
from pydantic.alias_generators import to_pascal

from initializer.core.errors import InitializerError, NotFound, UnsafeContent
from initializer.core.paths import clean_path
from initializer.core.types import Entry
from initializer.core.urls import Url
from initializer.http.response import Response
from initializer.sources import rest
from initializer.sources.base import Context, Source
from initializer.sources.credentials import Credential, bare_token
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.hubs.repository import IF_PRIVATE, HubRepository

_SITES = ("https://modelscope.cn", "https://www.modelscope.ai")
# A listing has no pages, and is cut off at this length with no warning.
_MAX_LISTED_ENTRIES = 3000
_TOKEN_FIX = "set MODELSCOPE_API_TOKEN to a token that may read it."


class _RepoFile(rest.Document):
    model_config = ConfigDict(alias_generator=to_pascal)

    type: str
    path: str
    size: rest.ByteCount | None = None
    sha256: str = ""
    # The last commit to change the file, at which it can be read whatever happens to the branch.
    revision: str = ""


class _RepoListing(rest.Document):
    success: bool = Field(True, alias="Success")
    message: str = Field("", alias="Message")
    nodes: list[_RepoFile] | None = Field(None, validation_alias=AliasPath("Data", "Files"))
    head: str | None = Field(None, validation_alias=AliasPath("Data", "LatestCommitter", "Id"))
    short_head: str | None = Field(None, validation_alias=AliasPath("Data", "LatestCommitter", "ShortId"))

    def commit(self) -> str | None:
        """Return the head commit's full id. The listing abbreviates it, but its changed files have it."""
        if not (start := self.head or self.short_head):
            return None
        candidates = (start, *(node.revision for node in self.nodes or ()))
        return next((name for name in candidates if _is_commit(name) and name.startswith(start)), None)


def create(url: Url, context: Context) -> Source:
    for variable in ("MODELSCOPE_ENDPOINT", "MODELSCOPE_DOMAIN"):
        if variable in context.env:
            return ModelScopeSource(context, url, [str(checked_endpoint(context.env[variable], variable))])
    return ModelScopeSource(
        context, url, _SITES[:: -1 if context.env.flag("MODELSCOPE_PREFER_AI_SITE") else 1]
    )


class ModelScopeSource(HubRepository):
    def __init__(self, context: Context, url: Url, sites: Sequence[str]) -> None:
        """The first of `sites` that has the repository serves it."""
        token = bare_token(context.env.get("MODELSCOPE_API_TOKEN", ""))
        credential = Credential.bearer(token, "MODELSCOPE_API_TOKEN", IF_PRIVATE + _TOKEN_FIX)
        if token:
            # Older endpoints read the cookie, and newer ones the header.
            credential = replace(
                credential, headers={**credential.headers, "Cookie": f"m_session_id={token}"}
            )
        super().__init__(context, url, "master", credential)
        self._sites = sites
        self._api = ""
        self.origin = f"{sites[0]}/{self._repository}"

    def _list(self) -> tuple[str | None, Iterator[Entry | None]]:
        for site in self._sites:
            self._api = f"{site}/api/v1/models/{quote(self._repository)}/repo"
            try:
                listing = self._listing(self._revision, "", recursive=True)
            except NotFound as error:
                absent = error
            else:
                commit = listing.commit()
                nodes = self._complete(listing.nodes or [], commit or self._revision, "")
                return commit, (None if node.type == "tree" else _entry(node) for node in nodes)
        raise absent

    def _complete(self, nodes: list[_RepoFile], revision: str, directory: str) -> Iterator[_RepoFile]:
        """Yield everything below `directory`, given a recursive listing that may have been cut off."""
        if len(nodes) < _MAX_LISTED_ENTRIES:
            yield from nodes
            return
        children = self._listing(revision, directory, recursive=False).nodes or []
        if len(children) == _MAX_LISTED_ENTRIES:
            raise UnsafeContent(
                f"ModelScope lists only {_MAX_LISTED_ENTRIES} of the entries in /{directory} of {self.uri}",
                "spread them over subdirectories, or use the repository's https://....git address.",
            )
        for child in children:
            yield child
            if child.type == "tree":
                # Only a directory that is really below this one is entered, so the recursion ends.
                parent = clean_path(child.path, self._context.settings.max_depth).rpartition("/")[0]
                if parent != directory.strip("/"):
                    raise UnsafeContent(
                        f"ModelScope lists {child.path} in /{directory}", "check the endpoint."
                    )
                below = self._listing(revision, child.path, recursive=True).nodes or []
                yield from self._complete(below, revision, child.path)

    def _listing(self, revision: str, directory: str, *, recursive: bool) -> _RepoListing:
        query = {"Revision": revision, "Recursive": recursive} | ({"Root": directory} if directory else {})
        document = self._context.retry(
            lambda: self._get(f"{self._api}/files?{urlencode(query, errors='replace')}").json()
        )
        listing = rest.parsed(
            _RepoListing, document, f"the listing of {self.uri}", "check MODELSCOPE_ENDPOINT."
        )
        if not listing.success:
            raise self._not_found(self.uri, rest.excerpt(listing.message))
        return listing

    def _file_url(self, entry: Entry) -> str:
        query = {"Revision": entry.version_id or self._revision, "FilePath": entry.key}
        return f"{self._api}?{urlencode(query, errors='replace')}"

    def _error_for(self, response: Response, subject: str) -> InitializerError:
        detail = response.explanation
        if response.status == 404:
            return self._not_found(subject, detail or "HTTP 404")
        return self._credential.error_for(response, subject, detail)

    def _not_found(self, subject: str, detail: str) -> NotFound:
        return NotFound(
            f"nothing found at {subject} ({detail}; {self._credential.how_we_asked})",
            f"check the name and the revision; if it is private, {_TOKEN_FIX}",
        )


def _is_commit(text: str) -> bool:
    return rest.hex_checksum("git-sha1", text) is not None


def _entry(node: _RepoFile) -> Entry:
    checksum = rest.hex_checksum("sha256", node.sha256)
    commit = node.revision if _is_commit(node.revision) else None
    version = checksum.value.hex() if checksum else commit
    return Entry(node.path, node.path, node.size, version, checksum, version_id=commit)
