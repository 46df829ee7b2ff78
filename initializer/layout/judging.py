"""Follows one server's loader over a draft, and checks each file that it opens."""

from collections.abc import Callable

from initializer.layout.editor import Draft
from initializer.layout.report import Verdict
from initializer.layout.view import CONFIG_LIMIT

# Findings that say that a file is broken, whichever server reads it.
BAD_BYTES = frozenset({"lfs-pointer", "error-page", "truncated", "too-long", "damaged"})
MISSING = frozenset({"missing-shard", "missing-file"})
DAMAGE = BAD_BYTES | MISSING
_MOST_CHECKED = 1000


def judge(draft: Draft, check: Callable[[Draft, Verdict], object]) -> Verdict:
    """What the loader that `check` describes would make of the files as they lie in the draft."""
    verdict = Verdict()
    check(draft, verdict)
    for path in sorted(draft.oversized):
        verdict.unchecked(path, f"settings are read only up to {CONFIG_LIMIT // 1024} KiB")
    draft.oversized.clear()
    # Files that were in DEST before us are listed by the server, but are not ours to read.
    opened = [
        (path, formats)
        for path, formats in verdict.opened.items()
        if formats is not None and path in draft.files
    ]
    for path, formats in opened[:_MOST_CHECKED]:
        checked = draft.check(path, formats)
        # A fault in the bytes explains whatever else the server's rules said about the same file.
        if broken := {finding.path for finding in checked.findings if finding.severity == "error"}:
            verdict.findings = [f for f in verdict.findings if f.path not in broken or f.code in MISSING]
        verdict.findings += checked.findings
        for other in checked.opened:
            verdict.opened.setdefault(other, None)
    if len(opened) > _MOST_CHECKED:
        verdict.note("partly-checked", f"{_MOST_CHECKED} of the {len(opened)} files that load were checked")
    verdict.findings = list(dict.fromkeys(verdict.findings))
    return verdict
