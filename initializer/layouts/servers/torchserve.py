"""TorchServe as KServe starts it, with config/config.properties and archives in model-store/."""

import json
import re

from initializer.core.layout import Model
from initializer.layouts.arranging import lift, model_name, only
from initializer.layouts.draft import CannotArrange, Draft
from initializer.layouts.missing import report_missing
from initializer.layouts.names import folder_of, listed, name_of
from initializer.layouts.verdict import Verdict

_CONFIG = "config/config.properties"
_STORE = "model-store"
# KServe's wrapper takes ports 8080 and 8081, and reaches TorchServe inside the same container.
_PROPERTIES = """\
inference_address=http://127.0.0.1:8085
management_address=http://127.0.0.1:8085
enable_envvars_config=true
model_store=/mnt/models/model-store
model_snapshot={snapshot}
"""


def arrange(draft: Draft) -> None:
    folders = [folder_of(path) for path in _archives(draft)]
    lift(draft, (folder_of(f) if name_of(f) == _STORE else f for f in folders), "model stores")
    loose = [path for path in _archives(draft) if not folder_of(path)]
    draft.move({path: f"{_STORE}/{path}" for path in loose}, f"TorchServe reads archives from {_STORE}/")
    if _CONFIG in draft.files:
        return
    if path := only(draft.named("config.properties"), "config.properties files"):
        draft.move({path: _CONFIG}, f"KServe starts TorchServe with {_CONFIG}")
    elif archives := [name for name in draft.files_in(_STORE) if name.endswith(".mar")]:
        draft.write({_CONFIG: _properties(draft, archives)}, "tells TorchServe which archives to load")


def check(draft: Draft, verdict: Verdict) -> None:
    if not draft.is_folder(_STORE):
        report_missing(
            draft, verdict, "", f"{_STORE}/ with a .mar from torch-model-archiver", _archives(draft)
        )
    elif _CONFIG not in draft.files:
        fix = "upload one with a model_snapshot, or set --server torchserve to have one written."
        verdict.error("missing-file", f"there is no {_CONFIG}", fix)
    elif (content := draft.config(_CONFIG)) is not None:
        _check_snapshot(draft, verdict, _read_properties(content))


def _archives(draft: Draft) -> list[str]:
    return [path for path in draft.notable if path.endswith(".mar")]


def _properties(draft: Draft, archives: list[str]) -> bytes:
    if draft.settings.model_name:
        only(archives, "archives for one --model-name")
    # Java reads a backslash in this file as an escape, and JSON would write one for anything else.
    if odd := [name for name in archives if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII)]:
        fix = "use letters, digits, '.', '_' and '-' in an archive's name."
        raise CannotArrange("bad-model-name", f"TorchServe cannot name a model after {listed(odd)}", fix)
    workers = {"minWorkers": 1, "maxWorkers": 1, "batchSize": 1, "maxBatchDelay": 100, "responseTimeout": 120}
    models = {
        model_name(draft) if draft.settings.model_name else name.removesuffix(".mar"): {
            "1.0": {"defaultVersion": True, "marName": name, **workers}
        }
        for name in archives
    }
    snapshot = {"name": "startup.cfg", "modelCount": len(models), "models": models}
    return _PROPERTIES.format(snapshot=json.dumps(snapshot, separators=(",", ":"))).encode()


def _read_properties(content: bytes) -> dict[str, str]:
    text = re.sub(r"\\\r?\n[ \t]*", "", content.decode("latin-1"))
    pairs = re.findall(r"^[ \t]*(\w+)[ \t]*[=: ][ \t]*(.*?)\r?$", text, re.MULTILINE)
    escapes = {"n": "\n", "t": "\t", "r": "\r"}
    return {key: re.sub(r"\\([^u])", lambda m: escapes.get(m[1], m[1]), value) for key, value in pairs}


def _check_snapshot(draft: Draft, verdict: Verdict, properties: dict[str, str]) -> None:
    if "model_snapshot" not in properties:
        if "load_models" not in properties:
            message = f"{_CONFIG} has no model_snapshot or load_models, so TorchServe starts with no model"
            verdict.warn("missing-setting", message, "add a model_snapshot that names the archive.", _CONFIG)
        return
    try:
        models = json.loads(properties["model_snapshot"])["models"]
        wanted = [(name, v["marName"] + "") for name, versions in models.items() for v in versions.values()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        fix = 'write it as JSON, with a "marName" for each version of each of its "models".'
        verdict.error("invalid-config", f"the model_snapshot in {_CONFIG} cannot be read", fix, _CONFIG)
        return
    for name, archive in wanted:
        if "://" in archive:
            continue
        path = f"{_STORE}/{archive}"
        verdict.models.append(Model(name=name, path=path))
        if not draft.exists(path):
            message = f"{_CONFIG} names {archive}, and {_STORE}/ holds {listed(draft.files_in(_STORE))}"
            verdict.error("missing-file", message, "correct marName, or upload the archive.", _CONFIG)
        elif archive.endswith(".mar"):
            verdict.opens(path, "torchserve")
