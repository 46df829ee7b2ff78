"""Advice about git repositories works when it is followed."""

import base64
import hashlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, row
from tests.support import git_server
from tests.support.certificates import loopback
from tests.support.command import Exit
from tests.support.proxy import ALWAYS, Call, FaultProxy, Reply, Request, Rewrite, Status

CONFIG, MISSING, DENIED, UNSAFE = Exit.BAD_CONFIG, Exit.NOT_FOUND, Exit.DENIED, Exit.UNSAFE_CONTENT
NOTES = {"notes.txt": b"text"}
SHA256 = hashlib.sha256(b"weights").hexdigest()
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{SHA256}\nsize 7\n".encode()
IN_LFS = {"FILES": MODEL | {"sub/weights.bin": POINTER}}


def linked(code: Exit, advice: str, name: str, target: str):
    return row(code, advice, {"FILES": NOTES | {name: git_server.link(target)}})


def crafted(kind: str, content: Callable[[Scene], str]) -> dict:
    """Put an object that git's own commands would not make at the tip of the default branch."""

    def store(scene: Scene, kind: str, text: str) -> str:
        arguments = ("hash-object", "-w", "--literally", "--stdin", "-t", kind)
        return scene.store.git(*arguments, stdin=text.encode("latin-1"))

    def set_up(scene: Scene) -> None:
        made = store(scene, kind, content(scene))
        tip = made if kind == "commit" else scene.store.git("commit-tree", "-m", "made", made)
        (scene.tmp / "model.git/refs/heads/trunk").write_text(f"{tip}\n")

    return {"DO": set_up}


def tree_of(*names: str) -> dict:
    def entries(scene: Scene) -> str:
        blob = bytes.fromhex(scene.store.git("rev-parse", "trunk:notes.txt")).decode("latin-1")
        return "".join(f"100644 {name}\0{blob}" for name in names)

    return crafted("tree", entries)


def commit_text(scene: Scene, date: str = "0", message: str = "") -> str:
    signed = f"test <test@localhost> {date} +0000"
    tree = scene.store.git("rev-parse", "trunk^{tree}")
    return f"tree {tree}\nauthor {signed}\ncommitter {signed}\n\n{message}"


def mend_what_fsck_reports(scene: Scene) -> None:
    with pytest.raises(AssertionError, match=scene.store.git("rev-parse", "trunk")):
        scene.store.git("fsck")
    scene.apply(crafted("commit", commit_text))


def many_references(scene: Scene) -> None:
    """Over 16 MiB of them, from a server that has only the older protocol, and so lists them all."""
    tip, scene.store.protocol_2 = scene.store.git("rev-parse", "trunk"), False
    lines = (f"{tip} refs/tags/{number:05}{'/nightly' * 400}\n" for number in range(5300))
    (scene.tmp / "model.git/packed-refs").write_text("".join(lines))


def submodule_at(address: str) -> dict:
    def commit(scene: Scene) -> None:
        if "weights" not in scene.names:
            other = git_server.GitServer(scene.tmp, name="weights.git")
            scene.names["weights"] = other.commit({"weights.bin": b"weights"})
        entry = git_server.Special("160000", scene.names["weights"].encode())
        modules = scene.filled(f'[submodule "sub"]\npath = sub\nurl = {address}\n').encode()
        scene.store.commit(NOTES | {"sub": entry, ".gitmodules": modules})
        scene.store.authorization = None

    return {"DO": commit, "SSL_CERT_FILE": "$ca", "STORAGE_IGNORE_PATTERNS": ".gitmodules"}


def lfs_for_admins_alone(scene: Scene) -> None:
    def sign_in(request: Request) -> None:
        if request.headers.get("authorization") == ADMIN:
            request.headers |= {"authorization": git_server.AUTHORIZATION, "x-admin": "1"}

    def refuse(request: Request, reply: Reply) -> None:
        if "x-admin" not in request.headers:
            refusal = {"oid": SHA256, "size": 7, "error": {"code": 403, "message": "not for this user"}}
            reply.body = json.dumps({"objects": [refusal]}).encode()

    scene.store.pointer(b"weights")
    scene.front.add(Call(sign_in), times=ALWAYS)
    scene.front.add(Rewrite(refuse), lambda request: request.path.endswith("/batch"), times=ALWAYS)


def external_address(address: str) -> dict:
    def configure(scene: Scene) -> None:
        scene.store.pointer(b"weights")
        scene.store.lfs.address = scene.filled(address)

    return {"DO": configure}


def damage_the_pack(_: Request, reply: Reply) -> None:
    reply.body = reply.body.replace(b"PACK", b"PECK")


def named(revision: str) -> dict:
    return {"DO": lambda s: s.apply({"SRC": f"$url/model.git#{s.store.git('rev-parse', revision)}"})}


ADMIN = "Basic " + base64.b64encode(b"admin:admin-password-71c0").decode()
# As git's own daemon words it.
NOT_EXPORTED = b"ERR access denied or repository not exported"
ADVERTISEMENT = {"content-type": "application/x-git-upload-pack-advertisement"}
REFUSAL = Status(200, ADVERTISEMENT, b"%04x%b" % (len(NOT_EXPORTED) + 4, NOT_EXPORTED))
VENDORED = {f"vendor/{n}": git_server.Special("160000", b"%040d" % (n + 1)) for n in range(101)}
GIT = [
    row(DENIED, "set GIT_USERNAME and GIT_PASSWORD", dict.fromkeys(git_server.LOGIN)),
    row(DENIED, "remove the quotes", {"GIT_PASSWORD": f"'{git_server.PASSWORD}'"}),
    row(MISSING, "add #BRANCH", {"SRC": "$url/model.git#main"}, {"SRC": "$url/model.git#trunk"}),
    row(
        CONFIG, "remove the query", {"SRC": "$url/model.git?version=GBtrunk"}, {"SRC": "$url/model.git#trunk"}
    ),
    row(
        MISSING,
        "name a branch or a tag",
        {"SRC": f"$url/model.git#{'1' * 40}"},
        {"SRC": "$url/model.git#trunk"},
    ),
    row(CONFIG, "the address that the host gives for cloning", fault(Status(200, body=b"refs"))),
    row(
        MISSING,
        "enable LFS on the server",
        {"FILES": MODEL | {"w.bin": POINTER}} | fault(Status(404), lambda r: "/lfs/" in r.path),
    ),
    row(MISSING, "that the model was pushed", {"FILES": {}}),
    row(MISSING, "git lfs push", IN_LFS, {"DO": lambda s: s.store.pointer(b"weights")}),
    row(Exit.CORRUPT, "commit the file again", {"FILES": {"w.bin": POINTER[:-8]}}),
    row(CONFIG, "commit it without the extension", {"FILES": {"w.bin": POINTER + b"ext-0-zip sha256:0\n"}}),
    row(
        UNSAFE,
        "raise STORAGE_MAX_UNPACKED_SIZE",
        {"STORAGE_MAX_UNPACKED_SIZE": 3},
        {"STORAGE_MAX_UNPACKED_SIZE": "1M"},
    ),
    linked(UNSAFE, "commit the file itself", "w.bin", "../w.bin"),
    linked(MISSING, "commit the file itself, or keep it in Git LFS", "w.safetensors", "annex/w"),
    linked(UNSAFE, "remove the link", "loop", "loop"),
    linked(UNSAFE, "remove the link", "sub/up", ".."),
    row(MISSING, "or commit its files", {"FILES": NOTES | {"sub": git_server.Special("160000", b"1" * 40)}}),
    row(
        CONFIG,
        "write it as $url/model.git#trunk.",
        {"SRC": "git+$url/model.git@trunk"},
        {"SRC": "$url/model.git#trunk"},
    ),
    row(
        CONFIG,
        "check the address",
        fault(REFUSAL, lambda r: "modle" in r.path) | {"SRC": "$url/modle.git"},
        {"SRC": "$url/model.git"},
    ),
    row(MISSING, "name a branch, a commit or a commit's tag", named("trunk^{tree}"), named("trunk")),
    row(UNSAFE, "remove it", tree_of(".git", "notes.txt"), tree_of("notes.txt"), NOTES),
    linked(UNSAFE, "commit the file itself", "sub/weights.bin", "weights" * 1000),
    row(
        Exit.CORRUPT,
        "replace what it reports",
        crafted("commit", partial(commit_text, date="yesterday")),
        {"DO": mend_what_fsck_reports},
    ),
    row(
        Exit.UNAVAILABLE,
        "check any proxy on the way",
        fault(Rewrite(damage_the_pack), lambda r: not r.secure),
        {"SRC": "$tls_url/model.git", "SSL_CERT_FILE": "$ca"},
    ),
    row(
        UNSAFE,
        "enable git's protocol version 2",
        {"DO": many_references},
        {"DO": lambda s: setattr(s.store, "protocol_2", True)},
    ),
    row(
        UNSAFE,
        "keep the model in a repository of its own",
        {"FILES": MODEL | VENDORED},
        {"DO": lambda s: git_server.GitServer(s.tmp, name="own.git").commit(MODEL), "SRC": "$url/own.git"},
    ),
    row(
        CONFIG,
        "give it an https:// address",
        submodule_at("/srv/weights.git"),
        submodule_at("$tls_url/weights.git"),
    ),
    row(
        CONFIG,
        "add sub/ to STORAGE_IGNORE_PATTERNS",
        submodule_at("/srv/weights.git"),
        {"STORAGE_IGNORE_PATTERNS": ".gitmodules,sub/"},
        NOTES,
    ),
    row(
        DENIED,
        "use a credential that may read LFS objects too",
        IN_LFS | {"DO": lfs_for_admins_alone},
        {"GIT_USERNAME": "admin", "GIT_PASSWORD": "admin-password-71c0"},
    ),
    row(
        CONFIG,
        "check the server's external address",
        IN_LFS | external_address("http://[::1"),
        external_address("$url"),
    ),
]


@pytest.fixture
def scene(tmp_path: Path, front: FaultProxy, fence: dict) -> Scene:
    front.upstream = server = git_server.GitServer(tmp_path)
    names = {"tls_url": front.tls_url, "ca": loopback().ca}
    return Scene(tmp_path, "$url/model.git", fence | git_server.LOGIN, server.commit, names, front, server)


@pytest.mark.parametrize("case", GIT)
def test_advice_on_git(case: Row, scene: Scene) -> None:
    scene.follow(case)


def test_a_directory_that_is_too_large_is_split(scene: Scene, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("initializer.sources.git.tree._MAX_TREE_BYTES", 1000)
    flat, split = ({f"{n // 20}{joint}{n}.txt": b"text" for n in range(40)} for joint in "-/")

    scene.follow(Row(UNSAFE, "split that directory", {"FILES": flat}, {"FILES": split}, split))


def test_a_commit_that_is_too_large_is_made_again(scene: Scene, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("initializer.sources.git.tree._MAX_TREE_BYTES", 1000)
    long, short = (crafted("commit", partial(commit_text, message="m" * size)) for size in (1000, 10))

    scene.follow(Row(UNSAFE, "a shorter message", long, short, None))


def test_a_listing_gets_scratch_space_from_tmpdir(scene: Scene, capsys: pytest.CaptureFixture) -> None:
    scene.put(MODEL)
    scene.apply({"$tmp/file": "", "TMPDIR": "$tmp/file", "WORDS": "plan $url/model.git"})
    scene.run().fails(Exit.BAD_DESTINATION, "set TMPDIR to a writable directory")

    scene.apply({"TMPDIR": "$tmp"})
    scene.run().ok()

    assert "sub/weights.bin" in capsys.readouterr().out
