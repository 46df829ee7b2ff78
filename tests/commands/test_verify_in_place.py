"""`verify --in-place` checks files that somebody else put there, and `verify` takes a source digest."""

import hashlib
import json

import pytest

from initializer.core.manifest import model_digest
from tests.layout.samples import PICKLE
from tests.policy.signature.keys import make_identity
from tests.support.command import MANIFEST, Exit, manifest, tree, write_tree
from tests.support.samples import zip_of
from tests.support.warm import forked

MODEL = {"model.joblib": PICKLE, "extra/labels.txt": b"a b"}
HARMFUL = {"extra/data.bin": b"\x80\x02cposix\nsystem\nq\x00."}


def hashes(files):
    return {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}


def verify(directory, *options, **env):
    return forked("verify", "--in-place", directory, *options, env=env)


@pytest.fixture
def model(dest):
    return write_tree(dest, MODEL)


def test_the_digest_is_that_of_a_download_and_nothing_is_written(tmp_path, model):
    forked(model, copy := tmp_path / "copy").ok()
    digest, before = manifest(copy)["digest"], model.stat().st_mtime_ns
    verify(model, "--expect-digest", digest).ok(digest)
    found = json.loads(verify(copy, "--json").output)
    assert found == {"ok": True, "digest": digest, "files": 2, "source": None}
    assert model.stat().st_mtime_ns == before


def test_neither_a_manifest_nor_a_filter_hides_a_file(tmp_path, model):
    forked(model, copy := tmp_path / "copy").ok()
    write_tree(copy, HARMFUL)
    verify(copy, "--expect-digest", manifest(copy)["digest"], "--ignore-patterns=*.bin").fails(Exit.MISMATCH)
    verify(copy, "--ignore-patterns=*.bin", STORAGE_POLICY_PICKLES="known").fails(Exit.UNSAFE_CONTENT)


def test_links_are_followed_as_a_server_would(tmp_path, model):
    (model / "more").symlink_to(write_tree(tmp_path / "blobs", HARMFUL))
    verify(model, "--pickles=known").fails(Exit.UNSAFE_CONTENT, "more/extra/data.bin")
    (model / "weights").symlink_to("/opt/only-in-the-servers-image")
    verify(model, "--pickles=known").fails(Exit.NOT_FOUND, "link to nothing")


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_lock_file(tmp_path, model, is_packed):
    source = write_tree(tmp_path / "source", {"m.zip": zip_of(MODEL)} if is_packed else MODEL)
    forked("lock", source, "-o", lock := tmp_path / "lock.json").ok()
    verify(model, "--lock", lock).ok()
    (model / "extra/labels.txt").write_bytes(b"b a")
    verify(model, "--lock", lock).fails(Exit.MISMATCH, "extra/labels.txt")


def test_a_mount_of_one_file_has_its_sources_name(tmp_path):
    (file := tmp_path / "models").write_bytes(PICKLE)
    digest = model_digest(hashes({"iris.joblib": PICKLE}))
    verify(file, "--source=pvc://store/iris.joblib", "--expect-digest", digest).ok()
    verify(file, VERIFICATION_DIGEST="sha256:" + hashlib.sha256(PICKLE).hexdigest()).ok()
    verify(file, VERIFICATION_DIGEST=digest).fails(Exit.MISMATCH, "VERIFICATION_DIGEST")


def test_a_signature(tmp_path, model, model_signer):
    author = make_identity(tmp_path)
    gate = {"STORAGE_POLICY_SIGNATURE_KEY": author.public.read_text()}
    verify(model, **gate).fails(Exit.MISMATCH, "has no model.sig")
    model_signer.with_key(write_tree(model, {".gitattributes": b"*.bin lfs"}), author)
    verify(model, "--require-checksum", **gate).ok("signature verified")
    model_signer.with_key(model, author, "--ignore-paths", model / "model.joblib")
    verify(model, **gate).fails(Exit.MISMATCH, "does not vouch for model.joblib")


def test_a_filter_keeps_the_signature_that_the_gate_needs(tmp_path, model, model_signer):
    model_signer.with_key(model, author := make_identity(tmp_path))
    gate = {"STORAGE_POLICY_SIGNATURE_KEY": author.public.read_text()}
    forked(model, copy := tmp_path / "copy", "--allow-patterns=*.joblib", env=gate).ok()
    assert tree(copy).keys() == {"model.joblib", "model.sig"}
    other = {"STORAGE_POLICY_SIGNATURE_KEY": make_identity(tmp_path).public.read_text()}
    forked(model, copy, "--allow-patterns=*.joblib", "--signature-key", author.public, env=other).fails(
        Exit.MISMATCH
    )


def test_what_cannot_be_shown_fails(tmp_path, model):
    verify(model, "--allow-sources=s3://a").fails(Exit.BAD_CONFIG, "--source")
    verify(model, "--allow-sources=s3://a", "--source=s3://b/m").fails(Exit.UNSAFE_CONTENT, "s3://b/m")
    verify(model, "--allow-sources=s3://a", "--source=s3://a/m").ok()
    verify(model, "--require-checksum").fails(Exit.CORRUPT, "--lock")
    (tmp_path / "empty").mkdir()
    verify(tmp_path / "empty", "--pickles=none").fails(Exit.NOT_FOUND, "holds no files")
    forked("verify", model, "--source=s3://a/m").fails(Exit.BAD_CONFIG, "--in-place")


def test_a_source_digest_is_computed_and_not_believed(tmp_path, dest):
    files = {"iris.joblib": PICKLE}
    forked(write_tree(tmp_path / "source", files), dest, "--server=mlserver").ok()
    digest, other = model_digest(hashes(files)), "sha256:" + "0" * 64
    assert digest != manifest(dest)["digest"]
    forked("verify", dest, "--expect-digest", digest).ok()
    forked("verify", dest, "--expect-digest", other).fails(Exit.MISMATCH)
    (dest / MANIFEST).chmod(0o600)
    (dest / MANIFEST).write_text((dest / MANIFEST).read_text().replace(digest, other))
    forked("verify", dest, "--expect-digest", other).fails(Exit.MISMATCH)
