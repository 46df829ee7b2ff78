"""Large files are synced while they grow, and a sync that fails is never lost."""

import errno
import os
import sys
import threading
from pathlib import Path

import pytest

from tests.fs.mounting import in_namespace
from tests.support.command import Exit, published, run, tree, write_tree
from tests.support.minio import Bucket
from tests.support.quick import quick
from tests.support.samples import MIB, digests, noise, tar_of

LARGE = noise(MIB) * 40


@pytest.mark.parametrize("way", ["in parts", "from a folder", "from an archive"])
def test_a_failed_sync_fails_the_run_although_the_next_would_succeed(
    bucket: Bucket, disk: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, way: str
) -> None:
    def fails_once(descriptor, real=os.fdatasync):
        if os.fstat(descriptor).st_size > MIB and first.acquire(blocking=False):
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)

    first, dest, source = threading.Lock(), disk / "models", bucket.uri("m")
    if way == "in parts":
        bucket.put({"w.bin": LARGE}, "m")
    elif way == "from a folder":
        source = write_tree(tmp_path / "source", {"w.bin": LARGE})
    else:
        bucket.put({"m.tar.gz": tar_of({"w.bin": bytes(len(LARGE))}, "gz")}, "m")
    monkeypatch.setattr(os, "fdatasync", fails_once)

    quick(source, dest, bucket.env()).fails(Exit.BAD_DESTINATION, "Input/output error")
    assert published(dest) == {}

    quick(source, dest, bucket.env()).ok()
    expected = bytes(len(LARGE)) if way == "from an archive" else LARGE
    assert digests(tree(dest)) == digests({"w.bin": expected})


COUNTING_SYNCS = """
import os
from initializer import cli

os.fdatasync = lambda descriptor: print("synced", flush=True)
cli.run()
"""


@pytest.mark.parametrize("on_disk", [True, False], ids=["disk", "other-volume"])
def test_only_a_disk_is_synced_early(bucket: Bucket, disk: Path, on_disk: bool) -> None:
    bucket.put({"w.bin": LARGE}, "m")
    command = [sys.executable, "-c", COUNTING_SYNCS]
    if not on_disk:
        command = [*in_namespace(f'mount -t tmpfs volume {disk} && "$@"'), *command]

    result = run(bucket.uri("m"), disk / "models", env=bucket.env(), command=command).ok()

    assert ("synced" in result.stdout) == on_disk
