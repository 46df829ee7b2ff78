"""gs:// paths, listings and reads."""

import gzip
import json
import re
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.command import IMPATIENT, Exit, manifest_files, run, tree
from tests.support.gcs import Bucket, Front, error_reply, is_download, is_listing
from tests.support.peak import peak_memory
from tests.support.proxy import ALWAYS, Call, Cut, FaultProxy, Flip, Reply, Request, Rewrite, Status
from tests.support.quick import quick
from tests.support.samples import KIB, MIB, digests, noise, zip_of
from tests.support.tunnel import Tunnel


def with_marker(proxy: FaultProxy, key: str) -> None:
    """The emulator cannot store a key that ends in a slash."""

    def add(request: Request, reply: Reply) -> None:
        page = json.loads(reply.body)
        if key.startswith(request.query.get("prefix", "")):
            page["items"] = [{"name": key, "size": "0", "generation": "1"}, *page.get("items", [])]
        reply.body = json.dumps(page).encode()

    proxy.add(Rewrite(add), is_listing, times=ALWAYS)


def test_a_folder_marker_alone_is_no_model(gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path) -> None:
    with_marker(gcs_proxy, "bar/")

    result = run(gcs_bucket.uri("bar"), dest, env=gcs_bucket.env(gcs_proxy.url))

    result.fails(Exit.NOT_FOUND, gcs_bucket.uri("bar")).left_unpublished(dest)


@pytest.mark.parametrize(
    ("stored", "path", "expected"),
    [
        pytest.param({"bar/mock.object": b"1"}, "bar", {"mock.object": b"1"}, id="folder"),
        pytest.param({"bar/mock.object": b"1"}, "bar/mock.object", {"mock.object": b"1"}, id="object"),
        pytest.param({"bar/mock.zip": zip_of({"m/a": b"1"})}, "bar", {"m/a": b"1"}, id="archive"),
        pytest.param({"bar/a": b"1", "b": b"2"}, "", {"bar/a": b"1", "b": b"2"}, id="bucket-root"),
        pytest.param({"bar/a": b"1", "bar-hf/a": b"2"}, "bar", {"a": b"1"}, id="sibling-prefix"),
        pytest.param({"bar/a": b"1", "bar": b"2"}, "bar", {"a": b"1"}, id="folder-beats-object"),
    ],
)
def test_what_a_path_names(
    gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path, stored: dict, path: str, expected: dict
) -> None:
    gcs_bucket.put(stored)
    with_marker(gcs_proxy, "bar/")

    run(gcs_bucket.uri(path), dest, env=gcs_bucket.env(gcs_proxy.url)).ok()

    assert tree(dest) == expected
    # A policy may allow nothing on the bucket itself.
    assert gcs_proxy.seen(lambda request: "/o" not in request.path) == []


def test_the_bare_emulator_works_without_a_scheme_and_loads_no_other_sdk(
    gcs_bucket: Bucket, dest: Path
) -> None:
    gcs_bucket.put({"d/model.pb": b"graph"})
    env = gcs_bucket.env(gcs_bucket.emulator.url.removeprefix("http://")) | {"PYTHONPROFILEIMPORTTIME": "1"}

    result = run(gcs_bucket.uri("d/model.pb"), dest, env=env).ok()

    assert tree(dest) == {"model.pb": b"graph"}
    assert manifest_files(dest)["model.pb"]["verified_by"] == "crc32c"
    assert [name for name in ("botocore", "azure") if f" {name}" in result.stderr] == []


def test_a_typo_names_its_neighbours_and_a_missing_bucket_is_named(gcs_bucket: Bucket, dest: Path) -> None:
    gcs_bucket.put({"iris/model.pb": b"1"})

    run(gcs_bucket.uri("irsi"), dest, env=gcs_bucket.env()).fails(Exit.NOT_FOUND, "irsi", "iris/")
    run("gs://absent/iris", dest, env=gcs_bucket.env()).fails(Exit.NOT_FOUND, "bucket of gs://absent/iris")
    run(gcs_bucket.uri(".."), dest, env=gcs_bucket.env()).fails(Exit.NOT_FOUND)
    run("gs://", dest, env=gcs_bucket.env()).fails(Exit.BAD_CONFIG, "gs://BUCKET/PATH")


def test_every_page_is_listed_even_after_an_empty_one(
    gcs_bucket: Bucket, gcs_front: Front, gcs_proxy: FaultProxy, dest: Path
) -> None:
    files = {f"{number}.txt": b"%d" % number for number in range(5)}
    gcs_bucket.put(files, "m")
    gcs_front.page_size = 2
    gcs_proxy.add(Status(200, body=b'{"nextPageToken": "0"}'), is_listing)
    gcs_proxy.add(Status(503), lambda request: request.query.get("pageToken") == "4")

    run(gcs_bucket.uri("m"), dest, env=gcs_bucket.env(gcs_proxy.url)).ok()

    assert tree(dest) == files
    tokens = [request.query.get("pageToken") for request in gcs_proxy.seen(is_listing)]
    assert tokens[:5] == [None, "0", "2", "4", "4"]


@pytest.mark.parametrize(
    ("body", "code", "phrase"),
    [
        (b'{"nextPageToken": "again"}', Exit.UNAVAILABLE, "repeats a page"),
        (
            b'{"items": [{"name": "m/a", "size": "%b", "generation": "1"}]}' % (b"9" * 30),
            Exit.UNAVAILABLE,
            "size",
        ),
        (b'{"items": [{"name": "m/a"}]}', Exit.UNAVAILABLE, "check the endpoint"),
        (b'{"items": [{"name": "m/../../a", "size": "1", "generation": "1"}]}', Exit.UNSAFE_CONTENT, ".."),
    ],
)
def test_a_broken_listing_fails_clearly(
    gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path, body: bytes, code: Exit, phrase: str
) -> None:
    gcs_proxy.add(Status(200, body=body), times=ALWAYS)

    run(gcs_bucket.uri("m"), dest, env=gcs_bucket.env(gcs_proxy.url) | IMPATIENT).fails(code, phrase)


@pytest.mark.parametrize("size", [300 * KIB, 9 * MIB], ids=["read-whole", "read-in-ranges"])
def test_a_gzip_encoded_object_is_verified_as_stored_and_lands_inflated(
    gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path, size: int
) -> None:
    content = noise(size)
    gcs_bucket.put({"m/weights.bin": gzip.compress(content, 1)}, contentEncoding="gzip")
    cut = gcs_proxy.add(Cut(at=100 * KIB), is_download)

    run(gcs_bucket.uri("m"), dest, env=gcs_bucket.env(gcs_proxy.url)).ok()

    assert cut.hits == 1
    assert digests(tree(dest)) == digests({"weights.bin": content})
    assert manifest_files(dest)["weights.bin"]["verified_by"] == "crc32c"


def test_a_server_that_ignores_the_pin_is_caught_by_its_generation_header(
    gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path
) -> None:
    gcs_bucket.put({"m/a": b"1"})
    newer = Rewrite(lambda _, reply: reply.headers.update({"x-goog-generation": "2"}))
    gcs_proxy.add(newer, is_download, times=ALWAYS)

    run(gcs_bucket.uri("m"), dest, env=gcs_bucket.env(gcs_proxy.url)).fails(Exit.SOURCE_CHANGED)


@pytest.mark.parametrize("size", [300 * KIB, 9 * MIB], ids=["read-whole", "read-in-ranges"])
def test_the_hash_on_a_read_catches_what_a_listing_without_hashes_cannot(
    gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path, size: int
) -> None:
    def drop_hashes(_: Request, reply: Reply) -> None:
        reply.body = re.sub(rb'"(crc32c|md5Hash)"', rb'"no-\1"', reply.body)

    gcs_bucket.put(files := {"a": noise(size)}, "m")
    gcs_proxy.add(Rewrite(drop_hashes), is_listing, times=ALWAYS)
    flip = gcs_proxy.add(Flip(at=100), is_download)

    quick(gcs_bucket.uri("m"), dest, gcs_bucket.env(gcs_proxy.url)).ok()

    assert flip.hits == 1
    assert digests(tree(dest)) == digests(files)
    assert manifest_files(dest)["a"]["verified_by"] == "crc32c"


def test_an_object_is_recorded_by_its_generation_and_date(
    gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path
) -> None:
    gcs_bucket.put({"m/a": b"1"})
    stored = json.loads(gcs_bucket.emulator.ask("GET", f"/storage/v1/b/{gcs_bucket.name}/o/m%2Fa").body)

    quick(gcs_bucket.uri("m"), dest, gcs_bucket.env(gcs_proxy.url)).ok()

    file = manifest_files(dest)["a"]
    assert file["version"] == stored["generation"]
    assert file["modified"] == datetime.fromisoformat(stored["timeCreated"]).timestamp()


@pytest.mark.parametrize(
    "variable",
    ["STORAGE_EMULATOR_HOST", "API_ENDPOINT_OVERRIDE", "GOOGLE_CLOUD_UNIVERSE_DOMAIN", "GCE_METADATA_HOST"],
)
@pytest.mark.parametrize("address", ["https://gs://models/m", "two words", "host:port"])
def test_a_malformed_endpoint_names_its_variable(
    tunnel: Tunnel, dest: Path, variable: str, address: str
) -> None:
    quick("gs://bucket/m", dest, tunnel.env() | {variable: address}).fails(Exit.BAD_CONFIG, variable)


def test_the_sdk_chooses_another_universes_host(
    gcs_bucket: Bucket, gcs_proxy: FaultProxy, tunnel: Tunnel, dest: Path
) -> None:
    gcs_bucket.put({"m/a": b"1"})
    tunnel.routes = {"storage.sovereign.test": gcs_proxy.url}

    quick(gcs_bucket.uri("m"), dest, tunnel.env() | {"GOOGLE_CLOUD_UNIVERSE_DOMAIN": "sovereign.test"}).ok()

    assert tree(dest) == {"a": b"1"}


def test_an_empty_universe_is_unset(gcs_bucket: Bucket, dest: Path) -> None:
    gcs_bucket.put({"m/a": b"1"})

    run(gcs_bucket.uri("m"), dest, env=gcs_bucket.env() | {"GOOGLE_CLOUD_UNIVERSE_DOMAIN": ""}).ok()


def test_an_object_that_may_be_read_but_not_listed_lands(
    gcs_bucket: Bucket, gcs_front: Front, gcs_proxy: FaultProxy, dest: Path
) -> None:
    gcs_bucket.put({"d/model.pb": b"graph"})
    gcs_front.allows = lambda request: not is_listing(request)

    run(gcs_bucket.uri("d"), dest, env=gcs_bucket.env(gcs_proxy.url)).fails(Exit.DENIED)
    run(gcs_bucket.uri("d/model.pb"), dest, env=gcs_bucket.env(gcs_proxy.url)).ok()

    assert tree(dest) == {"model.pb": b"graph"}


def test_requester_pays_names_its_setting(gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path) -> None:
    gcs_bucket.put({"m/a": b"1"})
    unpaid = error_reply(400, "Bucket is a requester pays bucket but no user project provided.")
    gcs_proxy.add(Call(lambda _: unpaid), lambda r: r.query.get("userProject") != "payer", times=ALWAYS)
    env = gcs_bucket.env(gcs_proxy.url)

    run(gcs_bucket.uri("m"), dest, env=env).fails(Exit.DENIED, "GOOGLE_CLOUD_QUOTA_PROJECT")
    run(gcs_bucket.uri("m"), dest, env=env | {"GOOGLE_CLOUD_QUOTA_PROJECT": "payer"}).ok()

    assert tree(dest) == {"a": b"1"}


def test_a_lock_reads_its_generation_if_the_bucket_keeps_it(
    gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path, tmp_path: Path
) -> None:
    uri, env, lock = gcs_bucket.uri("m"), gcs_bucket.env(gcs_proxy.url), tmp_path / "lock"
    gcs_bucket.put({"m/a": b"old"})
    run("lock", uri, "--output", lock, env=env).ok()
    generation = gcs_proxy.seen(is_download)[0].query["generation"]
    gcs_bucket.put({"m/a": b"new"})

    run(uri, dest, "--lock", lock, env=env).fails(Exit.MISMATCH, "differs from the lock")
    # The emulator keeps no past generations.
    described = json.dumps({"name": "m/a", "size": "3", "generation": generation}).encode()
    past = Call(lambda request: Reply(200, body=b"old" if is_download(request) else described))
    gcs_proxy.add(past, lambda request: request.query.get("generation") == generation, times=ALWAYS)
    run(uri, dest, "--lock", lock, env=env).ok()

    assert tree(dest) == {"a": b"old"}


def test_an_object_larger_than_the_memory_limit_is_streamed(
    gcs_bucket: Bucket, gcs_proxy: FaultProxy, dest: Path
) -> None:
    files = {"weights.bin": noise(MIB) * 110}
    gcs_bucket.put(files)

    assert peak_memory(gcs_bucket.uri(), dest, env=gcs_bucket.env(gcs_proxy.url)) < 100 * MIB
    assert digests(tree(dest)) == digests(files)
