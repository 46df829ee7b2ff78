"""Triton, which takes DEST as a repository with NAME/config.pbtxt and NAME/VERSION/FILE for each model.

This module arranges a repository, and repository.py checks one.
"""

import re

from initializer.core.errors import BadConfig
from initializer.core.paths import join
from initializer.core.settings import Settings
from initializer.layout.arrange import MODEL_NAME, at_most_one, lift, model_name
from initializer.layout.editor import CannotArrange, LayoutEditor
from initializer.layout.names import SAVED_MODEL, TRITON_FILES, directory_of, is_number, name_of, suffix_of
from initializer.layout.recognition import saved_model_bases, triton_models
from initializer.layout.report import LoadReport
from initializer.servers import registry
from initializer.servers.base import ReloadRequests, Server
from initializer.servers.triton.config import VersionPolicy, with_policy
from initializer.servers.triton.model import (
    CONFIG,
    TritonModel,
    is_mount_in_repository,
    is_mounted_model,
    models_of,
)
from initializer.servers.triton.repository import check_repository, is_repository

_FILES_BY_FORMAT = {"onnx": "model.onnx", "tensorrt": "model.plan", "torchscript": "model.pt"}
# A lone .py may be a helper, and an OpenVINO .xml finds its weights by its own name.
_RENAMEABLE = r"[\w-]+\.(onnx|plan|pt|graphdef)"
_BACKEND_REASON = "the backend opens this path"
_REPOSITORY_REASON = "Triton needs NAME/VERSION/ around a model"


class Triton(Server):
    reload_requests = ReloadRequests()
    # Each target may be a repository of its own, or one model inside the repository.
    target_format = "triton"

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        check_repository(editor, report)

    def arrange(self, editor: LayoutEditor) -> None:
        """Make a repository of a bare model, of one model's directory, or of a repository in a wrapper."""
        if not triton_models(editor):
            _name_numbered_files(editor)
        if not (found := triton_models(editor)):
            _wrap_bare_model(editor)
        elif found != [""]:
            if not is_repository(editor):
                lift(editor, map(directory_of, found), "model repositories")
            _name_wrapper_as_configured(editor)
        elif not is_mounted_model(editor):
            editor.move_directory("", _name_of_sole_model(editor), "Triton needs a repository around a model")
        moves: dict[str, str] = {}
        for model in models_of(editor):
            moves |= _name_model_files(editor, model) if model.versions else _move_into_version(editor, model)
        editor.move(moves, _BACKEND_REASON)

    def check_options(self, settings: Settings) -> None:
        VersionPolicy.parse(settings.version_policy or "")
        if settings.server and not isinstance(registry.load(settings.server), Triton):
            raise BadConfig(
                f"--version-policy (STORAGE_VERSION_POLICY) is for Triton, not for {settings.server}",
                "remove one of the two.",
            )

    def apply_options(self, editor: LayoutEditor) -> None:
        """Add the empty version directories that an object store cannot hold, and set --version-policy."""
        if is_repository(editor):
            _make_version_directories(editor, for_every_ensemble=True)
            _set_policy(editor)

    def apply_options_in_place(self, editor: LayoutEditor) -> None:
        """Keep the source's empty version directories, and set --version-policy."""
        if not (editor.declared_directories or editor.settings.version_policy):
            return
        if is_repository(editor):
            _make_version_directories(editor, for_every_ensemble=False)
            _set_policy(editor)
        elif editor.settings.version_policy:
            raise CannotArrange(
                "no-model",
                "--version-policy is set, and the files are not a Triton repository",
                "set --server triton to have them arranged as one, or remove the option.",
            )


def _configured_name(editor: LayoutEditor, directory: str) -> str | None:
    config = TritonModel(editor, directory).config
    return config.name if config and re.fullmatch(MODEL_NAME, config.name) else None


def _name_of_sole_model(editor: LayoutEditor) -> str:
    """Choose the model's name. The config's wins over --model-name, since Triton refuses any other."""
    return _configured_name(editor, "") or model_name(editor, editor.tree.name_hint)


def _name_wrapper_as_configured(editor: LayoutEditor) -> None:
    """Rename an archive's top directory to the name in its config. It is often named for the archive."""
    directories = editor.directories_in("")
    if editor.tree.unpacked and len(directories) == 1 and (name := _configured_name(editor, directories[0])):
        editor.move_directory(directories[0], name, f"{CONFIG} gives the model this name")


def _name_numbered_files(editor: LayoutEditor) -> None:
    """Rename the one model file in each version directory, so that Triton can tell its backend."""
    files = editor.model_files(*_FILES_BY_FORMAT)
    directories = {directory_of(path) for path in files}
    if len(directories) == len(files) and all(is_number(name_of(directory)) for directory in directories):
        editor.move(
            {path: join(directory_of(path), _usual_name(editor, path)) for path in files}, _BACKEND_REASON
        )


def _usual_name(editor: LayoutEditor, path: str) -> str:
    # A .pt that could not be read is "pytorch".
    return _FILES_BY_FORMAT.get(editor.format_of(path), "model" + suffix_of(path))


def _model_directory(editor: LayoutEditor, guess: str) -> str:
    """Return the directory for a bare model. A mount inside the repository is that directory already."""
    return "" if is_mount_in_repository(editor) else model_name(editor, guess, editor.tree.name_hint)


def _wrap_bare_model(editor: LayoutEditor) -> None:
    files = editor.model_files(*_FILES_BY_FORMAT) + saved_model_bases(editor)
    if (path := at_most_one(files or editor.named(*TRITON_FILES), "models")) is None:
        return
    if path not in editor.files:
        _wrap_saved_model(editor, path)
        return
    directory, file = directory_of(path), name_of(path)
    version = join(_model_directory(editor, "" if file.startswith("model.") else file), "1")
    usual = _usual_name(editor, path)
    # Its neighbours go with it, since a large ONNX model names its weights by relative path.
    editor.move_directory(directory, version, _REPOSITORY_REASON)
    editor.move({f"{version}/{file}": f"{version}/{usual}"}, _REPOSITORY_REASON)


def _wrap_saved_model(editor: LayoutEditor, base: str) -> None:
    model = _model_directory(editor, name_of(base))
    if set(SAVED_MODEL).isdisjoint(editor.files_in(base)):
        versions = {
            join(base, directory): int(directory)
            for directory in editor.directories_in(base)
            if is_number(directory)
        }
    else:
        versions = {base: 1}
    moves = {
        path: join(
            model, f"{version}/model.savedmodel/{path.removeprefix(f'{directory}/' if directory else '')}"
        )
        for directory, version in versions.items()
        for path in editor.below(directory)
    }
    editor.move(moves, _REPOSITORY_REASON)


def _could_be(editor: LayoutEditor, model: TritonModel, path: str, name: str) -> bool:
    """Whether the file at `path` could be the one that the backend opens as `name`."""
    if model.backend == "fil":
        return editor.format_of(path) == ("lightgbm" if name == "model.txt" else "xgboost")
    return suffix_of(path) == suffix_of(name)


def _move_into_version(editor: LayoutEditor, model: TritonModel) -> dict[str, str]:
    """Return the moves that take a model file beside config.pbtxt, and those that it names, to 1/."""
    beside = (
        [join(model.directory, name) for name in editor.files_in(model.directory)] if model.has_config else []
    )
    names = model.file_names or tuple(TRITON_FILES)
    found = [(path, name) for path in beside for name in names if _could_be(editor, model, path, name)]
    if len(found) != 1:
        return {}
    ((path, name),) = found
    companions = editor.validate(path, ("onnx",)).opened[1:] if name.endswith(".onnx") else ()
    # Label files stay beside config.pbtxt. Of anything else we could not say where it belongs.
    others = set(editor.below(model.directory)) - {path, *companions}
    if not all(other.endswith((".txt", ".pbtxt", ".md")) for other in others):
        return {}
    moves = {
        other: join(model.directory, "1/" + other.removeprefix(f"{model.directory}/")) for other in companions
    }
    return moves | {path: join(model.directory, f"1/{name}")}


def _name_model_files(editor: LayoutEditor, model: TritonModel) -> dict[str, str]:
    """Return the moves that give each version's only candidate file the name that its backend opens."""
    moves = {}
    for directory in filter(model.lacks_file, model.versions.values()):
        name = model.file_names[0]
        paths = (join(directory, file) for file in editor.files_in(directory))
        alike = [path for path in paths if _could_be(editor, model, path, name)]
        if len(alike) == 1 and re.fullmatch(r"[\w.-]*\w" if model.backend == "fil" else _RENAMEABLE, name):
            moves[alike[0]] = join(directory, name)
    return moves


def _make_version_directories(editor: LayoutEditor, *, for_every_ensemble: bool) -> None:
    """Create the empty version directories of models whose backend opens no file, such as ensembles."""
    models = {
        model.directory: model for model in models_of(editor) if model.has_config and not model.file_names
    }
    wanted = {f for f in editor.declared_directories if directory_of(f) in models and is_number(name_of(f))}
    if for_every_ensemble:
        declared = set(map(directory_of, wanted))
        lacking = (f for f, model in models.items() if model.backend == "ensemble" and not model.versions)
        wanted |= {join(directory, "1") for directory in lacking if directory not in declared}
    if missing := sorted(directory for directory in wanted if not editor.is_directory(directory)):
        editor.make_directories(missing, "Triton needs a version directory, even an empty one")


def _set_policy(editor: LayoutEditor) -> None:
    if not editor.settings.version_policy:
        return
    policy, edits = VersionPolicy.parse(editor.settings.version_policy), {}
    for model in models_of(editor):
        if model.config is None:
            reason = model.parse_error or "it is too large, or could not be read"
            message = f"the version policy cannot be set in {model.config_path}: {reason}"
            raise CannotArrange(
                "invalid-config", message, "correct the file, or set version_policy in it yourself."
            )
        if model.config.policy != policy and (model.has_config or model.versions):
            edits[model.config_path] = with_policy(model.config_content() or b"", policy)
    editor.write(edits, f"--version-policy is {policy}")
