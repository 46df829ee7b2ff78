"""Runs each incumbent and us on the same URI with the same variables, and compares what lands."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pytest

from tests.differential import incumbents
from tests.differential.cases import FAILS, KFSERVING, KSERVE, RCLONE, Case
from tests.differential.world import World
from tests.support.command import Exit, start, tree
from tests.support.tools import ROOT


def compare(case: Case, command: Sequence[object], uri: str, env: Mapping[str, str], folder: Path) -> None:
    their_dest, our_dest = folder / "theirs", folder / "ours"
    their_dest.mkdir()
    our_dest.mkdir()
    env = {**env, **dict(case.env)}

    with start(uri, their_dest, env=env, command=command) as theirs, start(uri, our_dest, env=env) as ours:
        # Not `wait`, which refuses the tracebacks that they fail with.
        their_code, their_output = theirs.process.wait(240), theirs.output
        result = ours.wait()

    assert (FAILS if their_code else tree(their_dest)) == case.theirs, their_output
    assert result.code in (0, *Exit), result.output
    assert (FAILS if result.code else tree(our_dest)) == (case.ours if case.row else case.theirs), (
        result.output
    )


def repeats_marked_slow(cases: Sequence[Case]) -> Iterator[object]:
    """A plain folder runs on every store by default, and each other situation on its first."""
    seen = set()
    for case in cases:
        situation = case._replace(store=case.store if case.path == "tree" else "")
        yield pytest.param(case, id=case.name, marks=[pytest.mark.servers] * (repr(situation) in seen))
        seen.add(repr(situation))


@pytest.mark.parametrize("case", list(repeats_marked_slow(KSERVE)))
def test_kserve(world: World, tmp_path: Path, case: Case) -> None:
    compare(case, incumbents.kserve(), world.bases[case.store] + case.path, world.env, tmp_path)


@pytest.mark.servers
@pytest.mark.parametrize("case", KFSERVING, ids=lambda case: case.name)
def test_kfserving(world: World, tmp_path: Path, case: Case) -> None:
    env = {**world.env, "STORAGE_COMPAT": "kfserving"}
    compare(case, incumbents.kfserving(), world.bases[case.store] + case.path, env, tmp_path)


@pytest.mark.parametrize("case", list(repeats_marked_slow(RCLONE)))
def test_rclone(world: World, tmp_path: Path, case: Case) -> None:
    # A remote implies the profile, but a local path does not.
    env = {**world.remote_env, **({"STORAGE_COMPAT": "rclone"} if case.store == "local" else {})}
    compare(case, incumbents.rclone(), world.remote_bases[case.store] + case.path, env, tmp_path)


def test_the_manual_has_one_row_for_each_difference() -> None:
    manual = (ROOT / "docs/migrating.md").read_text()
    section = manual.partition("\n## Differences on disk\n")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in re.findall(r"^\|.*", section, re.M)]
    cases = {"KServe": KSERVE, "KFServing": KFSERVING, "rclone": RCLONE}

    documented = sorted((row, name) for row, names in rows[2:] for name in names.split(", "))

    assert documented == sorted({(case.row, name) for name in cases for case in cases[name] if case.row})
    assert [case for some in cases.values() for case in some if case.row and case.ours == case.theirs] == []
