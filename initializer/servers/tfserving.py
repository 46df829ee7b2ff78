"""TensorFlow Serving with --model_base_path: numbered directories, of which it serves the highest."""

from initializer.core.layout import Model
from initializer.core.paths import join
from initializer.layout.arrange import lift, model_name
from initializer.layout.editor import Draft
from initializer.layout.missing import report_missing
from initializer.layout.names import SAVED_MODEL, folder_of, is_number, listed, name_of
from initializer.layout.recognition import saved_model_bases
from initializer.layout.report import Verdict

# What a version may hold, in the order that the server prefers, and each file's format.
_GRAPHS = {"saved_model.pb": ("savedmodel",), "saved_model.pbtxt": (), "model.tflite": ("tflite",)}
_SERVER_CONFIGS = (".config", ".conf", ".cfg", ".pbtxt", ".txt")


def arrange(draft: Draft) -> None:
    lite = [folder_of(path) for path in draft.named("model.tflite")]
    bases = saved_model_bases(draft) or [folder_of(f) if is_number(name_of(f)) else f for f in lite]
    lift(draft, bases, "SavedModels")
    if _graph(draft, "") and not any(_graph(draft, name) for name in _versions(draft)):
        draft.move_folder("", "1", "TensorFlow Serving needs a numbered version folder")


def check(draft: Draft, verdict: Verdict) -> None:
    if path := _server_config(draft):
        verdict.unchecked(path, "it chooses the models and their versions by the server's own paths")
        return
    if not (versions := _versions(draft)):
        wanted = "numbered version folder, such as 1/, around the SavedModel"
        report_missing(draft, verdict, "", wanted, draft.named(*_GRAPHS))
        return
    *older, latest = versions
    numbers = tuple(sorted({int(name) for name in versions}))
    verdict.models.append(
        Model(
            name=model_name(draft, draft.tree.name_hint),
            path=".",
            versions_present=numbers,
            versions_served=numbers[-1:],
            version_policy="latest:1",
        )
    )
    _open_version(draft, verdict, latest)
    for name in older:
        verdict.passes_over(name)
    if len(numbers) > 1:
        verdict.warn(
            "unserved-versions",
            f"TensorFlow Serving will serve version {numbers[-1]} and not {listed(numbers[:-1])}",
            "to serve them all, give the server a --model_config_file with a model_version_policy.",
        )


def _open_version(draft: Draft, verdict: Verdict, folder: str) -> None:
    if not (name := _graph(draft, folder)):
        near = [path for path in draft.named(*SAVED_MODEL) if path.startswith(f"{folder}/")]
        report_missing(draft, verdict, folder, " or ".join(SAVED_MODEL), near)
        return
    path = join(folder, name)
    verdict.opens(path, *_GRAPHS[name])
    if name == "model.tflite":
        fix = "start the server with --prefer_tflite_model."
        verdict.note(
            "needs-server-option", f"{path} is a TFLite model, with no SavedModel beside it", fix, path
        )


def _server_config(draft: Draft) -> str | None:
    """A file for --model_config_file, which replaces the rule of one model and its highest version."""
    names = [name for name in draft.files_in("") if name.endswith(_SERVER_CONFIGS)]
    return next((name for name in names[:16] if b"model_config_list" in (draft.head(name) or b"")), None)


def _versions(draft: Draft) -> list[str]:
    return sorted(filter(is_number, draft.folders_in("")), key=int)


def _graph(draft: Draft, folder: str) -> str | None:
    return next((name for name in _GRAPHS if join(folder, name) in draft.files), None)
