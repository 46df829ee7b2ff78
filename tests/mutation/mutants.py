"""The ways in which a model's files are damaged or misplaced."""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

Files = Mapping[str, bytes]

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 90868376\n"
_TEXT = (".json", ".txt", ".yaml", ".py", ".pbtxt", ".properties", ".lgb", "MLmodel")


class Mutant(NamedTuple):
    # What was done, such as "cut".
    kind: str
    # The file that it was done to, or "" for the whole tree.
    path: str
    files: Files


def mutants_of(files: Files, older: Files, is_target: Callable[[str], bool]) -> Iterator[Mutant]:
    """`older` is the same model with other weights, from which stale siblings are taken."""
    for path in filter(is_target, sorted(files)):
        for kind, changes in _changes_to(path, files[path], older.get(path)):
            changed = {name: content for name, content in {**files, **changes}.items() if content is not None}
            if changed and changed != files:
                yield Mutant(kind, path, changed)
    yield Mutant("wrap", "", {f"export/{path}": content for path, content in files.items()})
    yield Mutant("backslashes", "", {f"export/{path}".replace("/", "\\"): c for path, c in files.items()})
    yield Mutant("stray", "metrics.json", {**files, "metrics.json": b'{"accuracy": 0.9}\n'})
    yield Mutant("stray", "original/", {**files, "original/consolidated.00.pth": POINTER})
    largest = max(files, key=lambda path: len(files[path]))
    yield Mutant(
        "stray", "._*", {**files, _renamed(largest, "._{}"): b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X"}
    )


def _changes_to(
    path: str, content: bytes, older: bytes | None
) -> Iterator[tuple[str, dict[str, bytes | None]]]:
    yield "delete", {path: None}
    yield "empty", {path: b""}
    yield "cut", {path: content[: len(content) // 2]}
    yield "cut-end", {path: content[:-9]}
    yield "extend", {path: content + b"\x07 and some more bytes"}
    yield "pointer", {path: POINTER}
    yield "rename", {path: None, _renamed(path, "my_{}"): content}
    yield "nest", {path: None, _renamed(path, "inner/{}"): content}
    if older and older != content:
        yield "stale", {_renamed(path, "old_{}"): older}
    if path.endswith(_TEXT) or content.startswith(b"tree\n"):
        yield "bom", {path: b"\xef\xbb\xbf" + content}
        yield "crlf", {path: content.replace(b"\n", b"\r\n")}


def _renamed(path: str, form: str) -> str:
    directory, name = posixpath.split(path)
    return posixpath.join(directory, form.format(name))
