"""Links in an archive mean what they would on disk, and none can reach outside the model."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer import Settings, UnsafeContent
from initializer.unpack.collector import Collector
from initializer.unpack.members import Member
from initializer.volume.staged import MadeFiles, StagedFile
from tests.support.command import tree, write_tree

FILES = {"a": b"a", "d/b": b"b", "d/e/c": b"c"}
LINKS = st.dictionaries(
    st.sampled_from(["x", "y", "d/x", "d/e/y"]),
    st.lists(st.sampled_from(["..", ".", "a", "b", "d", "e", "x", "y"]), min_size=1, max_size=3).map(
        "/".join
    ),
    max_size=3,
)


def collected(links, folder):
    members = [Member(name, "file", len(data), chunks=[data]) for name, data in FILES.items()]
    members += [Member(name, "symlink", target=target) for name, target in links.items()]
    collector = Collector(MadeFiles(folder), Settings())
    collector.add_archive(members, StagedFile("", 0, "", "md5", key="m.tar"), "", layer=False)
    return {path: Path(file.location).read_bytes() for path, file in collector.finish("").files.items()}


@settings(derandomize=True, max_examples=400, deadline=None)
@given(LINKS)
def test_links_are_refused_or_give_the_files_that_the_kernel_finds(links):
    with tempfile.TemporaryDirectory() as stage, tempfile.TemporaryDirectory() as outer:
        root = write_tree(Path(outer, "one/two/three/model"), FILES)
        for name, target in links.items():
            os.symlink(target, root / name)
        ends = [Path(os.path.realpath(root / name)) for name in links]
        try:
            files = collected(links, stage)
        except UnsafeContent:
            assert not all((root / name).is_file() for name in links)
            return
        assert all(end.is_relative_to(root) for end in ends)
        if all((root / name).exists() for name in links):
            assert files == tree(root)


@pytest.mark.parametrize(("levels", "names"), [(30, "xy"), (2000, "x")])
def test_links_that_multiply_or_nest_without_end_are_refused(tmp_path, levels, names):
    members = [
        Member(f"{level}/{name}", "symlink", target=f"../{level + 1}")
        for level in range(levels)
        for name in names
    ]
    collector = Collector(MadeFiles(str(tmp_path)), Settings(max_files=5000))
    collector.add_archive(
        [*members, Member(str(levels), "folder")], StagedFile("", 0, "", "md5"), "", layer=False
    )

    with pytest.raises(UnsafeContent):
        collector.finish("")
