"""What `push` writes in each store, and what it does with the objects and the faults that it meets there."""

import base64
import hashlib
import json
import re

import pytest

from tests.commands.push.models import LARGE_BYTES, as_released, digest_of, lock_of, release_of, version
from tests.commands.push.places import POINTER, Remote, is_write
from tests.support.command import IMPATIENT, Exit, run
from tests.support.minio import allow
from tests.support.peak import peak_memory
from tests.support.proxy import ALWAYS, Call, Lose, Status
from tests.support.samples import KIB, MIB, digests, noise


def carries(content):
    return lambda request: content in request.body


def writes_of(place):
    """Each write that the store has carried out."""
    return place.proxy.seen(lambda request: is_write(request) and request.status < 300)


def test_a_model_is_released_updated_and_rolled_back(prefix, export, dest):
    one, two = version(1, large=True) | {"empty": b""}, version(2)
    is_remote = isinstance(prefix, Remote)

    first = prefix.push(export(one)).ok().json()

    assert first == {
        "uri": f"{prefix.uri}/{release_of(one)}",
        "source_digest": digest_of(one),
        "target": prefix.uri,
    }
    stored = prefix.objects()
    assert json.loads(stored.pop(POINTER))["release"] in first["uri"]
    assert {
        file["path"]: file["sha256"] for file in json.loads(stored.pop(lock_of(one)))["files"]
    } == digests(one)
    assert digests(stored) == digests(as_released(one))
    if is_remote:
        *_, lock, pointer = writes_of(prefix)
        assert (b'"source_digest"' in lock.body, prefix.moves_the_name(pointer)) == (True, True)
        prefix.proxy.forget()

    prefix.push(export(two)).ok("200.0 KiB copied in the store")

    assert not is_remote or prefix.bytes_received() < 50 * KIB
    assert prefix.fetch(dest) == two
    before = prefix.objects()
    if is_remote:
        prefix.proxy.forget()

    assert prefix.push(first["uri"]).ok().json() == first

    if is_remote:
        assert [prefix.moves_the_name(request) for request in writes_of(prefix)] == [True]
        assert prefix.proxy.sent() < MIB
    assert {path for path, content in prefix.objects().items() if before[path] != content} == {POINTER}
    assert digests(prefix.fetch(dest)) == digests(one)
    listed = {release["source_digest"]: release for release in prefix.releases()}
    assert {digest: (r["size"], r["current"]) for digest, r in listed.items()} == {
        digest_of(files): (sum(map(len, files.values())), files is one) for files in (one, two)
    }
    assert listed[digest_of(one)]["uri"] == first["uri"]
    assert re.fullmatch(r"20\d\d-\d\d-\d\dT\d\d:\d\d:\d\dZ", listed[digest_of(one)]["date"])


def test_a_push_keeps_the_right_objects_that_it_finds_and_trusts_no_wrong_one(prefix, export, dest):
    files = version(1)
    source, weights = export(files), f"{release_of(files)}/weights.bin"
    prefix.put(
        {f"{release_of(files)}/vocabulary.bin": files["vocabulary.bin"], weights: noise(20 * KIB, "other")}
    )

    prefix.push(source).fails(Exit.CORRUPT, weights, "delete it")

    stored = prefix.objects()
    assert stored[weights] == noise(20 * KIB, "other")
    assert not {POINTER, lock_of(files)} & stored.keys()
    prefix.delete(weights)
    assert re.search(r"200\.0 KiB there already", prefix.push(source).ok().stderr)


@pytest.mark.servers
def test_a_damaged_release_is_neither_copied_from_nor_made_current(prefix, export, dest):
    one, two = version(1), version(2)
    uri = prefix.push(export(one)).ok().json()["uri"]
    prefix.put({f"{release_of(one)}/vocabulary.bin": noise(200 * KIB, "other")})

    prefix.push(export(two)).ok()
    prefix.push(uri).fails(Exit.CORRUPT, "vocabulary.bin")

    assert prefix.fetch(dest) == two
    prefix.delete(f"{release_of(one)}/vocabulary.bin")
    prefix.push(uri).fails(None, "vocabulary.bin")
    prefix.push(export(one)).ok()
    assert prefix.fetch(dest) == one


@pytest.mark.parametrize(
    "remote",
    ["s3", *(pytest.param(name, marks=pytest.mark.servers) for name in ("gcs", "azure"))],
    indirect=True,
)
def test_the_response_to_every_write_may_be_lost(remote, export, dest):
    files, seen = version(1, large=True), set()

    def is_new(request):
        identity = (request.target, hashlib.sha256(request.body[-200:].partition(b"--====")[0]).digest())
        return is_write(request) and identity not in seen and not seen.add(identity)

    lost = remote.proxy.add(Lose(), is_new, times=ALWAYS)

    remote.push(export(files)).ok()

    assert lost.hits >= 7
    assert sum(map(remote.moves_the_name, writes_of(remote))) == 1
    assert digests(remote.fetch(dest)) == digests(files)


def test_a_push_whose_response_is_lost_does_not_undo_the_push_that_follows_it(s3, export, dest):
    later = export(version(2))
    s3.proxy.add(Lose(lambda: s3.push(later).ok()), s3.moves_the_name)

    s3.push(export(version(1))).ok("a later push has replaced it")

    assert s3.fetch(dest) == version(2)


@pytest.mark.servers
def test_a_part_that_fails_is_all_that_is_sent_again(remote, export, dest):
    files = version(1, large=True)
    remote.proxy.add(Status(503), carries(files["weights.bin"][-100:]))

    remote.push(export(files)).ok()

    assert remote.bytes_received() < LARGE_BYTES + MIB
    assert digests(remote.fetch(dest)) == digests(files)


@pytest.mark.servers
@pytest.mark.parametrize("large", [False, True])
def test_bytes_that_are_damaged_on_their_way_are_sent_again(remote, export, large):
    files = version(1, large=large)
    piece = files["weights.bin"][100:200]

    def damage(request):
        request.body = request.body.replace(piece, piece[::-1])

    rule = remote.proxy.add(Call(damage), carries(piece))

    remote.push(export(files)).ok()

    assert rule.hits == 1
    assert digests(as_released(files)).items() <= digests(remote.objects()).items()


@pytest.mark.parametrize(
    "remote",
    ["s3", *(pytest.param(name, marks=pytest.mark.servers) for name in ("gcs", "azure"))],
    indirect=True,
)
def test_a_file_that_changes_after_its_check_is_never_stored(remote, export):
    files = {"weights.bin": noise(LARGE_BYTES)}
    source = export(files)
    # The release's own lock file is looked for after the checks.
    change = Call(lambda _: (source / "weights.bin").write_bytes(noise(LARGE_BYTES, "next")))
    remote.proxy.add(change, lambda request: request.path.endswith(lock_of(files)))

    remote.push(source).fails(Exit.SOURCE_CHANGED, "weights.bin has changed since it was checked")

    assert remote.objects() == {}


def test_a_store_that_ignores_conditions_is_named_and_still_loses_no_race_in_silence(gcs, export, dest):
    def drop_condition(request):
        request.target = re.sub(r"&?ifGenerationMatch=\d+", "", request.target)

    gcs.proxy.add(Call(drop_condition), is_write, times=ALWAYS)

    results = gcs.race(export(version(1)), export(version(2)))

    winner, loser = sorted(
        (result.says("ignores conditional writes") for result in results), key=lambda r: r.code
    )
    loser.fails(Exit.BAD_DESTINATION, "another push")
    assert digest_of(gcs.fetch(dest)) == winner.ok().json()["source_digest"]


@pytest.mark.servers
def test_a_store_that_rejects_conditions_is_named_too(s3, export, dest):
    s3.proxy.add(
        Status(501), lambda r: is_write(r) and {"if-match", "if-none-match"} & r.headers.keys(), times=ALWAYS
    )

    s3.push(export(version(1))).ok("ignores conditional writes")

    assert s3.fetch(dest) == version(1)


def test_s3_keeps_a_sha256_of_each_object_and_no_cache_keeps_the_pointer(tls_minio, export):
    bucket, files = tls_minio.bucket(), version(1, large=True)

    run("push", export(files), bucket.uri("m"), env=bucket.env()).ok()

    def head(path):
        return tls_minio.client.head_object(Bucket=bucket.name, Key=f"m/{path}", ChecksumMode="ENABLED")

    def sha256(data):
        return hashlib.sha256(data).digest()

    weights = files["weights.bin"]
    of_parts = sha256(sha256(weights[: 8 * MIB]) + sha256(weights[8 * MIB :]))
    for path, expected in (("vocabulary.bin", sha256(files["vocabulary.bin"])), ("weights.bin", of_parts)):
        assert base64.b64decode(head(f"{release_of(files)}/{path}")["ChecksumSHA256"][:44]) == expected
    assert head(POINTER)["CacheControl"] == "no-cache"


def test_s3_needs_only_permissions_on_the_prefix_and_a_missing_one_is_named(s3, minio, export):
    bucket, objects = s3.bucket.name, f"{s3.bucket.name}/{s3.name}/*"
    reading = [
        allow("s3:ListBucket", bucket, StringLike={"s3:prefix": f"{s3.name}/*"}),
        allow("s3:GetObject", objects),
    ]
    source = export(version(1))

    s3.push(source, **minio.add_user(reading).env()).fails(Exit.DENIED, "allow it s3:PutObject")
    s3.push(source, **minio.add_user([*reading, allow("s3:PutObject", objects)]).env()).ok()


@pytest.mark.servers
def test_azure_takes_a_sas_token_and_names_the_permission_that_it_lacks(azure, export):
    env, container = azure.container.azurite.keyless_env(), azure.container
    files = version(1, large=True)

    def push(files, permission):
        sas = container.sas(permission=permission)
        result = run("push", export(files), f"{azure.uri}?{sas}", env=env)
        assert sas.rpartition("sig=")[2] not in result.output
        return result

    push(files, "rl").fails(Exit.DENIED, "sp=rwl")
    push(files, "rwl").ok()
    push(version(2), "rwl").ok("copied in the store")

    blob = container.client.get_blob_client(f"{azure.name}/{release_of(files)}/weights.bin")
    assert (
        blob.get_blob_properties().content_settings.content_md5 == hashlib.md5(files["weights.bin"]).digest()
    )


def test_gcs_names_the_permission_that_is_missing(gcs, gcs_front, export):
    gcs_front.allows = lambda request: not is_write(request)

    gcs.push(export(version(1)), **IMPATIENT).fails(Exit.DENIED, "anonymous")

    assert gcs.objects() == {}


@pytest.mark.servers
def test_s3_copies_a_file_that_is_too_large_for_one_request_and_memory_stays_level(bucket, minio, tmp_path):
    def push(size, note):
        (tmp_path / "export").mkdir(exist_ok=True)
        with open(tmp_path / "export/weights.bin", "wb") as file:
            file.truncate(size)
        (tmp_path / "export/note.txt").write_text(note)
        return ("push", tmp_path / "export", bucket.uri("m"))

    env = bucket.env()
    small, large = (peak_memory(*push(size * MIB, "one"), env=env) for size in (200, 600))
    copied = run(*push(600 * MIB, "two"), env=env).ok("600.0 MiB copied in the store")

    assert large < small + 48 * MIB
    run(copied.stdout.strip(), tmp_path / "pod", env=env).ok()
