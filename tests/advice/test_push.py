"""Advice from `push` on a model or on a store's contents works when followed: a pod gets the model."""

import re
from pathlib import Path

import pytest

from initializer import InitializerError
from tests.advice.scenes import MODEL
from tests.commands.push.models import lock_of, release_of
from tests.commands.push.places import POINTER, S3, Directory, Place
from tests.policy.signature.keys import make_identity
from tests.support.command import Exit, tree, write_tree
from tests.support.minio import is_listing
from tests.support.proxy import ALWAYS, Rewrite
from tests.support.samples import MIB, tar_of
from tests.support.stand_ins import s3_error

RELEASE = release_of(MODEL)


@pytest.fixture
def model(tmp_path: Path) -> Path:
    return write_tree(tmp_path / "model", MODEL)


@pytest.fixture
def volume(tmp_path: Path) -> Directory:
    return Directory(tmp_path / "volume")


@pytest.fixture
def s3(bucket, proxy) -> S3:
    return S3(bucket, proxy)


def refused(place: Place, source: object, code: Exit, advice: str, **options: object) -> None:
    with pytest.raises(InitializerError) as raised:
        place.push_here(source, **options)
    assert (raised.value.exit_code, advice in raised.value.fix) == (code, True), raised.value


def test_advice_on_a_file_with_the_pointers_name(volume, tmp_path, dest) -> None:
    (archive := tmp_path / "model.tar").write_bytes(tar_of(MODEL | {POINTER: b"{}"}))
    refused(volume, archive, Exit.UNSAFE_CONTENT, "from the archive that holds it")

    archive.write_bytes(tar_of(MODEL))
    volume.push_here(archive)

    assert volume.fetch(dest) == MODEL


@pytest.mark.parametrize(
    ("lost", "code", "advice"),
    [
        ("notes.txt", Exit.CORRUPT, "push the model again"),
        ("empty", Exit.CORRUPT, "push the model itself again"),
        ("the lock file", Exit.NOT_FOUND, "run it again"),
    ],
)
def test_advice_on_a_rollback_to_a_damaged_release(s3, model, tmp_path, dest, lost, code, advice) -> None:
    files = tree(write_tree(model, {"empty": b""}))
    first = s3.push_here(model).uri
    s3.push_here(write_tree(tmp_path / "second", {"notes.txt": b"second"}))
    s3.delete(f"{release_of(files)}/{lost}" if lost in files else lock_of(files))
    refused(s3, first, code, advice)

    assert s3.push_here(model).uri == first

    assert s3.fetch(dest) == files


@pytest.mark.parametrize(
    ("code", "advice", "path"),
    [(Exit.CORRUPT, "delete it, and push", "notes.txt"), (Exit.BAD_DESTINATION, "remove them", "extra.txt")],
)
def test_advice_on_a_foreign_file_in_a_release(s3, model, dest, code: Exit, advice: str, path: str) -> None:
    s3.push_here(model)
    s3.put({f"{RELEASE}/{path}": b"edit"})
    refused(s3, model, code, advice)

    s3.delete(f"{RELEASE}/{path}")
    s3.push_here(model)

    assert s3.fetch(dest) == MODEL


def test_advice_on_an_upload_that_the_store_aborted(s3, model, dest) -> None:
    write_tree(model, {"large.bin": bytes(8 * MIB + 1)})
    rule = s3.proxy.add(
        s3_error(404, "NoSuchUpload"), lambda r: r.method == "POST" and "uploadId" in r.query, times=ALWAYS
    )
    refused(s3, model, Exit.BAD_DESTINATION, "push again, and let no lifecycle rule abort")

    s3.proxy.remove(rule)
    s3.push_here(model)

    assert s3.fetch(dest) == tree(model)


def test_advice_on_a_listing_that_lags(s3, model, dest) -> None:
    def lag(_, reply) -> None:
        reply.body = re.sub(rb"<Contents><Key>[^<]*notes\.txt<.*?</Contents>", b"", reply.body)

    rule = s3.proxy.add(Rewrite(lag), is_listing, times=ALWAYS)
    refused(s3, model, Exit.UNAVAILABLE, "a node of the store that is out of step", retry_seconds=0)

    s3.proxy.remove(rule)
    s3.push_here(model)

    assert s3.fetch(dest) == MODEL


@pytest.mark.parametrize("advice", ["give the filters to the pods", "sign only the files to release"])
def test_advice_on_a_filter_that_breaks_the_signature(volume, model, model_signer, tmp_path, dest, advice):
    model_signer.with_key(model, author := make_identity(tmp_path))
    key, filters = {"signature_key": str(author.public)}, {"ignore_patterns": "notes.txt"}
    refused(volume, model, Exit.MISMATCH, advice, **key, **filters)

    if advice == "give the filters to the pods":
        volume.push_here(model, **key)
        fetched = volume.fetch(dest, **key, **filters)
    else:
        model_signer.with_key(model, author, "--ignore-paths", model / "notes.txt")
        volume.push_here(model, **key, **filters)
        fetched = volume.fetch(dest, **key)

    assert fetched.keys() == {"sub/weights.bin", "model.sig"}
