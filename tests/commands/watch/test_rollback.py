"""If the server refuses a version, the last one that it accepted is put back."""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import initializer
from initializer.fs.directory import Directory
from tests.commands.watch.sidecar import (
    NEW,
    OLD,
    PATIENT,
    RECORD,
    Sidecar,
    errors,
    model_in,
    triton_repository,
)
from tests.support.command import manifest, published, start, write_tree
from tests.support.minio import is_download
from tests.support.model_server import BAD
from tests.support.proxy import ALWAYS, Call, Reset, Status
from tests.support.samples import MIB, digests, noise, tar_of
from tests.support.tools import free_port, listening, wait_until
from tests.support.warm import forked

BROKEN = NEW | {"a.txt": BAD}
SAMPLE = Path(__file__).parents[2] / "formats/samples/watch-1"
CRASHING_SERVER = """
import http.server, os, pathlib, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        if pathlib.Path(sys.argv[2]).read_bytes() != b"old":
            os._exit(9)
        self.send_response(204)
        self.end_headers()

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_the_accepted_version_returns_though_the_store_has_lost_it(
    watching, bucket, proxy, server, dest, caplog
):
    watcher, before = watching(OLD, notify=f"{server.url}/hook", **PATIENT), manifest(dest)
    synced = watcher.metric("last_success_timestamp_seconds")
    bucket.put(BROKEN, "m")
    proxy.forget()

    watcher.rounds(6)

    assert (model_in(dest), manifest(dest), server.loaded) == (OLD, before, {"": OLD})
    assert initializer.verify(dest).ok
    assert [request.status for request in server.seen()] == [200, 500, 500, 500, 200]
    refused, put_back = (json.loads(request.body) for request in server.seen()[-2:])
    assert (put_back["previous_digest"], put_back["digest"]) == (refused["digest"], before["digest"])
    assert len(proxy.seen(lambda request: is_download(request) and request.path.endswith("a.txt"))) == 1
    assert len(errors(caplog)) == 1
    assert watcher.state == (200, {"refused"}) and "refused" in watcher.watcher.status.readiness[1]
    assert watcher.metric("rollbacks_total") == watcher.metric("failures_total", exit_code=11) == 1
    assert watcher.metric("accepted_info", digest=before["digest"]) == 1
    assert watcher.metric("model_info", digest=before["digest"], revision="") == 1
    assert watcher.metric("last_success_timestamp_seconds") == synced
    bucket.put(NEW, "m")
    watcher.rounds(2)
    assert (model_in(dest), server.loaded, watcher.state) == (NEW, {"": NEW}, (200, set()))


def test_of_a_servers_traceback_the_reason_is_logged(server, tmp_path, dest, caplog):
    traceback = (
        b"Traceback (most recent call last):\n" + b'  File "a.py", line 1\n' * 300 + b"KeyError: 'w'\n"
    )
    server.add(Status(500, body=traceback), times=ALWAYS)

    Sidecar(write_tree(tmp_path / "m", OLD), dest, notify=server.url)

    assert "HTTP 500: KeyError: 'w'. Fix" in errors(caplog)[0]


def test_a_version_that_was_refused_by_mistake_is_tried_again(watching, bucket, server, dest):
    watcher = watching(OLD, notify=server.url)
    bucket.put(NEW, "m")
    server.add(Status(500), times=3)

    watcher.rounds(2)
    assert model_in(dest) == OLD
    watcher.rounds(1)

    assert (model_in(dest), server.loaded, watcher.state) == (NEW, {"": NEW}, (200, set()))


@pytest.mark.parametrize("fault", [Reset(), *map(Status, (401, 404, 503))], ids=str)
def test_a_server_that_is_down_or_starting_has_refused_nothing(watching, bucket, server, dest, fault):
    watcher = watching(OLD, notify=f"{server.url}/hook")
    outage = server.add(fault, times=ALWAYS)
    bucket.put(NEW, "m")

    watcher.rounds(6)
    assert (published(dest), watcher.state) == (NEW, (200, {"unanswered"}))
    server.remove(outage)
    watcher.rounds(1)

    assert (model_in(dest), server.loaded, watcher.state) == (NEW, {"": NEW}, (200, set()))


def test_it_returns_past_versions_that_the_server_never_saw_and_past_a_restart(
    watching, bucket, server, dest
):
    watcher = watching(OLD, notify=server.url)
    outage = server.add(Reset(), times=ALWAYS)
    for files in (NEW, {"b.txt": BAD}):
        bucket.put(files, "m")
        watcher.rounds(2)
    assert published(dest) == NEW | {"b.txt": BAD}
    assert all(path.is_file() and not path.suffix for path in dest.glob(f"{RECORD}*"))
    server.remove(outage)
    bucket.delete(*(f"m/{path}" for path in NEW))

    watcher = watching({}, notify=server.url)

    assert (model_in(dest), server.loaded, watcher.state) == (OLD, {"": OLD}, (200, {"failing"}))


def test_a_refused_version_is_not_left_for_a_server_that_is_down(watching, bucket, proxy, server, dest):
    watcher = watching(OLD, notify=server.url)
    bucket.put(BROKEN, "m")
    watcher.rounds(2)
    server.add(Reset(), times=ALWAYS)

    watcher.rounds(1)
    assert published(dest) == OLD
    restarted = watching({}, notify=server.url)
    restarted.rounds(1)
    proxy.forget()
    restarted.rounds(3)

    assert (published(dest), restarted.metric("updates_total"), proxy.seen(is_download)) == (OLD, 0, [])
    assert restarted.state == (200, {"refused", "unanswered"})


def test_a_version_that_crashes_the_server_is_gone_before_it_restarts(watching, bucket, dest, caplog):
    port = free_port()
    with start(port, dest / "a.txt", command=(sys.executable, "-c", CRASHING_SERVER)) as real:
        wait_until(lambda: listening(port), "the server")
        watcher = watching(OLD, notify=f"http://127.0.0.1:{port}", **PATIENT)
        bucket.put(BROKEN, "m")

        watcher.rounds(3)

        assert real.wait().code == 9
    assert (published(dest), watcher.state) == (OLD, (200, {"refused", "unanswered"}))
    assert "stopped running before it answered" in errors(caplog)[0]


def test_a_closed_port_has_refused_nothing(watching, bucket, server, dest):
    watcher = watching(OLD, notify=server.url)
    server.close()
    bucket.put(NEW, "m")

    watcher.rounds(3)

    assert (published(dest), watcher.state) == (NEW, (200, {"unanswered"}))


def test_a_volume_for_two_versions_is_enough_while_the_server_is_down(server, tmp_path, dest, monkeypatch):
    def small_volume(path):
        used = sum({s.st_ino: s.st_size for s in map(os.stat, dest.rglob("*"))}.values())
        free = max(0, 10 * MIB - used) // 4096
        return os.statvfs_result((4096, 4096, 10 * MIB // 4096, free, free, *statvfs(path)[5:]))

    source, statvfs = write_tree(tmp_path / "m", {"w": noise(4 * MIB, 1)}), os.statvfs
    monkeypatch.setattr(os, "statvfs", small_volume)
    watcher = Sidecar(source, dest, notify=server.url)
    server.add(Reset(), times=ALWAYS)
    for version in (2, 3):
        write_tree(source, newest := {"w": noise(4 * MIB, version)})
        watcher.rounds(3)

    assert (digests(published(dest)), watcher.metric("failures_total", exit_code=10)) == (digests(newest), 1)


@pytest.mark.parametrize("volume", ["directory", "mount point", "nfs", "smb"])
def test_every_model_of_a_repository_returns(server, tmp_path, dest, monkeypatch, volume):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if volume != "directory":
        monkeypatch.setattr(os.path, "ismount", lambda path: path == str(dest))
    if volume in ("nfs", "smb"):
        monkeypatch.setattr(Directory, "exchange", lambda *_: False)
    if volume == "smb":
        monkeypatch.setattr(os, "link", refuse)
    source = write_tree(tmp_path / "m", first := triton_repository(kept=b"1", changed=b"1", gone=b"1"))
    watcher, loaded = Sidecar(source, dest, server="triton", notify=server.url), dict(server.loaded)
    shutil.rmtree(source / "gone")
    write_tree(source, triton_repository(added=b"2", changed=b"2", broken=BAD))
    server.forget()
    directories = set()
    server.add(Call(lambda _: directories.update(p.name for p in dest.iterdir() if p.is_dir())), times=ALWAYS)

    watcher.rounds(2)

    assert (model_in(dest), server.loaded) == (first, loaded)
    assert directories == {"kept", "changed", "gone", "added", "broken"}
    assert {path.name for path in dest.iterdir() if path.is_dir()} == {"kept", "changed", "gone"}
    assert not [request for request in server.seen() if "kept" in request.path]


def test_what_an_archive_held_returns(server, tmp_path, dest):
    source = write_tree(tmp_path / "m", {"m.tar": tar_of(OLD)})
    watcher = Sidecar(source / "m.tar", dest, notify=server.url, unpack=True)
    write_tree(source, {"m.tar": tar_of(BROKEN)})

    watcher.rounds(1)

    assert (model_in(dest), watcher.state) == (OLD, (200, {"refused"}))


def test_links_to_a_claim_return_if_their_files_are_unchanged(server, tmp_path, dest):
    source = write_tree(tmp_path / "claim/m", OLD)
    watcher = Sidecar(source, dest, notify=server.url, pvc_mount=str(source.parent))
    write_tree(source, {"c.txt": BAD})

    watcher.rounds(2)

    assert (model_in(dest), watcher.state) == (OLD, (200, {"refused"}))
    assert (dest / "a.txt").is_symlink()


def test_with_nothing_to_return_to_dest_follows_the_source(watching, bucket, server, dest):
    watcher = watching(BROKEN, notify=server.url, **PATIENT)
    watcher.rounds(3)
    assert (model_in(dest), len(server.seen()), watcher.state) == (BROKEN, 3, (200, {"refused"}))
    assert watcher.metric("last_success_timestamp_seconds") == 0

    bucket.put(NEW, "m")
    watcher.rounds(2)

    assert (server.loaded, watcher.state) == ({"": NEW}, (200, set()))


def test_a_backup_that_has_changed_is_not_put_back(watching, bucket, server, dest, caplog):
    def spoil(_):
        (kept,) = (path for path in dest.glob(f"{RECORD}-*") if path.read_bytes() == OLD["a.txt"])
        kept.write_bytes(b"odd")

    watcher = watching(OLD, notify=server.url)
    bucket.put(BROKEN, "m")
    server.add(Call(spoil))

    watcher.rounds(3)

    assert (model_in(dest), watcher.state) == (BROKEN, (200, {"refused"}))
    assert "cannot be put back: its file a.txt" in errors(caplog)[1]


def test_a_model_of_another_uri_is_not_put_back(watching, bucket, server, dest):
    watching(OLD, notify=server.url)
    bucket.put(BROKEN, "other")

    watcher = watching({}, "other/", notify=server.url)

    assert (model_in(dest), watcher.state) == (BROKEN, (200, {"refused"}))


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=[pytest.mark.servers, pytest.mark.timeout(0)])])
@pytest.mark.parametrize("fault", ["kill_at", "fail_at"])
def test_a_fault_at_any_step_of_a_refusal_ends_on_the_accepted_version(server, tmp_path, dest, fault, stride):
    source, options = tmp_path / "m", {"notify": f"{server.url}/hook"}
    Sidecar(write_tree(source, OLD), dest, **options)
    first = shutil.copytree(dest, tmp_path / "start")
    words = ("watch", source, dest, "--interval=0.001", "--notify", options["notify"])
    for point in itertools.count(stride, stride):
        shutil.rmtree(dest)
        shutil.copytree(first, dest)
        write_tree(source, BROKEN)

        result = forked(*words, env={"STORAGE_SETTLE": 0}, rounds=2, **{fault: point})

        assert result.code in (0, -signal.SIGKILL), result.output
        shutil.rmtree(source)
        watcher = Sidecar(source, dest, **options)
        assert (published(dest), server.loaded, watcher.state[0]) == (OLD, {"": OLD}, 200), result.output
        assert initializer.verify(dest).ok and not list(dest.glob(f"{RECORD}-*"))
        if "fault injected" not in result.output:
            break
    result.says("put back")


def test_the_record_and_backup_of_release_0_3_still_give_a_rollback(server, dest):
    shutil.copytree(SAMPLE, dest, dirs_exist_ok=True)
    options = {"server": "triton", "notify": server.url, "pickles": "known"}

    Sidecar("/nonexistent/models", dest, **options)

    assert model_in(dest) == triton_repository(echo=b"1")
    assert [request.path for request in server.seen() if "unload" in request.path] == [
        "/v2/repository/models/gone/unload"
    ]


@pytest.mark.parametrize("content", [b"{", b'{"schema_version": 2}', b'{"schema_version": 1, "models": 1}'])
def test_a_record_that_cannot_be_read_stops_nothing(watching, server, dest, content):
    write_tree(dest, {RECORD: content})

    watcher = watching(OLD, notify=server.url)

    assert (model_in(dest), watcher.state) == (OLD, (200, set()))
    assert json.loads((dest / RECORD).read_bytes())["accepted"] == manifest(dest)["digest"]
