"""Lists the fixes in error messages that no test here follows: python -m tests.advice [PYTEST ARGUMENTS].

A fix counts as followed if one of these tests meets an error that has it. Arguments such as a file's path run
only some tests, and add to what earlier runs found.
"""

import ast
import importlib
import json
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytest

import initializer
from tests.support.command import Result
from tests.support.tools import ROOT

FOUND = ROOT / "build/advice.json"


class Site(NamedTuple):
    path: str
    lines: range
    fix: ast.expr

    @property
    def key(self) -> str:
        """The same words are one fix wherever they stand, and a variable is one fix in each file."""
        return ast.unparse(self.fix) if self.pattern else f"{ast.unparse(self.fix)} in {self.path}"

    @property
    def pattern(self) -> str:
        parts = self.fix.values if isinstance(self.fix, ast.JoinedStr) else [self.fix]
        words = [re.escape(part.value) for part in parts if isinstance(part, ast.Constant) and part.value]
        return ".*".join(words) if len("".join(words)) > 15 else ""


def error_names(kind: type = initializer.InitializerError) -> set[str]:
    return {kind.__name__}.union(*map(error_names, kind.__subclasses__()))


def sites() -> Iterator[Site]:
    for module in pkgutil.walk_packages(initializer.__path__, "initializer."):
        if module.name.endswith(("client", "tls", "fetch", "verification", "settings")):
            importlib.import_module(module.name)
    names = error_names() | {"restate"}
    for path in sorted((ROOT / "initializer").rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in names:
                for fix in [*call.args[1:2], *(one.value for one in call.keywords if one.arg == "fix")]:
                    yield Site(str(path.relative_to(ROOT)), range(call.lineno, call.end_lineno + 1), fix)


def followed(every: list[Site], arguments: list[str]) -> set[str]:
    places, outputs = set(), []
    restate, fails = initializer.InitializerError.restate, Result.fails

    def noting_place(error, cause, fix):
        places.update((Path(frame.filename), frame.lineno) for frame in traceback.extract_stack(limit=4))
        restate(error, cause, fix)

    def noting_output(result, *expected):
        outputs.append(result.output)
        return fails(result, *expected)

    initializer.InitializerError.restate, Result.fails = noting_place, noting_output
    if code := pytest.main(["-q", *(arguments or [str(Path(__file__).parent)])]):
        sys.exit(code)
    return {
        site.key
        for site in every
        if any((ROOT / site.path, line) in places for line in site.lines)
        or (site.pattern and any(re.search(site.pattern, output) for output in outputs))
    }


every = list(sites())
found = followed(every, sys.argv[1:])
if sys.argv[1:] and FOUND.exists():
    found |= set(json.loads(FOUND.read_text()))
FOUND.parent.mkdir(exist_ok=True)
FOUND.write_text(json.dumps(sorted(found)))
for site in every:
    if site.key not in found:
        print(f"{site.path}:{site.lines[0]}: {ast.unparse(site.fix)}")
keys = {site.key for site in every}
print(f"Tests follow {len(keys & found)} of {len(keys)} fixes.")
