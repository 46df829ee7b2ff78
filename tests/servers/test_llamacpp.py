"""llama-server judges our rules for it, on a real model that llama-gguf-split has also split."""

from pathlib import Path

import pytest

from tests.layout.examining import without
from tests.layout.samples import LFS_POINTER, under
from tests.servers import environments, smollm
from tests.servers.smollm import ANSWER, complete
from tests.support import tools
from tests.support.command import Exit, manifest, run, tree, write_tree

pytestmark = pytest.mark.servers

WHOLE = "SmolLM2-Q8_0.gguf"
FIRST, SECOND, THIRD = (f"SmolLM2-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3))


def answer_from(path: Path, log: Path) -> str | None:
    """What the server says with this file as its model, or None if it does not start."""
    port = tools.free_port()
    options = ("--host", "127.0.0.1", "--port", port, "--ctx-size", 256, "--threads", 1, "--offline")
    command = [environments.llama_cpp() / "llama-server", "-m", path, *options]
    try:
        server = tools.Server(command, port=port, log=log, env={"HOME": str(log.parent)}, health="/health")
    except ChildProcessError:
        return None
    with server:
        return complete(server)


def in_a_pod(path: Path) -> dict[str, str]:
    return {"STORAGE_SERVER_IMAGE": "ghcr.io/ggml-org/llama.cpp:server", "STORAGE_SERVER_ARGS": f"-m\n{path}"}


@pytest.fixture(scope="module")
def whole():
    return (smollm.made("gguf") / WHOLE).read_bytes()


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    directory, program = tmp_path_factory.mktemp("split"), environments.llama_cpp() / "llama-gguf-split"
    tools.call(program, "--split-max-tensors", 100, smollm.made("gguf") / WHOLE, directory / "SmolLM2-Q8_0")
    parts = tree(directory)
    assert sorted(parts) == [FIRST, SECOND, THIRD]
    return parts


def test_only_the_quantisation_that_a_pod_names_is_fetched_and_it_answers(bucket, tmp_path, dest, split):
    bucket.put(under("Q8_0", split) | {"Q4_K_M/SmolLM2-Q4_K_M.gguf": LFS_POINTER})
    path = dest / "Q8_0" / FIRST
    run(bucket.uri(), dest, "--only-needed", env=bucket.env() | in_a_pod(path)).ok()
    assert tree(dest) == under("Q8_0", split)
    assert manifest(dest)["layout"]["findings"] == []
    assert answer_from(path, tmp_path / "log") == ANSWER


def test_a_misplaced_model_is_moved_to_the_servers_path(bucket, tmp_path, dest, whole):
    files = under("export", {WHOLE: whole})
    assert answer_from(write_tree(tmp_path / "plain", files) / "model.gguf", tmp_path / "log") is None
    bucket.put(files)
    run(bucket.uri(), dest, env=bucket.env() | in_a_pod(dest / "model.gguf")).ok()
    assert answer_from(dest / "model.gguf", tmp_path / "log") == ANSWER


# The files, the one that the server is given, and whether it loads.
CASES = {
    "no suffix": (lambda whole, _: {"weights": whole}, "weights", True),
    "bytes after the end": (lambda whole, _: {WHOLE: whole + b"\n"}, WHOLE, True),
    "another file is damaged": (lambda whole, _: {WHOLE: whole, "Q4_0.gguf": whole[:999]}, WHOLE, True),
    "beside half a split": (lambda whole, parts: {WHOLE: whole, FIRST: parts[FIRST]}, WHOLE, True),
    "whole, named as a part": (lambda whole, _: {FIRST: whole}, FIRST, True),
    "truncated": (lambda whole, _: {WHOLE: whole[:-1]}, WHOLE, False),
    "a pointer": (lambda *_: {WHOLE: LFS_POINTER}, WHOLE, False),
    "another name": (lambda whole, _: {WHOLE: whole}, "SmolLM2-Q4_0.gguf", False),
    "a part is missing": (lambda _, parts: without(parts, SECOND), FIRST, False),
    "a part is truncated": (lambda _, parts: parts | {THIRD: parts[THIRD][:-1]}, FIRST, False),
    "a part is there twice": (lambda _, parts: parts | {THIRD: parts[SECOND]}, FIRST, False),
    "given the second part": (lambda _, parts: parts, SECOND, False),
    "joined with cat": (lambda _, parts: {WHOLE: b"".join(map(parts.get, sorted(parts)))}, WHOLE, False),
    "first part renamed": (lambda _, parts: without(parts, FIRST) | {WHOLE: parts[FIRST]}, WHOLE, False),
}


@pytest.mark.parametrize(("files", "given", "loads"), CASES.values(), ids=CASES)
def test_we_refuse_exactly_what_the_server_fails_on(tmp_path, whole, split, files, given, loads):
    source = write_tree(tmp_path / "source", files(whole, split))
    theirs = answer_from(source / given, tmp_path / "log")
    ours = run("inspect", source, "--server", "llama.cpp", "--model-file", given)
    assert (theirs, ours.code) == ((ANSWER, 0) if loads else (None, Exit.BAD_LAYOUT)), ours.output


def test_parts_merged_as_the_message_advises_load(tmp_path, dest, split):
    joined = write_tree(tmp_path / "joined", {WHOLE: b"".join(map(split.get, sorted(split)))})
    run(joined, dest, "--server", "llamacpp").fails(Exit.BAD_LAYOUT, "llama-gguf-split")
    first, merged = write_tree(tmp_path / "parts", split) / FIRST, tmp_path / "merged"
    merged.mkdir()
    tools.call(environments.llama_cpp() / "llama-gguf-split", "--merge", first, merged / WHOLE)
    run(merged, dest, "--server", "llamacpp").ok()
    assert answer_from(dest / WHOLE, tmp_path / "log") == ANSWER
