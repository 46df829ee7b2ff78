"""Stand-ins for the Hugging Face Hub and ModelScope, written from their clients' source.

Each is a function from a request to a reply, to be a FaultProxy's upstream.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from urllib.parse import unquote

from tests.support.wire import Reply, Request

REPOSITORY = "acme/model"
TOKEN = "hub-token-5f0c2e91"


def json_reply(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    return Reply(
        status, {"content-type": "application/json", **(headers or {})}, json.dumps(document).encode()
    )


def file_reply(request: Request, content: bytes) -> Reply:
    if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))):
        return Reply(200, {}, content)
    start, end = int(match[1]), min(len(content), int(match[2] or len(content)) + 1)
    return Reply(206, {"content-range": f"bytes {start}-{end - 1}/{len(content)}"}, content[start:end])


def own_address(request: Request) -> str:
    return f"{'https' if request.secure else 'http'}://{request.headers['host']}"


class SignedLinks:
    """A content server whose links stop working at `expire()`."""

    def __init__(self) -> None:
        # None: the address at which the hub itself was reached.
        self.address: str | None = None
        self._contents: dict[str, bytes] = {}
        self._signature = 0

    def add(self, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        self._contents[digest] = content
        return digest

    def link(self, request: Request, digest: str) -> str:
        return f"{self.address or own_address(request)}/cdn/{digest}?Signature=signed-{self._signature}"

    def expire(self) -> None:
        self._signature += 1

    def __contains__(self, digest: str) -> bool:
        return digest in self._contents

    def __call__(self, request: Request) -> Reply:
        if request.query.get("Signature") != f"signed-{self._signature}":
            return Reply(403, {}, b"Request has expired")
        return file_reply(request, self._contents[request.path.removeprefix("/cdn/")])


def is_from_cdn(request: Request) -> bool:
    return request.path.startswith("/cdn/")


class _Repository:
    default_branch: str

    def __init__(self, name: str = REPOSITORY, token: str | None = TOKEN) -> None:
        self.name = name
        self.token = token
        self.cdn = SignedLinks()
        self._commits: dict[str, dict[str, tuple[bytes, str]]] = {}
        self._branches: dict[str, str] = {}

    def commit(self, files: Mapping[str, bytes], branch: str | None = None) -> str:
        commit = hashlib.sha1(str(len(self._commits)).encode()).hexdigest()
        self._commits[commit] = {path: (content, self.cdn.add(content)) for path, content in files.items()}
        self._branches[branch or self.default_branch] = commit
        return commit

    def _resolve(self, revision: str) -> str | None:
        return revision if revision in self._commits else self._branches.get(revision)

    def _paths(self, commit: str) -> list[tuple[str, bool]]:
        """Each path, and whether it is a file."""
        files = self._commits[commit]
        folders = {path[:end] for path in files for end, char in enumerate(path) if char == "/"}
        return sorted([(path, True) for path in files] + [(path, False) for path in folders])

    def _download(self, request: Request, commit: str, path: str) -> Reply:
        if path not in self._commits[commit]:
            return Reply(404, {"x-error-code": "EntryNotFound"})
        content, digest = self._commits[commit][path]
        if path.endswith(".bin"):
            return Reply(302, {"location": self.cdn.link(request, digest)})
        return file_reply(request, content)


class HuggingFace(_Repository):
    """Files named *.bin are in LFS."""

    default_branch = "main"
    page_size = 1000
    gated = False

    def __call__(self, request: Request) -> Reply:
        if is_from_cdn(request):
            return self.cdn(request)
        target = request.target.partition("?")[0]
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", target)
        name, action, revision, path = map(unquote, match.groups())
        offered = request.headers.get("authorization")
        allowed = not self.token or offered == f"Bearer {self.token}"
        if offered and not allowed:
            return Reply(401, {"x-error-message": "Invalid credentials in Authorization header"})
        if name != self.name or not (allowed or self.gated):
            return Reply(404 if offered else 401, {"x-error-code": "RepoNotFound"})
        if not (commit := self._resolve(revision)):
            return Reply(404, {"x-error-code": "RevisionNotFound"})
        if action == "revision":
            return json_reply({"id": name, "sha": commit})
        if action == "tree":
            return self._page(request, commit, masked=not allowed)
        return self._download(request, commit, path) if allowed else Reply(401, {"x-error-code": "GatedRepo"})

    def _page(self, request: Request, commit: str, *, masked: bool) -> Reply:
        paths, start = self._paths(commit), int(request.query.get("cursor", 0))
        end = start + self.page_size
        link = f'<{own_address(request)}{request.path}?recursive=true&cursor={end}>; rel="next"'
        page = [self._describe(commit, path, is_file, masked) for path, is_file in paths[start:end]]
        return json_reply(page, headers={"link": link} if end < len(paths) else {})

    def _describe(self, commit: str, path: str, is_file: bool, masked: bool) -> dict[str, object]:
        if not is_file:
            return {"type": "directory", "oid": "0" * 40, "size": 0, "path": path}
        content, digest = self._commits[commit][path]
        item = {"type": "file", "size": len(content), "path": path}
        if path.endswith(".bin"):
            item["lfs"] = {"oid": "*" * 64 if masked else digest, "size": len(content), "pointerSize": 133}
            content = f"a pointer to {digest}".encode()
        return item | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()}


class ModelScope(_Repository):
    default_branch = "master"
    names_its_commit = True

    def __call__(self, request: Request) -> Reply:
        if is_from_cdn(request):
            return self.cdn(request)
        name, listing = re.fullmatch(r"/api/v1/models/([^/]+/[^/]+)/repo(/files)?", request.path).groups()
        if self.token and request.headers.get("cookie") != f"m_session_id={self.token}":
            return json_reply({"Code": 10010101001, "Success": False, "Message": "not logged in"}, 401)
        commit = self._resolve(request.query["Revision"])
        if name != self.name or not commit:
            return json_reply({"Code": 10010205001, "Success": False, "Message": "record not found"}, 404)
        if not listing:
            return self._download(request, commit, request.query["FilePath"])
        root, recursive = request.query.get("Root", ""), request.query["Recursive"] == "True"
        files = [
            self._describe(commit, path, is_file)
            for path, is_file in self._paths(commit)
            if path.rpartition("/")[0] == root or (recursive and path.startswith(f"{root}/".lstrip("/")))
        ]
        latest = {"Id": "", "ShortId": commit[:8] if self.names_its_commit else ""}
        return json_reply(
            {"Code": 200, "Success": True, "Data": {"Files": files[:3000], "LatestCommitter": latest}}
        )

    def _describe(self, commit: str, path: str, is_file: bool) -> dict[str, object]:
        content, digest = self._commits[commit][path] if is_file else (b"", "")
        kind = "blob" if is_file else "tree"
        return {"Path": path, "Type": kind, "Size": len(content), "Sha256": digest, "Revision": commit}
