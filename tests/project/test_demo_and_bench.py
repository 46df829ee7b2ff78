"""The demo and the benchmark still run. Nothing here is timed."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import report
from bench.shapes import MIB, NAME_FORMAT, Shape
from tests.support import tools


def test_the_demo_predicts_with_each_release_and_rolls_back() -> None:
    output = tools.call(sys.executable, "-m", "demo", cwd=tools.ROOT)

    species = re.findall(r"-> (\w+)", output)
    good = ["setosa", "versicolor", "virginica"]
    assert species == [*good, *["setosa"] * 3, *good]


def test_the_benchmark_writes_its_samples_table_and_chart(tmp_path: Path) -> None:
    options = [
        "--shapes=tiny",
        "--tools=ours",
        "--baseline",
        sys.prefix,
        "--repeats=1",
        "--scratch",
        tmp_path,
    ]

    tools.call(sys.executable, "-m", "bench", *options, "--output", tmp_path, cwd=tools.ROOT)

    cases = json.loads((tmp_path / "table.json").read_text())["cases"]
    assert [(case["tool"], case["link"], len(case["samples"])) for case in cases] == [
        ("ours", "loopback", 1),
        ("baseline", "loopback", 1),
        ("ours", "shaped", 1),
        ("baseline", "shaped", 1),
    ]
    assert cases[-1]["samples"][0]["link_bytes"] > 40_000
    assert all(case["samples"][0]["ready_s"] > case["samples"][0]["wall_s"] for case in cases)
    assert "| one 40 KB file | shaped |" in (tmp_path / "table.md").read_text()
    assert "ours" in ElementTree.parse(tmp_path / "table.svg").getroot().itertext()


def test_our_time_is_shown_as_a_share_of_each_other_tools() -> None:
    def case(tool, ready):
        figures = dict.fromkeys(
            ("wall_s", "main_cpu_s", "cpu_s", "peak_mib", "server_cpu_s", "shaper_cpu_s", "link_bytes"), 0
        )
        identity = {"shape": "large", "title": "large", "bytes": 1, "link": "loopback", "tool": tool}
        return identity | {"samples": [figures | {"ready_s": ready}], "error": None}

    cases = [case("ours", 8), case("baseline", 8), case("kserve", 10), case("rclone", 5), case("s5cmd", 4)]
    method = {"repeats": 1, "command": "", "machine": "", "version": "", "shrink": 1}

    text = report.markdown(method | {"peers": {"kserve": ""}, "cases": cases})

    assert "| large | loopback | 1.00 | 0.80 | 2.00 |" in text


def test_the_benchmark_refuses_wrong_output(dest: Path) -> None:
    shape = Shape("any", "any", 1, 2 * MIB)
    first, second = shape.blocks(0)

    with pytest.raises(RuntimeError, match="missing"):
        shape.check(dest)
    for wrong in (first, second + first, first + second + b"!"):
        (dest / NAME_FORMAT.format(0)).write_bytes(wrong)
        with pytest.raises(RuntimeError, match="wrong bytes"):
            shape.check(dest)
