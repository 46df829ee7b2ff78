"""Git's own HTTP server (`git http-backend`) and a stand-in LFS server, as a FaultProxy's upstream."""

import base64
import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tests.support.hubs import SignedLinks, is_from_cdn, json_reply
from tests.support.tools import git_program
from tests.support.wire import Reply, Request

USER, PASSWORD = "reader", "git-password-2d9e"
LOGIN = {"GIT_USERNAME": USER, "GIT_PASSWORD": PASSWORD}
AUTHORIZATION = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


class Special(NamedTuple):
    """An entry that is not a plain file. A submodule's content is its commit id."""

    mode: str
    content: bytes


def link(target: str) -> Special:
    return Special("120000", target.encode())


def git(*arguments: object, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
    variables = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", **(env or {})}
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    done = subprocess.run(
        [git_program(), *identity, *map(str, arguments)],
        input=stdin,
        env=variables,
        capture_output=True,
        check=False,
    )
    assert done.returncode == 0 or arguments == ("http-backend",), done.stderr.decode()
    return done.stdout


class GitServer:
    """Serves /model.git, whose default branch is trunk, and any other repository in `root`."""

    def __init__(self, root: Path, *, object_format: str = "sha1", name: str = "model.git") -> None:
        self._name = name
        self.protocol_2 = True
        self.authorization: str | None = AUTHORIZATION
        self.lfs = SignedLinks()
        self._root = root
        self._branches: dict[str, str] = {}
        git(
            "init",
            "--bare",
            "--template=",
            "-b",
            "trunk",
            f"--object-format={object_format}",
            root / name,
        )
        self.git("config", "uploadpack.allowFilter", "true")

    def git(self, *arguments: object, stdin: bytes = b"") -> str:
        return git("-C", self._root / self._name, *arguments, stdin=stdin).decode().strip()

    def pointer(self, content: bytes) -> bytes:
        """Stores `content` in LFS."""
        version = "version https://git-lfs.github.com/spec/v1"
        return f"{version}\noid sha256:{self.lfs.add(content)}\nsize {len(content)}\n".encode()

    def commit(self, files: Mapping[str, bytes | Special], branch: str = "trunk") -> str:
        parent = f"from {self._branches[branch]}\n" if branch in self._branches else ""
        script = [
            f"commit refs/heads/{branch}\ncommitter test <> 0 +0000\ndata 0\n{parent}deleteall\n".encode()
        ]
        for path, file in files.items():
            mode, content = file if isinstance(file, Special) else ("100644", file)
            if mode == "160000":
                script.append(f"M {mode} {content.decode()} {path}\n".encode())
            else:
                script.append(f"M {mode} inline {path}\ndata {len(content)}\n".encode() + content + b"\n")
        self.git("fast-import", "--quiet", stdin=b"".join(script))
        self._branches[branch] = self.git("rev-parse", branch)
        return self._branches[branch]

    def __call__(self, request: Request) -> Reply:
        if is_from_cdn(request):
            return self.lfs(request)
        if self.authorization and request.headers.get("authorization") != self.authorization:
            return Reply(401, {"www-authenticate": 'Basic realm="git"'})
        if request.path.endswith("/objects/batch"):
            return self._batch(request)
        variables = {
            "GIT_PROJECT_ROOT": str(self._root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("git-protocol", "") if self.protocol_2 else "",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": request.target.partition("?")[2],
            "CONTENT_TYPE": request.headers.get("content-type", ""),
            "CONTENT_LENGTH": str(len(request.body)),
        }
        head, _, body = git("http-backend", stdin=request.body, env=variables).partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return Reply(int(headers.pop("Status", "200")[:3]), headers, body)

    def _batch(self, request: Request) -> Reply:
        objects = json.loads(request.body)["objects"]
        if len(objects) > 100:
            return json_reply({"message": "More than 100 objects specified"}, 413)
        for item in objects:
            if item["oid"] in self.lfs:
                item["actions"] = {"download": {"href": self.lfs.link(request, item["oid"])}}
            else:
                item["error"] = {"code": 404, "message": "Object does not exist on the server"}
        return json_reply({"transfer": "basic", "objects": objects})
