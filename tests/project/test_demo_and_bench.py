"""The demo and the benchmark still run. Nothing here is timed."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import report
from bench.shapes import MIB, NAME_FORMAT, Shape
from tests.support import tools


def test_the_demo_predicts() -> None:
    output = tools.call(sys.executable, "-m", "demo", cwd=tools.ROOT)

    assert "-> virginica" in output


def test_the_benchmark_writes_its_samples_table_and_chart(tmp_path: Path) -> None:
    options = ["--shapes=tiny", "--tools=ours,floor", "--repeats=1", "--scratch", tmp_path]

    tools.call(sys.executable, "-m", "bench", *options, "--output", tmp_path, cwd=tools.ROOT)

    cases = json.loads((tmp_path / "table.json").read_text())["cases"]
    assert [(case["tool"], case["link"], len(case["samples"])) for case in cases] == [
        ("ours", "loopback", 1),
        ("floor", "loopback", 1),
        ("ours", "shaped", 1),
    ]
    assert cases[-1]["samples"][0]["link_bytes"] > 40_000
    assert all(case["samples"][0]["ready_s"] > case["samples"][0]["wall_s"] for case in cases)
    assert "| one 40 KB file | shaped |" in (tmp_path / "table.md").read_text()
    assert "ours" in ElementTree.parse(tmp_path / "table.svg").getroot().itertext()


def test_the_benchmark_samples_the_interpreter_lock(tmp_path: Path) -> None:
    options = [
        "--shapes=many",
        "--shrink=10",
        "--links=loopback",
        "--tools=sampled,floor-disk",
        "--repeats=1",
    ]

    tools.call(
        sys.executable, "-m", "bench", *options, "--scratch", tmp_path, "--output", tmp_path, cwd=tools.ROOT
    )

    sampled, disk = json.loads((tmp_path / "table.json").read_text())["cases"]
    assert 0 < sampled["samples"][0]["lock_share"] < 1
    assert len(disk["samples"]) == 1
    assert "under the interpreter lock" in (tmp_path / "table.md").read_text()


def test_a_missed_target_is_shown_beside_its_floors() -> None:
    def case(tool, ready, wall, cpu):
        figures = dict.fromkeys(("peak_mib", "server_cpu_s", "shaper_cpu_s", "link_bytes"), 0)
        sample = figures | {"ready_s": ready, "wall_s": wall, "cpu_s": cpu}
        identity = {"shape": "large", "title": "large", "bytes": 1, "link": "loopback", "tool": tool}
        return identity | {"samples": [sample], "error": None}

    cases = [
        case("ours", 8, 7, 7),
        case("kserve", 10, 9, 9),
        case("floor-sdk", 9, 8, 6),
        case("floor-disk", 5, 4, 1),
    ]
    method = {"repeats": 1, "command": "", "machine": "", "version": "", "shrink": 1}

    text = report.markdown(method | {"peers": {"kserve": ""}, "cases": cases})

    assert "0.80 (**misses** 0.6; the CPU's floor is 0.70; the disk's floor is 0.50)" in text


def test_the_benchmark_refuses_wrong_output(dest: Path) -> None:
    shape = Shape("any", "any", 1, 2 * MIB)
    first, second = shape.blocks(0)

    with pytest.raises(RuntimeError, match="missing"):
        shape.check(dest)
    for wrong in (first, second + first, first + second + b"!"):
        (dest / NAME_FORMAT.format(0)).write_bytes(wrong)
        with pytest.raises(RuntimeError, match="wrong bytes"):
            shape.check(dest)
