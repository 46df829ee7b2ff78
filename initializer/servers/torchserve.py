"""TorchServe as KServe starts it, with config/config.properties and model archives in model-store/."""

import json
import posixpath
import re

from initializer.core.layout import Model
from initializer.core.paths import join
from initializer.formats.model_archive import MANIFEST, files_named_by
from initializer.formats.reading import Fault
from initializer.layout.arrange import lift, model_name, only
from initializer.layout.editor import CannotArrange, Draft
from initializer.layout.missing import report_missing
from initializer.layout.names import folder_of, listed, name_of
from initializer.layout.report import Verdict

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


def arrange(draft: Draft) -> None:
    if "" in _archives(draft):
        name = model_name(draft, draft.tree.name_hint)
        draft.move_folder("", f"{_STORE}/{name}", f"TorchServe reads archives from {_STORE}/")
    folders = [folder_of(path) for path in _archives(draft)]
    lift(draft, (folder_of(f) if name_of(f) == _STORE else f for f in folders), "model stores")
    loose = [path for path in _archives(draft) if not folder_of(path)]
    files = [file for path in loose for file in (draft.below(path) if draft.is_folder(path) else [path])]
    draft.move({path: f"{_STORE}/{path}" for path in files}, f"TorchServe reads archives from {_STORE}/")
    if _CONFIG in draft.files:
        return
    if path := only(draft.named("config.properties"), "config.properties files"):
        draft.move({path: _CONFIG}, f"KServe starts TorchServe with {_CONFIG}")
    elif archives := [name_of(path) for path in _archives(draft) if folder_of(path) == _STORE]:
        draft.write({_CONFIG: _properties(draft, archives)}, "tells TorchServe which archives to load")


def check(draft: Draft, verdict: Verdict) -> None:
    if not draft.is_folder(_STORE):
        near = [path or MANIFEST for path in _archives(draft)]
        report_missing(draft, verdict, "", f"{_STORE}/ with a .mar from torch-model-archiver", near)
    elif _CONFIG not in draft.files:
        fix = "upload one with a model_snapshot, or set --server torchserve to have one written."
        verdict.error("no-config", f"there is no {_CONFIG}", fix)
    elif (content := draft.config(_CONFIG)) is not None:
        verdict.opens(_CONFIG)
        properties = _read_properties(content)
        if "model_snapshot" in properties:
            _check_snapshot(draft, verdict, properties["model_snapshot"])
        else:
            _check_load_models(draft, verdict, properties.get("load_models", "").strip())


def _archives(draft: Draft) -> list[str]:
    """Archives, packed or as directories. A .tar.gz counts only if there is no other."""
    manifests = [path for path in draft.named(name_of(MANIFEST)) if f"/{path}".endswith(f"/{MANIFEST}")]
    found = [path for path in draft.notable if path.endswith(".mar")]
    found += [folder_of(folder_of(path)) for path in manifests]
    return found or sorted(path for path in draft.files if path.endswith(".tar.gz"))


def _properties(draft: Draft, archives: list[str]) -> bytes:
    # Java reads a backslash in this file as an escape, and JSON would write one for anything else.
    if odd := [name for name in archives if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII)]:
        fix = "use letters, digits, '.', '_' and '-' in an archive's name."
        raise CannotArrange("bad-model-name", f"TorchServe cannot name a model after {listed(odd)}", fix)
    workers = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 1, "maxBatchDelay": 100, "responseTimeout": 120}
    asked = draft.settings.model_name if len(archives) == 1 else None
    models = {
        asked or re.sub(_ARCHIVE_SUFFIX, "", name): {
            "1.0": {"defaultVersion": True, "marName": name, **workers}
        }
        for name in archives
    }
    snapshot = {"name": "startup.cfg", "modelCount": len(models), "models": models}
    return _PROPERTIES.format(snapshot=json.dumps(snapshot, separators=(",", ":"))).encode()


def _read_properties(content: bytes) -> dict[str, str]:
    """Java's properties format, as far as these settings use it."""
    text = re.sub(r"\\\r?\n[ \t]*", "", content.decode("latin-1"))
    pairs = re.findall(r"^[ \t]*+(\w++)[ \t]*+[=:]?[ \t]*+([^\r\n]*)", text, re.MULTILINE)
    escapes = {"n": "\n", "t": "\t", "r": "\r"}
    return {key: re.sub(r"\\([^u])", lambda m: escapes.get(m[1], m[1]), value) for key, value in pairs}


def _check_snapshot(draft: Draft, verdict: Verdict, snapshot: str) -> None:
    try:
        models = json.loads(snapshot)["models"]
        wanted = [(name, v["marName"] + "") for name, versions in models.items() for v in versions.values()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        # TorchServe's parser takes unquoted names and single quotes, but no text that stops midway.
        is_whole = "marName" in snapshot and snapshot.count("{") == snapshot.count("}")
        fix = 'write it as JSON, with a "marName" for each version of each of its "models".'
        report = verdict.warn if is_whole else verdict.error
        report("invalid-config", f"the model_snapshot in {_CONFIG} cannot be read", fix, _CONFIG)
        return
    for name, archive in wanted:
        _open_archive(draft, verdict, name, archive)


def _check_load_models(draft: Draft, verdict: Verdict, setting: str) -> None:
    if not setting:
        message = f"{_CONFIG} has no model_snapshot or load_models, so TorchServe starts with no model"
        verdict.warn("missing-setting", message, "add a model_snapshot that names the archive.", _CONFIG)
    elif setting.lower() == "all":
        # TorchServe skips whatever does not load, so only a sole archive is sure to be needed.
        names = [name for name in draft.files_in(_STORE) if re.search(_ARCHIVE_SUFFIX, name)]
        if len(names := names + draft.folders_in(_STORE)) == 1:
            _open_archive(draft, verdict, re.sub(_ARCHIVE_SUFFIX, "", names[0]), names[0])
    elif setting != "standalone":
        for entry in filter(None, setting.split(",")):
            name, _, archive = entry.rpartition("=")
            _open_archive(draft, verdict, name or re.sub(_ARCHIVE_SUFFIX, "", archive), archive)


def _open_archive(draft: Draft, verdict: Verdict, name: str, archive: str) -> None:
    # A URL, or a directory in the server's own file system.
    if "://" in archive or archive.startswith("/"):
        return
    path = posixpath.normpath(f"{_STORE}/{archive}")
    verdict.models.append(Model(name=name, path=path))
    if path in draft.files:
        verdict.opens(path, "torchserve")
    elif draft.is_folder(path):
        _open_unpacked(draft, verdict, path)
    else:
        holds = listed([*draft.files_in(_STORE), *draft.folders_in(_STORE)])
        message = f"{_CONFIG} names {archive[:200]}, and {_STORE}/ holds {holds}"
        verdict.error("missing-file", message, "correct marName, or upload the archive.", _CONFIG)


def _open_unpacked(draft: Draft, verdict: Verdict, folder: str) -> None:
    # TorchServe steps into a directory that is alone in the archive's.
    if not draft.files_in(folder) and len(inner := draft.folders_in(folder)) == 1:
        folder = join(folder, inner[0])
    manifest = draft.config(path := join(folder, MANIFEST))
    if manifest is None and path in draft.files:
        return
    members = {file.removeprefix(f"{folder}/") for file in draft.below(folder)}
    try:
        names = files_named_by(manifest, {*members, *draft.folders_in(folder)})
    except Fault as fault:
        verdict.error(fault.code, f"{folder}/ {fault.detail}", fault.fix, folder)
        return
    verdict.opens(path)
    for file in (join(folder, name) for name in names if name in members):
        if file.endswith(".py"):
            verdict.opens(file, "python")
        else:
            # The handler decides how weights are read, so they are held to the format that they seem to have.
            verdict.opens(file, *{draft.format_of(file)}.intersection(_FORMATS_BY_CONTENT))
