"""A pod gets exactly a prefix's current release, from every store that `push` writes to."""

import json
import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

import pytest

import initializer
from initializer import BadConfig, Corrupt, Denied, Mismatch, NotFound, Settings
from initializer.commands.download import download_all
from initializer.commands.lock import make_lock
from initializer.commands.preview import inspect, plan
from initializer.core import documents
from initializer.core.environment import Environment
from initializer.pipeline.setup import Job
from tests.commands.watch.sidecar import Sidecar, model_in
from tests.layout.samples import under
from tests.pipeline.released import POINTER, current, digest_of, hex_of, lock_of, pointer_to, stored
from tests.policy.signature.keys import make_identity
from tests.support import azurite, gcs, minio
from tests.support.command import clean_environment, published, run, tree, write_tree
from tests.support.proxy import ALWAYS, Call, Flip, Reset, Status
from tests.support.rclone import s3_remote
from tests.support.samples import MIB, noise, tar_of
from tests.support.wire import is_pointer

ONE = {"weights.bin": b"one", "vocabulary/a b+%41.txt": b"shared", "empty": b""}
TWO = ONE | {"weights.bin": b"two"}
TRITON = {"config.pbtxt": b'backend: "python"\n', "1/model.py": b"class TritonPythonModel: ..."}

pytestmark = pytest.mark.usefixtures("no_pauses")


class Prefix(NamedTuple):
    uri: str
    put: Callable
    env: dict
    # The requests so far: the listings, and the reads of a release's files.
    listings: Callable = list
    downloads: Callable = list
    options: dict = {}  # noqa: RUF012

    def job(self, *pairs, **options):
        pairs = [(source, str(dest)) for source, dest in pairs]
        return Job.of(pairs, Settings(**self.options, **options), Environment(clean_environment(self.env)))

    def download(self, dest, path="", **options):
        return download_all(self.job((self.uri + path, dest), **options)).manifests[str(dest)]

    def lock(self, path, **options):
        job = self.job((self.uri, "/mnt/models"), **options)
        path.write_text("".join(documents.encode(make_lock([self.uri], job.settings, job.env))))
        return path


def behind(proxy, store, bucket, uri, env):
    def downloads():
        targets = (request.target for request in proxy.seen(store.is_download))
        return [target.partition("?")[0] for target in targets if "releases" in target]

    def put(files):
        bucket.put(files, "churn")

    return Prefix(uri, put, env, lambda: proxy.seen(store.is_listing), downloads)


@pytest.fixture
def s3(bucket, proxy):
    return behind(proxy, minio, bucket, bucket.uri("churn"), bucket.env(proxy.url))


@pytest.fixture
def remote(bucket, proxy):
    return behind(proxy, minio, bucket, f"store:{bucket.name}/churn", s3_remote("store", proxy.url))


@pytest.fixture
def google(gcs_bucket, gcs_proxy):
    return behind(gcs_proxy, gcs, gcs_bucket, gcs_bucket.uri("churn"), gcs_bucket.env(gcs_proxy.url))


@pytest.fixture
def azure(container, azure_proxy):
    return behind(azure_proxy, azurite, container, container.uri("churn"), container.env(azure_proxy.url))


@pytest.fixture
def local(tmp_path):
    return Prefix(f"{tmp_path}/claim/churn", lambda files: write_tree(tmp_path / "claim/churn", files), {})


@pytest.fixture
def claim(local, tmp_path):
    return local._replace(uri="pvc://models/churn", options={"pvc_mount": tmp_path / "claim"})


def follows_the_pointer(prefix, tmp_path):
    prefix.put(current(ONE) | stored(TWO))
    for compat in ("kserve", "kfserving", "rclone"):
        manifest = prefix.download(dest := tmp_path / compat, compat=compat, wait=60, wait_marker="DONE")
        assert (tree(dest), manifest.source_digest, manifest.revision) == (ONE, *[digest_of(ONE)] * 2)
    fetched = len(prefix.downloads())

    for files in (TWO, TWO, ONE):
        prefix.put(pointer_to(files))
        prefix.download(dest, compat="rclone")
        assert tree(dest) == files
    again = [target[-len("weights.bin") :] for target in prefix.downloads()[fetched:]]
    assert again == (["weights.bin"] * 2 if fetched else [])
    prefix.download(dest, f"/releases/{hex_of(TWO)}/", require_checksum=True)
    assert (tree(dest), prefix.listings()) == (TWO, [])
    assert initializer.verify(dest).ok


def test_s3(s3, tmp_path):
    follows_the_pointer(s3, tmp_path)


def test_an_rclone_remote(remote, tmp_path):
    follows_the_pointer(remote, tmp_path)


def test_gcs(google, tmp_path):
    follows_the_pointer(google, tmp_path)


def test_azure(azure, tmp_path):
    follows_the_pointer(azure, tmp_path)


def test_a_directory(local, tmp_path):
    follows_the_pointer(local, tmp_path)


def test_a_claim(claim, tmp_path):
    follows_the_pointer(claim, tmp_path)
    assert (tmp_path / "kserve/weights.bin").is_symlink()


def test_a_linked_file_that_is_overwritten_is_noticed_by_a_rerun(claim, dest):
    claim.put(current(ONE))
    claim.download(dest)
    claim.put({f"releases/{hex_of(ONE)}/weights.bin": b"bad"})

    with pytest.raises(Mismatch, match=r"weights\.bin"):
        claim.download(dest)


def test_permission_to_read_objects_is_enough(s3, bucket, proxy, dest):
    large = ONE | {"large.bin": noise(9 * MIB)}
    s3.put(current(large))
    reader = bucket.minio.add_user([minio.allow("s3:GetObject", f"{bucket.name}/churn/*")])
    env = s3.env | reader.env() | {"STORAGE_RETRY_SECONDS": None, "PYTHONPROFILEIMPORTTIME": 1}

    result = run(s3.uri, dest, env=env).ok("initializer.policy.release_lock")

    assert tree(dest) == large and "pydantic" not in result.stderr
    assert {request.method for request in proxy.seen()} == {"GET"} and not s3.listings()

    # An outage of the pointer alone is no reason to ask for more permissions.
    proxy.add(Status(503), is_pointer, times=5)
    s3.put(current(TWO))
    s3._replace(env=s3.env | reader.env()).download(dest)
    assert tree(dest) == TWO


@pytest.mark.parametrize(
    "fault",
    [Status(403), Status(400), Status(500), Status(429, {"Retry-After": "60"}), Reset()]
    + [Status(200, {"content-type": kind}, b"<p>Hello") for kind in ("text/html", "text/plain")],
    ids=repr,
)
def test_an_ordinary_model_arrives_whatever_the_response_for_the_pointer(s3, proxy, dest, fault):
    model = ONE | {"releases/1/notes.txt": b"first", "locks/poetry.json": b"{}"}
    s3.put(model)
    rule = proxy.add(fault, is_pointer, times=ALWAYS)

    assert s3.download(dest).revision is None
    assert tree(dest) == model
    assert 1 <= rule.hits <= 4


def test_an_ordinary_model_costs_one_request_and_a_single_file_none(s3, proxy, dest, tmp_path):
    s3.put(ONE)
    s3.download(tmp_path / "single", "/weights.bin")
    assert not proxy.seen(is_pointer)

    Sidecar(s3.uri, dest, s3.env).rounds(3)
    assert (model_in(dest), len(proxy.seen(is_pointer))) == (ONE, 1)


def test_a_prefix_that_was_plain_is_followed_once_it_has_releases(s3, bucket, dest):
    s3.put(ONE)
    s3.download(dest)
    bucket.delete(*(f"churn/{path}" for path in ONE))
    s3.put(current(TWO))

    s3.download(dest)

    assert (tree(dest), len(s3.downloads())) == (TWO, 1)


def test_a_prefix_may_be_named_like_a_file(local, dest):
    local.put({f"m.onnx/{path}": content for path, content in current(ONE).items()})

    local.download(dest, "/m.onnx")

    assert tree(dest) == ONE


def test_a_pointer_that_is_listed_and_may_not_be_read_is_reported(s3, proxy, dest):
    s3.put(current(ONE))
    proxy.add(Status(403), is_pointer, times=ALWAYS)

    with pytest.raises(Denied, match=POINTER):
        s3.download(dest)


@pytest.mark.parametrize("count", [1, len(ONE), len(ONE) + 1], ids=["one file", "no lock", "no pointer"])
def test_an_unfinished_push_is_no_model(s3, dest, count):
    s3.put(dict(list(stored(ONE).items())[:count]) | {"README.md": b"ours"})

    with pytest.raises(NotFound, match="no current release"):
        s3.download(dest, allow_broken=True)
    if count <= len(ONE):
        with pytest.raises(NotFound, match="unfinished release"):
            s3.download(dest, f"/releases/{hex_of(ONE)}")
    assert published(dest) == {}


def test_a_release_whose_lock_may_not_be_read_is_held_to_its_name(s3, bucket, dest):
    directory = f"churn/releases/{hex_of(ONE)}"
    listing = minio.allow("s3:ListBucket", bucket.name, StringLike={"s3:prefix": [f"{directory}/*"]})
    user = bucket.minio.add_user([minio.allow("s3:GetObject", f"{bucket.name}/{directory}/*"), listing])
    narrow = s3._replace(uri=bucket.uri(directory), env=s3.env | user.env())
    s3.put(dict(list(stored(ONE).items())[:2]))

    with pytest.raises(Mismatch, match="the digest in its name"):
        narrow.download(dest, settle=0)
    s3.put(stored(ONE))
    assert narrow.download(dest, settle=0).source_digest == digest_of(ONE)


def test_waiting_ends_with_the_first_push_and_with_a_copy_of_the_prefix(s3, proxy, dest):
    *files, lock = stored(ONE).items()
    s3.put(dict(files[1:]))
    proxy.add(Call(lambda _: s3.put(pointer_to(ONE))), is_pointer, skip=2)
    proxy.add(Call(lambda _: s3.put(dict([lock]))), is_pointer, skip=4)
    proxy.add(Call(lambda _: s3.put(dict(files))), is_pointer, skip=14)

    s3.download(dest, wait=60)

    assert tree(dest) == ONE


def pointer(**fields):
    return {POINTER: json.dumps({"schema_version": 1, "release": hex_of(ONE)} | fields).encode()}


def locked(**fields):
    return {f"locks/{hex_of(ONE)}.json": json.dumps(lock_of(ONE) | fields).encode()}


def first_file(**fields):
    first, *others = lock_of(ONE)["files"]
    return locked(files=[first | fields, *others])


@pytest.mark.parametrize(
    ("objects", "error", "phrase"),
    [
        ({POINTER: b""}, Corrupt, "pointer .* is damaged"),
        ({POINTER: b" " * MIB}, Corrupt, "pointer .* is damaged"),
        (pointer(release="../../other"), Corrupt, "not a digest"),
        (pointer(schema_version=2), BadConfig, "upgrade"),
        (pointer(release="0" * 64), NotFound, "names a release with no locks/"),
        (locked(schema_version=2), BadConfig, "upgrade"),
        (locked(files=[1]), Corrupt, "not a lock file"),
        (locked(sources=[]), Corrupt, "not a lock file"),
        ({f"locks/{hex_of(ONE)}.json": b"[" * MIB}, Corrupt, "not a lock file"),
        (locked(files=lock_of(TWO)["files"]), Corrupt, "the digest in its name"),
        (first_file(size=-1), Corrupt, "no valid size"),
        (first_file(path="\ud800"), Corrupt, "not a lock file"),
        (first_file(size=2), Mismatch, "weights.bin"),
        (locked(files=lock_of({"../x": b""})["files"]), Corrupt, "plain relative"),
        ({f"releases/{hex_of(ONE)}/weights.bin": b"bad"}, Mismatch, r"weights.bin \(changed\)"),
        ({f"releases/{hex_of(ONE)}/weights.bin": b"o"}, Mismatch, "weights.bin"),
    ],
    ids=range(16),
)
def test_damage_is_named_and_nothing_is_published(local, dest, objects, error, phrase):
    local.put(current(ONE) | objects)

    with pytest.raises(error, match=phrase):
        local.download(dest)
    assert published(dest) == {}


def test_only_the_locks_files_arrive_and_damage_on_the_way_is_repaired(s3, bucket, proxy, dest):
    s3.put(current(ONE) | {f"releases/{hex_of(ONE)}/added.bin": b"later"})
    for name in (".json", "weights.bin"):
        proxy.add(Flip(at=1), lambda request, name=name: request.path.endswith(name))

    s3.download(dest)
    assert tree(dest) == ONE

    bucket.delete(f"churn/releases/{hex_of(ONE)}/weights.bin")
    shutil.rmtree(dest)
    with pytest.raises(Mismatch, match=r"weights\.bin"):
        s3.download(dest)


def test_a_lock_keeps_its_release_and_a_digest_refuses_another(s3, local, bucket, tmp_path):
    bucket.enable_versioning()
    s3.put(current(ONE))
    local.put(ONE)
    locks = [s3.lock(tmp_path / "name.lock"), local.lock(tmp_path / "export.lock")]
    s3.download(dest := tmp_path / "expected", expect_digest=digest_of(ONE))

    s3.put(current(TWO))

    for lock in locks:
        assert s3.download(tmp_path / lock.stem, lock=lock).source_digest == digest_of(ONE)
    local.download(tmp_path / "copy", lock=locks[0])
    with pytest.raises(Mismatch, match="stay on one release"):
        s3.download(dest, expect_digest=digest_of(ONE))
    assert (
        tree(dest) == tree(tmp_path / "name") == tree(tmp_path / "export") == tree(tmp_path / "copy") == ONE
    )
    assert not s3.listings()
    bucket.delete(f"churn/locks/{hex_of(ONE)}.json")
    with pytest.raises(Mismatch, match=r"weights\.bin"):
        s3.download(tmp_path / "gone", lock=locks[0])


def test_a_locks_digest_cannot_name_another_key(local, dest, tmp_path):
    local.put(current(ONE) | {"elsewhere.json": b"not a lock"})
    lock = lock_of(ONE)
    lock["sources"][0]["source_digest"] = "../elsewhere"
    (tmp_path / "lock").write_text(json.dumps(lock))

    assert local.download(dest, lock=tmp_path / "lock").source_digest == digest_of(ONE)


def test_filters_and_arranging_leave_the_releases_digest_and_the_prefixs_name(local, tmp_path):
    model = TRITON | {"2/model.py": TRITON["1/model.py"], "notes.txt": b""}
    local.put(current(model, executable=["2/model.py"]))
    options = {"server": "triton", "only_needed": True, "ignore_patterns": "*.txt"}

    for number, path in enumerate(("", f"/releases/{hex_of(model)}")):
        dest = tmp_path / str(number)
        local.download(dest, path, expect_digest=digest_of(model), allow_sources=local.uri, **options)
        assert set(tree(dest)) == {"churn/config.pbtxt", "churn/2/model.py"}
        assert os.access(dest / "churn/2/model.py", os.X_OK)


def test_a_released_archive_stays_one(local, dest):
    local.put(current(model := {"model.tar": tar_of(ONE)}))

    local.download(dest)

    assert tree(dest) == model


def test_a_file_is_fetched_once_whatever_its_path_and_the_cache_spans_releases(s3, tmp_path):
    moved = {"2/weights.bin": b"one", "copy.bin": b"one", "new.txt": b"new"}
    s3.put(current(ONE))
    s3.download(dest := tmp_path / "first", cache=tmp_path / "cache")
    s3.put(current(moved) | stored(TWO))
    fetched = len(s3.downloads())

    s3.download(dest)
    s3.download(tmp_path / "second", f"/releases/{hex_of(TWO)}", cache=tmp_path / "cache")

    assert (tree(dest), tree(tmp_path / "second")) == (moved, TWO)
    names = sorted(target.rpartition("/")[2] for target in s3.downloads()[fetched:])
    assert names == ["empty", "new.txt", "weights.bin"]


def test_a_signed_release_beside_an_ordinary_source(local, model_signer, dest, tmp_path):
    author = make_identity(tmp_path)
    signature = model_signer.with_key(write_tree(tmp_path / "export", ONE), author).read_bytes()
    local.put(current(signed := ONE | {"model.sig": signature}))
    local.download(dest, signature_key=author.public)
    local.put(current(signed | TWO))
    with pytest.raises(Mismatch, match="signature"):
        local.download(dest, signature_key=author.public)

    download_all(local.job((local.uri, tmp_path / "both"), (f"{tmp_path}/export", tmp_path / "both/old")))

    assert tree(tmp_path / "both") == signed | TWO | {f"old/{p}": content for p, content in signed.items()}


def test_plan_and_inspect_read_the_release_where_it_is(s3):
    s3.put(current(model := TRITON | {"1/large.dat": noise(MIB)}))
    job = s3.job((s3.uri, "/mnt/models"), server="triton")

    planned = plan(job)

    assert {file.path for file in planned.files} == {f"churn/{path}" for path in model}
    assert planned.sources[0].source_digest == digest_of(model)
    assert [found.name for found in inspect(job).models] == ["churn"]
    assert not s3.listings()


def test_watch_follows_the_pointer_with_one_request_a_poll(s3, proxy, dest):
    s3.put(current(ONE))
    sidecar = Sidecar(s3.uri, dest, s3.env, settle=600)

    for files in (TWO, ONE):
        s3.put(current(files))
        sidecar.rounds(1)
        assert model_in(dest) == files
        before = len(proxy.seen())
        sidecar.rounds(3)
        assert [is_pointer(request) for request in proxy.seen()[before:]] == [True] * 3

    s3.put({POINTER: b"{"})
    sidecar.rounds(1)
    assert (model_in(dest), sidecar.state, s3.listings()) == (ONE, (200, {"failing"}), [])


def repository(files, **extras):
    """A directory with a plain file, and a pushed model that has an old release and an unfinished one."""
    pushed = stored(ONE) | {f"releases/{'0' * 64}/half.bin": b"half"} | current(files, **extras)
    return {"notes.txt": b"plain"} | under("m", pushed)


@pytest.mark.parametrize("store", ["s3", "google", "azure", "claim"])
def test_a_directory_above_a_pushed_model_gets_its_current_release(store, request, dest, tmp_path):
    prefix = request.getfixturevalue(store)
    options = {"cache": tmp_path / "cache", "settle": 0}
    prefix.put(repository(TWO, executable=["weights.bin"]))

    for files in (TWO, TWO, ONE):
        prefix.put(under("m", pointer_to(files)))
        prefix.download(dest, **options)
        assert tree(dest) == {"notes.txt": b"plain"} | under("m", files)
        assert initializer.verify(dest).ok

    lock = prefix.lock(tmp_path / "lock", settle=0)
    prefix.download(tmp_path / "locked", lock=lock)
    prefix.download(tmp_path / "filtered", allow_patterns=["m/weights.bin"], settle=0)
    assert (tree(tmp_path / "locked"), tree(tmp_path / "filtered")) == (tree(dest), {"m/weights.bin": b"one"})


def test_a_release_below_the_source_is_held_to_its_lock(s3, bucket, dest):
    s3.put(repository(TWO) | {f"m/releases/{hex_of(TWO)}/weights.bin": b"owt"})
    with pytest.raises(Mismatch, match=r"m/weights\.bin"):
        s3.download(dest, settle=0)

    bucket.delete(f"churn/m/releases/{hex_of(TWO)}/weights.bin")
    with pytest.raises(NotFound, match=r"lacks weights\.bin.*push the model again"):
        s3.download(dest, settle=0)


def test_a_push_below_the_source_may_end_just_after_the_listing(s3, proxy, dest):
    s3.put(repository(ONE))
    is_inner = lambda request: request.path.endswith(f"/m/{POINTER}")  # noqa: E731
    proxy.add(Call(lambda _: s3.put(under("m", current(TWO)))), is_inner)

    s3.download(dest, settle=0)

    assert tree(dest / "m") == TWO


def test_watch_follows_a_pointer_below_the_source(s3, dest):
    sidecar = Sidecar(s3.uri, dest, s3.env, settle=0)
    for files in (ONE, TWO, ONE):
        s3.put(repository(files))
        sidecar.rounds(3)
        assert model_in(dest) == {"notes.txt": b"plain"} | under("m", files)


def test_a_file_that_is_only_named_like_a_pointer_is_copied(s3, dest):
    s3.put(files := {f"m/{POINTER}": b"2024-06", "m/releases/notes.txt": b"text"})

    s3.download(dest, settle=0)

    assert tree(dest) == files
