"""A model's config.json, and the code of its own that it names."""

import re
from collections.abc import Iterable
from typing import Any

from initializer.core.paths import join
from initializer.layouts.draft import Draft
from initializer.layouts.missing import report_missing
from initializer.layouts.verdict import Verdict

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+\.(\w+)[ \t]+import", re.MULTILINE)
_MOST_MODULES = 64


def open_json(draft: Draft, verdict: Verdict, path: str) -> dict[str, Any] | None:
    """Open a file of settings if it is there. None if it is not, is invalid, or cannot be read."""
    if path not in draft.files:
        return None
    verdict.opens(path, "json")
    try:
        return draft.json_object(path)
    except ValueError as error:
        verdict.error(
            "invalid-config", f"{path} is not valid: {error}", "write it with save_pretrained.", path
        )
        return None


def report_no_config(draft: Draft, verdict: Verdict, folder: str) -> None:
    if (adapter := join(folder, ADAPTER_CONFIG)) in draft.files:
        base = (open_json(draft, Verdict(), adapter) or {}).get("base_model_name_or_path")
        message = f"this is an adapter{f' for {base}' if base else ''}, and the server needs a whole model"
        fix = "serve the base model and mount this beside it as an adapter, or merge the two with PEFT."
        verdict.error("no-config", message, fix, adapter)
    else:
        near = [] if folder or "model_index.json" in draft.files else draft.named(CONFIG, "params.json")
        report_missing(draft, verdict, folder, CONFIG, near)


def check_config(
    draft: Draft, verdict: Verdict, folder: str, *, imports_model: bool
) -> dict[str, Any] | None:
    """vLLM has its own model classes, so without `imports_model` only the configuration's code is needed."""
    path = join(folder, CONFIG)
    if (config := open_json(draft, verdict, path)) is None:
        return None
    code = config.get("auto_map")
    code = code if isinstance(code, dict) else {}
    if not config.get("model_type") and "AutoConfig" not in code:
        verdict.error("invalid-config", f"{path} has no model_type", "write it with save_pretrained.", path)
    if code:
        from initializer.layouts.servers.huggingface.builtin_types import BUILTIN_TYPES

        # The server imports the class for its task alone, and we do not know the task.
        models = [target for name, target in code.items() if name.startswith("AutoModel")]
        modules = {str(target).rpartition(".")[0] for target in models}
        targets = [code.get("AutoConfig"), *(models[:1] if imports_model and len(modules) == 1 else ())]
        is_needed = str(config.get("model_type")) not in BUILTIN_TYPES
        follow_code(draft, verdict, folder, path, targets, is_needed=is_needed)
    return config


def follow_code(
    draft: Draft, verdict: Verdict, folder: str, source: str, targets: Iterable[object], *, is_needed: bool
) -> None:
    """Follow "module.Class" references, and those modules' relative imports, as trust_remote_code does.

    Without `is_needed` the library has a class of its own, and uses this code only if told to trust it.
    """
    report = verdict.error if is_needed else verdict.note
    fix = "upload the model's .py files with it, and check the allow and ignore patterns."
    # A target of the form "repository--module.Class" is fetched from the Hub.
    local = [target.rpartition(".") for target in targets if isinstance(target, str) and "--" not in target]
    pending = [(source, module, name) for module, _, name in local]
    seen: set[tuple[str, str]] = set()
    while pending and len(seen) < _MOST_MODULES:
        referrer, module, name = pending.pop(0)
        if (path := join(folder, f"{module}.py"), name) in seen:
            continue
        seen.add((path, name))
        if path not in draft.files:
            report("missing-file", f"{referrer} names {path}, which is not there", fix, referrer)
            continue
        if is_needed and draft.files[path]:
            verdict.opens(path)
        if (content := draft.config(path)) is None:
            continue
        if name.encode() not in content and b"import *" not in content:
            report("no-class", f"{path} does not define {name}, which {source} names", fix, path)
        pending += ((path, other.decode(), "") for other in _RELATIVE_IMPORT.findall(content))
