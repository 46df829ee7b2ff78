"""The resume log gives back only what the bytes on disk still prove."""

import contextlib
import hashlib
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.fs.staging import StagedFile, WorkArea
from initializer.transfer.resume import ResumeLog
from tests.support.samples import noise

CONTENT = noise(1000)


@pytest.fixture
def staged(tmp_path: Path) -> Path:
    """A file of which a killed run had recorded two ranges."""
    file = tmp_path / ("a" * 32)
    file.write_bytes(CONTENT)
    with contextlib.closing(ResumeLog(WorkArea(str(tmp_path)))) as resume_log:
        late, early = (
            resume_log.new_span(str(file), 600, "crc64nvme"),
            resume_log.new_span(str(file), 0, "crc32"),
        )
        early.extend(CONTENT[:100])
        late.extend(CONTENT[600:])
        early.save()
        early.extend(CONTENT[100:300])
        late.save()
        early.save()
        early.extend(CONTENT[300:350])
        resume_log.finish(
            StagedFile(str(file), len(CONTENT), hashlib.sha256(CONTENT).hexdigest(), "md5"), md5=True
        )
    return file


def recovered(file: Path) -> tuple[list[tuple[int, int]], StagedFile | None]:
    with contextlib.closing(ResumeLog(WorkArea(str(file.parent)))) as resume_log, file.open("rb") as opened:
        return list(resume_log.take_spans(str(file), opened.fileno())), resume_log.take_finished(
            str(file), md5=True
        )


def test_the_next_run_finds_the_ranges_and_the_finished_file(staged: Path) -> None:
    spans, finished = recovered(staged)

    assert spans == [(0, 300), (600, 1000)]
    assert (finished.size, finished.verified_by) == (1000, "md5")


def test_a_changed_byte_voids_only_the_records_that_cover_it(staged: Path) -> None:
    staged.write_bytes(CONTENT[:700] + bytes([CONTENT[700] ^ 1]) + CONTENT[701:])

    assert recovered(staged) == ([(0, 300)], None)


def test_bytes_that_never_reached_the_disk_are_not_counted(staged: Path) -> None:
    os.truncate(staged, 999)

    assert recovered(staged) == ([(0, 300)], None)


def test_a_record_cut_short_does_not_spoil_later_ones(staged: Path) -> None:
    for name in ("spans", "finished"):
        os.truncate(staged.parent / name, (staged.parent / name).stat().st_size - 3)
    with contextlib.closing(ResumeLog(WorkArea(str(staged.parent)))) as resume_log:
        span = resume_log.new_span(str(staged), 300, "crc32c")
        span.extend(CONTENT[300:400])
        span.save()
        resume_log.finish(
            StagedFile(str(staged), len(CONTENT), hashlib.sha256(CONTENT).hexdigest(), "crc32"), md5=True
        )

    spans, finished = recovered(staged)

    assert spans == [(300, 400), (600, 1000)]
    assert finished.verified_by == "crc32"


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.binary(max_size=80) | st.sampled_from([b"[" * 4000, b"[1, 2, 3, 4]", b"null"]))
def test_a_damaged_log_proves_nothing(tmp_path_factory: pytest.TempPathFactory, damage: bytes) -> None:
    file = tmp_path_factory.mktemp("work") / ("a" * 32)
    file.write_bytes(CONTENT)
    for name in ("spans", "finished"):
        (file.parent / name).write_bytes(file.name.encode() + damage)

    assert recovered(file) == ([], None)
