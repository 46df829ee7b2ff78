"""vLLM with its default load format. It chooses weights by suffix, where transformers chooses by name."""

from fnmatch import fnmatchcase

from initializer.layout.editor import LayoutEditor
from initializer.layout.names import listed, name_of
from initializer.layout.report import LoadReport
from initializer.layout.weights import is_stale_index, series_of
from initializer.servers.huggingface import transformers, weights
from initializer.servers.huggingface.config import (
    CONFIG,
    check_config,
    check_preprocessors,
    open_json,
    report_no_config,
)
from initializer.servers.huggingface.weights import SAFETENSORS_INDEX

_MISTRAL_WEIGHTS = "consolidated*.safetensors"
_MISTRAL_INDEX = "consolidated.safetensors.index.json"


def check(editor: LayoutEditor, report: LoadReport) -> None:
    names = editor.files_in("")
    is_mistral = bool(_mistral_weights(editor))
    if _check_gguf(report, names):
        return
    if is_mistral and "params.json" in names:
        config = open_json(editor, report, "params.json")
    elif CONFIG in names:
        config = check_config(editor, report, "", imports_model=False)
    else:
        report_no_config(editor, report, "")
        return
    _open_weights(editor, report, is_mistral=is_mistral)
    if config is not None:
        weights.pass_over_the_rest(editor, report, "")
    if is_mistral:
        # Older releases, such as 0.11, take no notice of Mistral's format and open the other weights.
        report.passed_over -= {*_matching(names, "*.safetensors"), SAFETENSORS_INDEX}
    if is_mistral and (
        own := [name for name in names if name == "tekken.json" or "tokenizer.model.v" in name]
    ):
        report.opens(own[0])
    else:
        text_only = bool(editor.tree.discovered and editor.tree.discovered.text_only)
        check_preprocessors(editor, report, "", config or {}, text_only=text_only)
    transformers.check_sentence_modules_leniently(editor, report, "")


def arrange(editor: LayoutEditor) -> None:
    weights.lift_model(editor)
    names = editor.files_in("")
    mistral = _mistral_weights(editor)
    if all("/" in path for path in mistral) and CONFIG in names and _matching(names, "*.safetensors"):
        editor.drop(
            filter(editor.may_move, mistral), "vLLM would look for weights of this name in the top directory"
        )
    whole = _matching(names, "*.safetensors")
    if len(whole) == 1 and not series_of(whole) and is_stale_index(editor, SAFETENSORS_INDEX):
        editor.drop([SAFETENSORS_INDEX], f"none of its shards is there, and it hides {whole[0]} from vLLM")


def _mistral_weights(editor: LayoutEditor) -> list[str]:
    """One of these at any depth makes vLLM take the directory for Mistral's format."""
    return [path for path in editor.notable if fnmatchcase(name_of(path), _MISTRAL_WEIGHTS)]


def _matching(names: list[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatchcase(name, pattern) and not name.startswith(".")]


def _open_weights(editor: LayoutEditor, report: LoadReport, *, is_mistral: bool) -> None:
    names = editor.files_in("")
    index = _MISTRAL_INDEX if is_mistral else SAFETENSORS_INDEX
    found = _matching(names, _MISTRAL_WEIGHTS if is_mistral else "*.safetensors")
    if not found and not is_mistral:
        found = _matching(names, "*.bin") or _matching(names, "*.pt")
        found = [name for name in found if not name.endswith(weights.TRAINING_STATE)]
    # It reads the index in any case, but falls back on other weights if not one safetensors file is there.
    falls_back = bool(found) and not found[0].endswith(".safetensors")
    if index in names and not (falls_back and is_stale_index(editor, index)):
        weights.open_weights(editor, report, index)
    elif not found:
        wanted = (
            f"{_MISTRAL_WEIGHTS}, which another directory has"
            if is_mistral
            else "*.safetensors, *.bin or *.pt weights"
        )
        weights.report_no_weights(editor, report, "", wanted)
    else:
        for name in found:
            weights.open_weights(editor, report, name)
        series = series_of(found)
        sets = len(series) + len(found) - sum(map(len, series.values()))
        if not weights.report_incomplete(report, found) and sets > 1:
            _check_overlap(editor, report, found, is_suspect=len(series) > 1 or "model.safetensors" in found)


def _check_overlap(editor: LayoutEditor, report: LoadReport, paths: list[str], *, is_suspect: bool) -> None:
    """Of a tensor that two files hold, vLLM keeps whichever it reads last."""
    from initializer.formats.safetensors import find_conflict

    message = f"with no index, vLLM will load all of {listed(paths)} as one model"
    fix = "remove those that are not the model's, or leave them out with STORAGE_IGNORE_PATTERNS."
    if conflict := find_conflict({path: editor.files[path] for path in paths}, editor.open):
        first, second, tensor = conflict
        report.error("mixed-weights", f"{message}, and {first} and {second} differ in {tensor[:100]}", fix)
    elif is_suspect:
        report.warn("mixed-weights", message, fix)


def _check_gguf(report: LoadReport, names: list[str]) -> bool:
    """Returns whether the only weights are GGUF, of which the server must be given one file's own path."""
    quantised = _matching(names, "*.gguf")
    if not quantised or any(name.endswith((".safetensors", ".bin", ".pt", ".index.json")) for name in names):
        return False
    # A split model is opened by its first part. Of several models, we cannot tell which is meant.
    starts = [name for name in quantised if "-00001-of-" in name or not series_of([name])] or quantised[:1]
    if len(starts) == 1:
        report.opens(starts[0], "gguf")
        report.file = starts[0]
    fix = "give vLLM the file's own path as its model, in a build that reads GGUF."
    report.warn("gguf-only", f"vLLM does not load {listed(quantised)} from the directory", fix)
    return True
