"""What `verify` says of files and links that the manifest does not name."""

import initializer
from tests.pipeline.dated import sharded_model, weights
from tests.support.command import Exit, run, write_tree


def published(tmp_path, dest):
    initializer.download(write_tree(tmp_path / "m", {"a": b"1", "sub/b": b"2"}), dest, env={})


def test_other_files_are_listed_and_do_not_fail_it(tmp_path, dest):
    published(tmp_path, dest)
    write_tree(dest, {"sub/theirs": b"", "lost+found/x": b""})
    (dest / "link").symlink_to(tmp_path)

    run("verify", dest).ok("all files (2) match", "not in the manifest: sub/theirs")
    assert initializer.verify(dest).extra == ("link", "sub/theirs")


def test_a_link_in_place_of_a_file_or_a_directory_is_a_change(tmp_path, dest):
    published(tmp_path, dest)
    for name in ("a", "sub"):
        (dest / name).rename(tmp_path / name)
        (dest / name).symlink_to(tmp_path / name)

    assert initializer.verify(dest).changed == ("a", "sub/b")


def test_a_file_that_a_loader_would_open_first_fails_it(tmp_path, dest):
    initializer.download(write_tree(tmp_path / "m", sharded_model(2)), dest, env={})
    write_tree(dest, {"model.safetensors": weights(1)})

    run("verify", dest).fails(Exit.MISMATCH, "hides the model: model.safetensors")
    assert not initializer.verify(dest).ok


def test_a_digest_may_be_that_of_one_of_two_runs(tmp_path, dest):
    base = write_tree(tmp_path / "base", {"model.safetensors": weights(1)})
    digest = initializer.download(base, dest, env={}).digest
    initializer.download(write_tree(tmp_path / "tokenizer", {"vocab.txt": b"a"}), dest, env={})

    run("verify", dest, "--expect-digest", digest).ok("all files (2)", f"covers the files from file://{base}")
    text = (dest / ".model-manifest").read_text()
    (dest / ".model-manifest").write_text(text.replace(digest, "sha256:" + "0" * 64))
    run("verify", dest, "--expect-digest", "0" * 64).fails(Exit.MISMATCH)
