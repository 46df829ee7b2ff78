"""Which submodules land, which stop the run, and what their addresses cannot get."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import pytest

from tests.support.command import Exit, manifest, tree
from tests.support.git_server import LOGIN, GitServer, Special, link
from tests.support.proxy import ALWAYS, FaultProxy, Status
from tests.support.quick import quick
from tests.support.samples import MIB, noise
from tests.support.tunnel import Tunnel
from tests.support.warm import forked

README = {"README.md": b"A model"}
OWN_MODEL = {"own.bin": b"own weights"}
ABSENT = "1" * 40


@pytest.fixture
def server(tmp_path: Path) -> GitServer:
    return GitServer(tmp_path)


@pytest.fixture
def part(server: GitServer, tmp_path: Path) -> GitServer:
    """/part.git on the same server."""
    repository = GitServer(tmp_path, name="part.git")
    repository.lfs = server.lfs
    return repository


@pytest.fixture
def front(server: GitServer) -> Iterator[FaultProxy]:
    with FaultProxy(server) as proxy:
        yield proxy


@pytest.fixture
def uri(front: FaultProxy) -> str:
    return f"{front.url}/model.git"


def submodules(entries: Mapping[str, tuple[str, str]]) -> dict[str, bytes | Special]:
    """The files for submodules that are given as path: (address, commit)."""
    config = "".join(f'[submodule "x{p}"]\n\tpath = {p}\n\turl = {url}\n' for p, (url, _) in entries.items())
    links = {path: Special("160000", commit.encode()) for path, (_, commit) in entries.items()}
    return {".gitmodules": config.encode(), **links}


def landed(dest: Path) -> dict[str, bytes]:
    return {path: content for path, content in tree(dest).items() if not path.endswith(".gitmodules")}


@pytest.mark.parametrize(
    "address", ["../part.git", "{url}/part", "git@127.0.0.1:part.git", "ssh://git@127.0.0.1:22/part.git"]
)
def test_weights_land_at_the_recorded_commit(
    address: str, server: GitServer, part: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    files = {"lfs.bin": b"from LFS", "large.bin": noise(MIB), "vocab.txt": b"words"}
    recorded = part.commit(files | {"lfs.bin": part.pointer(b"from LFS")})
    part.commit({"lfs.bin": b"newer"})
    links = {"w.bin": link("weights/lfs.bin")}
    commit = server.commit(
        README | links | submodules({"weights": (address.format(url=front.url), recorded)})
    )

    quick(uri, dest, LOGIN).ok()

    assert landed(dest) == README | {"w.bin": b"from LFS"} | {f"weights/{p}": c for p, c in files.items()}
    assert manifest(dest)["sources"][0]["revision"] == commit
    assert {seen.path for seen in front.seen() if seen.path.endswith("/batch")} == {
        "/part.git/info/lfs/objects/batch"
    }


def test_a_nested_submodule_a_lock_and_a_rerun(
    server: GitServer, part: GitServer, uri: str, dest: Path, tmp_path: Path
) -> None:
    def release(content: bytes) -> None:
        inner = part.commit({"w.bin": content}, "inner")
        outer = part.commit(submodules({"b": ("../part.git", inner)}))
        server.commit(README | submodules({"a": ("../part.git", outer)}))

    release(b"first")
    forked("lock", uri, "--output", tmp_path / "lock", env=LOGIN).ok()
    release(b"second")

    forked(uri, dest, "--lock", tmp_path / "lock", env=LOGIN).ok()
    assert landed(dest) == README | {"a/b/w.bin": b"first"}
    forked(uri, dest, env=LOGIN).ok()
    assert landed(dest) == README | {"a/b/w.bin": b"second"}
    forked(uri, dest, env=LOGIN).ok("up to date")


def test_beside_other_weights_a_model_lands_and_a_library_does_not(
    server: GitServer, part: GitServer, uri: str, dest: Path
) -> None:
    library = part.commit({"setup.py": b"", "tests/tiny.bin": b"fixture", "key": link("/etc/key")}, "library")
    second = part.commit({"1/second.bin": b"second"})
    server.commit(OWN_MODEL | submodules({"engine": ("../part.git", library), "b": ("../part.git", second)}))

    quick(uri, dest, LOGIN).ok("leaving out the submodule engine")

    assert landed(dest) == OWN_MODEL | {"b/1/second.bin": b"second"}


@pytest.mark.parametrize(
    "address",
    [
        "../gone.git",
        "/srv/git/part",
        "file:///srv/part",
        "ext::true",
        "git@blocked.test:a/b.git",
        "http://[x",
    ],
)
def test_a_submodule_that_nothing_needs_may_be_out_of_reach(
    address: str, server: GitServer, uri: str, dest: Path
) -> None:
    server.commit(OWN_MODEL | submodules({"training": (address, ABSENT)}))

    with Tunnel() as fence:
        quick(uri, dest, LOGIN | fence.env()).ok("leaving out the submodule training")

    assert landed(dest) == OWN_MODEL


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"echo/config.pbtxt": b'backend: "python"', "echo/1/model.py": b""}, "helpers"),
        ({"prompts.yaml": b""}, "docs"),
        ({"model.custom": b"1"}, "training"),
        (OWN_MODEL, "models"),
        (OWN_MODEL | {"NOTES.md": link("training/README.md")}, "training"),
        (OWN_MODEL | {"model-settings.json": b'{"parameters": {}}'}, "parameters"),
    ],
)
def test_a_model_that_is_whole_without_it_lands(
    files: dict, path: str, server: GitServer, uri: str, dest: Path
) -> None:
    server.commit(files | submodules({path: ("../gone.git", ABSENT)}))

    quick(uri, dest, LOGIN | {"STORAGE_ALLOW_BROKEN": "1"}).ok()

    assert set(landed(dest)) == set(files) - {"NOTES.md"}


@pytest.mark.parametrize(
    ("files", "path", "reason"),
    [
        ({"config.json": b"{}", "train.py": b"", "training_args.bin": b""}, "llama", "no weights outside it"),
        ({"config.pbtxt": b"", "1/model.py": b""}, "1/weights", "no weights outside it"),
        (OWN_MODEL | {"head.bin": link("part/head.bin")}, "part", "head.bin links into it"),
        (
            OWN_MODEL | {"model_index.json": b'{"vae": ["diffusers", "A"]}'},
            "vae",
            "model_index.json names vae",
        ),
        (
            OWN_MODEL | {"modules.json": json.dumps([{"path": "2_Dense"}]).encode()},
            "2_Dense",
            "names 2_Dense",
        ),
        ({"m/1/own.bin": b"old"}, "m/2", "version directory"),
    ],
)
def test_a_needed_submodule_that_is_out_of_reach_stops_the_run(
    files: dict, path: str, reason: str, server: GitServer, uri: str, dest: Path
) -> None:
    server.commit(files | submodules({path: ("../gone.git", ABSENT)}))

    quick(uri, dest, LOGIN).fails(Exit.NOT_FOUND, f"submodule {path}", reason).left_unpublished(dest)


def test_a_clone_that_was_committed_by_mistake_is_named(server: GitServer, uri: str, dest: Path) -> None:
    server.commit(README | {"llama": Special("160000", ABSENT.encode())})

    quick(uri, dest, LOGIN).fails(Exit.NOT_FOUND, "submodule llama", "git submodule add")


@pytest.mark.parametrize(
    "patterns", [{"STORAGE_IGNORE_PATTERNS": "weights/"}, {"STORAGE_ALLOW_PATTERNS": "README*"}]
)
def test_a_submodule_that_the_filters_exclude_is_not_contacted(
    patterns: dict, server: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    server.commit(README | submodules({"weights": ("../gone.git", ABSENT)}))

    quick(uri, dest, LOGIN | patterns).ok()

    assert landed(dest) == README
    assert front.seen(lambda request: "gone" in request.path) == []


def test_an_outage_of_the_same_server_does_not_change_what_lands(
    server: GitServer, part: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    server.commit(OWN_MODEL | submodules({"b": ("../part.git", part.commit({"w.bin": b"w"}))}))
    front.add(Status(503), lambda request: request.path.startswith("/part"), times=ALWAYS)

    quick(uri, dest, LOGIN | {"STORAGE_RETRY_SECONDS": 0}).fails(Exit.UNAVAILABLE, "submodule b")


def test_another_host_gets_no_password_and_must_be_allowed(
    server: GitServer, front: FaultProxy, uri: str, dest: Path, tmp_path: Path
) -> None:
    public = GitServer(tmp_path / "public")
    public.authorization = None
    with FaultProxy(public) as other:
        commit = public.commit({"w.bin": public.pointer(b"w")})
        server.commit(README | submodules({"weights": (f"{other.url}/model.git", commit)}))

        for variable in ("STORAGE_ALLOW_SOURCES", "STORAGE_POLICY_ALLOW_SOURCES"):
            quick(uri, dest, LOGIN | {variable: front.url}).fails(Exit.UNSAFE_CONTENT, "weights", variable)
        assert other.seen() == []
        quick(uri, dest, LOGIN | {"STORAGE_ALLOW_SOURCES": f"{front.url},{other.url}"}).ok()

    assert landed(dest) == README | {"weights/w.bin": b"w"}
    assert other.seen(lambda request: "authorization" in request.headers) == []


def test_a_relative_address_does_not_climb_out_of_the_allowed_prefix(
    server: GitServer, part: GitServer, front: FaultProxy, uri: str, dest: Path
) -> None:
    server.commit(README | submodules({"weights": ("./../part.git", part.commit({"w.bin": b"w"}))}))

    quick(uri, dest, LOGIN | {"STORAGE_ALLOW_SOURCES": uri}).fails(Exit.UNSAFE_CONTENT, "part.git")

    assert front.seen(lambda request: "part" in request.path) == []
