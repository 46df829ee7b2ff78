"""Rules for weight files that belong together: series of shards, their indexes, and older forms of them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import filterfalse, islice
from typing import BinaryIO, NamedTuple

from initializer import formats
from initializer.core.manifest import Finding
from initializer.formats.reading import MissingFiles
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, listed, name_of
from initializer.layout.report import LoadReport

_WEIGHTS_NAME = re.compile(
    r"(?P<stem>model|pytorch_model|adapter_model|diffusion_pytorch_model)"
    r"(?:-\d{5,6}-of-(?P<shards>\d{5,6}))?(?P<suffix>\.[a-z]+)(?P<index>\.index\.json)?"
)
# Each row has the names that one loader tries, in its order.
_SEARCH_ORDERS = (
    ("model.safetensors", "pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
    ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    ("model.joblib", "model.pickle", "model.pkl"),
    ("model.bst", "model.json", "model.ubj"),
)
# These files say which file to open, so the loader does not search their directory.
_DESCRIPTORS = ("MLmodel", "model-settings.json")
_SHARD = re.compile(r"(.*)-(\d{5,6})-of-(\d{5,6})((?:\.\w+){0,2})")
_MAX_NAMED_SHARDS = 100
KEEP_WEIGHTS_FIX = "correct the allow and ignore patterns. To fetch only a tokenizer, name no server."


class _WeightsFile(NamedTuple):
    path: str
    # The name without its shard numbers, as in _SEARCH_ORDERS.
    name: str
    # 0 for a whole file, and None for an index.
    shards: int | None


def series_of(paths: Iterable[str]) -> dict[tuple[str, int, str], list[str]]:
    """Group names such as model-00001-of-00003.safetensors by their stem, stated count and suffix."""
    series = defaultdict(list)
    for path in paths:
        if match := _SHARD.fullmatch(path):
            series[match[1], int(match[3]), match[4]].append(path)
    return series


def incomplete_series(paths: Iterable[str]) -> Iterator[MissingFiles]:
    """Yield an error for each series that lacks a shard. Names decide, as an index is often uploaded last."""
    for (stem, total, suffix), present in series_of(paths).items():
        if len(present) < total:
            names = [name_of(path) for path in present]
            message = f"only {len(present)} of {total} shards {stem}-*{suffix} are there: {listed(names)}"
            start, count = f"{name_of(stem)}-", names[0].rpartition("-of-")[2]
            expected = (f"{start}{number:05}-of-{count}" for number in range(1, total + 1))
            yield MissingFiles(
                severity="error",
                code="missing-shard",
                message=message,
                fix="upload the rest, or wait for the upload to end.",
                path=present[0],
                names=tuple(islice(filterfalse(set(names).__contains__, expected), _MAX_NAMED_SHARDS)),
            )


def is_left_out(editor: LayoutEditor, finding: Finding) -> bool:
    """Whether the user's patterns explain every file that a finding reports as missing."""
    if not isinstance(finding, MissingFiles):
        return editor.is_filtered and finding.code == "missing-file"
    return all(editor.leaves_out(name, finding.path or "") for name in finding.names)


def is_stale_index(editor: LayoutEditor, path: str) -> bool:
    """Whether this is a shard index, and none of its shards exists."""
    is_index = path in editor.files and path.endswith(".json") and ".index." in path
    shards = editor.references(path, "shard-index") if is_index else ()
    return bool(shards) and not any(shard in editor.files for shard in shards)


def is_wholly_absent(editor: LayoutEditor, error: Finding) -> bool:
    """Whether an error's weights are absent as a whole, which may be intended. A partial set never is."""
    return error.code == "lfs-pointer" or is_stale_index(editor, error.path or "")


def is_unused_index(editor: LayoutEditor, path: str) -> bool:
    """Whether this is a shard index, and the user's patterns leave out all of its shards."""
    if not (editor.is_filtered and is_stale_index(editor, path)):
        return False
    names = (shard.removeprefix(f"{directory_of(path)}/") for shard in editor.references(path, "shard-index"))
    return all(editor.leaves_out(name, path) for name in names)


def report_unused_index(
    editor: LayoutEditor, report: LoadReport, path: str, *, is_opened: bool = False
) -> bool:
    """Report this file if it is an unused index, and return whether it is.

    That is an error if the named server opens it, and otherwise a warning.
    """
    if unused := is_unused_index(editor, path):
        message = f"the patterns leave out every shard that {path} names"
        if is_opened and needs_weights(editor):
            report.error("unused-index", message, KEEP_WEIGHTS_FIX, path)
        else:
            report.warn(
                "unused-index", message, "leave the index out too, with STORAGE_IGNORE_PATTERNS.", path
            )
    return unused


def needs_weights(editor: LayoutEditor) -> bool:
    """Whether a server is named, and DEST holds no weights from elsewhere that it could load."""
    foreign = (name.endswith((".safetensors", ".bin")) for name in editor.tree.foreign)
    return bool(editor.settings.server) and not any(foreign)


def companions(name: str, open: Callable[[str], BinaryIO]) -> Collection[str]:
    """Return the files that a lone file refers to, such as an ONNX graph's external data.

    The paths are relative to the file's directory.
    """
    kind = "openvino" if name.endswith(".xml") else formats.kind_by_name(name)
    if kind not in ("onnx", "gguf", "openvino"):
        return ()
    with open(name) as file:
        size = file.seek(0, os.SEEK_END)
    return [path for path in formats.references(name, size, open, kind) if path != name]


def superseded(old: Iterable[str], new: Iterable[str]) -> set[str]:
    """Return the `old` paths that are another form of the weights in `new`, and that a loader may prefer.

    Names decide. An older format that loaders try only later is not returned: it hides nothing, and some
    other program may read it.
    """
    old, new = list(old), list(new)
    described = {directory_of(path) for path in (*old, *new) if path.endswith(_DESCRIPTORS)}
    newer, found = _by_directory(new), set[str]()
    for directory, older in _by_directory(old).items():
        complete = _complete_forms(newer.get(directory, []))
        for weights in older:
            is_searched = directory not in described or weights.name.endswith((".safetensors", ".bin"))
            if is_searched and _hides(weights, complete):
                found.add(weights.path)
    return found


def _by_directory(paths: Iterable[str]) -> dict[str, list[_WeightsFile]]:
    found = defaultdict(list)
    for path in paths:
        if "model" in path and (match := _WEIGHTS_NAME.fullmatch(name_of(path))):
            shards = None if match["index"] else int(match["shards"] or 0)
            found[directory_of(path)].append(_WeightsFile(path, match["stem"] + match["suffix"], shards))
    return found


def _complete_forms(files: list[_WeightsFile]) -> dict[str, set[int]]:
    """Return, for each name, the shard counts whose series is complete. Half a series replaces nothing."""
    counts: dict[tuple[str, int], int] = defaultdict(int)
    for _, name, shards in files:
        if shards is not None:
            counts[name, shards] += 1
    complete = defaultdict(set)
    for (name, shards), count in counts.items():
        if count >= shards:
            complete[name].add(shards)
    return complete


def _hides(old: _WeightsFile, new: dict[str, set[int]]) -> bool:
    if forms := new.get(old.name):
        # An index that did not change is not uploaded again, so it stays while there are shards.
        return forms == {0} if old.shards is None else old.shards not in forms
    order = next((names for names in _SEARCH_ORDERS if old.name in names), (old.name,))
    return any(name in new for name in order[order.index(old.name) + 1 :])
