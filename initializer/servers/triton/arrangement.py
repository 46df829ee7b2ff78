"""Makes a Triton repository of a bare model, of one model's directory, or of a repository in a wrapper."""

import re

from initializer.core.paths import join
from initializer.layout.arrange import lift, model_name, only
from initializer.layout.editor import CannotArrange, Draft
from initializer.layout.names import SAVED_MODEL, TRITON_FILES, folder_of, is_number, name_of, suffix_of
from initializer.layout.recognition import saved_model_bases, triton_models
from initializer.servers import MODEL_NAME
from initializer.servers.triton.config import with_policy
from initializer.servers.triton.model import (
    CONFIG,
    TritonModel,
    is_mount_in_repository,
    is_mounted_model,
    models_of,
)
from initializer.servers.triton.repository import is_repository
from initializer.servers.triton.version_policy import VersionPolicy

_FILES_BY_FORMAT = {"onnx": "model.onnx", "tensorrt": "model.plan", "torchscript": "model.pt"}
# A lone .py may be a helper, and an OpenVINO .xml finds its weights by its own name.
_MAY_BE_RENAMED = r"[\w-]+\.(onnx|plan|pt|graphdef)"
_BACKENDS_PATH = "the backend opens this path"
_NEEDS_A_REPOSITORY = "Triton needs NAME/VERSION/ around a model"


def arrange(draft: Draft) -> None:
    if not triton_models(draft):
        _name_numbered_files(draft)
    if not (found := triton_models(draft)):
        _wrap_bare_model(draft)
    elif found != [""]:
        if not is_repository(draft):
            lift(draft, map(folder_of, found), "model repositories")
        _name_wrapper_as_configured(draft)
    elif not is_mounted_model(draft):
        draft.move_folder("", _name_of_sole_model(draft), "Triton needs a repository around a model")
    moves: dict[str, str] = {}
    for model in models_of(draft):
        moves |= _name_model_files(draft, model) if model.versions else _give_a_version(draft, model)
    draft.move(moves, _BACKENDS_PATH)


def complete(draft: Draft) -> None:
    """Add the empty version directories that an object store cannot hold, and set --version-policy."""
    if is_repository(draft):
        _make_version_folders(draft, for_every_ensemble=True)
        _set_policy(draft)


def complete_in_place(draft: Draft) -> None:
    """With no server named: keep the source's empty version directories, and set a policy if asked."""
    if is_repository(draft):
        _make_version_folders(draft, for_every_ensemble=False)
        _set_policy(draft)
    elif draft.settings.version_policy:
        raise CannotArrange(
            "no-model",
            "--version-policy is set, and the files are not a Triton repository",
            "set --server triton to have them arranged as one, or remove the option.",
        )


def _configured_name(draft: Draft, folder: str) -> str | None:
    config = TritonModel(draft, folder).config
    return config.name if config and re.fullmatch(MODEL_NAME, config.name) else None


def _name_of_sole_model(draft: Draft) -> str:
    """Triton refuses a directory that is not named as its config says, so that name beats --model-name."""
    return _configured_name(draft, "") or model_name(draft, draft.tree.name_hint)


def _name_wrapper_as_configured(draft: Draft) -> None:
    """An archive's top directory is often named for the archive, not for the model in it."""
    folders = draft.folders_in("")
    if draft.tree.unpacked and len(folders) == 1 and (name := _configured_name(draft, folders[0])):
        draft.move_folder(folders[0], name, f"{CONFIG} gives the model this name")


def _name_numbered_files(draft: Draft) -> None:
    """Version directories with one model file each lack only the name by which Triton knows the backend."""
    files = draft.model_files(*_FILES_BY_FORMAT)
    folders = {folder_of(path) for path in files}
    if len(folders) == len(files) and all(is_number(name_of(folder)) for folder in folders):
        draft.move({path: join(folder_of(path), _usual_name(draft, path)) for path in files}, _BACKENDS_PATH)


def _usual_name(draft: Draft, path: str) -> str:
    # A .pt that could not be read is "pytorch".
    return _FILES_BY_FORMAT.get(draft.format_of(path), "model" + suffix_of(path))


def _model_folder(draft: Draft, guess: str) -> str:
    """Where a bare model goes. A mount inside the repository is the model's directory already."""
    return "" if is_mount_in_repository(draft) else model_name(draft, guess, draft.tree.name_hint)


def _wrap_bare_model(draft: Draft) -> None:
    files = draft.model_files(*_FILES_BY_FORMAT) + saved_model_bases(draft)
    if (path := only(files or draft.named(*TRITON_FILES), "models")) is None:
        return
    if path not in draft.files:
        _wrap_saved_model(draft, path)
        return
    folder, file = folder_of(path), name_of(path)
    version = join(_model_folder(draft, "" if file.startswith("model.") else file), "1")
    usual = _usual_name(draft, path)
    # Its neighbours go with it, since a large ONNX model names its weights by relative path.
    draft.move_folder(folder, version, _NEEDS_A_REPOSITORY)
    draft.move({f"{version}/{file}": f"{version}/{usual}"}, _NEEDS_A_REPOSITORY)


def _wrap_saved_model(draft: Draft, base: str) -> None:
    model = _model_folder(draft, name_of(base))
    if set(SAVED_MODEL).isdisjoint(draft.files_in(base)):
        versions = {join(base, folder): int(folder) for folder in draft.folders_in(base) if is_number(folder)}
    else:
        versions = {base: 1}
    moves = {
        path: join(model, f"{version}/model.savedmodel/{path.removeprefix(f'{folder}/' if folder else '')}")
        for folder, version in versions.items()
        for path in draft.below(folder)
    }
    draft.move(moves, _NEEDS_A_REPOSITORY)


def _fits(draft: Draft, model: TritonModel, path: str, name: str) -> bool:
    """Whether the file at `path` could be the one that the backend opens as `name`."""
    if model.backend == "fil":
        return draft.format_of(path) == ("lightgbm" if name == "model.txt" else "xgboost")
    return suffix_of(path) == suffix_of(name)


def _give_a_version(draft: Draft, model: TritonModel) -> dict[str, str]:
    """A model file that lies beside config.pbtxt moves to version 1, with the files that it names."""
    beside = [join(model.folder, name) for name in draft.files_in(model.folder)] if model.has_config else []
    names = model.file_names or tuple(TRITON_FILES)
    found = [(path, name) for path in beside for name in names if _fits(draft, model, path, name)]
    if len(found) != 1:
        return {}
    ((path, name),) = found
    companions = draft.check(path, ("onnx",)).opened[1:] if name.endswith(".onnx") else ()
    # Label files stay beside config.pbtxt. Of anything else we could not say where it belongs.
    others = set(draft.below(model.folder)) - {path, *companions}
    if not all(other.endswith((".txt", ".pbtxt", ".md")) for other in others):
        return {}
    moves = {other: join(model.folder, "1/" + other.removeprefix(f"{model.folder}/")) for other in companions}
    return moves | {path: join(model.folder, f"1/{name}")}


def _name_model_files(draft: Draft, model: TritonModel) -> dict[str, str]:
    """A model file that is alone of its kind in a version gets its backend's name."""
    moves = {}
    for folder in filter(model.lacks_file, model.versions.values()):
        name = model.file_names[0]
        paths = (join(folder, file) for file in draft.files_in(folder))
        alike = [path for path in paths if _fits(draft, model, path, name)]
        if len(alike) == 1 and re.fullmatch(
            r"[\w.-]*\w" if model.backend == "fil" else _MAY_BE_RENAMED, name
        ):
            moves[alike[0]] = join(folder, name)
    return moves


def _make_version_folders(draft: Draft, *, for_every_ensemble: bool) -> None:
    """For the models whose backend opens no file there, such as ensembles."""
    models = {model.folder: model for model in models_of(draft) if model.has_config and not model.file_names}
    wanted = {f for f in draft.declared_folders if folder_of(f) in models and is_number(name_of(f))}
    if for_every_ensemble:
        declared = set(map(folder_of, wanted))
        lacking = (f for f, model in models.items() if model.backend == "ensemble" and not model.versions)
        wanted |= {join(folder, "1") for folder in lacking if folder not in declared}
    if missing := sorted(folder for folder in wanted if not draft.is_folder(folder)):
        draft.make_folders(missing, "Triton needs a version folder, even an empty one")


def _set_policy(draft: Draft) -> None:
    if not draft.settings.version_policy:
        return
    policy, edits = VersionPolicy.parse(draft.settings.version_policy), {}
    for model in models_of(draft):
        if model.config is None:
            reason = model.fault or "it is too large, or could not be read"
            message = f"the version policy cannot be set in {model.config_path}: {reason}"
            raise CannotArrange(
                "invalid-config", message, "correct the file, or set version_policy in it yourself."
            )
        if model.config.policy != policy and (model.has_config or model.versions):
            edits[model.config_path] = with_policy(model.config_content() or b"", policy)
    draft.write(edits, f"--version-policy is {policy}")
