"""A diffusers pipeline, which loads one set of weights from the directory of each component."""

import re
from collections.abc import Iterator
from dataclasses import replace

from initializer.core.layout import Finding
from initializer.core.paths import join
from initializer.layout.editor import LayoutEditor
from initializer.layout.report import DAMAGE
from initializer.layout.shards import incomplete_series, is_left_behind, is_unused_index, series_of

INDEX = "model_index.json"
# A variant such as fp16 comes before "json" in an index's name, or did before "index" in older releases.
_SHARD_INDEX = re.compile(r".*\.index(?:\.\w+)?\.json")
_FORMATS = {".safetensors": ("safetensors",), ".bin": ("pytorch",)}
# Pipelines are commonly loaded with these set to None, so their weights may be left behind on purpose.
_OPTIONAL = ("safety_checker", "text_encoder_3", "image_encoder")
_MAX_COMPONENTS = 32
_MAX_FILES = 200


def check(editor: LayoutEditor, directory: str) -> list[Finding]:
    """Errors for each component that has weights and no whole set. Any variant may be the one that loads."""
    try:
        index = editor.json_object(join(directory, INDEX)) or {}
    except ValueError:
        return []
    # A checkpoint in one file, beside the components, may be all that the server opens.
    if any(not faults for faults in _faults_by_set(editor, directory)):
        return []
    components = [name for name, kind in index.items() if isinstance(kind, list) and any(kind)]
    findings: list[Finding] = []
    for name in components[:_MAX_COMPONENTS]:
        sets = list(_faults_by_set(editor, join(directory, name)))
        faults = [fault for faults in sets for fault in faults]
        if all(sets) and not (name in _OPTIONAL and all(is_left_behind(editor, fault) for fault in faults)):
            findings += (replace(fault, severity="error") for fault in faults)
    return findings


def _faults_by_set(editor: LayoutEditor, directory: str) -> Iterator[list[Finding]]:
    """The damage in each index with its shards, each series that has no index, and each whole file."""
    paths = [join(directory, name) for name in editor.files_in(directory)[:_MAX_FILES]]
    indexed: set[str] = set()
    for path in filter(_SHARD_INDEX.fullmatch, paths):
        if not is_unused_index(editor, path):
            indexed.update(editor.check(path, ("shard-index",)).opened)
            yield _damage(editor, path)
    weights = [path for path in paths if path.endswith(tuple(_FORMATS)) and path not in indexed]
    series = series_of(weights).values()
    for shards in series:
        yield [*incomplete_series(shards), *(fault for path in shards for fault in _damage(editor, path))]
    for path in sorted(set(weights).difference(*series)):
        yield _damage(editor, path)


def _damage(editor: LayoutEditor, path: str) -> list[Finding]:
    formats = _FORMATS.get(path[path.rindex(".") :], ("shard-index",))
    return [f for f in editor.check(path, formats).findings if f.severity == "error" and f.code in DAMAGE]
