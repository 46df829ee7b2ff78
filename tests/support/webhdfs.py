"""A stand-in for WebHDFS, as a FaultProxy's upstream. The tests that use it also run on real Hadoop."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from tests.support.hubs import json_reply, own_address
from tests.support.wire import Reply, Request


def is_for_datanode(request: Request) -> bool:
    return "namenoderpcaddress" in request.query


def remote_exception(status: int, name: str, message: str) -> Reply:
    return json_reply({"RemoteException": {"exception": name, "message": message}}, status)


class _File(NamedTuple):
    content: bytes
    inode: int


class WebHdfs:
    """Paths are absolute. Listings come in pages, as from Hadoop 2.8 on."""

    page_size = 1000

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._closed: set[str] = set()
        self._inodes = itertools.count(16386)

    def write(self, files: Mapping[str, bytes]) -> None:
        self._files = self._files | {path: _File(data, next(self._inodes)) for path, data in files.items()}

    def delete(self, path: str) -> None:
        self._files = {other: file for other, file in self._files.items() if other != path}

    def close_to_others(self, folder: str) -> None:
        self._closed.add(folder)

    def __call__(self, request: Request) -> Reply:
        path, query = request.path.removeprefix("/webhdfs/v1").rstrip("/"), request.query
        if query["op"] == "GETHOMEDIRECTORY":
            return json_reply({"Path": "/user/dr.who"})
        if any(path.startswith(f"{folder}/") for folder in self._closed):
            return remote_exception(403, "AccessControlException", "Permission denied: user=dr.who")
        if not self._below(path):
            return remote_exception(404, "FileNotFoundException", f"File does not exist: {path}")
        if query["op"] == "GETFILESTATUS":
            return json_reply({"FileStatus": self._status(path, "")})
        if query["op"] == "LISTSTATUS_BATCH":
            return self._list(path, query.get("startAfter", ""))
        assert query["op"] == "OPEN"
        if not is_for_datanode(request):
            return Reply(307, {"location": f"{own_address(request)}{request.target}&namenoderpcaddress=here"})
        content = self._files[path].content[int(query.get("offset", 0)) :]
        return Reply(200, {}, content[: int(query.get("length", len(content)))])

    def _below(self, path: str) -> dict[str, _File]:
        return {other: file for other, file in self._files.items() if f"{other}/".startswith(f"{path}/")}

    def _status(self, path: str, name: str) -> dict[str, object]:
        file, newest = self._files.get(path), max(file.inode for file in self._below(path).values())
        kind, length = ("FILE", len(file.content)) if file else ("DIRECTORY", 0)
        return {
            "pathSuffix": name,
            "type": kind,
            "length": length,
            "fileId": newest,
            "modificationTime": newest,
        }

    def _list(self, path: str, after: str) -> Reply:
        names = sorted({other[len(path) + 1 :].partition("/")[0] for other in self._below(path)})
        names = [name for name in names if name > after or not after]
        page = [self._status(f"{path}/{name}".rstrip("/"), name) for name in names[: self.page_size]]
        listing = {"partialListing": {"FileStatuses": {"FileStatus": page}}}
        return json_reply({"DirectoryListing": listing | {"remainingEntries": len(names) - len(page)}})
