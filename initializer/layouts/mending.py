"""Undoes what Windows tools do to names and to text, where there is only one way to undo it."""

import codecs
import json
from collections.abc import Iterable

from initializer.core.layout import Finding
from initializer.layouts.draft import Draft

# A mended file is held in memory until it is written.
_MOST_MENDED = 16 * 2**20
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def backslash_names(draft: Draft) -> dict[str, str]:
    """The path that each name with backslashes stands for. One that would leave the tree stands for none."""
    paths = {}
    for path in draft.files:
        if "\\" in path:
            parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
            if parts and ".." not in parts:
                paths[path] = "/".join(parts)
    return paths


def split_at_backslashes(draft: Draft) -> None:
    targets = backslash_names(draft)
    markers = {path for path in targets if path.endswith("\\") and not draft.files[path]}
    draft.drop(markers, "a Windows tool's marker for a folder")
    draft.declared_folders |= {targets.pop(path) for path in markers}
    draft.move(targets, "a Windows tool wrote backslashes between its folders")


def mend_text(draft: Draft, errors: Iterable[Finding]) -> bool:
    """Rewrite the files whose byte order mark or line ends stop the loader. Returns whether any changed."""
    changed = False
    for error in errors:
        path = error.path
        if error.code not in ("byte-order-mark", "line-endings") or path is None:
            continue
        size = draft.files.get(path, 0)
        if size + draft.bytes_written > _MOST_MENDED or not (content := draft.read(path, 0, size)):
            continue
        if error.code == "line-endings":
            mended, reason = content.replace(b"\r\n", b"\n"), "the loader cannot read CRLF line ends"
        else:
            mended, reason = _as_utf8(content), "the loader reads only UTF-8 with no byte order mark"
        if mended != content:
            draft.write({path: mended}, reason)
            changed = True
    return changed


def _as_utf8(content: bytes) -> bytes:
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        return content
