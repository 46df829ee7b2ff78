"""Advice about the memory limit works when it is followed.

The volume in memory is a real tmpfs, and the cgroup is a directory of plain files.
"""

import lzma
import tempfile
from pathlib import Path

import pytest
import zstandard

from initializer.fs import limits, pagecache
from tests.advice.scenes import Row, Scene, local_scene, row
from tests.archives.test_bounds import with_window
from tests.support.command import Exit
from tests.support.proxy import FaultProxy, Reply
from tests.support.samples import MIB

FULL, UNSAFE = Exit.NO_SPACE, Exit.UNSAFE_CONTENT
LIMIT, USED = "$tmp/cgroup/memory.max", 1024 * MIB
CGROUP = {
    "$tmp/cgroup/memory.current": USED,
    "$tmp/cgroup/memory.swap.max": 0,
    "$tmp/cgroup/memory.swap.current": 0,
}
ZEROS = bytes(12 * MIB)
LARGE = {"w.bin": ZEROS}
# The run keeps 8 MiB in reserve.
IN_MEMORY = {"DEST": "$memory", LIMIT: USED + 9 * MIB}
RAISED = {LIMIT: 4 * USED}


def wide(suffix: str) -> dict:
    return {"DO": lambda s: s.put({f"w.bin.{suffix}": with_window(suffix, 2**27, ZEROS)}), LIMIT: 32 * MIB}


def recompressed(suffix: str, compress) -> dict:
    return {"DO": lambda scene: scene.put({f"w.bin.{suffix}": compress(ZEROS)})}


def of_unknown_size(scene: Scene) -> None:
    """Nothing can be admitted beforehand, so it is a write that finds the memory full."""
    scene.front.upstream = lambda _: Reply(200, {"transfer-encoding": "chunked"}, ZEROS)
    scene.apply({"SRC": "$url/w.bin", "DEST": "$memory", LIMIT: USED})


CASES = [
    row(FULL, "raise this container's memory limit", {"FILES": LARGE} | IN_MEMORY, RAISED, LARGE),
    row(FULL, "use a volume on disk", {"FILES": LARGE} | IN_MEMORY, {"DEST": "$disk"}, LARGE),
    row(FULL, "raise this container's memory limit", {"DO": of_unknown_size}, RAISED, LARGE),
    row(UNSAFE, "xz -6", wide("xz"), recompressed("xz", lambda data: lzma.compress(data, preset=6)), LARGE),
    row(UNSAFE, "zstd without --long", wide("zst"), recompressed("zst", zstandard.compress), LARGE),
    row(UNSAFE, "up to 128 MiB works if the memory limit allows it", wide("zst"), RAISED, LARGE),
]


@pytest.mark.parametrize("case", CASES)
def test_advice_on_memory(
    case: Row, tmp_path: Path, front: FaultProxy, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(limits, "_cgroups", lambda *_: [str(tmp_path / "cgroup")])
    monkeypatch.setattr(limits, "_left_beside_files", None)
    monkeypatch.setattr(pagecache, "_policy", None)
    monkeypatch.setattr(pagecache, "_guard", pagecache._MemoryGuard())
    scene = local_scene(tmp_path)
    scene.front = front
    scene.apply(CGROUP)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        tempfile.TemporaryDirectory(dir="/var/tmp") as disk,
    ):
        scene.names, scene.dest = {"memory": memory, "disk": disk}, "$disk"
        scene.follow(case)
