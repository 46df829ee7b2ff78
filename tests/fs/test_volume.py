"""The destination and the pod around it: space, permissions, memory and other people's files."""

import ctypes
import mmap
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.fs.mounting import small_volume, unprivileged, with_mounts
from tests.support.command import COMMAND, MANIFEST, Exit, manifest_files, published, run, tree, write_tree
from tests.support.minio import Bucket, is_download, is_listing
from tests.support.proxy import FaultProxy
from tests.support.samples import MIB, noise, tar_of, zip_of


def test_dest_defaults_to_mnt_models(tmp_path: Path) -> None:
    source = write_tree(tmp_path / "source", {"a.txt": b"landed"})

    result = run(source, command=with_mounts("mount -t tmpfs volume /mnt", "cat /mnt/models/a.txt")).ok()

    assert result.stdout == "landed"


def test_free_space_is_checked_before_any_download(bucket: Bucket, proxy: FaultProxy, dest: Path) -> None:
    bucket.put({"a.bin": noise(MIB), "b.bin": noise(2 * MIB)}, "m")

    run(bucket.uri("m"), dest, env=bucket.env(proxy.url), command=small_volume(dest)).fails(
        Exit.NO_SPACE, "Fix:"
    )

    assert proxy.seen(is_download) == []


def test_a_volume_that_fills_while_unpacking_is_named(tmp_path: Path, dest: Path) -> None:
    source = write_tree(tmp_path / "source", {"m.tar.gz": tar_of({"zeros": bytes(3 * MIB)}, "gz")})

    result = run(source, dest, command=small_volume(dest, f"ls {dest}")).fails(Exit.NO_SPACE, "Fix:")

    assert result.stdout == ""


def test_a_read_only_destination_is_named(tmp_path: Path, dest: Path) -> None:
    source = write_tree(tmp_path / "source", {"a": b"1"})

    result = run(source, dest, command=with_mounts(f"mount -t tmpfs -o ro volume {dest}"))

    result.fails(Exit.BAD_DESTINATION, str(dest), "Fix:")


def test_a_destination_that_is_a_file_is_named(tmp_path: Path) -> None:
    write_tree(tmp_path, {"source/a": b"1", "taken": b"theirs"})

    run(tmp_path / "source", tmp_path / "taken").fails(Exit.BAD_DESTINATION, "taken")

    assert (tmp_path / "taken").read_bytes() == b"theirs"


def test_a_nested_destination_may_be_another_mount(tmp_path: Path, dest: Path) -> None:
    write_tree(tmp_path, {"base/a": b"1", "adapter/b": b"2", "volume/.keep": b"", "models/lora/.keep": b""})
    command = with_mounts(f"mount --bind {tmp_path / 'volume'} {dest / 'lora'}")

    run(tmp_path / "base", dest, tmp_path / "adapter", dest / "lora", command=command).ok()

    assert (dest / "a").read_bytes() == b"1"
    assert tree(tmp_path / "volume") == {"b": b"2", ".keep": b""}


def test_nothing_but_dest_needs_to_be_writable(bucket: Bucket, dest: Path) -> None:
    bucket.put({"m.zip": zip_of({"a": b"1"})})
    read_only = f"mount --bind {dest} {dest} && for folder in /tmp /var/tmp /dev/shm; do"
    read_only += " mount --rbind $folder $folder && mount -o remount,bind,ro $folder; done"
    read_only += " && mount -o remount,bind,ro /"

    run(bucket.uri("m.zip"), dest, env=bucket.env() | {"HOME": None}, command=with_mounts(read_only)).ok()

    assert tree(dest) == {"a": b"1"}


def test_an_unknown_uid_with_no_home_writes_what_others_can_read(bucket: Bucket, dest: Path) -> None:
    command = unprivileged()
    bucket.put({"sub/a": b"1"}, "m")
    bucket.make_public()
    env = {"AWS_ENDPOINT_URL": bucket.minio.url, "HOME": None}

    dest.chmod(0o555)
    run(bucket.uri("m"), dest, env=env, command=command).fails(Exit.BAD_DESTINATION, "fsGroup")
    dest.chmod(0o777)
    (dest / "lost+found").mkdir(0o000)
    run(bucket.uri("m"), dest / "new/deep", env=env, command=command, umask=0o022).ok()
    run(bucket.uri("m"), dest, env=env, command=command, umask=0o022).ok()

    (dest / "lost+found").rmdir()
    assert tree(dest / "new/deep") == {"sub/a": b"1"}
    assert {path.stat().st_uid for path in dest.rglob("*")} == {os.geteuid() or 54321}
    for path in dest.rglob("*"):
        wanted = 0o055 if path.is_dir() else 0o044
        assert path.stat().st_mode & wanted == wanted, f"{path} is closed to other UIDs"


def test_a_foreign_file_in_our_way_is_replaced_with_a_warning(tmp_path: Path, dest: Path) -> None:
    write_tree(dest, {"sub/in-the-way": b"theirs", "sub/beside": b"theirs"})

    result = run("--log-level=warning", write_tree(tmp_path / "source", {"sub/in-the-way": b"ours"}), dest)

    result.ok("sub/in-the-way")
    assert published(dest) == {"sub/in-the-way": b"ours", "sub/beside": b"theirs"}


def test_a_foreign_directory_in_our_way_fails_before_anything_changes(tmp_path: Path, dest: Path) -> None:
    write_tree(dest, {"clash/theirs": b"theirs"})

    run(write_tree(tmp_path / "source", {"a": b"1", "clash": b"2"}), dest).fails(
        Exit.BAD_DESTINATION, "clash"
    )

    assert published(dest) == {"clash/theirs": b"theirs"}


def test_a_rerun_takes_one_listing_and_repairs_what_was_damaged(
    bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    files = {"deleted": b"1", "truncated": b"22", "edited": b"333", "intact": b"4444"}
    bucket.put(files, "m")
    uri, env = bucket.uri("m/"), bucket.env(proxy.url)
    run(uri, dest, env=env).ok()

    proxy.forget()
    run(uri, dest, env=env).ok()
    assert [is_listing(request) for request in proxy.seen()] == [True]

    (dest / "deleted").unlink()
    write_tree(dest, {"truncated": b"2", "edited": b"XXX"})
    run(uri, dest, env=env).ok()
    assert published(dest) == files
    assert len(proxy.seen(is_download)) == 3


def test_a_damaged_manifest_is_replaced(tmp_path: Path, dest: Path) -> None:
    write_tree(dest, {MANIFEST: b'{"schema_version": 1, "files": [', "a": b"stale"})

    run(write_tree(tmp_path / "source", {"a": b"1"}), dest).ok()

    assert published(dest) == {"a": b"1"}
    assert list(manifest_files(dest)) == ["a"]


# A small parent, because a child's peak memory starts from that of the process that forked it.
PEAK_MEMORY = (
    "import os, sys; _, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0);"
    "print(usage.ru_maxrss); sys.exit(os.waitstatus_to_exitcode(status))"
)


@pytest.mark.parametrize("name", ["w.bin", "m.tar"])
def test_a_model_larger_than_memory_passes_through(bucket: Bucket, dest: Path, name: str) -> None:
    content = noise(MIB) * 200
    bucket.put({name: tar_of({"w.bin": content}) if name == "m.tar" else content})
    limited = ("/usr/bin/env", "prlimit", f"--rss={100 * MIB}", *COMMAND)

    result = run(
        bucket.uri(name), dest, env=bucket.env(), command=[sys.executable, "-Sc", PEAK_MEMORY, *limited]
    )

    assert int(result.ok().stdout) <= 100 * 1024
    assert (dest / "w.bin").stat().st_size == len(content)
    if pages_can_be_dropped(dest):
        assert cached_bytes(dest / "w.bin") < len(content) / 2
    bucket.delete(name)
    shutil.rmtree(dest)


def cached_bytes(file: Path) -> int:
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY) as pages:
        resident = ctypes.create_string_buffer(-(-len(pages) // mmap.PAGESIZE))
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(pages)), resident) == 0
    return sum(byte & 1 for byte in resident.raw) * mmap.PAGESIZE


def pages_can_be_dropped(directory: Path) -> bool:
    """On tmpfs the pages are the file."""
    with (directory / "probe").open("wb", buffering=0) as probe:
        probe.write(bytes(MIB))
        os.fsync(probe.fileno())
        os.posix_fadvise(probe.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return cached_bytes(directory / "probe") == 0
