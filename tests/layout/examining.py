"""Examines a tree in memory, which is quick enough for long tables of cases."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from initializer.core.manifest import Layout
from initializer.core.settings import Settings
from initializer.layout.view import Tree
from initializer.servers.check import examine


def in_memory(files: Mapping[str, bytes], opened: list[str] | None = None, **fields: Any) -> Tree:
    """Each path that is opened is added to `opened`."""

    def open_file(path: str) -> io.BytesIO:
        if opened is not None:
            opened.append(path)
        return io.BytesIO(files[path])

    return Tree({path: len(content) for path, content in files.items()}, open_file, **fields)


@dataclass(frozen=True)
class Examined:
    layout: Layout
    # What would be published.
    files: dict[str, bytes]

    def codes(self, severity: str) -> list[str]:
        return [finding.code for finding in self.layout.findings if finding.severity == severity]

    @property
    def problems(self) -> list[str]:
        """The codes of the errors, then those of the warnings with a question mark."""
        return self.codes("error") + [f"{code}?" for code in self.codes("warning")]

    @property
    def text(self) -> str:
        return "\n".join(f"{finding.message} {finding.fix}" for finding in self.layout.findings)


def examined(
    files: Mapping[str, bytes],
    server: str | None = None,
    tree: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Examined:
    """`tree` holds further fields of Tree."""
    plan = examine(in_memory(files, **(tree or {})), Settings(server=server, **settings))
    kept = {plan.moves.get(path, path): files[path] for path in files if path not in plan.drops}
    return Examined(plan.layout, kept | dict(plan.writes))


def without(files: Mapping[str, bytes], *paths: str) -> dict[str, bytes]:
    return {path: content for path, content in files.items() if path not in paths}
