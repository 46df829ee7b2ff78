"""Finds the cause of a loader's errors in files that it does not open, such as pieces and misnamed files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from initializer.core.manifest import Finding
from initializer.core.paths import join
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import WEIGHT_SUFFIXES, directory_of, is_clutter, listed, name_of
from initializer.layout.report import LoadReport
from initializer.layout.weights import is_stale_index, series_of

_SPLITTABLE = "|".join(
    re.escape(suffix) for suffix in (*WEIGHT_SUFFIXES, ".tar", ".gz", ".tgz", ".zst", ".zip")
)
# What `split`, 7-Zip and people add to a file's name: .part1of3, .part-aa, -split-a, .001, .aa and aa.
_PIECE = re.compile(
    rf"(.+(?:{_SPLITTABLE}))"
    r"(?:[._-](?:part|split|chunk)[._-]?(?:\d+(?:[._-]?of[._-]?(\d{1,4}))?|[a-z]{1,2})|[._-]?(?:\d{2,3}|a[a-z]))"
)
# The piece that `split` and 7-Zip write first.
_FIRST_PIECE = re.compile(r".*(?:\D0*[01](?:[._-]?of[._-]?\d+)?|a)")
_CONFIG_NAMES = (
    "config.pbtxt",
    "config.json",
    "adapter_config.json",
    "model-settings.json",
    "MLmodel",
    "config.properties",
)
_BY_LOWER_CASE = {name.lower(): name for name in _CONFIG_NAMES}
# What editors and browsers make of a name: another letter case, a second suffix, or the number of a copy.
_NEAR_NAME = re.compile(
    r"(?i)(config|adapter_config|model[-_]settings|mlmodel)(?: ?\(\d\))?(\.\w+?)??(?:\.txt)?"
)
_ABSENT = frozenset(
    {"no-model", "no-model-file", "misplaced", "no-index", "ambiguous", "missing-shard", "missing-file"}
)
_MAX_FINDINGS = 8


def explain(editor: LayoutEditor, report: LoadReport) -> None:
    """Add the causes to a report, and correct its advice."""
    _explain_pieces(editor, report)
    _explain_near_names(editor, report)
    report.findings = [_explain_stale_index(editor, finding) for finding in report.findings]


def _explain_pieces(editor: LayoutEditor, report: LoadReport) -> None:
    """Report files that were cut into pieces. With no server named, a script may join them at the start."""
    for whole, pieces, total in islice(_cut_files(editor), _MAX_FINDINGS):
        # The first piece looks like a model that is cut short.
        errors = [
            e for e in report.errors if e.path in pieces or (editor.settings.server and e.code in _ABSENT)
        ]
        report.findings = [f for f in report.findings if f not in errors and f.path not in pieces]
        # A URI may name one piece, and another mapping or another run may bring the rest.
        is_a_part = (
            editor.tree.one_of_several or editor.is_filtered or _PIECE.fullmatch(editor.tree.name_hint)
        )
        is_the_model = errors or all(path in pieces for path in report.opened)
        if len(pieces) < total and is_the_model and not is_a_part:
            message = f"only {len(pieces)} of the {total} pieces of {whole} are there: {listed(pieces)}"
            report.error(
                "missing-shard", message, "upload the rest, or wait for the upload to end.", pieces[0]
            )
        message = f"{whole} was cut into pieces, which no server reads: {listed(pieces)}"
        fix = f"join them in order with cat, and upload the result as {name_of(whole)}."
        add_finding = report.error if errors and editor.settings.server else report.warn
        add_finding("split-file", message, fix, pieces[0])


def _cut_files(editor: LayoutEditor) -> Iterator[tuple[str, list[str], int]]:
    """Yield each file that is there only in pieces, with the pieces and the number that they state, or 0."""
    groups: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(_PIECE.fullmatch, editor.files)):
        if match[1] not in editor.files and not is_clutter(match[0]):
            groups[match[1]].append(match)
    for whole, matches in groups.items():
        pieces, total = sorted(match[0] for match in matches), int(matches[0][2] or 0)
        if total or (len(pieces) > 1 and any(map(_FIRST_PIECE.fullmatch, pieces))):
            yield whole, pieces, total


def _explain_near_names(editor: LayoutEditor, report: LoadReport) -> None:
    """Report a configuration file under a name that its server does not open."""
    found = 0
    for path in editor.files:
        match = _NEAR_NAME.fullmatch(name_of(path))
        stem = match and match[1].lower().replace("model_", "model-") + (match[2] or "").lower()
        name = _BY_LOWER_CASE.get(stem or "")
        if name and join(directory_of(path), name) not in editor.files and found < _MAX_FINDINGS:
            found += 1
            # An error about a missing file can do without advice to upload it.
            add_finding = (
                report.error if any(name in error.message for error in report.errors) else report.warn
            )
            message = f"{editor.origin(path)} is not read, because a server opens only the name {name}"
            add_finding("misnamed-file", message, f"rename it to {name}.", path)


def _explain_stale_index(editor: LayoutEditor, finding: Finding) -> Finding:
    """Correct the advice for an index that has none of its shards, and a whole set of others beside it."""
    index = finding.path or ""
    if finding.code != "missing-shard" or not is_stale_index(editor, index):
        return finding
    suffix = ".safetensors" if ".safetensors." in index else ".bin"
    names = [name for name in editor.files_in(directory_of(index)) if name.endswith(suffix)]
    whole = [shards for (_, total, _), shards in series_of(names).items() if len(shards) == total]
    if len(whole) != 1:
        return finding
    fix = (
        "if an upload is replacing those, wait for it to end. Otherwise the index is out of date: "
        "upload the one that was saved with them"
    )
    # An index can be written only for safetensors.
    fix += ", or delete it and set --server (STORAGE_SERVER)." if suffix == ".safetensors" else "."
    return replace(
        finding, message=f"{finding.message}; beside it is the whole set {listed(whole[0])}", fix=fix
    )
