"""What people see: progress, logs and failures."""

import json
import os
import pty
import re
import select
from pathlib import Path

import pytest

from tests.support.command import Exit, manifest, run, start, write_tree
from tests.support.minio import Bucket, is_download
from tests.support.proxy import FaultProxy, Stall
from tests.support.samples import MIB, noise
from tests.support.tools import ROOT, wait_until


@pytest.fixture
def half_done(bucket: Bucket, proxy: FaultProxy) -> str:
    """A URI whose download stops half way, until `proxy.release()`."""
    bucket.put({"m/a.bin": noise(6 * MIB)})
    proxy.add(Stall(at=3 * MIB), is_download)
    return bucket.uri("m")


def test_without_a_terminal_progress_is_whole_lines(
    half_done: str, bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    with start(half_done, dest, env=bucket.env(proxy.url)) as running:
        wait_until(lambda: running.finished or re.search(r"\d%.*\n", running.output), "a progress line")
        proxy.release()
        result = running.wait().ok()

    assert re.search(r"\d%.*B/s.*left", result.stderr)
    assert not {"\r", "\x1b"} & set(result.stderr)
    assert result.stdout == ""


def test_on_a_terminal_progress_is_a_bar(
    half_done: str, bucket: Bucket, proxy: FaultProxy, dest: Path
) -> None:
    screen, terminal = pty.openpty()
    shown = bytearray()

    def redrawn() -> bool:
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 4096))
        return len(re.findall(rb"\r[^\n][^\r\n]*%", shown)) >= 2

    with start(half_done, dest, env=bucket.env(proxy.url) | {"TERM": "xterm"}, stderr=terminal) as running:
        wait_until(lambda: running.finished or (redrawn() and proxy.sent(is_download)), "the bar")
        proxy.release()
        running.wait().ok()

    assert redrawn()
    assert shown.endswith(b"\n")
    os.close(terminal)
    os.close(screen)


@pytest.mark.parametrize("outcome", ["success", "failure", "bad-setting"])
def test_every_json_log_line_is_an_object(bucket: Bucket, dest: Path, outcome: str) -> None:
    bucket.put({'m/quote " and\\slash': b"1"})
    env = bucket.env() | {"STORAGE_LOG_FORMAT": "json", "STORAGE_LOG_LEVEL": "debug"}
    env |= {"STORAGE_UNPACK": "maybe"} if outcome == "bad-setting" else {}

    result = run(bucket.uri("typo" if outcome == "failure" else "m"), dest, env=env)

    events = [json.loads(line) for line in result.stderr.splitlines()]
    assert all({"time", "level", "message"} <= event.keys() for event in events)
    assert (events[-1]["level"] == "error") == (outcome != "success") == (result.code != 0)


@pytest.mark.parametrize("env", [{}, {"STORAGE_UNPACK": "maybe"}], ids=["not-found", "bad-setting"])
def test_a_failure_is_one_line_that_is_also_the_termination_message(
    bucket: Bucket, tmp_path: Path, dest: Path, env: dict[str, str]
) -> None:
    log = write_tree(tmp_path, {"termination-log": b"from an earlier attempt" * 100}) / "termination-log"
    quiet = {"STORAGE_TERMINATION_LOG": log, "STORAGE_LOG_LEVEL": "error"}

    result = run(bucket.uri("typo"), dest, env=bucket.env() | quiet | env).fails(
        Exit.BAD_CONFIG if env else Exit.NOT_FOUND, "Fix:"
    )

    (line,) = result.stderr.splitlines()
    assert "Fix:" in log.read_text()
    assert line.endswith(log.read_text().strip())
    assert len(line) < 400


def test_the_termination_log_is_never_created_and_success_leaves_one_result(
    tmp_path: Path, dest: Path
) -> None:
    env = {"STORAGE_TERMINATION_LOG": tmp_path / "log"}

    run(tmp_path / "typo", dest, env=env).fails(Exit.NOT_FOUND)
    assert not (tmp_path / "log").exists()

    run(write_tree(tmp_path, {"log": b"", "source/a": b"1"}) / "source", dest, env=env).ok()
    result, digest = json.loads((tmp_path / "log").read_text()), manifest(dest)["digest"]
    assert result.pop("seconds") >= 0
    assert result == {
        "digest": digest,
        "source": manifest(dest)["sources"][0]["uri"],
        "source_digest": digest,
        "revision": None,
        "server": None,
        "bytes": 1,
        "fetched_bytes": 1,
        "cache_hits": 0,
        "warnings": [],
    }


def test_the_result_counts_what_the_cache_supplied(bucket: Bucket, tmp_path: Path) -> None:
    bucket.put({"m/a": noise(2 * MIB), "m/b": noise(3 * MIB)})
    log = write_tree(tmp_path, {"log": b""}) / "log"
    env = bucket.env() | {"STORAGE_TERMINATION_LOG": log, "STORAGE_CACHE": write_tree(tmp_path / "cache", {})}
    counts = []

    for dest in ("first", "second"):
        run(bucket.uri("m"), tmp_path / dest, env=env).ok()
        counts.append(
            [json.loads(log.read_text())[name] for name in ("bytes", "fetched_bytes", "cache_hits")]
        )

    assert counts == [[5 * MIB, 5 * MIB, 0], [5 * MIB, 0, 2]]


def test_the_result_names_its_own_source_where_several_runs_fill_one_directory(
    tmp_path: Path, dest: Path
) -> None:
    write_tree(tmp_path, {"log": b"", "base/a": b"1", "adapter/b": b"2"})
    env = {"STORAGE_TERMINATION_LOG": tmp_path / "log"}

    for source in ("base", "adapter"):
        run(tmp_path / source, dest, env=env).ok()
        assert json.loads((tmp_path / "log").read_text())["source"].endswith(source)


def test_a_long_source_leaves_the_result_whole(tmp_path: Path, dest: Path) -> None:
    source = write_tree(tmp_path.joinpath(*["模" * 80] * 12), {"a": b"1"})
    log = write_tree(tmp_path, {"log": b""}) / "log"

    run(source, dest, env={"STORAGE_TERMINATION_LOG": log}).ok()

    assert json.loads(log.read_text())["source"].endswith("...")


def test_a_closed_log_does_not_stop_the_download(tmp_path: Path, dest: Path) -> None:
    reader, writer = os.pipe()
    os.close(reader)

    run(write_tree(tmp_path / "source", {"a": b"1"}), dest, stderr=writer).ok()

    os.close(writer)
    assert (dest / "a").read_bytes() == b"1"


def test_names_outside_ascii_work_in_the_c_locale(bucket: Bucket, dest: Path) -> None:
    bucket.put({"modèle/模型.txt": b"1"})

    run(bucket.uri("modèle"), dest, env=bucket.env() | {"LANG": None, "LC_ALL": "C"}).ok()

    assert (dest / "模型.txt").read_bytes() == b"1"


def test_every_exit_code_is_documented() -> None:
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])

    assert [code for code in Exit if not re.search(rf"^\| *`?{code.value}`? *\|", manual, re.M)] == []
