"""`lock --output` writes where `--lock` reads."""

import pytest

from tests.support import minio
from tests.support.command import Exit, tree, write_tree
from tests.support.rclone import s3_remote
from tests.support.warm import forked


@pytest.fixture
def model(tmp_path):
    return write_tree(tmp_path / "model", {"w.bin": b"old"})


def is_written_and_replaced(output, env, model, dest):
    for content in (b"old", b"new"):
        forked("lock", write_tree(model, {"w.bin": content}), "--output", output, env=env).ok()
        forked(write_tree(model, {"later.txt": content}), dest, "--lock", output, env=env).ok()
        assert tree(dest) == {"w.bin": content}
        (model / "later.txt").unlink()


def test_s3_and_an_rclone_remote(bucket, model, dest):
    is_written_and_replaced(bucket.uri("locks/m.lock"), bucket.env(), model, dest)
    is_written_and_replaced(f"store:{bucket.name}/m.lock", s3_remote("store", bucket.minio.url), model, dest)


def test_gcs(gcs_bucket, model, dest):
    is_written_and_replaced(gcs_bucket.uri("locks/m.lock"), gcs_bucket.env(), model, dest)


def test_azure_with_a_signed_link(container, model, dest):
    output = f"{container.uri('m.lock')}?{container.sas(permission='rwl')}"
    is_written_and_replaced(output, container.azurite.keyless_env(), model, dest)


def test_a_path_may_hold_a_colon(model, dest, tmp_path):
    is_written_and_replaced(tmp_path / "m:v1.lock", {}, model, dest)


def test_a_place_that_cannot_be_written_is_named(bucket, model):
    reader = bucket.env() | bucket.minio.add_user([minio.allow("s3:GetObject", f"{bucket.name}/*")]).env()

    forked("lock", model, "-o", bucket.uri("m.lock"), env=reader).fails(Exit.DENIED, "s3:PutObject")
    forked("lock", model, "-o", bucket.uri("locks/"), env=reader).fails(Exit.BAD_CONFIG, "is a directory")
    forked("lock", model, "-o", "hf://owner/name").fails(Exit.BAD_CONFIG, "cannot be written to")
