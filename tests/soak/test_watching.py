"""Crosses `watch` at random with uploads, pushes, rollbacks, refusals, outages, kills and damage.

DEST is only ever one whole version that was uploaded, and so is all that the server reads. Once the trouble
ends, the source, DEST and the server agree, or the status says that the newest version was refused.
"""

import itertools
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import initializer
from tests.commands.watch.sidecar import RECORD, Sidecar
from tests.soak.settings import EXAMPLES, SEED, settings_for
from tests.soak.uploader import Releaser, Uploader
from tests.support.command import MANIFEST, published, write_tree
from tests.support.minio import is_download, is_listing
from tests.support.model_server import BAD, ModelServer
from tests.support.proxy import ALWAYS, Call, FaultProxy, Reset, Rewrite, Status
from tests.support.warm import forked
from tests.support.wire import is_pointer

SETTLE = 600
EVENTS = ["rounds", "rounds", "restart", "kill", "full", "overtaken", "delete", "new-pod", "calm"]

uploads = (
    st.tuples(st.sampled_from([3, 3, 2]), st.sampled_from([True, False]), st.integers(0, 99)) | st.none()
)
store_faults = st.sampled_from([None, None, None, "listing", "download"])
server_faults = st.sampled_from([None, None, None, Reset(), Status(503)])


def is_poll(request) -> bool:
    return is_listing(request) or is_pointer(request)


def is_good(files: dict[str, bytes]) -> bool:
    return BAD not in files["labels.txt"]


class Pod(RuleBasedStateMachine):
    def __init__(self, minio, tmp_path: Path, tally: Counter, uploader: type[Uploader]) -> None:
        super().__init__()
        self.directory, self.tally = Path(tempfile.mkdtemp(dir=tmp_path)), tally
        self.dest, self.bucket = write_tree(self.directory / "models", {}), minio.bucket()
        self.uploader, self.store = uploader(self.bucket), FaultProxy(minio.url)
        self.store.add(Rewrite(self.uploader.set_date), times=ALWAYS)
        self.server, self.read_by_server = ModelServer(self.dest), []
        self.server.add(Call(lambda _: self.read_by_server.append(self.model())), times=ALWAYS)
        self.uri, self.env = self.bucket.uri("m/"), self.bucket.env(self.store.url)
        self.faults, self.sidecar = [], None
        # Whether the test has deleted a file that is not back yet, or has done so since the last acceptance.
        self.is_damaged = self.may_lack_backup = False

    @initialize(has_foreign_directory=st.booleans())
    def start(self, has_foreign_directory):
        # With one, an update is a list of renames, as it is on a mount point.
        write_tree(self.dest, {"theirs/file": b"not ours"} if has_foreign_directory else {})
        self.uploader.begin(3, is_bad=False, order=0)
        self.calm_down()

    @rule(
        upload=uploads,
        progress=st.sampled_from([1, 2, 3, 4, 99, 99]),
        store_fault=store_faults,
        server_fault=server_faults,
        event=st.sampled_from(EVENTS),
        at=st.integers(1, 130),
    )
    def step(self, upload, progress, store_fault, server_fault, event, at):
        if upload:
            self.uploader.begin(upload[0], is_bad=upload[1], order=upload[2])
        self.uploader.advance(progress)
        self.tally["in flight"] += self.uploader.is_in_flight
        if event in ("calm", "new-pod"):
            self.start_a_new_pod() if event == "new-pod" else self.calm_down()
            return
        self.clear_faults()
        if store_fault:
            failing = is_poll if store_fault == "listing" else is_download
            self.faults.append((self.store, self.store.add(Status(503), failing, times=ALWAYS)))
        if server_fault:
            self.faults.append((self.server, self.server.add(server_fault, times=ALWAYS)))
        if event == "overtaken":
            self.faults.append((self.store, self.store.add(Call(lambda _: self.overtake(at)), is_download)))
        elif event == "delete" and (files := sorted(self.model())):
            (self.dest / files[at % len(files)]).unlink()
            self.is_damaged = self.may_lack_backup = True
        elif event in ("kill", "full"):
            self.interrupt({"kill_at" if event == "kill" else "fail_at": at})
        elif event == "restart":
            self.sidecar = None
        self.take_rounds(1 + at % 3)

    def overtake(self, order):
        """The next upload starts while this version is being downloaded."""
        self.uploader.begin(3, is_bad=False, order=order)
        self.uploader.advance(2)

    def interrupt(self, fault):
        self.sidecar = None
        options = (
            "--interval=0.001",
            "--retry-seconds=0.01",
            f"--settle={SETTLE}",
            "--notify",
            self.server.url,
        )
        result = forked("watch", self.uri, self.dest, *options, env=self.env, rounds=2, **fault)
        assert result.code in (0, -signal.SIGKILL), result.output
        if (self.dest / MANIFEST).exists():
            self.require_whole(result.output)

    def start_a_new_pod(self):
        """An init container fills an empty volume, and has to wait for the upload to end."""
        self.clear_faults()
        shutil.rmtree(self.dest)
        self.sidecar, self.is_damaged, self.may_lack_backup = None, False, True
        self.server.loaded.clear()
        ending = self.store.add(Call(lambda _: self.uploader.finish()), is_listing, skip=2)
        self.faults.append((self.store, ending))
        result = forked(self.uri, self.dest, f"--settle={SETTLE}", env=self.env).ok()
        self.require_whole(result.output)

    def calm_down(self):
        self.clear_faults()
        self.uploader.finish()
        self.take_rounds(3)
        newest, found = self.uploader.versions[-1], self.model()
        if is_good(newest):
            assert (found, self.sidecar.state) == (newest, (200, set()))
            self.may_lack_backup = False
        else:
            assert self.sidecar.state == (200, {"refused"})
            assert is_good(found) or (self.may_lack_backup and found == newest)
            self.tally["put back"] += is_good(found)
        if is_good(found):
            assert {path: self.server.loaded[""][path] for path in found} == found
            assert [name for name in os.listdir(self.dest) if name.startswith(f"{RECORD}-")] == []
        assert initializer.verify(self.dest).ok
        self.tally["agreed"] += 1

    def take_rounds(self, count):
        for _ in range(count):
            if self.sidecar:
                self.sidecar.rounds(1)
            else:
                self.sidecar = Sidecar(self.uri, self.dest, self.env, settle=SETTLE, notify=self.server.url)
            self.require_whole()
            assert self.sidecar.state[0] == (503 if self.is_damaged else 200)

    def require_whole(self, output=""):
        found, versions = self.model(), self.uploader.versions
        self.is_damaged &= found not in versions
        if self.is_damaged:
            assert any(found.items() <= version.items() for version in versions), output
        else:
            assert found in versions, output
        while self.read_by_server:
            assert self.read_by_server.pop() in versions, output

    def model(self):
        return {path: content for path, content in published(self.dest).items() if path != "theirs/file"}

    def clear_faults(self):
        while self.faults:
            proxy, fault = self.faults.pop()
            proxy.remove(fault)

    def teardown(self):
        try:
            if self.uploader.versions and not sys.exception():
                self.calm_down()
        finally:
            self.store.close()
            self.server.close()
            shutil.rmtree(self.directory)


@pytest.mark.timeout(0 if EXAMPLES else 600)
def test_dest_is_always_one_uploaded_version_and_watch_converges(minio, tmp_path):
    tally, uploaders = Counter(), itertools.cycle([Uploader, Uploader, Releaser])

    @hypothesis.seed(SEED)
    def pod() -> Pod:
        return Pod(minio, tmp_path, tally, next(uploaders))

    run_state_machine_as_test(pod, settings=settings_for(examples=3, steps=6))

    print(dict(tally))
    assert tally["in flight"] and tally["put back"]
