"""The pack reader, on packs that git wrote, whole and damaged."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

from initializer.core.environment import Environment
from initializer.core.errors import InitializerError
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.sources.base import Context
from initializer.sources.git.pack import PackReader, ScratchObjects
from tests.support.git_server import GitServer, git
from tests.support.samples import noise

FILES = {f"{number}.dat": noise(300)[number:] + noise(number * 20, number) for number in range(5)} | {
    "empty": b""
}
# Past one block when inflated, and past the longest copy that one instruction can make.
FILES |= {"zeros": bytes(600_000), "more-zeros": bytes(600_000) + b"!"}


class Sample:
    def __init__(self, folder: Path, *options: str) -> None:
        server = GitServer(folder)
        server.commit(FILES)
        self.ids = {path: bytes.fromhex(server.git("rev-parse", f"trunk:{path}")) for path in FILES}
        self.pack = git(
            "-C", folder / "model.git", "pack-objects", "--revs", "--stdout", *options, stdin=b"trunk\n"
        )
        self._context = Context(Environment({}), Settings(), Retry(Settings()), str(folder / "scratch"))

    def read(self, pack: bytes, step: int) -> dict[str, bytes]:
        pieces: Iterator[bytes] = (pack[start : start + step] for start in range(0, len(pack), step))
        with contextlib.closing(ScratchObjects(self._context, 20)) as objects:
            objects.load(PackReader(pieces, 20))
            found = {path: objects.get(object_id) for path, object_id in self.ids.items()}
            return {path: b"".join(objects.blocks(stored)) for path, stored in found.items() if stored}


@pytest.fixture(scope="module", params=[(), ("--delta-base-offset",)], ids=["by-id", "by-offset"])
def sample(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Sample:
    return Sample(tmp_path_factory.mktemp("pack"), *request.param)


@pytest.mark.parametrize("step", [1, 7, 65515])
def test_a_pack_reads_the_same_however_it_is_cut_into_packets(sample: Sample, step: int) -> None:
    assert sample.read(sample.pack, step) == FILES


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    position=strategies.floats(0, 1, exclude_max=True),
    insert=strategies.binary(max_size=3),
    cut=strategies.booleans(),
)
def test_damage_gives_one_of_our_errors_and_never_wrong_bytes(
    sample: Sample, position: float, insert: bytes, cut: bool
) -> None:
    at = int(position * len(sample.pack))
    damaged = sample.pack[:at] + insert + (b"" if cut else sample.pack[at + 1 :])

    with contextlib.suppress(InitializerError):
        assert sample.read(damaged, 500).items() <= FILES.items()
