"""Triton takes DEST as a repository: NAME/config.pbtxt and NAME/VERSION/FILE for each model."""

import re

from initializer.core.paths import join
from initializer.layouts.arranging import lift, model_name, only
from initializer.layouts.draft import CannotArrange, Draft
from initializer.layouts.formats import triton_config
from initializer.layouts.formats.version_policy import VersionPolicy
from initializer.layouts.names import SAVED_MODEL, TRITON_FILES, folder_of, is_number, name_of, suffix_of
from initializer.layouts.recognition import saved_model_bases, triton_models
from initializer.layouts.servers import MODEL_NAME
from initializer.layouts.servers._triton_check import check
from initializer.layouts.servers._triton_model import CONFIG, TritonModel

__all__ = ["arrange", "check", "complete", "complete_in_place"]

_FILES_BY_FORMAT = {"onnx": "model.onnx", "tensorrt": "model.plan", "torchscript": "model.pt"}
_BACKENDS_PATH = "the backend opens this path"
_NEEDS_A_REPOSITORY = "Triton needs NAME/VERSION/ around a model"


def arrange(draft: Draft) -> None:
    if not triton_models(draft):
        _name_numbered_files(draft)
    found = triton_models(draft)
    if found == [""]:
        draft.move_folder("", _name_of_sole_model(draft), "Triton needs a repository around a model")
    elif found:
        lift(draft, map(folder_of, found), "model repositories")
        _name_wrapper_as_configured(draft)
    else:
        _wrap_bare_model(draft)
    moves: dict[str, str] = {}
    for folder in draft.folders_in(""):
        moves |= _file_moves(draft, TritonModel(draft, folder))
    draft.move(moves, _BACKENDS_PATH)


def complete(draft: Draft) -> None:
    _complete(draft, invent_versions=True)


def complete_in_place(draft: Draft) -> None:
    """With no server named: keep the empty folders that ensembles need, and set a policy if asked."""
    if any(folder and not folder_of(folder) for folder in triton_models(draft)):
        _complete(draft, invent_versions=False)
    elif draft.settings.version_policy:
        raise CannotArrange(
            "no-model",
            "--version-policy is set, and the files are not a Triton repository",
            "set --server triton to have them arranged as one, or remove the option.",
        )


def _name_of_sole_model(draft: Draft) -> str:
    config, asked = TritonModel(draft, "").config, draft.settings.model_name
    if not config or not re.fullmatch(MODEL_NAME, config.name):
        return model_name(draft, draft.tree.name_hint)
    if asked and asked != config.name:
        message = f"--model-name is {asked}, and {CONFIG} names the model {config.name}"
        raise CannotArrange("name-mismatch", message, "make the two the same, or remove one.")
    return config.name


def _name_wrapper_as_configured(draft: Draft) -> None:
    """An archive's top folder is often named for the archive, not for the model in it."""
    if draft.tree.unpacked and len(folders := draft.folders_in("")) == 1:
        config = TritonModel(draft, folders[0]).config
        if config and config.name != folders[0] and re.fullmatch(MODEL_NAME, config.name):
            draft.move_folder(folders[0], config.name, f"{CONFIG} gives the model this name")


def _name_numbered_files(draft: Draft) -> None:
    """Version folders with one model file each lack only the name by which Triton knows the backend."""
    files = draft.model_files(*_FILES_BY_FORMAT)
    folders = {folder_of(path) for path in files}
    if len(folders) == len(files) and all(is_number(name_of(folder)) for folder in folders):
        draft.move({path: join(folder_of(path), _usual_name(draft, path)) for path in files}, _BACKENDS_PATH)


def _usual_name(draft: Draft, path: str) -> str:
    # A .pt that could not be read is "pytorch".
    return _FILES_BY_FORMAT.get(draft.format_of(path), "model" + suffix_of(path))


def _wrap_bare_model(draft: Draft) -> None:
    files = draft.model_files(*_FILES_BY_FORMAT) + saved_model_bases(draft)
    if (path := only(files or draft.named(*TRITON_FILES), "models")) is None:
        return
    if path not in draft.files:
        _wrap_saved_model(draft, path)
        return
    folder, file = folder_of(path), name_of(path)
    name = model_name(draft, "" if file.startswith("model.") else file, draft.tree.name_hint)
    version, usual = f"{name}/1", _usual_name(draft, path)
    # Its neighbours go with it, since a large ONNX model names its weights by relative path.
    draft.move_folder(folder, version, _NEEDS_A_REPOSITORY)
    draft.move({f"{version}/{file}": f"{version}/{usual}"}, _NEEDS_A_REPOSITORY)


def _wrap_saved_model(draft: Draft, base: str) -> None:
    name = model_name(draft, name_of(base), draft.tree.name_hint)
    if set(SAVED_MODEL).isdisjoint(draft.files_in(base)):
        versions = {join(base, folder): int(folder) for folder in draft.folders_in(base) if is_number(folder)}
    else:
        versions = {base: 1}
    moves = {
        path: f"{name}/{version}/model.savedmodel/{path.removeprefix(f'{folder}/' if folder else '')}"
        for folder, version in versions.items()
        for path in draft.below(folder)
    }
    draft.move(moves, _NEEDS_A_REPOSITORY)


def _file_moves(draft: Draft, model: TritonModel) -> dict[str, str]:
    """A model file that is alone of its kind gets its backend's name, and a version folder if it has none."""
    if not model.versions:
        # Label files stay beside config.pbtxt. Of anything else we could not say where it belongs.
        paths = [path for path in draft.below(model.folder) if not path.endswith((".txt", ".pbtxt", ".md"))]
        names = model.file_names or tuple(TRITON_FILES)
        if model.has_config and len(paths) == 1 and folder_of(paths[0]) == model.folder:
            for name in names:
                if suffix_of(name) == suffix_of(paths[0]):
                    return {paths[0]: f"{model.folder}/1/{name}"}
        return {}
    moves = {}
    for folder in filter(model.lacks_file, model.versions.values()):
        name = model.file_names[0]
        alike = [join(folder, file) for file in draft.files_in(folder) if suffix_of(file) == suffix_of(name)]
        # A lone .py may be a helper, and an OpenVINO .xml finds its weights by its own name.
        if len(alike) == 1 and re.fullmatch(r"[\w-]+\.(onnx|plan|pt|graphdef)", name):
            moves[alike[0]] = join(folder, name)
    return moves


def _complete(draft: Draft, *, invent_versions: bool) -> None:
    models = [TritonModel(draft, folder) for folder in draft.folders_in("")]
    ensembles = {model.folder: model for model in models if model.backend == "ensemble"}
    empty = {f for f in draft.declared_folders if folder_of(f) in ensembles and is_number(name_of(f))}
    if invent_versions:
        declared = set(map(folder_of, empty))
        empty |= {
            f"{name}/1" for name, model in ensembles.items() if not model.versions and name not in declared
        }
    missing = sorted(folder for folder in empty if not draft.is_folder(folder))
    draft.make_folders(missing, "an ensemble needs a version folder, even an empty one")
    if text := draft.settings.version_policy:
        policy = VersionPolicy.parse(text)
        edits = {m.config_path: _with_policy(draft, m, policy) for m in models if m.has_config or m.versions}
        draft.write({path: edit for path, edit in edits.items() if edit}, f"--version-policy is {policy}")


def _with_policy(draft: Draft, model: TritonModel, policy: VersionPolicy) -> bytes | None:
    if model.config is None:
        raise CannotArrange(
            "invalid-config",
            f"the version policy cannot be set in {model.config_path}: "
            f"{model.fault or 'it is too large, or could not be read'}",
            "correct the file, or set version_policy in it yourself.",
        )
    if model.config.policy == policy:
        return None
    return triton_config.with_policy(draft.config(model.config_path) or b"", policy)
