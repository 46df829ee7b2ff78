"""Compares our verdict on a mutant with what the real loader does with it."""

import functools
import hashlib
import io
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from initializer.core.settings import Settings
from initializer.layout.view import Tree
from initializer.servers.check import examine
from initializer.servers.fitting import unneeded
from tests.mutation.families import Family
from tests.mutation.loaders import Outcome
from tests.mutation.mutants import Files, Mutant, mutants_of
from tests.support.command import write_tree


class Result(StrEnum):
    # The plain copy gives the original's answer.
    KEPT = "loads, and passed"
    WRONGLY_REFUSED = "loads, and refused"
    MADE_WORSE = "loads, and made worse"
    # The plain copy fails.
    REFUSED = "fails, and refused"
    REPAIRED = "fails, and repaired"
    MISSED = "fails, and passed"
    # The plain copy loads, and gives another answer than the original.
    WRONG_ANSWER_STOPPED = "wrong answer, and refused or repaired"
    WRONG_ANSWER_WARNED = "wrong answer, and passed with a warning"
    WRONG_ANSWER_PASSED = "wrong answer, and passed"


class Trial(NamedTuple):
    family: str
    kind: str
    path: str
    result: Result
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.result}: {self.family}: {self.kind} {self.path}: {self.detail}"


class Delivery(NamedTuple):
    """What a run would publish."""

    files: Files
    directories: tuple[str, ...]
    errors: list[str]
    warnings: list[str]


def files_in(directory: Path) -> Files:
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".complete")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def mutants(family: Family) -> list[Mutant]:
    files, older = files_in(family.model()), files_in(family.older()) if family.older else {}
    usual = () if family.is_special_only else mutants_of(files, older, family.is_target)
    return [*usual, *family.special(files, older)]


def run_trials(family: Family, chosen: Iterable[Mutant]) -> list[Trial]:
    original = _load(family, files_in(family.model()))
    assert original.answer, f"{family.name} does not load before any mutation: {original.error}"
    return [Trial(family.name, m.kind, m.path, *_compare(family, m.files, original.answer)) for m in chosen]


def deliver(files: Files, settings: Settings) -> Delivery:
    plan = examine(_tree(files), settings)
    published = {plan.moves.get(path, path): files[path] for path in files if path not in plan.drops}
    errors, warnings = (
        [f.message for f in plan.layout.findings if f.severity == s] for s in ("error", "warning")
    )
    return Delivery({**published, **plan.writes}, tuple(plan.directories), errors, warnings)


def _tree(files: Files) -> Tree:
    sizes = {path: len(content) for path, content in files.items()}
    return Tree(sizes, lambda path: io.BytesIO(files[path]), name_hint="model")


def _compare(family: Family, files: Files, right_answer: str) -> tuple[Result, str]:
    settings = Settings(server=family.server, **family.settings)
    plain, ours = _load(family, files), deliver(files, settings)
    if plain.answer == right_answer and (errors := ours.errors or deliver(files, Settings()).errors):
        return Result.WRONGLY_REFUSED, errors[0]
    if ours.errors:
        return (Result.WRONG_ANSWER_STOPPED if plain.answer else Result.REFUSED), ours.errors[0]
    published = _load(family, ours.files, ours.directories)
    if plain.answer and published.answer not in (plain.answer, right_answer):
        return Result.MADE_WORSE, published.error or "another answer"
    if published.answer and (skipped := unneeded(_tree(files), settings)):
        trimmed = deliver({path: files[path] for path in files if path not in skipped}, settings)
        if trimmed.errors or _load(family, trimmed.files, trimmed.directories).answer != published.answer:
            return Result.MADE_WORSE, f"--only-needed skipped {sorted(skipped)}"
    if plain.answer == right_answer:
        return Result.KEPT, ""
    if published.answer == right_answer:
        return (Result.WRONG_ANSWER_STOPPED if plain.answer else Result.REPAIRED), ""
    if not plain.answer:
        return Result.MISSED, published.error or "it loads once arranged, with another answer"
    return (Result.WRONG_ANSWER_WARNED if ours.warnings else Result.WRONG_ANSWER_PASSED), ""


_outcomes: dict[str, Outcome] = {}


def _load(family: Family, files: Files, directories: tuple[str, ...] = ()) -> Outcome:
    hashes = {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}
    digest = hashlib.sha256(
        json.dumps([family.name, hashes, directories], sort_keys=True).encode()
    ).hexdigest()
    kept = _cache() and Path(_cache(), digest)
    if kept and kept.exists():
        return Outcome(*json.loads(kept.read_text()))
    if digest not in _outcomes:
        with tempfile.TemporaryDirectory() as scratch:
            directory = write_tree(Path(scratch, "models"), files)
            for name in directories:
                (directory / name).mkdir(parents=True, exist_ok=True)
            _outcomes[digest] = family.load(directory)
        if kept:
            kept.write_text(json.dumps(_outcomes[digest]))
    return _outcomes[digest]


@functools.cache
def _cache() -> str:
    if directory := os.environ.get("MUTATION_CACHE", ""):
        os.makedirs(directory, exist_ok=True)
    return directory


def harmful(trials: Iterable[Trial]) -> list[str]:
    return [str(trial) for trial in trials if trial.result in (Result.WRONGLY_REFUSED, Result.MADE_WORSE)]


def share_stopped(trials: Iterable[Trial]) -> float:
    """Of the mutants whose plain copy fails or answers wrongly, the share that we refuse or mend."""
    counts = Counter(trial.result for trial in trials)
    stopped = counts[Result.REFUSED] + counts[Result.REPAIRED] + counts[Result.WRONG_ANSWER_STOPPED]
    passed = counts[Result.MISSED] + counts[Result.WRONG_ANSWER_WARNED] + counts[Result.WRONG_ANSWER_PASSED]
    return stopped / max(1, stopped + passed)


def share_caught(trials: Iterable[Trial]) -> float:
    """Of the mutants whose plain copy fails to load, the share that we refuse or mend."""
    counts = Counter(trial.result for trial in trials)
    caught = counts[Result.REFUSED] + counts[Result.REPAIRED]
    return caught / max(1, caught + counts[Result.MISSED])
