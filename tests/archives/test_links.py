"""Links in an archive mean what they would on disk, and none can reach outside the model."""

import cProfile
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer import Settings, UnsafeContent
from initializer.archives.collector import Collector
from initializer.archives.extract import ExtractedMember
from initializer.archives.limits import UnpackCounter
from initializer.fs.staging import GeneratedFiles, StagedFile
from tests.support.command import tree, write_tree

FILES = {"a": b"a", "d/b": b"b", "d/e/c": b"c"}
LINKS = st.dictionaries(
    st.sampled_from(["x", "y", "d/x", "d/e/y"]),
    st.lists(st.sampled_from(["..", ".", "a", "b", "d", "e", "x", "y"]), min_size=1, max_size=3).map(
        "/".join
    ),
    max_size=3,
)


def collected(links, directory, files=FILES):
    made, collector = GeneratedFiles(f"{directory}/"), Collector()
    members = [ExtractedMember(name, "file", file=made.write([data])) for name, data in files.items()]
    members += [ExtractedMember(name, "symlink", target) for name, target in links.items()]
    collector.add(members, StagedFile("", 0, "", "md5", key="m.tar"), "", layer=False)
    staged = collector.finish("", made, UnpackCounter(Settings(), "m.tar", None))
    return {path: Path(file.location).read_bytes() for path, file in staged.files.items()}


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
    links = {f"{level}/{name}": f"../{level + 1}" for level in range(levels) for name in names}

    with pytest.raises(UnsafeContent):
        collected(links, tmp_path, {f"{levels}/end": b""})

    assert len(os.listdir(tmp_path)) == 1


def test_work_grows_in_step_with_the_number_of_links_to_directories(tmp_path):
    def calls(count):
        directory = tempfile.mkdtemp(dir=tmp_path)
        files, links = {f"d{n}/f": b"" for n in range(count)}, {f"l{n}": f"d{n}" for n in range(count)}
        with cProfile.Profile() as profile:
            assert len(collected(links, directory, files)) == 2 * count
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1000) < 4.4 * calls(250)
