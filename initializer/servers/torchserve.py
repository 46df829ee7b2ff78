"""TorchServe as KServe starts it, with config/config.properties and model archives in model-store/."""

import json
import posixpath
import re

from initializer.core.manifest import Model
from initializer.core.paths import join
from initializer.formats.model_archive import MANIFEST, files_named_by
from initializer.formats.reading import FormatError
from initializer.layout.arrange import at_most_one, lift, model_name
from initializer.layout.editor import CannotArrange, LayoutEditor
from initializer.layout.names import directory_of, listed, name_of
from initializer.layout.report import LoadReport, report_missing
from initializer.servers.base import Server

_CONFIG = "config/config.properties"
_STORE = "model-store"
_ARCHIVE_SUFFIX = r"\.(mar|model|tar\.gz)$"
# KServe's wrapper takes ports 8080 and 8081, and reaches TorchServe inside the same container.
_PROPERTIES = """\
inference_address=http://127.0.0.1:8085
management_address=http://127.0.0.1:8085
enable_envvars_config=true
model_store=/mnt/models/model-store
model_snapshot={snapshot}
"""
_FORMATS_BY_CONTENT = ("pytorch", "torchscript", "onnx", "safetensors")


class TorchServe(Server):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        if not editor.is_directory(_STORE):
            near = [path or MANIFEST for path in _archives(editor)]
            report_missing(editor, report, "", f"{_STORE}/ with a .mar from torch-model-archiver", near)
        elif _CONFIG not in editor.files:
            fix = "upload one with a model_snapshot, or set --server torchserve to have one written."
            report.error("no-config", f"there is no {_CONFIG}", fix)
        elif (content := editor.read_config(_CONFIG)) is not None:
            report.opens(_CONFIG)
            properties = _read_properties(content)
            if "model_snapshot" in properties:
                _check_snapshot(editor, report, properties["model_snapshot"])
            else:
                _check_load_models(editor, report, properties.get("load_models", "").strip())

    def arrange(self, editor: LayoutEditor) -> None:
        if "" in _archives(editor):
            name = model_name(editor, editor.tree.name_hint)
            editor.move_directory("", f"{_STORE}/{name}", f"TorchServe reads archives from {_STORE}/")
        directories = [directory_of(path) for path in _archives(editor)]
        lift(editor, (directory_of(f) if name_of(f) == _STORE else f for f in directories), "model stores")
        at_top = [path for path in _archives(editor) if not directory_of(path)]
        files = [
            file for path in at_top for file in (editor.below(path) if editor.is_directory(path) else [path])
        ]
        editor.move({path: f"{_STORE}/{path}" for path in files}, f"TorchServe reads archives from {_STORE}/")
        if _CONFIG in editor.files:
            return
        if path := at_most_one(editor.named("config.properties"), "config.properties files"):
            editor.move({path: _CONFIG}, f"KServe starts TorchServe with {_CONFIG}")
        elif archives := [name_of(path) for path in _archives(editor) if directory_of(path) == _STORE]:
            editor.write({_CONFIG: _properties(editor, archives)}, "tells TorchServe which archives to load")


def _archives(editor: LayoutEditor) -> list[str]:
    """Return the model archives, packed or as directories. A .tar.gz counts only if there is no other."""
    manifests = [path for path in editor.named(name_of(MANIFEST)) if f"/{path}".endswith(f"/{MANIFEST}")]
    found = [path for path in editor.relevant if path.endswith(".mar")]
    found += [directory_of(directory_of(path)) for path in manifests]
    return found or sorted(path for path in editor.files if path.endswith(".tar.gz"))


def _properties(editor: LayoutEditor, archives: list[str]) -> bytes:
    """Generate a config.properties whose snapshot loads each archive."""
    # Java reads a backslash in this file as an escape, and JSON would write one for anything else.
    if odd := [name for name in archives if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII)]:
        fix = "use letters, digits, '.', '_' and '-' in an archive's name."
        raise CannotArrange("bad-model-name", f"TorchServe cannot name a model after {listed(odd)}", fix)
    workers = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 1, "maxBatchDelay": 100, "responseTimeout": 120}
    asked = editor.settings.model_name if len(archives) == 1 else None
    models = {
        asked or re.sub(_ARCHIVE_SUFFIX, "", name): {
            "1.0": {"defaultVersion": True, "marName": name, **workers}
        }
        for name in archives
    }
    snapshot = {"name": "startup.cfg", "modelCount": len(models), "models": models}
    return _PROPERTIES.format(snapshot=json.dumps(snapshot, separators=(",", ":"))).encode()


def _read_properties(content: bytes) -> dict[str, str]:
    """Parse Java's properties format, as far as TorchServe's settings use it."""
    text = re.sub(r"\\\n[ \t]*", "", re.sub(r"\r\n?", "\n", content.decode("latin-1")))
    pairs = re.findall(r"^[ \t]*+(\w++)[ \t]*+[=:]?[ \t]*+(.*)", text, re.MULTILINE)
    escapes = {"n": "\n", "t": "\t", "r": "\r"}
    return {key: re.sub(r"\\([^u])", lambda m: escapes.get(m[1], m[1]), value) for key, value in pairs}


def _check_snapshot(editor: LayoutEditor, report: LoadReport, snapshot: str) -> None:
    try:
        models = json.loads(snapshot)["models"]
        wanted = [(name, v["marName"] + "") for name, versions in models.items() for v in versions.values()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        # TorchServe's parser takes unquoted names and single quotes, but no text that stops midway.
        is_whole = "marName" in snapshot and snapshot.count("{") == snapshot.count("}")
        fix = 'write it as JSON, with a "marName" for each version of each of its "models".'
        add_finding = report.warn if is_whole else report.error
        add_finding("invalid-config", f"the model_snapshot in {_CONFIG} cannot be read", fix, _CONFIG)
        return
    for name, archive in wanted:
        _open_archive(editor, report, name, archive)


def _check_load_models(editor: LayoutEditor, report: LoadReport, setting: str) -> None:
    if not setting:
        message = f"{_CONFIG} has no model_snapshot or load_models, so TorchServe starts with no model"
        report.warn("missing-setting", message, "add a model_snapshot that names the archive.", _CONFIG)
    elif setting.lower() == "all":
        # TorchServe skips whatever does not load, so only a sole archive is sure to be needed.
        names = [name for name in editor.files_in(_STORE) if re.search(_ARCHIVE_SUFFIX, name)]
        if len(names := names + editor.directories_in(_STORE)) == 1:
            _open_archive(editor, report, re.sub(_ARCHIVE_SUFFIX, "", names[0]), names[0])
    elif setting != "standalone":
        for entry in filter(None, setting.split(",")):
            name, _, archive = entry.rpartition("=")
            _open_archive(editor, report, name or re.sub(_ARCHIVE_SUFFIX, "", archive), archive)


def _open_archive(editor: LayoutEditor, report: LoadReport, name: str, archive: str) -> None:
    # The archive may be a URL or a path in the server's own file system, which we cannot check.
    if "://" in archive or archive.startswith("/"):
        return
    path = posixpath.normpath(f"{_STORE}/{archive}")
    report.models.append(Model(name=name, path=path))
    if path in editor.files:
        report.opens(path, "torchserve")
    elif editor.is_directory(path):
        _open_unpacked(editor, report, path)
    else:
        holds = listed([*editor.files_in(_STORE), *editor.directories_in(_STORE)])
        message = f"{_CONFIG} names {archive[:200]}, and {_STORE}/ holds {holds}"
        report.error("missing-file", message, "correct marName, or upload the archive.", _CONFIG)


def _open_unpacked(editor: LayoutEditor, report: LoadReport, directory: str) -> None:
    """Check a model archive that is a directory."""
    # TorchServe steps into a directory that is alone in the archive's.
    if not editor.files_in(directory) and len(inner := editor.directories_in(directory)) == 1:
        directory = join(directory, inner[0])
    manifest = editor.read_config(path := join(directory, MANIFEST))
    if manifest is None and path in editor.files:
        return
    members = {file.removeprefix(f"{directory}/") for file in editor.below(directory)}
    try:
        names = files_named_by(manifest, {*members, *editor.directories_in(directory)})
    except FormatError as error:
        report.error(error.code, f"{directory}/ {error.detail}", error.fix, directory)
        return
    report.opens(path)
    for file in (join(directory, name) for name in names if name in members):
        if file.endswith(".py"):
            report.opens(file, "python")
        else:
            # The handler decides how weights are read, so they are validated as the format that they seem to
            # have.
            report.opens(file, *{editor.format_of(file)}.intersection(_FORMATS_BY_CONTENT))
