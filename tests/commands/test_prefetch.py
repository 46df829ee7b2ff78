"""`prefetch` starts a download, and the download that follows it has the last word."""

import contextlib
import json
import signal
from pathlib import Path

import pytest

from tests.layout.samples import TRANSFORMER, under
from tests.policy.signature.keys import make_identity
from tests.support.command import Exit, manifest, published, run, start, tree
from tests.support.minio import is_download
from tests.support.proxy import Flip, Stall
from tests.support.samples import MIB, digests, noise, tar_of
from tests.support.tools import wait_until

MODEL = {"weights.bin": noise(12 * MIB), "notes.txt": b"text"}
SIZE = sum(map(len, MODEL.values()))


class Pod:
    def __init__(self, bucket, proxy, directory):
        (directory / "shared").mkdir()
        self.dest, self.log = directory / "models", directory / "termination-log"
        self.log.touch()
        self.words = (bucket.uri("m"), self.dest)
        self.env = bucket.env(proxy.url) | {"STORAGE_PREFETCH_DIR": directory / "shared"}

    def start_sidecar(self):
        return start("prefetch", *self.words, env=self.env)

    def start_download(self):
        return start(*self.words, "--termination-log", self.log, env=self.env)

    def download(self):
        return run(*self.words, "--termination-log", self.log, env=self.env)

    def prefetch(self):
        """Run the sidecar until it is idle, and then stop it."""
        with self.start_sidecar() as sidecar:
            wait_until(lambda: is_idle(sidecar), "the sidecar")
            sidecar.send(signal.SIGTERM)
            return sidecar.wait().ok()


def is_idle(sidecar):
    assert not sidecar.finished, sidecar.output
    return b"sigwait" in Path(f"/proc/{sidecar.process.pid}/cmdline").read_bytes()


@pytest.fixture
def pod(bucket, proxy, tmp_path):
    return Pod(bucket, proxy, tmp_path)


def test_the_download_waits_for_the_sidecar_and_reports_its_work(pod, bucket, proxy):
    bucket.put(MODEL, "m")
    stall = proxy.add(Stall(at=MIB), is_download)
    with pod.start_sidecar() as sidecar, contextlib.ExitStack() as stack:
        wait_until(lambda: stall.hits, "the stall")
        download = stack.enter_context(pod.start_download())
        wait_until(lambda: download.finished or "waiting for" in download.output, "the download")
        assert (download.finished, published(pod.dest)) == (False, {})
        proxy.release()
        download.wait().ok("is up to date")
        wait_until(lambda: is_idle(sidecar), "the sidecar")

    assert digests(tree(pod.dest)) == digests(MODEL)
    assert json.loads(pod.log.read_text())["fetched_bytes"] == proxy.sent(is_download) == SIZE


def test_the_sidecars_warnings_are_in_the_downloads_result_once(pod, bucket, proxy):
    bucket.put(MODEL, "m")
    proxy.add(Flip(at=MIB), is_download)
    pod.prefetch()

    for expected in ([True], []):
        pod.download().ok()
        assert [
            "fetching it again" in text for text in json.loads(pod.log.read_text())["warnings"]
        ] == expected


@pytest.mark.parametrize("has_run_before", [True, False], ids=["restarted", "late"])
def test_a_sidecar_never_changes_the_model_of_a_running_server(pod, bucket, has_run_before):
    bucket.put({"notes.txt": b"first"}, "m")
    if has_run_before:
        pod.prefetch()
    pod.download().ok()
    bucket.put({"notes.txt": b"second"}, "m")

    pod.prefetch().says("nothing to prefetch")

    assert tree(pod.dest) == {"notes.txt": b"first"}


def test_the_download_finishes_the_job_of_a_killed_sidecar(pod, bucket, proxy):
    bucket.put(MODEL, "m")
    stall = proxy.add(Stall(at=11 * MIB), is_download)
    with pod.start_sidecar() as sidecar:
        wait_until(lambda: stall.hits and proxy.sent(is_download) >= 11 * MIB, "the stall")
        sidecar.wait_until_idle()
    proxy.forget()

    pod.download().ok("is ready")

    assert digests(tree(pod.dest)) == digests(MODEL)
    assert proxy.sent(is_download) < SIZE / 2


def test_the_download_delivers_a_model_that_has_changed_since(pod, bucket):
    bucket.put({"notes.txt": b"first"}, "m")
    pod.prefetch()
    bucket.put({"notes.txt": b"second"}, "m")

    pod.download().ok()

    assert tree(pod.dest) == {"notes.txt": b"second"}


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"STORAGE_SERVER": "vllm"}, Exit.BAD_LAYOUT),
        ({"STORAGE_EXPECT_DIGEST": "0" * 64}, Exit.MISMATCH),
        ({"STORAGE_POLICY_ALLOW_SOURCES": "s3://other"}, Exit.UNSAFE_CONTENT),
        ({"STORAGE_WAIT": "soon"}, Exit.BAD_CONFIG),
    ],
)
def test_only_the_download_fails(pod, bucket, options, code):
    bucket.put({"notes.txt": b"text"}, "m")
    pod.env |= options | {"STORAGE_SETTLE": 0}

    pod.prefetch().says("will try again")

    pod.download().fails(code, "Fix: ").left_unpublished(pod.dest)


def test_an_unsigned_model_is_published_by_neither(pod, bucket, tmp_path):
    bucket.put({"notes.txt": b"text"}, "m")
    pod.env |= {"STORAGE_SIGNATURE_KEY": make_identity(tmp_path, "team").public, "STORAGE_SETTLE": 0}

    pod.prefetch()

    pod.download().fails(Exit.MISMATCH).left_unpublished(pod.dest)


@pytest.mark.parametrize("feature", ["archive", "only-needed", "filter", "lock", "cache"])
def test_the_download_fetches_nothing_again(pod, bucket, proxy, tmp_path, feature):
    stored = under("export", TRANSFORMER) | {"export/flax_model.msgpack": noise(2 * MIB)}
    bucket.put({"m.tar.gz": tar_of(TRANSFORMER, "gz")} if feature == "archive" else stored, "m")
    pod.env |= {"STORAGE_SERVER": "vllm", "STORAGE_IGNORE_PATTERNS": "*.msgpack"} | {
        "only-needed": {"STORAGE_ONLY_NEEDED": 1, "STORAGE_IGNORE_PATTERNS": None},
        "cache": {"STORAGE_CACHE": tmp_path / "cache"},
    }.get(feature, {})
    if feature == "lock":
        run("lock", pod.words[0], "--output", tmp_path / "lock", env=pod.env).ok()
        pod.env["STORAGE_LOCK"] = tmp_path / "lock"
    pod.prefetch()
    prefetched = manifest(pod.dest)
    proxy.forget()

    pod.download().ok("is up to date")

    assert (tree(pod.dest), manifest(pod.dest), proxy.sent(is_download)) == (TRANSFORMER, prefetched, 0)


def test_the_directory_is_needed(pod, bucket, tmp_path):
    bucket.put({"notes.txt": b"text"}, "m")
    run("prefetch", *pod.words).fails(Exit.BAD_CONFIG, "give it and the download one directory")
    pod.env["STORAGE_PREFETCH_DIR"] = tmp_path / "missing"
    pod.download().fails(Exit.BAD_CONFIG, "name a directory that both containers can write to")

    (tmp_path / "missing").mkdir()
    pod.prefetch()

    pod.download().ok("is up to date")
