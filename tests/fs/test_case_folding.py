"""A volume that ignores case. A second name for the mutex simulates one, as that is how it is detected."""

from tests.support.command import MANIFEST, Exit, run, tree, write_tree

TWINS = {"Weights.bin": b"one", "weights.bin": b"other"}


def test_names_that_differ_only_in_case_are_refused_where_they_would_collide(tmp_path, dest):
    source = write_tree(tmp_path / "m", TWINS)
    (dest / ".INITIALIZER-LOCK").symlink_to(".initializer-lock")

    run(source, dest).fails(Exit.BAD_DESTINATION, "ignores case")
    run(source, tmp_path / "ordinary").ok()

    assert not (dest / MANIFEST).exists()
    assert tree(tmp_path / "ordinary") == TWINS
