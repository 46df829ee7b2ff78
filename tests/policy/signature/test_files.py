"""Which files a signature made by model-signing lets through."""

import pytest

from tests.policy.signature.keys import make_identity
from tests.support.command import MANIFEST, Exit, published, run, tree, write_tree
from tests.support.samples import noise, tar_of


@pytest.fixture
def fetch(bucket, dest, author):
    """Upload a directory, then download it with the author's key required."""

    def upload_and_run(directory, *options):
        bucket.put(tree(directory), "m")
        return run(bucket.uri("m"), dest, "--signature-key", author.public, *options, env=bucket.env())

    return upload_and_run


def test_a_signed_model_is_published(model_signer, model, author, fetch, dest):
    model_signer.with_key(model, author)
    fetch(model).ok("signature verified")
    assert tree(dest) == tree(model)


def test_every_difference_is_named_and_nothing_is_published(model_signer, model, author, fetch, dest):
    model_signer.with_key(model, author)
    write_tree(model, {"config.txt": b"layers=3\n", "extra.py": b"print()", "other.sig": b"x"})
    (model / "weights/é.bin").unlink()
    phrases = ("changed: config.txt", "missing: weights/é.bin", "not signed: extra.py, other.sig")
    fetch(model).fails(Exit.MISMATCH, *phrases)
    assert published(dest) == {}


def test_an_unsigned_model_fails(model, fetch, dest):
    fetch(model).fails(Exit.MISMATCH, "no model.sig")
    assert published(dest) == {}


def test_a_bad_update_leaves_the_signed_model_in_place(model_signer, model, author, fetch, dest):
    model_signer.with_key(model, author)
    fetch(model).ok()
    good = tree(dest)
    write_tree(model, {"config.txt": b"layers=3\n"})
    fetch(model).fails(Exit.MISMATCH, "changed: config.txt")
    run("verify", dest).ok()
    assert {path: data for path, data in published(dest).items() if path != MANIFEST} == good


def test_a_model_already_in_place_is_still_checked(model, fetch, bucket, dest):
    bucket.put(tree(model), "m")
    run(bucket.uri("m"), dest, env=bucket.env()).ok()
    fetch(model).fails(Exit.MISMATCH, "no model.sig")


def test_a_key_replaced_under_the_same_name_is_noticed(model_signer, model, author, bucket, dest, tmp_path):
    model_signer.with_key(model, author)
    bucket.put(tree(model), "m")
    env = bucket.env() | {"STORAGE_SIGNATURE_KEY": author.public}
    run(bucket.uri("m"), dest, env=env).ok()
    author.public.write_bytes(make_identity(tmp_path).public.read_bytes())
    run(bucket.uri("m"), dest, env=env).fails(Exit.MISMATCH, "not made by the key")


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("file", {"hashing_algorithm": "blake2"}),
        ("file", {"hashing_algorithm": "blake3"}),
        ("shard", {"shard_size": 1000}),
        ("shard", {"shard_size": 1000, "hashing_algorithm": "blake2"}),
    ],
    ids=["blake2", "blake3", "shards", "blake2-shards"],
)
def test_other_hashes_and_shards(model_signer, model, author, fetch, method, options):
    write_tree(model, {"empty": b""})
    model_signer.with_hashing(model, author, method, **options)
    fetch(model).ok("signature verified")
    write_tree(model, {"weights/a:0.bin": noise(2500)[:-1] + b"!", "weights/é.bin": noise(1000, 1) + b"more"})
    fetch(model).fails(Exit.MISMATCH, "changed: weights/a:0.bin, weights/é.bin")


def test_files_that_the_signer_left_out_are_named_and_not_published(model_signer, model, author, fetch, dest):
    write_tree(model, {".gitattributes": b"*.bin lfs", "notes/a.md": b"draft"})
    model_signer.with_key(model, author, "--ignore-paths", model / "notes")
    fetch(model).ok("does not vouch for: .gitattributes, notes/a.md")
    assert tree(dest).keys() == tree(model).keys() - {".gitattributes", "notes/a.md"}
    write_tree(model, {"notes-2/a.md": b"beside the ignored directory"})
    fetch(model).fails(Exit.MISMATCH, "not signed: notes-2/a.md")


def test_patterns_may_leave_signed_files_out(model_signer, model, author, fetch, dest):
    model_signer.with_key(model, author)
    fetch(model, "--allow-patterns", "*.bin", "--ignore-patterns", "*é*").ok("signature verified")
    assert set(tree(dest)) - {"model.sig"} == {"weights/a:0.bin"}


def test_the_signature_may_be_a_local_file(model_signer, model, author, fetch, dest, tmp_path):
    signature = model_signer.with_key(model, author, signature=tmp_path / "elsewhere.sig")
    fetch(model, "--signature", signature).ok("signature verified")
    assert tree(dest) == tree(model)


def test_one_object_with_its_signature_beside_it(model_signer, model, author, bucket, dest, tmp_path):
    signature = model_signer.with_key(model / "config.txt", author, signature=tmp_path / "one.sig")
    bucket.put({"one.txt": (model / "config.txt").read_bytes(), "one.sig": signature.read_bytes()})
    env = bucket.env() | {"STORAGE_SIGNATURE_KEY": author.public, "STORAGE_SIGNATURE": bucket.uri("one.sig")}
    run(bucket.uri("one.txt"), dest, env=env).ok("signature verified")
    bucket.put({"one.txt": b"other"})
    run(bucket.uri("one.txt"), dest, env=env).fails(Exit.MISMATCH, "changed: one.txt")


def test_an_archive_is_checked_as_unpacked(model_signer, model, author, fetch, dest, tmp_path):
    model_signer.with_key(model, author)
    fetch(write_tree(tmp_path / "packed", {"model.tar.gz": tar_of(tree(model), "gz")})).ok("verified")
    assert tree(dest) == tree(model)


def test_files_are_checked_before_they_are_arranged(model_signer, author, fetch, dest, tmp_path):
    source = write_tree(tmp_path / "iris", {"iris.pkl": b"\x80\x04\x8c\x0csklearn.tree\x8c\x01T\x93)\x81."})
    model_signer.with_key(source, author)
    fetch(source, "--server", "mlserver").ok("signature verified")
    assert "iris.pkl" not in tree(dest)
    assert (source / "iris.pkl").read_bytes() in tree(dest).values()


def test_each_destination_needs_its_own_signature(model_signer, model, author, dest, tmp_path):
    adapter = write_tree(tmp_path / "adapter", {"delta.bin": b"delta"})
    arguments = (model, dest / "base", adapter, dest / "adapter", "--signature-key", author.public)
    model_signer.with_key(model, author)
    run(*arguments).fails(Exit.MISMATCH, "no model.sig")
    assert published(dest / "base") == {}
    model_signer.with_key(adapter, author)
    run(*arguments).ok("signature verified")
    assert tree(dest / "adapter") == tree(adapter)


@pytest.mark.parametrize("packed", [False, True], ids=["files", "archive"])
def test_an_unsigned_model_in_an_ignored_directory_is_not_lifted(
    model_signer, author, fetch, dest, tmp_path, packed
):
    signed = b"\x80\x04\x8c\x0csklearn.tree\x8c\x01T\x93)\x81."
    source = write_tree(tmp_path / "iris", {"iris.pkl": signed})
    model_signer.with_key(source, author)
    description = b"flavors:\n  python_function: {loader_module: mlflow.sklearn, model_path: model.pkl}\n"
    write_tree(source, {".git/MLmodel": description, ".git/model.pkl": signed.replace(b"T", b"X")})
    if packed:
        source = write_tree(tmp_path / "packed", {"m.tar": tar_of(tree(source))})

    for _ in range(2):
        fetch(source, "--server", "mlserver").ok()
        assert [content for content in tree(dest).values() if content.startswith(b"\x80")] == [signed]
        assert not [path for path in tree(dest) if path.endswith("MLmodel")]


def test_an_empty_file_that_shards_cannot_list_is_not_published(model_signer, model, author, fetch, dest):
    model_signer.with_hashing(model, author, "shard", shard_size=1000)

    fetch(write_tree(model, {"model.safetensors": b""})).ok("does not vouch for: model.safetensors")

    assert "model.safetensors" not in tree(dest)


def test_a_deleted_file_is_missed_under_a_directory_pattern(model_signer, model, author, fetch):
    model_signer.with_key(model, author)
    (model / "weights/é.bin").unlink()

    fetch(model, "--allow-patterns", "weights/").fails(Exit.MISMATCH, "missing: weights/é.bin")
