"""Races storage-initializer against its peers. Each suite writes SUITE.json, SUITE.md and SUITE.svg."""

import argparse
import compileall
import contextlib
import functools
import json
import os
import platform
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bench import chart, report
from bench.contenders import CONTENDERS, PEERS, Contender, applies, other_build
from bench.shapes import SHAPES, Shape
from bench.static import Gcs, Hub, Oci
from bench.stores import LINKS, S3, Azure, Store
from bench.trial import Machine, Trial
from initializer.core.version import __version__
from tests.support.tools import ROOT

STORES: dict[str, type[Store]] = {"s3": S3, "azure": Azure, "hub": Hub, "gcs": Gcs, "oci": Oci}


class Suite(NamedTuple):
    """One table of results: every tool runs on every shape over every link."""

    shapes: Sequence[str]
    tools: Sequence[str]
    links: Sequence[str] = LINKS


SUITES = {
    "table": Suite(["tiny", "many", "large", "shards"], ["ours", "kserve", "rclone", "s5cmd"]),
    "md5": Suite(["large-md5"], ["ours", "ours-no-md5", "kserve", "s5cmd"]),
    "archive": Suite(["archive"], ["ours", "kserve"]),
    "azure": Suite(["azure-tiny", "azure-many", "azure-shards"], ["ours", "kserve"]),
    "restart": Suite(["many", "large", "shards"], ["ours", "ours-rerun", "ours-after-kill"], ["shaped"]),
    "cache": Suite(["many", "shards"], ["ours", "ours-cold-cache", "ours-warm-cache"], ["shaped"]),
    "sources": Suite(["hub-shards", "gcs-shards", "modelcar"], ["ours", "kserve"]),
    "trainer": Suite(["trainer"], ["ours", "ours-only-needed", "kserve"], ["shaped"]),
    "cores": Suite(["hub-shards-x2"], ["ours", "ours-2-cores", "ours-2-cores-1-process"], ["loopback"]),
    "ulimit": Suite(["many", "large", "shards"], ["ours", "ours-ulimit"], ["shaped"]),
    "scale": Suite(["many", "many-x10", "large-tenth", "large"], ["ours"], ["loopback"]),
    "crowd": Suite(["crowd"], ["ours", "ours-update"], ["loopback"]),
    "push": Suite(["large-tenth", "large", "shards"], ["ours-push", "aws-cp"], ["loopback"]),
    "memory": Suite(["many", "large", "shards", "archive"], ["ours", "ours-100MiB"]),
}


def _some_of(choices: Collection[str]) -> dict[str, object]:
    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(choices)}")
        return text.split(",")

    return {"type": parse, "metavar": "A,B", "help": ", ".join(choices)}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def _installed_command(text: str) -> Path:
    """Our command in a checkout that `make install` has set up, or in a virtual environment."""
    for venv in (Path(text, ".venv"), Path(text)):
        if (program := venv / "bin/storage-initializer").is_file():
            return program.absolute()
    raise argparse.ArgumentTypeError(
        f"storage-initializer is not installed in {text}: run `make install` there"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, epilog="--shapes, --links and --tools replace a suite's own."
    )
    add = parser.add_argument
    add("--suites", default=["table"], **_some_of(SUITES))
    add("--shapes", **_some_of(SHAPES))
    add("--links", **_some_of(LINKS))
    add("--tools", **_some_of(CONTENDERS))
    add(
        "--baseline",
        type=_installed_command,
        metavar="DIR",
        help="also race the build in this checkout or virtual environment, as the tool `baseline`",
    )
    add("--repeats", type=_positive, default=3, metavar="N", help="runs of each case (default: 3)")
    add("--shrink", type=_positive, default=1, metavar="N", help="divide each shape by N, to try the harness")
    add("--output", type=Path, default=ROOT / "build/bench", metavar="DIR", help="default: build/bench")
    add("--scratch", type=Path, default=ROOT / "build", metavar="DIR", help="on the disk to measure")
    add("--keep", action="store_true", help="keep the uploads in SCRATCH/bench-stores for the next run")
    add("--cgroup", type=Path, metavar="DIR", help="for ours-100MiB: a memory cgroup that you may subdivide")
    add("--render", type=Path, metavar="JSON", help="only write the table and chart of earlier results")
    options = parser.parse_args()
    tools = options.tools or [tool for suite in options.suites for tool in SUITES[suite].tools]
    if "ours-100MiB" in tools and not options.cgroup:
        parser.error("ours-100MiB needs --cgroup")
    return options


def race(trials: Sequence[Trial], tools: Mapping[str, Contender], repeats: int) -> list[report.Case]:
    """Race on one shape. Every tool runs once before any runs twice, and each round starts with another."""
    entries = [(trial, _new_case(trial, tool)) for trial in trials for tool in tools if applies(tool, trial)]
    for repeat in range(repeats if entries else 0):
        first = repeat % len(entries)
        for trial, case in entries[first:] + entries[:first]:
            if case["error"]:
                continue
            trial.empty(trial.dest)
            try:
                case["samples"].append(outcome := tools[case["tool"]](trial))
            except RuntimeError as error:
                case["error"] = outcome = str(error)
            print(f"{case['shape']} {case['link']} {case['tool']}: {outcome}", file=sys.stderr)
    return [case for _, case in entries]


def _new_case(trial: Trial, tool: str) -> report.Case:
    shape = trial.shape
    identity = {"shape": shape.name, "title": shape.title, "bytes": shape.total, "link": trial.link}
    return identity | {"tool": tool, "samples": [], "error": None}


def run_suite(
    suite: Suite, options: argparse.Namespace, trial: Callable[[Shape, str], Trial]
) -> report.Results:
    tools, cases = {name: CONTENDERS[name] for name in options.tools or suite.tools}, []
    if options.baseline:
        tools["baseline"] = other_build(options.baseline)
    programs = {name: tools[name] for name in ("ours", "ours-push", "baseline", *PEERS) if name in tools}
    shapes = [SHAPES[name].shrunk(options.shrink) for name in options.shapes or suite.shapes]
    for store in dict.fromkeys(shape.store for shape in shapes):
        # Unrecorded: it installs each tool, and brings its files into the page cache.
        warm_up = trial(Shape("warm-up", "", 1, 1024, store), "loopback")
        with warm_up.store.holding(warm_up.shape, keep=options.keep):
            race([warm_up], programs, 1)
    for shape in shapes:
        trials = [trial(shape, link) for link in options.links or suite.links]
        with trials[0].store.holding(shape, keep=options.keep):
            cases += race(trials, tools, options.repeats)
    return {
        "command": shlex.join(["python", "-m", "bench", *sys.argv[1:]]),
        "machine": describe_machine(),
        "version": __version__,
        "peers": PEERS,
        "repeats": options.repeats,
        "shrink": options.shrink,
        "cases": cases,
    }


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"{cores}, Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}"


def write(results: report.Results, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    stem.with_suffix(".md").write_text(text := report.markdown(results))
    stem.with_suffix(".svg").write_text(chart.svg(results))
    print(text, flush=True)


def main(options: argparse.Namespace, cleanup: contextlib.ExitStack) -> int:
    if options.render:
        write(json.loads(options.render.read_text()), options.output / options.render.stem)
        return 0
    machine, base = Machine.here(options.cgroup), options.scratch.resolve()
    base.mkdir(parents=True, exist_ok=True)
    scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=base)))
    data = base / "bench-stores" if options.keep else scratch / "stores"
    # An image holds bytecode, and so do the peers.
    compileall.compile_dir(ROOT / "initializer", quiet=1)

    @functools.cache
    def store(kind: str) -> Store:
        return STORES[kind](data / kind, machine.server_core, cleanup)

    def trial(shape: Shape, link: str) -> Trial:
        return Trial(shape, store(shape.store), link, machine, scratch)

    failed = False
    for name in options.suites:
        results = run_suite(SUITES[name], options, trial)
        if not results["cases"]:
            sys.exit("None of these tools applies to these shapes and links.")
        write(results, options.output / name)
        failed |= any(case["error"] for case in results["cases"])
    return int(failed)


if __name__ == "__main__":
    # The servers are in sessions of their own, so only an orderly exit stops them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with contextlib.ExitStack() as stack:
        sys.exit(main(parse_arguments(), stack))
