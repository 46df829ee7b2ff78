"""Runs a table of mistakes: each fails with some advice, and succeeds once that is followed.

    row(Exit.UNSAFE_CONTENT, "raise STORAGE_MAX_FILES", {"STORAGE_MAX_FILES": 1}, {"STORAGE_MAX_FILES": 2})

A scene is a download that works. A change maps a variable to its value, and None unsets it. The key SRC or
DEST replaces that argument, and WORDS the whole command line. FILES replaces the stored model, a key such as
"$tmp/name" writes that file, and DO is called with the scene. Text may hold the scene's `$names`. With no
second change, the advice is to put right what the first one broke, so the scene runs as it began.
"""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import pytest

from initializer import InitializerError
from initializer.cli import arguments, dispatch
from initializer.core.environment import Environment
from tests.support.command import Exit, Result, clean_environment, published, write_tree
from tests.support.proxy import ALWAYS, Fault, FaultProxy, Rule
from tests.support.quick import quick

MODEL = {"notes.txt": b"text", "sub/weights.bin": b"weights"}
Files = Mapping[str, bytes]
Change = Mapping[str, Any]


class Row(NamedTuple):
    code: Exit
    advice: str
    broken: Change
    followed: Change | None
    gives: Files | None


def row(code: Exit, advice: str, broken: Change, followed: Change | None = None, gives: Files | None = None):
    """`gives` is what DEST must hold in the end, if that is not the scene's model."""
    return pytest.param(Row(code, advice, broken, followed, gives), id=advice[:50])


@dataclass
class Scene:
    tmp: Path
    src: str
    env: dict[str, Any]
    # Replaces the stored model.
    put: Callable[[Any], object]
    names: dict[str, object] = field(default_factory=dict)
    # The proxy before the store, and the store itself.
    front: FaultProxy | None = None
    store: Any = None
    model: Files = field(default_factory=lambda: MODEL)
    dest: str = "$tmp/dest"
    words: str | None = None
    rules: list[Rule] = field(default_factory=list)

    def filled(self, text: object) -> str:
        names = {"tmp": self.tmp, "url": self.front and self.front.url, **self.names}
        return Template(str(text)).safe_substitute(names)

    def apply(self, change: Change) -> None:
        for key, value in change.items():
            if key in ("SRC", "DEST", "WORDS"):
                setattr(self, key.lower(), value)
            elif key == "FILES":
                self.put(value)
            elif key == "DO":
                value(self)
            elif key.startswith("$tmp/"):
                content = value if isinstance(value, bytes) else self.filled(value).encode()
                write_tree(self.tmp, {key.removeprefix("$tmp/"): content})
            else:
                self.env[key] = value

    def run(self, words: str | None = None) -> Result:
        env = {name: None if value is None else self.filled(value) for name, value in self.env.items()}
        usual = {"STORAGE_RETRY_SECONDS": 0, "STORAGE_SETTLE": 0}
        if not (words := words or self.words):
            return quick(self.filled(self.src), Path(self.filled(self.dest)), usual | env)
        variables = Environment(clean_environment(usual | env))
        try:
            dispatch.run(arguments.parse(list(map(self.filled, words.split())), variables), variables)
        except InitializerError as error:
            return Result(error.exit_code, "", str(error))
        return Result(0, "", "")

    def follow(self, case: Row) -> None:
        self.put(self.model)
        start = dict.fromkeys(key for key in case.broken if not key.startswith("$"))
        start |= {"SRC": self.src, "DEST": self.dest, "DO": no_faults, "FILES": self.model} | self.env
        self.apply(case.broken)

        failed = self.run().fails(case.code)

        assert self.filled(case.advice) in failed.output.rpartition(" Fix: ")[2], failed.output
        self.apply(start if case.followed is None else case.followed)
        self.run().ok()
        assert published(Path(self.filled(self.dest))) == (case.gives or self.model)


def fault(what: Fault, when: Callable = lambda _: True) -> Change:
    """The change that makes the scene's proxy misbehave."""
    return {"DO": lambda scene: scene.rules.append(scene.front.add(what, when, times=ALWAYS))}


def no_faults(scene: Scene) -> None:
    while scene.rules:
        scene.front.remove(scene.rules.pop())


def local_scene(tmp: Path) -> Scene:
    def put(files: Files) -> None:
        shutil.rmtree(tmp / "model", ignore_errors=True)
        write_tree(tmp / "model", files)

    return Scene(tmp, "$tmp/model", {}, put)
