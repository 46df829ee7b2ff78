"""Steps that several servers take to put a model where their loader looks."""

import re
from collections.abc import Iterable, Sequence

from initializer.core.paths import join
from initializer.layout.editor import CannotArrange, Draft
from initializer.layout.names import folder_of, is_number, listed, name_of, outermost, suffix_of
from initializer.servers import MODEL_NAME

PICK_ONE = "point the URI at one of them, or leave the others out with STORAGE_IGNORE_PATTERNS."


def only(candidates: Sequence[str], what: str) -> str | None:
    """The one candidate, or None if there is none. Raises CannotArrange if there are several."""
    if len(candidates) > 1:
        message = f"there are {len(candidates)} {what}, and the server takes one: {listed(candidates)}"
        raise CannotArrange("ambiguous", message, PICK_ONE)
    return candidates[0] if candidates else None


def lift(draft: Draft, folders: Iterable[str], what: str) -> None:
    """Bring the one folder that holds a model to the top."""
    if folder := only(outermost(filter(draft.may_move, folders)), what):
        draft.move_folder(folder, "", f"lifted out of {folder}/")


def lift_model_file(draft: Draft, *formats: str, names: Sequence[str] = ()) -> str | None:
    """Bring the model's folder to the top, and return its file. One of `names` wins over any other."""
    # A file under the server's own name is the model even if we cannot tell its format.
    paths = sorted(filter(draft.may_move, {*draft.model_files(*formats), *draft.named(*names)}))
    folders = outermost(map(folder_of, paths))
    named = [path for path in paths if name_of(path) in names and folder_of(path) in folders]
    if len(folders) == 1 and named:
        paths = [min(named, key=lambda path: names.index(name_of(path)))]
    if (path := only(paths, "model files")) is None or (not named and likelier_model(draft, path)):
        return None
    lift(draft, folders, "model folders")
    return name_of(path)


def likelier_model(draft: Draft, path: str) -> str | None:
    """A neighbour that is named as the model when this file is not, as model.skops is beside scaler.pkl."""
    if name_of(path).startswith("model."):
        return None
    neighbours = (other for other in draft.model_files() if folder_of(other) == folder_of(path))
    return next((other for other in neighbours if name_of(other).startswith("model.")), None)


def rename(draft: Draft, path: str, name: str) -> None:
    draft.move({path: join(folder_of(path), name)}, f"the server opens {name}")


def booster_name(draft: Draft, path: str) -> str:
    """The name for an XGBoost model. XGBoost parses a .json as JSON, and looks at the bytes of a .bst."""
    head = draft.head(path)
    is_json = suffix_of(path) == ".json" if head is None else re.match(rb'(?:\xef\xbb\xbf)?\s*\{\s*"', head)
    return "model.json" if is_json else "model.bst"


def model_name(draft: Draft, *guesses: str) -> str:
    """--model-name, or else the first guess that can be a name."""
    stems = (
        re.sub(r"(\.tar)?\.(zip|tar|tgz|gz|bz2|xz|zst|onnx|plan|engine|pt|mar)$", "", g) for g in guesses
    )
    usable = (stem for stem in stems if re.fullmatch(MODEL_NAME, stem) and not is_number(stem))
    return draft.settings.model_name or next(usable, "model")
