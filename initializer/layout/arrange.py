"""Steps that several servers take to put a model where their loader looks."""

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from initializer.core.layout import Finding
from initializer.core.paths import join
from initializer.layout.editor import CannotArrange, LayoutEditor
from initializer.layout.names import directory_of, is_number, listed, name_of, outermost, suffix_of

# MERGED: Undoes what Windows tools do to names and to text, where there is only one way to undo it.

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


def repair_text(editor: LayoutEditor, errors: Iterable[Finding]) -> bool:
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


# A model's name becomes a directory and a part of the model's URL.
MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}"


def only(candidates: Sequence[str], what: str) -> str | None:
    """The one candidate, or None if there is none. Raises CannotArrange if there are several."""
    if len(candidates) > 1:
        message = f"there are {len(candidates)} {what}, and the server takes one: {listed(candidates)}"
        fix = "point the URI at one of them, or leave the others out with STORAGE_IGNORE_PATTERNS."
        raise CannotArrange("ambiguous", message, fix)
    return candidates[0] if candidates else None


def lift(editor: LayoutEditor, directories: Iterable[str], what: str) -> None:
    """Bring the one directory that holds a model to the top."""
    if directory := only(outermost(filter(editor.may_move, directories)), what):
        editor.move_directory(directory, "", f"lifted out of {directory}/")


def lift_model_file(editor: LayoutEditor, *formats: str, names: Sequence[str] = ()) -> str | None:
    """Bring the model's directory to the top, and return its file. One of `names` wins over any other."""
    # A file under the server's own name is the model even if we cannot tell its format.
    paths = sorted(filter(editor.may_move, {*editor.model_files(*formats), *editor.named(*names)}))
    directories = outermost(map(directory_of, paths))
    named = [path for path in paths if name_of(path) in names and directory_of(path) in directories]
    if len(directories) == 1 and named:
        paths = [min(named, key=lambda path: names.index(name_of(path)))]
    if (path := only(paths, "model files")) is None or (not named and likelier_model(editor, path)):
        return None
    lift(editor, directories, "model directories")
    return name_of(path)


def likelier_model(editor: LayoutEditor, path: str) -> str | None:
    """A neighbour that is named as the model when this file is not, as model.skops is beside scaler.pkl."""
    if name_of(path).startswith("model."):
        return None
    neighbours = (other for other in editor.model_files() if directory_of(other) == directory_of(path))
    return next((other for other in neighbours if name_of(other).startswith("model.")), None)


def rename(editor: LayoutEditor, path: str, name: str) -> None:
    editor.move({path: join(directory_of(path), name)}, f"the server opens {name}")


def loadable_name(editor: LayoutEditor, path: str, format: str, names: Sequence[str]) -> str:
    """Choose a model file's name from the `names` that a loader tries for its format."""
    if name_of(path) in names:
        return name_of(path)
    if format != "xgboost":
        return names[0]
    # XGBoost parses a .json file as JSON, and detects the format of a .bst file from its content.
    head = editor.head(path)
    is_json = suffix_of(path) == ".json" if head is None else re.match(rb'(?:\xef\xbb\xbf)?\s*\{\s*"', head)
    return "model.json" if is_json else "model.bst"


def model_name(editor: LayoutEditor, *guesses: str) -> str:
    """--model-name, or else the first guess that can be a name."""
    stems = (
        re.sub(r"(\.tar)?\.(zip|tar|tgz|gz|bz2|xz|zst|onnx|plan|engine|pt|mar)$", "", g) for g in guesses
    )
    usable = (stem for stem in stems if re.fullmatch(MODEL_NAME, stem) and not is_number(stem))
    return editor.settings.model_name or next(usable, "model")
