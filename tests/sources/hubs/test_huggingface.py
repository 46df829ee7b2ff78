"""hf://, on huggingface.co and on a stand-in for what a public model cannot show."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

import initializer
from initializer.core.errors import BadConfig, Denied, NotFound, UnsafeContent
from tests.support import hubs
from tests.support.command import (
    IMPATIENT,
    MANIFEST,
    Exit,
    manifest,
    manifest_files,
    public_trust,
    run,
    tree,
    write_tree,
)
from tests.support.peak import peak_memory
from tests.support.proxy import ALWAYS, Call, Cut, FaultProxy, Flip, Rewrite, Stall, Status
from tests.support.samples import KIB, MIB, digests, noise, tar_of

URI = f"hf://{hubs.REPOSITORY}"
MODEL = {"notes.txt": b"text", "weights.bin": b"weights"}


@pytest.fixture
def hub() -> hubs.HuggingFace:
    hub = hubs.HuggingFace()
    hub.commit(MODEL)
    return hub


@pytest.fixture
def front(hub: hubs.HuggingFace) -> Iterator[FaultProxy]:
    with FaultProxy(hub) as proxy:
        yield proxy


@pytest.fixture
def env(front: FaultProxy) -> dict[str, str | None]:
    return {"HF_ENDPOINT": f"{front.url}/", "HF_TOKEN": hubs.TOKEN}


def is_resolve(request: hubs.Request) -> bool:
    return "/resolve/" in request.path


@pytest.mark.servers
def test_a_real_model_lands_verified_in_bounded_memory_with_no_cache_folder(dest: Path) -> None:
    wanted = ["1_Pooling/config.json", "config.json", "model.safetensors", "tokenizer.json"]
    env = public_trust() | {"STORAGE_ALLOW_PATTERNS": ",".join(wanted), "STORAGE_READ_TIMEOUT": "300"}

    peak = peak_memory("hf://sentence-transformers/all-MiniLM-L6-v2", dest, env=env)

    files = manifest_files(dest)
    assert sorted(files) == wanted
    assert set(os.listdir(dest)) == {path.partition("/")[0] for path in wanted} | {MANIFEST}
    assert (
        files["model.safetensors"]["sha256"]
        == "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db"
    )
    assert [files[path]["verified_by"] for path in wanted] == ["git-sha1", "git-sha1", "sha256", "git-sha1"]
    assert len(manifest(dest)["sources"][0]["revision"]) == 40
    assert peak < files["model.safetensors"]["size"] < 100 * MIB


@pytest.mark.parametrize("branch", ["hash_value", "refs/pr/7", None])
def test_a_revision_is_delivered(branch: str | None, front: FaultProxy, env: dict, dest: Path) -> None:
    front.upstream = hub = hubs.HuggingFace("example.com/model")
    commit = hub.commit(MODEL, branch)
    hub.commit({"weights.bin": b"the default branch, later"})

    run(f"hf://example.com/model:{branch or commit}", dest, env=env).ok()

    assert tree(dest) == MODEL
    assert manifest(dest)["sources"][0]["revision"] == commit


def test_a_mirror_cannot_swap_a_pinned_commit(
    hub: hubs.HuggingFace, front: FaultProxy, env: dict, dest: Path
) -> None:
    pinned, newer = hub.commit(MODEL), hub.commit({"weights.bin": b"newer"})
    front.add(Call(lambda _: hubs.json_reply({"sha": newer})), lambda request: "/revision/" in request.path)

    run(f"{URI}:{pinned}", dest, env=env).fails(Exit.NOT_FOUND, pinned, newer).left_unpublished(dest)


@pytest.mark.parametrize(
    "uri",
    [
        "hf://a/b?revision=v1",
        "hf://a/b@v1",
        "hf://repo_only",
        "hf:///model_only",
        "hf://repo/:hash_value",
        "hf://a/b/c",
        "hf://../b",
    ],
)
def test_a_malformed_uri_is_refused(uri: str, front: FaultProxy, env: dict, dest: Path) -> None:
    run(uri, dest, env=env).fails(Exit.BAD_CONFIG, "hf://owner/name[:revision]")

    assert front.seen() == []


def test_all_pages_are_read_at_one_commit_and_from_the_endpoint(
    hub: hubs.HuggingFace, front: FaultProxy, env: dict, dest: Path
) -> None:
    files = {f"part/{number}.txt": b"%d" % number for number in range(7)}
    hub.commit(files)
    hub.page_size = 3
    front.add(
        Call(lambda _: hub.commit({"other.txt": b""}) and None), lambda request: "cursor" in request.query
    )
    with FaultProxy() as elsewhere:

        def point_elsewhere(_: hubs.Request, reply: hubs.Reply) -> None:
            reply.headers["link"] = reply.headers.get("link", "").replace(front.url, elsewhere.url)

        front.add(Rewrite(point_elsewhere), times=ALWAYS)

        run(URI, dest, env=env).ok()

    assert tree(dest) == files
    assert elsewhere.seen() == []


@pytest.mark.parametrize("variable", ["HF_TOKEN_PATH", "HF_HOME", "HUGGING_FACE_HUB_TOKEN"])
def test_a_token_comes_from_a_file_or_the_older_variable(
    variable: str, env: dict, dest: Path, tmp_path: Path
) -> None:
    home = write_tree(tmp_path / "home", {"token": f"\ufeff{hubs.TOKEN}\r\n".encode()})
    value = {"HF_TOKEN_PATH": home / "token", "HF_HOME": home}.get(variable, hubs.TOKEN)

    result = run(URI, dest, env=env | {"HF_TOKEN": None, variable: value, "STORAGE_LOG_LEVEL": "debug"}).ok()

    assert tree(dest) == MODEL
    assert hubs.TOKEN not in result.output


@pytest.mark.parametrize(
    ("suffix", "variables", "code", "phrase"),
    [
        (":typo", {}, Exit.NOT_FOUND, "no revision typo"),
        ("", {"HF_TOKEN": None}, Exit.NOT_FOUND, "is private"),
        ("", {"HF_TOKEN": "revoked"}, Exit.DENIED, "Invalid credentials"),
        (
            "",
            {"HF_TOKEN": None, "HF_TOKEN_PATH": "/nonexistent/token"},
            Exit.BAD_CONFIG,
            "/nonexistent/token",
        ),
    ],
)
def test_each_refusal_names_its_cause(
    suffix: str, variables: dict, code: Exit, phrase: str, env: dict, dest: Path
) -> None:
    run(URI + suffix, dest, env=env | variables).fails(code, phrase).left_unpublished(dest)


def test_a_gated_model_says_to_accept_its_terms(hub: hubs.HuggingFace, env: dict, dest: Path) -> None:
    hub.gated = True

    run(URI, dest, env=env | {"HF_TOKEN": None}).fails(Exit.DENIED, "is gated", "accept its terms")


def test_a_listing_of_another_shape_is_one_clear_error(front: FaultProxy, env: dict, dest: Path) -> None:
    front.add(Status(200, body=b'[{"type": "file", "path": 3}]'), lambda request: "/tree/" in request.path)

    run(URI, dest, env=env).fails(Exit.BAD_CONFIG, "HF_ENDPOINT")


def test_a_small_file_is_checked_against_its_git_hash(front: FaultProxy, env: dict, dest: Path) -> None:
    front.add(Flip(at=1), lambda request: request.path.endswith("notes.txt"), times=ALWAYS)

    run(URI, dest, env=env).fails(Exit.CORRUPT, "notes.txt").left_unpublished(dest)


def test_the_rate_limit_is_waited_out(front: FaultProxy, env: dict, dest: Path) -> None:
    front.add(Status(429, {"RateLimit": '"api";r=0;t=1'}))

    run(URI, dest, env=env).ok()

    limited, second = front.seen()[:2]
    assert second.time - limited.time >= 1


def test_ranges_reuse_the_signed_link_until_it_expires_and_it_gets_no_token(
    hub: hubs.HuggingFace, front: FaultProxy, env: dict, dest: Path
) -> None:
    files = {"weights.bin": noise(MIB)}
    hub.commit(files)
    with FaultProxy(hub.cdn) as cdn:
        hub.cdn.address = cdn.url
        for step in range(1, 7):
            cdn.add(Cut(at=step * 100 * KIB))
        cdn.add(Call(lambda _: hub.cdn.expire()), skip=4)

        run(URI, dest, env=env).ok()

    assert digests(tree(dest)) == digests(files)
    assert [request.status for request in cdn.seen()] == [200, 206, 206, 206, 403, 206, 206, 206]
    assert len(front.seen(is_resolve)) == 3
    assert cdn.seen(lambda request: "authorization" in request.headers) == []


def test_a_hub_that_stays_silent_mid_file_fails_and_logs_whole_lines(
    front: FaultProxy, env: dict, dest: Path
) -> None:
    front.add(Stall(at=3), hubs.is_from_cdn, times=ALWAYS)

    result = run(URI, dest, env=env | IMPATIENT | {"STORAGE_READ_TIMEOUT": "0.5"})

    result.fails(Exit.UNAVAILABLE, "timed out").left_unpublished(dest)
    assert [request.offset for request in front.seen(hubs.is_from_cdn)][:2] == [0, 3]
    assert "\r" not in result.output


def test_a_blocked_cdn_is_not_blamed_on_the_token(hub: hubs.HuggingFace, env: dict, dest: Path) -> None:
    with FaultProxy(lambda _: hubs.Reply(403)) as cdn:
        hub.cdn.address = cdn.url

        run(URI, dest, env=env).fails(Exit.DENIED, "refused the link", "firewall")


@pytest.mark.parametrize(
    "files", [{"pytorch_model.bin": b"only"}, {"model.tar.gz": tar_of({"a": b"1"}, "gz")}]
)
def test_no_format_is_dropped_and_no_archive_unpacked(
    files: dict, hub: hubs.HuggingFace, env: dict, dest: Path
) -> None:
    hub.commit(files)

    run(URI, dest, env=env).ok()

    assert tree(dest) == files


def test_nothing_is_written_to_home_or_tmp(env: dict, dest: Path, tmp_path: Path) -> None:
    outside = write_tree(tmp_path / "outside", {})

    run(URI, dest, env=env | {"HOME": outside, "TMPDIR": outside}, cwd=outside).ok()

    assert os.listdir(outside) == []
    assert set(os.listdir(dest)) == {*MODEL, MANIFEST}


def test_a_lock_brings_back_its_commit(hub: hubs.HuggingFace, env: dict, dest: Path, tmp_path: Path) -> None:
    run("lock", URI, "--output", tmp_path / "lock", env=env).ok()
    hub.commit({"weights.bin": b"newer"})

    run(URI, dest, "--lock", tmp_path / "lock", env=env).ok()

    assert tree(dest) == MODEL


@pytest.mark.parametrize(
    ("variables", "error", "phrase"),
    [
        ({"HF_TOKEN": "revoked"}, Denied, "with the token from HF_TOKEN"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, NotFound, "anonymously.*HF_HUB_DISABLE_IMPLICIT_TOKEN"),
        ({"HF_ENDPOINT": "https://hf://mirror"}, BadConfig, "HF_ENDPOINT is not a valid"),
    ],
)
def test_a_failure_names_the_variable_behind_it(
    variables: dict, error: type, phrase: str, env: dict, dest: Path
) -> None:
    with pytest.raises(error, match=phrase):
        initializer.download(URI, str(dest), env=env | variables)


def test_a_mirror_gets_the_password_in_its_address(front: FaultProxy, dest: Path) -> None:
    def exchange(request: hubs.Request) -> None:
        if request.headers.get("authorization") == "Basic Y2k6bWlycm9yLXBhc3M=":
            request.headers["authorization"] = f"Bearer {hubs.TOKEN}"

    front.add(Call(exchange), times=ALWAYS)

    initializer.download(URI, str(dest), env={"HF_ENDPOINT": front.url.replace("//", "//ci:mirror-pass@")})

    assert tree(dest) == MODEL
    assert "mirror-pass" not in (dest / MANIFEST).read_text()


def test_an_echoed_token_is_removed_before_the_message_is_cut(
    front: FaultProxy, env: dict, dest: Path
) -> None:
    token = "hf_" + "k3y" * 200
    front.add(Status(403, {"X-Error-Message": f"Bad token {token}"}))

    with pytest.raises(Denied, match=r"Bad token \*\*\*") as refusal:
        initializer.download(URI, str(dest), env=env | {"HF_TOKEN": token})

    assert "k3y" not in str(refusal.value)


def test_a_stated_reset_outlasts_the_retry_budget(front: FaultProxy, env: dict, dest: Path) -> None:
    front.add(Status(429, {"RateLimit": '"resolvers";r=0;t=6'}), is_resolve)

    initializer.download(URI, str(dest), env=env | IMPATIENT)

    assert tree(dest) == MODEL


def test_a_listing_of_ever_new_folders_ends(front: FaultProxy, env: dict, dest: Path) -> None:
    def page(request: hubs.Request) -> hubs.Reply:
        number = int(request.query.get("cursor", 0)) + 1
        folders = [{"type": "directory", "path": f"{number}-{other}"} for other in range(50)]
        return hubs.json_reply(folders, headers={"link": f'</tree?cursor={number}>; rel="next"'})

    front.add(Call(page), lambda request: "/tree/" in request.path, times=ALWAYS)

    with pytest.raises(UnsafeContent, match="STORAGE_MAX_FILES"):
        initializer.download(URI, str(dest), env=env | {"STORAGE_MAX_FILES": "100"})
