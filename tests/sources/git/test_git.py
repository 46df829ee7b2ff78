"""https://....git, on git's own HTTP server."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pytest

import initializer
from initializer.core.errors import BadConfig, Denied, Unavailable, UnsafeContent
from tests.support import hubs
from tests.support.command import IMPATIENT, MANIFEST, Exit, manifest, manifest_files, run, tree
from tests.support.git_server import LOGIN, PASSWORD, USER, GitServer, Special, link
from tests.support.peak import peak_memory
from tests.support.proxy import ALWAYS, Call, Cut, FaultProxy, Flip, Rewrite, Status
from tests.support.quick import quick
from tests.support.samples import KIB, MIB, digests, noise
from tests.support.wire import Reply, Request

MODEL = {"notes.txt": b"text"}


@pytest.fixture
def server(tmp_path: Path) -> GitServer:
    return GitServer(tmp_path)


@pytest.fixture
def front(server: GitServer) -> Iterator[FaultProxy]:
    with FaultProxy(server) as proxy:
        yield proxy


@pytest.fixture
def uri(front: FaultProxy) -> str:
    return f"{front.url}/model.git"


def is_fetch(request: Request) -> bool:
    return b"want " in request.body


def is_batch(request: Request) -> bool:
    return request.path.endswith("/objects/batch")


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize("protocol", ["filtered", "2", "0"])
def test_the_tip_lands_without_history_or_git(
    protocol: str, object_format: str, front: FaultProxy, uri: str, dest: Path, tmp_path: Path
) -> None:
    front.upstream = server = GitServer(tmp_path / object_format, object_format=object_format)
    server.protocol_2 = protocol != "0"
    server.git("config", "uploadpack.allowFilter", protocol == "filtered")
    server.commit({"history": noise(900 * KIB, "history")})
    # Alike, so that the server sends them as deltas.
    files = {f"sub/{n}.dat": noise(300 * KIB)[n:] + noise(n * 99, n) for n in range(6)}
    files |= {"large.dat": noise(2 * MIB, "large"), "empty": b""}
    commit = server.commit(
        files | {"run.sh": Special("100755", b"#!"), "lfs.bin": server.pointer(b"from LFS")}
    )

    run(uri, dest, env=LOGIN | {"PATH": "/nonexistent"}).ok()

    assert digests(tree(dest)) == digests(files | {"run.sh": b"#!", "lfs.bin": b"from LFS"})
    assert [os.access(dest / path, os.X_OK) for path in ("run.sh", "empty")] == [True, False]
    assert manifest(dest)["sources"][0]["revision"] == commit
    assert manifest_files(dest)["large.dat"]["verified_by"] == f"git-{object_format}"
    assert front.sent(is_fetch) < 2.5 * MIB
    assert all(seen.headers["user-agent"].startswith("git/") for seen in front.seen(is_fetch))


@pytest.mark.parametrize(
    ("name", "protocol_2"), [("topic/x", True), ("v1", True), ("v1", False), (None, True)]
)
def test_a_fragment_names_a_branch_a_tag_or_a_commit(
    name: str | None, protocol_2: bool, server: GitServer, uri: str, dest: Path
) -> None:
    server.protocol_2 = protocol_2
    commit = server.commit(MODEL)
    server.git("branch", "topic/x", commit)
    server.git("tag", "-a", "-m", "annotated", "v1", commit)
    server.commit({"notes.txt": b"later"})

    run(f"{uri}#{name or commit}", dest, env=LOGIN).ok()

    assert tree(dest) == MODEL
    assert manifest(dest)["sources"][0]["revision"] == commit


def test_what_is_not_there_is_named(server: GitServer, uri: str, dest: Path) -> None:
    run(uri, dest, env=LOGIN).fails(Exit.NOT_FOUND, "no commit")
    server.commit(MODEL)
    run(f"{uri}#typo", dest, env=LOGIN).fails(Exit.NOT_FOUND, "typo")
    run(f"{uri}#{'1' * 40}", dest, env=LOGIN).fails(Exit.NOT_FOUND, "1" * 40)


def test_the_user_in_the_url_wins_and_no_password_is_shown(server: GitServer, uri: str, dest: Path) -> None:
    server.commit(MODEL)

    run(uri, dest).fails(Exit.DENIED, "GIT_PASSWORD")
    run(uri.replace("//", f"//{USER}@"), dest, env=LOGIN | {"GIT_USERNAME": "other"}).ok()
    result = run(uri.replace("//", f"//{USER}:{PASSWORD}@"), dest, env={"STORAGE_LOG_LEVEL": "debug"}).ok()

    assert tree(dest) == MODEL
    assert PASSWORD not in result.output + (dest / MANIFEST).read_text()


def test_a_renamed_repository_is_followed_but_the_password_stays_on_its_host(
    server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    server.commit(MODEL)
    moved = Status(301, {"Location": f"{uri}/info/refs?service=git-upload-pack"})
    front.add(moved, lambda request: request.path.startswith("/old.git"))
    run(f"{front.url}/old.git", dest, env=LOGIN).ok()
    assert tree(dest) == MODEL

    with FaultProxy() as old_host:
        old_host.add(moved)
        run(f"{old_host.url}/model.git", dest, env=LOGIN).fails(Exit.DENIED)


def test_a_web_page_is_not_a_git_server(front: FaultProxy, uri: str, dest: Path) -> None:
    front.add(Status(200, {"Content-Type": "text/html"}, b"<html>Sign in</html>"))

    run(uri, dest).fails(Exit.BAD_CONFIG, "smart HTTP")


@pytest.mark.parametrize("ending", ["?ref=v1", "?access=1&rev=v1", "?tag=v1#v1", "#v1?access=1"])
def test_a_query_may_name_the_revision(ending: str, server: GitServer, uri: str, dest: Path) -> None:
    server.git("tag", "v1", server.commit(MODEL))
    server.commit({"notes.txt": b"later"})

    quick(uri + ending, dest, LOGIN).ok()

    assert tree(dest) == MODEL
    assert manifest(dest)["sources"][0]["uri"] == f"{uri}#v1"


@pytest.mark.parametrize("ending", ["?version=GTv1", "?at=v1", "?ref=v1#v2"])
def test_a_revision_that_is_not_understood_is_not_dropped(ending: str, uri: str, dest: Path) -> None:
    quick(uri + ending, dest, LOGIN).fails(Exit.BAD_CONFIG, "#BRANCH")


def test_weights_that_are_a_link_to_nothing_are_refused(server: GitServer, uri: str, dest: Path) -> None:
    annexed = {"w.safetensors": link(".git/annex/objects/w")}
    server.commit(MODEL | annexed)
    quick(uri, dest, LOGIN).fails(Exit.NOT_FOUND, "w.safetensors", "link to nothing").left_unpublished(dest)

    server.commit({"w.bin": b"w"} | annexed)
    quick(uri, dest, LOGIN).ok()

    assert tree(dest) == {"w.bin": b"w"}


def test_a_login_in_netrc_is_used(server: GitServer, uri: str, dest: Path, tmp_path: Path) -> None:
    server.commit({"w.bin": server.pointer(b"w")})
    (tmp_path / ".netrc").write_text(f"machine 127.0.0.1 login {USER} password {PASSWORD}")

    quick(uri, dest, {"HOME": tmp_path}).ok()

    assert tree(dest) == {"w.bin": b"w"}


def test_a_second_host_behind_a_password_does_not_pass_the_gate(front: FaultProxy, dest: Path) -> None:
    with FaultProxy() as other:
        uri = f"http://a:b@{front.address}/x@{other.address}/model.git"
        quick(uri, dest, LOGIN | {"STORAGE_ALLOW_SOURCES": front.url}).fails(Exit.UNSAFE_CONTENT)

    assert other.seen() == []


def test_links_become_files_and_submodules_are_reported(server: GitServer, uri: str, dest: Path) -> None:
    links = {"latest": link("v1"), "v1/again": link("../latest/./w.bin"), "dangling": link("nothing")}
    server.commit({"v1/w.bin": server.pointer(b"w"), "vendor": Special("160000", b"1" * 40), **links})

    run(uri, dest, env=LOGIN).ok("submodule vendor", "dangling")

    assert tree(dest) == dict.fromkeys(["v1/w.bin", "v1/again", "latest/w.bin", "latest/again"], b"w")
    assert not any(path.is_symlink() for path in dest.rglob("*"))


@pytest.mark.parametrize("target", ["/etc/passwd", "../../outside", "bad", ".."])
def test_a_link_that_leaves_or_loops_is_refused(target: str, server: GitServer, uri: str, dest: Path) -> None:
    server.commit(MODEL | {"sub/bad": link(target)})

    run(uri, dest, env=LOGIN).fails(Exit.UNSAFE_CONTENT, "sub/bad").left_unpublished(dest)


def test_a_few_trees_that_expand_without_end_are_refused(server: GitServer, uri: str, dest: Path) -> None:
    node = server.git("mktree")
    for _ in range(12):
        node = server.git("mktree", stdin="".join(f"040000 tree {node}\t{n}\n" for n in range(10)).encode())
    server.git("update-ref", "refs/heads/trunk", server.git("commit-tree", "-m", "wide", node))

    run(uri, dest, env=LOGIN | {"STORAGE_MAX_FILES": 1000}).fails(Exit.UNSAFE_CONTENT, "STORAGE_MAX_FILES")


@pytest.mark.parametrize("fault", [Cut, Flip])
def test_a_damaged_pack_is_fetched_again(
    fault: type, server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    files = {"small.dat": noise(200 * KIB), "large.dat": noise(2 * MIB, "large")}
    server.commit(files)
    rules = [front.add(fault(at=offset), is_fetch) for offset in (100 * KIB, MIB)]

    run(uri, dest, env=LOGIN).ok()

    assert [rule.hits for rule in rules] == [1, 1]
    assert digests(tree(dest)) == digests(files)


def test_a_pack_that_is_always_damaged_fails(
    server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    server.commit({"small.dat": noise(200 * KIB)})
    front.add(Flip(at=100 * KIB), is_fetch, times=ALWAYS)

    run(uri, dest, env=LOGIN | IMPATIENT).fails(Exit.UNAVAILABLE, "damaged").left_unpublished(dest)


def test_a_large_blob_is_fetched_only_when_needed(
    server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    files = {"kept.dat": noise(MIB), "ignored.dat": noise(MIB, "ignored")}
    env = LOGIN | {"STORAGE_IGNORE_PATTERNS": "ignored*"}
    server.commit(files)
    run(uri, dest, env=env).ok()
    server.commit(files | MODEL)

    run(uri, dest, env=env).ok()

    assert sorted(tree(dest)) == ["kept.dat", "notes.txt"]
    assert front.sent(is_fetch) < 1.1 * MIB


def test_blobs_and_deltas_larger_than_memory_are_streamed(server: GitServer, uri: str, dest: Path) -> None:
    server.git("config", "uploadpack.allowFilter", "false")
    server.git("config", "core.compression", "1")
    server.git("config", "fastimport.unpackLimit", "1")
    content = noise(4 * KIB) * (24 * KIB)
    server.commit({"a.dat": content, "b.dat": content + b"differs"})

    assert peak_memory(uri, dest, env=LOGIN) < len(content)
    assert (dest / "b.dat").read_bytes() == content + b"differs"


def test_lfs_objects_are_asked_for_in_batches_and_again_when_links_expire(
    server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    files = {f"{number:03}.bin": b"%d" % number for number in range(150)}
    server.commit({path: server.pointer(content) for path, content in files.items()})
    front.add(Call(lambda _: server.lfs.expire()), hubs.is_from_cdn, skip=20)

    run(uri, dest, env=LOGIN).ok()

    assert tree(dest) == files
    assert len(front.seen(is_batch)) <= 6


def test_a_pointer_is_never_published_in_place_of_its_object(
    server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    pointer = server.pointer(b"never pushed")
    server.commit({"w.bin": pointer})
    server.lfs = hubs.SignedLinks()
    run(uri, dest, env=LOGIN).fails(Exit.NOT_FOUND, "w.bin", "git lfs push")

    front.add(Status(404), is_batch)
    run(uri, dest, env=LOGIN).fails(Exit.NOT_FOUND, "enable LFS")

    server.commit({"w.bin": pointer[:70]})
    run(uri, dest, env=LOGIN).fails(Exit.CORRUPT, "w.bin", "pointer").left_unpublished(dest)


def test_lfsconfig_names_another_server_which_gets_no_password(
    server: GitServer, uri: str, dest: Path
) -> None:
    def without_login(request: Request) -> Reply:
        assert "authorization" not in request.headers
        return server(Request(request.method, request.target, request.headers | login, request.body))

    login = {"authorization": server.authorization}
    with FaultProxy(without_login) as lfs:
        config = f'[lfs]\r\n\turl = "{lfs.url}/store" # not the origin\r\n'.encode()
        server.commit({".lfsconfig": config, "w.bin": server.pointer(b"w").replace(b"\n", b"\r\n")})

        run(uri, dest, env=LOGIN).ok()

    assert tree(dest) == {".lfsconfig": config, "w.bin": b"w"}
    assert lfs.seen()[0].path == "/store/objects/batch"


def test_a_lock_brings_back_its_commit(server: GitServer, uri: str, dest: Path, tmp_path: Path) -> None:
    server.commit(MODEL)
    run("lock", uri, "--output", tmp_path / "lock", env=LOGIN).ok()
    server.commit({"notes.txt": b"newer"})

    run(uri, dest, "--lock", tmp_path / "lock", env=LOGIN).ok()

    assert tree(dest) == MODEL


def test_only_a_command_without_a_destination_needs_tmpdir(server: GitServer, uri: str, dest: Path) -> None:
    server.commit(MODEL)
    env = LOGIN | {"TMPDIR": "/proc/unwritable"}

    run(uri, dest, env=env).ok()
    run("plan", uri, env=env).fails(Exit.BAD_DESTINATION, "TMPDIR")

    assert set(os.listdir(dest)) == {*MODEL, MANIFEST}


def test_a_server_without_shallow_clones_sends_its_history(
    server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    def withdraw(_: Request, reply: Reply) -> None:
        reply.body = reply.body.replace(b"shallow", b"unknown")

    server.commit({"notes.txt": b"older"})
    server.commit(MODEL)
    front.add(Rewrite(withdraw), lambda request: request.method == "GET", times=ALWAYS)

    initializer.download(uri, str(dest), env=LOGIN)

    assert tree(dest) == MODEL
    assert not any(b"deepen" in request.body for request in front.seen(is_fetch))


@pytest.mark.parametrize("password", ["with/a-slash", "with%2Fa-slash", "with'a@sign"])
def test_an_unescaped_password_in_the_url_is_sent_and_never_shown(
    password: str, server: GitServer, uri: str, dest: Path
) -> None:
    server.commit(MODEL)
    uri = uri.replace("//", f"//{USER}:{password}@")
    with pytest.raises(Denied, match=f"as the user {USER} from the URL") as refusal:
        initializer.download(uri, str(dest), env={})

    server.authorization = "Basic " + base64.b64encode(f"{USER}:{unquote(password)}".encode()).decode()
    initializer.download(uri, str(dest), env={})

    assert tree(dest) == MODEL
    assert "with" not in refusal.value.cause + manifest(dest)["sources"][0]["uri"]


@pytest.mark.parametrize(
    ("packet", "error", "phrase"),
    [(b"\2" + bytes(60000), UnsafeContent, "too many"), (b"\3out of memory", Unavailable, "out of memory")],
    ids=["endless-progress", "fatal"],
)
def test_messages_in_place_of_a_pack_end_the_run(
    packet: bytes, error: type, phrase: str, server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    server.commit(MODEL)
    body = b"000dpackfile\n" + b"%04x%b" % (len(packet) + 4, packet) * 300
    headers = {"Content-Type": "application/x-git-upload-pack-result"}
    front.add(Status(200, headers, body), is_fetch, times=ALWAYS)

    with pytest.raises(error, match=phrase):
        initializer.download(uri, str(dest), env=LOGIN | {"STORAGE_RETRY_SECONDS": "0"})


def test_an_lfs_refusal_names_the_user_and_a_malformed_link_is_one_clear_error(
    server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    def spoil(_: Request, reply: Reply) -> None:
        reply.body = reply.body.replace(b"http://", b"http://[oops")

    server.commit({"w.bin": server.pointer(b"w")})
    front.add(Status(403), is_batch)
    with pytest.raises(Denied, match=f"as the user {USER} from GIT_PASSWORD.*LFS objects too"):
        initializer.download(uri, str(dest), env=LOGIN)

    front.add(Rewrite(spoil), is_batch)
    with pytest.raises(BadConfig, match="malformed link"):
        initializer.download(uri, str(dest), env=LOGIN)
