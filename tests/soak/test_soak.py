"""Crosses the features at random. Every run must end as one into an empty directory does."""

import itertools
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import initializer
from tests.pipeline.released import digest_of
from tests.policy.signature.keys import make_identity
from tests.soak.settings import EXAMPLES, SEED, settings_for
from tests.soak.source import CONTENTS, FORMS, MARKER, Source
from tests.support.command import MANIFEST, Exit, Result, manifest, manifest_files, published, write_tree
from tests.support.minio import is_download
from tests.support.proxy import Call, Cut, FaultProxy, Flip, Reset
from tests.support.samples import digests
from tests.support.stand_ins import s3_error
from tests.support.warm import FAULT_MARK, forked

# Starts the name of a file that was edited, and then moved aside.
KEPT = ".initializer-kept-"
FOREIGN = {"theirs.txt": b"not ours"}
CHOICES = {
    "form": list(FORMS),
    "server": [None, "triton", "mlserver"],
    "filter": [None, "--ignore-patterns=notes/", "--allow-patterns=1/,*.pbtxt,*.pkl"],
    "signed": [False, True],
    "locked": [False, True],
    "md5": [True, False],
    "cache": [True, False],
    "live": [False, True],
}
NETWORK_FAULTS = {"cut": Cut(at=5), "flip": Flip(at=5), "reset": Reset(), "busy": s3_error(503, "SlowDown")}

options = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in CHOICES.items()})
changes = st.lists(st.tuples(st.sampled_from(list(CONTENTS)), st.sampled_from([1, 2, 0, None])), max_size=3)
mishaps = st.sampled_from(["kill", "kill", "full", "overwrite", "late", *NETWORK_FAULTS, None])
pushes = st.sampled_from(["whole", "interrupted", "rollback"])
damages = st.sampled_from([None, None, "new-pod", "edit", "delete", "cache-objects", "cache-index"])


class Ending(NamedTuple):
    code: int
    files: dict[str, str]
    directories: set[str]
    checked: set[str]


def ending_of(result: Result, dest: Path) -> Ending:
    if result.code:
        return Ending(result.code, {}, set(), set())
    assert initializer.verify(dest).ok
    directories = {str(path.relative_to(dest)) for path in dest.rglob("*") if path.is_dir()}
    checked = {path for path, file in manifest_files(dest).items() if file["verified_by"] != "size-only"}
    assert not [path for path in dest.parent.rglob("*.initializer-*") if not path.name.startswith(KEPT)]
    return Ending(0, digests(published(dest)), directories, checked)


class Node(RuleBasedStateMachine):
    def __init__(self, minio, signer, tmp_path: Path, endings: list[int], tally: Counter) -> None:
        super().__init__()
        self.directory = Path(tempfile.mkdtemp(dir=tmp_path))
        self.bucket, self.signer, self.endings, self.tally = minio.bucket(), signer, endings, tally
        self.proxy, self.faults = FaultProxy(minio.url), []
        self.author = make_identity(self.directory)
        self.pods = (write_tree(self.directory / f"pod-{n}/models", FOREIGN) for n in itertools.count())
        self.dest, self.lock = next(self.pods), self.directory / "lock"
        self.clean_runs: dict[object, Ending] = {}

    @initialize(options=options, crc=st.booleans(), versioned=st.booleans())
    def upload(self, options, crc, versioned):
        if versioned:
            self.bucket.enable_versioning()
        self.source = Source(self.bucket, self.directory / "signing", self.signer, self.author, crc=crc)
        self.options = options

    @rule(
        change=changes,
        sign=st.sampled_from([True, True, True, False]),
        switch=st.sets(st.sampled_from(list(CHOICES)), max_size=2),
        push=pushes,
        damage=damages,
        mishap=mishaps,
        at=st.integers(1, 45),
    )
    def start_a_pod(self, change, sign, switch, push, damage, mishap, at):
        for name in sorted(switch):
            values = CHOICES[name]
            self.options = self.options | {name: values[(values.index(self.options[name]) + 1) % len(values)]}
        if switch & {"locked", "form"} or self.endings[-1:] == [Exit.MISMATCH]:
            self.lock.unlink(missing_ok=True)
        if self.is_released and not self.source.releases:
            self.source.push()
        if self.options["locked"] and not self.lock.exists():
            forked("lock", self.uri, "--output", self.lock, env=self.bucket.env()).ok()
            self.locked_release = self.source.releases[-1] if self.is_released else None

        def update(_=None):
            if change or mishap == "overwrite":
                self.source.change(change, sign=sign)
            if self.is_released:
                self.release(push, at)

        if mishap != "overwrite":
            update()
        self.damage(damage, at)
        self.run(mishap, at, update)

    @property
    def uri(self) -> str:
        return self.source.uri(self.options["form"])

    @property
    def is_released(self) -> bool:
        return self.options["form"] == "release"

    def release(self, push, at):
        before, interruptions = self.source.releases[-1], self.source.interruptions
        if push == "rollback":
            self.source.roll_back(at)
        else:
            self.source.push(at % 8) if push == "interrupted" else self.source.push()
        self.tally[push] += self.source.releases[-1] != before or self.source.interruptions > interruptions

    def damage(self, kind, at):
        if kind == "new-pod":
            self.dest = next(self.pods)
        elif kind in ("edit", "delete") and (self.dest / MANIFEST).exists():
            paths = sorted(manifest_files(self.dest))
            path = self.dest / paths[at % len(paths)]
            path.unlink(missing_ok=True) if kind == "delete" else spoil(path)
        elif kind and kind.startswith("cache-"):
            for path in sorted(self.directory.glob(f"cache/v1/{kind.removeprefix('cache-')}/*"))[at % 2 :: 2]:
                spoil(path)

    def words(self, *, waits: bool) -> list[object]:
        chosen = self.options
        return [
            # Every upload here has ended before a run lists. test_watching.py has those that have not.
            "--settle=0",
            *([f"--server={chosen['server']}", "--model-name=echo"] if chosen["server"] else []),
            *([chosen["filter"]] if chosen["filter"] and not chosen["locked"] else []),
            *([f"--signature-key={self.author.public}"] if chosen["signed"] else []),
            *([f"--lock={self.lock}"] if chosen["locked"] else []),
            *([] if chosen["md5"] else ["--no-md5"]),
            *([f"--wait-marker={MARKER}"] if waits else []),
        ]

    def clean_run(self, *, waits: bool = False) -> Ending:
        words = self.words(waits=waits)
        # Two locks of one generation differ if the marker was there for only one of them.
        key = (self.source.generation, self.uri, *words, self.options["locked"] and self.lock.read_bytes())
        if key not in self.clean_runs:
            dest = next(self.pods)
            self.clean_runs[key] = ending_of(forked(self.uri, dest, *words, env=self.bucket.env()), dest)
            if self.is_released and not self.clean_runs[key].code:
                wanted = self.locked_release if self.options["locked"] else self.source.releases[-1]
                assert manifest(dest)["source_digest"] == digest_of(wanted)
                if not any(self.options[name] for name in ("server", "filter", "signed")):
                    assert published(dest) == FOREIGN | wanted
            # Only what the options refuse may fail a release, never the state of its prefix.
            assert not (self.is_released and self.clean_runs[key].code in (Exit.CORRUPT, Exit.SOURCE_CHANGED))
            shutil.rmtree(dest)
        return self.clean_runs[key]

    def run(self, mishap, at, overwrite):
        proxy, waits = self.proxy, mishap == "late"
        while self.faults:
            proxy.remove(self.faults.pop())
        words = self.words(waits=waits) + [f"--cache={self.directory / 'cache'}"] * self.options["cache"]
        self.source.mark(complete=waits)
        allowed = [self.clean_run(waits=waits)]
        if waits and not allowed[0].code:
            self.source.mark(complete=False)
            self.faults.append(proxy.add(Call(lambda _: self.source.mark(complete=True)), skip=2))
            words.append("--wait=60")
        elif mishap == "overwrite":
            self.faults.append(proxy.add(Call(overwrite), is_download))
        elif mishap in NETWORK_FAULTS and (mishap != "flip" or self.options["md5"]):
            self.faults.append(proxy.add(NETWORK_FAULTS[mishap], is_download, skip=at % 3))
        before, generation = self.described(), self.source.generation

        def attempt(**fault):
            return forked(
                self.uri,
                self.dest,
                *words,
                env=self.bucket.env(proxy.url),
                live=self.options["live"],
                **fault,
            )

        result = attempt(**{"kill": {"kill_at": at}, "full": {"fail_at": at}}.get(mishap, {}))
        if result.code and FAULT_MARK in result.output:
            assert result.code in (-signal.SIGKILL, Exit.NO_SPACE, allowed[0].code), result.output
            assert self.described() in (None, before, allowed[0].files), result.output
            if at % 2:
                return  # The next run, which may want another model, has to recover.
            result = attempt()
        if self.source.generation != generation:
            # A lock or a release needs no second listing, so a run with one may not notice.
            allowed = [self.clean_run(), *allowed * (self.options["locked"] or self.is_released)]
        self.compare(result, allowed, before)

    def described(self) -> dict[str, str] | None:
        """The files in DEST, if it has a manifest."""
        return digests(published(self.dest)) if (self.dest / MANIFEST).exists() else None

    def compare(self, result, allowed, before):
        if result.code == 0 and FAULT_MARK in result.output:
            assert digests(published(self.dest)) == allowed[0].files, result.output
            return  # Only its tidying failed.
        ending = ending_of(result, self.dest)
        self.endings.append(ending.code)
        assert ending[:3] in [clean[:3] for clean in allowed], result.output
        assert any(ending.checked >= clean.checked for clean in allowed), result.output
        if result.code and before:
            assert self.described() == before, result.output

    def teardown(self):
        self.proxy.close()
        shutil.rmtree(self.directory)


def spoil(path: Path) -> None:
    if path.exists():
        path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()[:1]) + path.read_bytes()[1:])


@pytest.mark.timeout(0 if EXAMPLES else 600)
def test_every_run_ends_as_a_clean_run_would(minio, model_signer, tmp_path):
    endings, tally = list[int](), Counter()

    @hypothesis.seed(SEED)
    def node() -> Node:
        return Node(minio, model_signer, tmp_path, endings, tally)

    run_state_machine_as_test(node, settings=settings_for(examples=6, steps=7))

    print(f"{len(endings)} runs compared, {endings.count(0)} of them successful; pushes: {dict(tally)}")
    assert all(tally[push] for push in ("whole", "interrupted", "rollback"))
    assert endings.count(0) > len(endings) / 3
