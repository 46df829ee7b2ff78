"""Steps that several servers share."""

import re
from collections.abc import Iterable, Sequence

from initializer.core.paths import join
from initializer.layouts.draft import CannotArrange, Draft
from initializer.layouts.formats.detection import UNKNOWN, format_of, model_files
from initializer.layouts.names import folder_of, is_number, listed, name_of, outermost, place, suffix_of
from initializer.layouts.servers import MODEL_NAME
from initializer.layouts.verdict import Verdict

PICK_ONE = "point the URI at one of them, or leave the others out with STORAGE_IGNORE_PATTERNS."
_HOW_TO_SAVE = {
    "pickle": "joblib.dump",
    "xgboost": "XGBoost's save_model",
    "lightgbm": "LightGBM's save_model",
    "pytorch": "torch.save(model.state_dict(), ...)",
    "torchscript": "torch.jit.save",
    "safetensors": "save_pretrained",
    "torchserve": "torch-model-archiver",
    "onnx": "an ONNX exporter",
}


def only(candidates: Sequence[str], what: str) -> str | None:
    if len(candidates) > 1:
        message = f"there are {len(candidates)} {what}, and the server takes one: {listed(candidates)}"
        raise CannotArrange("ambiguous", message, PICK_ONE)
    return candidates[0] if candidates else None


def lift(draft: Draft, folders: Iterable[str], what: str) -> None:
    """Bring the one folder that holds a model to the top."""
    if folder := only(outermost(folders), what):
        draft.move_folder(folder, "", f"lifted out of {folder}/")


def lift_model_file(draft: Draft, *formats: str, names: Sequence[str] = ()) -> str | None:
    """Bring the model's folder to the top, and give its file. One of `names` wins over any other."""
    # A file under the server's own name is the model even if we cannot tell its format.
    paths = sorted({*model_files(draft, *formats), *draft.named(*names)})
    folders = outermost(map(folder_of, paths))
    named = [path for path in paths if name_of(path) in names and folder_of(path) in folders]
    if len(folders) == 1 and named:
        paths = [min(named, key=lambda path: names.index(name_of(path)))]
    if (path := only(paths, "model files")) is None:
        return None
    lift(draft, folders, "model folders")
    return name_of(path)


def rename(draft: Draft, path: str, name: str) -> None:
    draft.move({path: join(folder_of(path), name)}, f"the server opens {name}")


def booster_name(draft: Draft, path: str) -> str:
    """XGBoost parses a .json as JSON, and looks at the bytes of a .bst."""
    head = draft.head(path)
    is_json = suffix_of(path) == ".json" if head is None else re.match(rb'\s*\{\s*"', head)
    return "model.json" if is_json else "model.bst"


def model_name(draft: Draft, *guesses: str) -> str:
    """--model-name, or else the first guess that can be a name."""
    stems = (
        re.sub(r"(\.tar)?\.(zip|tar|tgz|gz|bz2|xz|zst|onnx|plan|engine|pt|mar)$", "", g) for g in guesses
    )
    usable = (stem for stem in stems if re.fullmatch(MODEL_NAME, stem) and not is_number(stem))
    return draft.settings.model_name or next(usable, "model")


def expect_format(draft: Draft, verdict: Verdict, path: str, *formats: str) -> None:
    if path not in draft.files or draft.head(path) is None:
        return
    actual = format_of(draft, path)
    if actual not in formats:
        state = f"is in the {actual} format" if actual != UNKNOWN else "is in no format that we know"
        verdict.error(
            "wrong-format",
            f"{path} {state if draft.files[path] else 'is empty'}, and the server reads it as {formats[0]}",
            f"save the model with {_HOW_TO_SAVE[formats[0]]}, or choose the server for its format.",
            path,
        )


def expect_file(draft: Draft, verdict: Verdict, folder: str, names: Sequence[str], format: str) -> str | None:
    """The first of `names` in `folder`, which is how most servers choose."""
    for name in names:
        if (path := join(folder, name)) in draft.files:
            expect_format(draft, verdict, path, format)
            return path
    report_missing(draft, verdict, folder, " or ".join(names), model_files(draft, format))
    return None


def report_missing(
    draft: Draft, verdict: Verdict, folder: str, wanted: str, near: Sequence[str] = ()
) -> None:
    message = f"{place(folder)} has no {wanted}"
    if near:
        arrange = "" if draft.settings.server else ", or set --server (STORAGE_SERVER) to have that done"
        verdict.error(
            "misplaced", f"{message}; found {listed(near)}", f"rename or move it{arrange}.", near[0]
        )
    else:
        there = [*draft.files_in(folder), *(f"{name}/" for name in draft.folders_in(folder))]
        fix = "point the URI at the model's own folder, and check that this is the server for its format."
        verdict.error("no-model", f"{message}; it holds {listed(there) or 'nothing'}", fix, folder or None)
