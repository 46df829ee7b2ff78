"""What `verify` says of files and links that the manifest does not name."""

import initializer
from tests.support.command import run, write_tree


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
