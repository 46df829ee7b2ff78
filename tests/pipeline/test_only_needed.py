"""--only-needed, and files that a single one refers to, crossed with the other features."""

import pytest

from tests.layout import samples
from tests.layout.formats.models import content
from tests.policy.signature.keys import make_identity
from tests.support.command import Exit, manifest, run, tree, write_tree
from tests.support.minio import is_download
from tests.support.proxy import FaultProxy, Reply
from tests.support.samples import noise, tar_of
from tests.support.warm import forked

NEEDED = samples.TRANSFORMER | {"README.md": b"small, and at the top"}
SPARE = {
    "checkpoint-1/model.safetensors": samples.safetensors(3),
    "checkpoint-1/optimizer.pt": noise(2**20),
    "pytorch_model.bin": noise(2**21),
}
TRIMMED = ("--server", "transformers", "--only-needed")
GRAPH = {name: content(name) for name in ("net.onnx", "net.onnx.data")}


def keys_read(proxy):
    return {request.path.split("/", 3)[3] for request in proxy.seen(is_download)}


@pytest.fixture
def command(bucket, proxy):
    def call(*words):
        proxy.forget()
        return forked(*words, env=bucket.env(proxy.url))

    return call


def test_what_the_loader_will_not_open_is_never_requested(bucket, proxy, command, dest):
    bucket.put(NEEDED | SPARE, "m")

    command(bucket.uri("m"), dest, *TRIMMED).ok("skipped 3.0 MiB")

    assert (tree(dest), keys_read(proxy)) == (NEEDED, NEEDED.keys())
    assert manifest(dest)["sources"][0]["skipped"] == sorted(SPARE)
    command(bucket.uri("m"), dest, *TRIMMED).ok("up to date")
    assert keys_read(proxy) == set()


def test_without_it_the_saving_is_logged_and_a_rerun_follows_the_option(bucket, proxy, command, dest):
    bucket.put(NEEDED | SPARE, "m")

    command(bucket.uri("m"), dest, *TRIMMED[:2]).ok("--only-needed would skip 3.0 MiB")
    command(bucket.uri("m"), dest, *TRIMMED).ok()
    assert tree(dest) == NEEDED
    command(bucket.uri("m"), dest, *TRIMMED[:2]).ok()

    assert (tree(dest), keys_read(proxy)) == (NEEDED | SPARE, SPARE.keys())


def test_a_skipped_file_is_fetched_once_the_loader_needs_it(bucket, command, dest):
    bucket.put(NEEDED | {"pytorch_model.bin": samples.STATE_DICT}, "m")
    command(bucket.uri("m"), dest, *TRIMMED).ok()
    bucket.delete("m/model.safetensors")

    command(bucket.uri("m"), dest, *TRIMMED).ok()

    assert tree(dest).keys() == NEEDED.keys() ^ {"model.safetensors", "pytorch_model.bin"}


def test_a_plan_shows_what_is_skipped_and_reads_no_weights(bucket, proxy, command):
    bucket.put(NEEDED | SPARE, "m")

    command("plan", bucket.uri("m"), *TRIMMED).ok("skipped  pytorch_model.bin")
    planned = run("plan", bucket.uri("m"), *TRIMMED, "--json", env=bucket.env(proxy.url)).ok().json()

    assert {file["path"] for file in planned["files"]} == NEEDED.keys()
    assert (planned["sources"][0]["skipped"], keys_read(proxy)) == (sorted(SPARE), {"config.json"})


@pytest.mark.parametrize(("locking", "running"), [(3, 3), (3, 2), (2, 3)], ids=["both", "lock", "run"])
def test_it_works_with_a_lock_a_signature_and_the_cache(
    bucket, proxy, command, dest, tmp_path, model_signer, locking, running
):
    author, directory = make_identity(tmp_path), write_tree(tmp_path / "signed", NEEDED | SPARE)
    model_signer.with_key(directory, author)
    bucket.put(tree(directory), "m")
    signed = ("--signature-key", author.public, "--cache", tmp_path / "cache")
    command("lock", bucket.uri("m"), *TRIMMED[:locking], *signed, "--output", tmp_path / "lock").ok()

    command(bucket.uri("m"), dest, *TRIMMED[:running], *signed, "--lock", tmp_path / "lock").ok("verified")

    assert tree(dest).keys() == keys_read(proxy) == {*NEEDED, "model.sig"}


def test_deleting_the_signed_weights_does_not_fall_back_to_a_pickle(
    bucket, command, dest, tmp_path, model_signer
):
    author = make_identity(tmp_path)
    directory = write_tree(tmp_path / "signed", NEEDED | {"pytorch_model.bin": samples.STATE_DICT})
    model_signer.with_key(directory, author)
    (directory / "model.safetensors").unlink()
    bucket.put(tree(directory), "m")

    result = command(bucket.uri("m"), dest, *TRIMMED, "--signature-key", author.public)

    result.fails(Exit.MISMATCH, "missing: model.safetensors")


def test_an_archive_is_unpacked_whole(bucket, command, dest):
    bucket.put({"m.tar": tar_of(NEEDED | SPARE)})

    command(bucket.uri("m.tar"), dest, *TRIMMED).ok()

    assert tree(dest) == NEEDED | SPARE


def test_with_no_server_nothing_is_skipped(tmp_path, dest):
    forked(write_tree(tmp_path / "m", NEEDED | SPARE), dest, "--only-needed").ok("nothing is skipped")

    assert tree(dest) == NEEDED | SPARE


def test_a_lone_graph_brings_its_external_data_and_follows_it(bucket, proxy, command, dest):
    bucket.put(GRAPH | {"other.onnx": samples.ONNX}, "m")
    uri = bucket.uri("m/net.onnx")

    command(uri, dest).ok()
    assert tree(dest) == GRAPH
    command(uri, dest).ok("up to date")
    bucket.put(newer := {"net.onnx.data": GRAPH["net.onnx.data"][::-1]}, "m")
    command(uri, dest).ok()
    assert (tree(dest), keys_read(proxy)) == (GRAPH | newer, {"net.onnx.data"})
    bucket.put({"net.onnx": samples.ONNX}, "m")
    command(uri, dest).ok()

    assert tree(dest) == {"net.onnx": samples.ONNX}


def test_external_data_is_planned_locked_and_moved_with_its_graph(bucket, command, dest, tmp_path):
    bucket.put(GRAPH, "m")
    uri, lock = bucket.uri("m/net.onnx"), tmp_path / "lock"
    command("plan", uri).ok("net.onnx.data")
    command("inspect", uri, "--server", "triton").ok()
    command("lock", uri, "--output", lock).ok()

    command(uri, dest, "--server", "triton", "--lock", lock).ok()

    assert tree(dest) == {
        "net/1/model.onnx": GRAPH["net.onnx"],
        "net/1/net.onnx.data": GRAPH["net.onnx.data"],
    }
    bucket.put({"net.onnx.data": GRAPH["net.onnx.data"][::-1]}, "m")
    command(uri, dest, "--server", "triton", "--lock", lock).fails(Exit.MISMATCH, "net.onnx.data")


def test_external_data_that_is_absent_or_not_allowed_fails(bucket, command, dest):
    bucket.put({"net.onnx": GRAPH["net.onnx"]}, "m")
    uri = bucket.uri("m/net.onnx")

    command(uri, dest, "--server", "triton").fails(Exit.BAD_LAYOUT, "net.onnx.data")
    command(uri, dest, "--allow-sources", uri).fails(Exit.UNSAFE_CONTENT, "net.onnx.data")


def test_external_data_on_a_web_server_gets_the_graphs_query(dest):
    def respond(request):
        return Reply(200, body=GRAPH[request.path.removeprefix("/m/")]) if request.query else Reply(403)

    with FaultProxy(respond) as web:
        forked(f"{web.url}/m/net.onnx?sig=a/b", dest).ok()

    assert tree(dest) == GRAPH


def test_a_required_checksum_also_holds_for_a_model_that_is_in_place(tmp_path, dest):
    source = write_tree(tmp_path / "m", {"a.txt": b"1"})
    forked(source, dest).ok()

    forked(source, dest, "--require-checksum").fails(Exit.CORRUPT, "a.txt")
