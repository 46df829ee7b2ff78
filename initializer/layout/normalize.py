"""Undoes what Windows tools do to names and to text, where there is only one way to undo it."""

import codecs
import json
from collections import defaultdict
from collections.abc import Iterable

from initializer.core.layout import Finding
from initializer.layout.editor import LayoutEditor

# A mended file is held in memory until it is written.
_MAX_MENDED = 16 * 2**20
_REASONS = {
    "line-endings": "the loader cannot read CRLF line ends",
    "byte-order-mark": "the loader reads only UTF-8 with no byte order mark",
}
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def backslash_names(editor: LayoutEditor) -> dict[str, str]:
    """The path that each name with backslashes stands for. One that would leave the tree stands for none."""
    paths = {}
    for path in editor.files:
        if "\\" in path:
            parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
            if parts and ".." not in parts:
                paths[path] = "/".join(parts)
    return paths


def split_at_backslashes(editor: LayoutEditor) -> None:
    targets = backslash_names(editor)
    markers = {path for path in targets if path.endswith("\\") and not editor.files[path]}
    editor.drop(markers, "a Windows tool's marker for a directory")
    editor.declared_directories |= {targets.pop(path) for path in markers}
    editor.move(targets, "a Windows tool wrote backslashes between its directories")


def mend_text(editor: LayoutEditor, errors: Iterable[Finding]) -> bool:
    """Rewrite the files whose byte order mark or line ends stop the loader. Returns whether any changed."""
    room, edits = _MAX_MENDED - editor.bytes_written, defaultdict[str, dict[str, bytes]](dict)
    for error in errors:
        path = error.path or ""
        if error.code not in _REASONS or not 0 < editor.files.get(path, 0) <= room:
            continue
        content = editor.read(path, 0, editor.files[path]) or b""
        mended = content.replace(b"\r\n", b"\n") if error.code == "line-endings" else _as_utf8(content)
        if mended != content:
            edits[_REASONS[error.code]][path] = mended
            room -= len(mended)
    for reason, contents in edits.items():
        editor.write(contents, reason)
    return bool(edits)


def _as_utf8(content: bytes) -> bytes:
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        return content
