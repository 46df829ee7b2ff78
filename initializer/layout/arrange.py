"""Steps that servers share for arranging a model: lifting, renaming, and undoing what Windows tools do."""

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from initializer.core.manifest import Finding
from initializer.core.paths import join
from initializer.layout.editor import CannotArrange, LayoutEditor
from initializer.layout.names import directory_of, is_number, listed, name_of, outermost, suffix_of

# A repaired file is held in memory until it is written.
_MAX_REPAIRED_BYTES = 16 * 2**20
_REPAIR_REASONS = {
    "line-endings": "the loader cannot read CRLF line ends",
    "byte-order-mark": "the loader reads only UTF-8 with no byte order mark",
}
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# A model's name becomes a directory and a part of the model's URL.
MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}"


def at_most_one(candidates: Sequence[str], what: str) -> str | None:
    """Return the only candidate, or None if there is none. Raise CannotArrange if there are several."""
    if len(candidates) > 1:
        message = f"there are {len(candidates)} {what}, and the server takes one: {listed(candidates)}"
        fix = "point the URI at one of them, or leave the others out with STORAGE_IGNORE_PATTERNS."
        raise CannotArrange("ambiguous", message, fix)
    return candidates[0] if candidates else None


def lift(editor: LayoutEditor, directories: Iterable[str], what: str) -> None:
    """Move the contents of the one outermost of `directories` to the top. `what` names them in an error."""
    if directory := at_most_one(outermost(filter(editor.may_move, directories)), what):
        editor.move_directory(directory, "", f"lifted out of {directory}/")


def lift_model_file(editor: LayoutEditor, *formats: str, names: Sequence[str] = ()) -> str | None:
    """Lift the directory of the one model file in these formats, and return the file's new path.

    A file with one of the server's own `names` wins over the others. Returns None if no file is the model.
    """
    # A file under the server's own name is the model even if we cannot tell its format.
    paths = sorted(filter(editor.may_move, {*editor.model_files(*formats), *editor.named(*names)}))
    directories = outermost(map(directory_of, paths))
    named = [path for path in paths if name_of(path) in names and directory_of(path) in directories]
    if len(directories) == 1 and named:
        paths = [min(named, key=lambda path: names.index(name_of(path)))]
    if (path := at_most_one(paths, "model files")) is None or (not named and likelier_model(editor, path)):
        return None
    lift(editor, directories, "model directories")
    return name_of(path)


def likelier_model(editor: LayoutEditor, path: str) -> str | None:
    """Return a neighbour whose name makes it the likelier model, as model.skops is beside scaler.pkl."""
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
    """Return --model-name, or else the first guess that is a valid name once its suffix is removed."""
    stems = (
        re.sub(r"(\.tar)?\.(zip|tar|tgz|gz|bz2|xz|zst|onnx|plan|engine|pt|mar)$", "", g) for g in guesses
    )
    usable = (stem for stem in stems if re.fullmatch(MODEL_NAME, stem) and not is_number(stem))
    return editor.settings.model_name or next(usable, "model")


def backslash_names(editor: LayoutEditor) -> dict[str, str]:
    """Map each path with backslashes to the path that it stands for, unless that would leave the tree."""
    paths = {}
    for path in editor.files:
        if "\\" in path:
            parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
            if parts and ".." not in parts:
                paths[path] = "/".join(parts)
    return paths


def split_at_backslashes(editor: LayoutEditor) -> None:
    """Turn the backslashes that a Windows tool wrote in file names into directories."""
    moves = backslash_names(editor)
    markers = {path for path in moves if path.endswith("\\") and not editor.files[path]}
    editor.drop(markers, "a Windows tool's marker for a directory")
    editor.declared_directories |= {moves.pop(path) for path in markers}
    editor.move(moves, "a Windows tool wrote backslashes between its directories")


def repair_text(editor: LayoutEditor, errors: Iterable[Finding]) -> bool:
    """Rewrite the files whose byte order mark or line ends stop the loader. Return whether any changed."""
    bytes_left, edits = _MAX_REPAIRED_BYTES - editor.bytes_written, defaultdict[str, dict[str, bytes]](dict)
    for error in errors:
        path = error.path or ""
        if error.code not in _REPAIR_REASONS or not 0 < editor.files.get(path, 0) <= bytes_left:
            continue
        content = editor.read(path, 0, editor.files[path]) or b""
        repaired = content.replace(b"\r\n", b"\n") if error.code == "line-endings" else _as_utf8(content)
        if repaired != content:
            edits[_REPAIR_REASONS[error.code]][path] = repaired
            bytes_left -= len(repaired)
    for reason, contents in edits.items():
        editor.write(contents, reason)
    return bool(edits)


def _as_utf8(content: bytes) -> bytes:
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        return content
