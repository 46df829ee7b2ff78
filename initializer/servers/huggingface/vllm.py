"""vLLM with its default load format. It chooses weights by suffix, where transformers chooses by name."""

import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from initializer.core.manifest import Layout, Manifest
from initializer.layout.editor import LayoutEditor
from initializer.layout.names import directory_of, listed, name_of
from initializer.layout.report import LoadReport
from initializer.layout.weights import is_stale_index, series_of
from initializer.servers.base import GetJson, ReloadRequest, ReloadRequests, Server
from initializer.servers.huggingface import transformers, weights
from initializer.servers.huggingface.config import (
    ADAPTER_CONFIG,
    CONFIG,
    check_config,
    check_preprocessors,
    open_json,
    report_no_config,
)
from initializer.servers.huggingface.tensors import check_tensors
from initializer.servers.huggingface.weights import SAFETENSORS_INDEX

_RANDOM_PATH_BITS = 32
# The first releases that are known to have load_inplace, and to forget it once the adapter has loaded.
_HAS_IN_PLACE = (0, 16)
_FORGETS_IN_PLACE = (0, 35)
MISTRAL_WEIGHTS = "consolidated*.safetensors"
_MISTRAL_INDEX = "consolidated.safetensors.index.json"


class _AdapterRequests(ReloadRequests):
    """vLLM's API for LoRA adapters, which are all that it can reload."""

    unchanged_warning = "no adapter has changed, and vLLM reloads nothing else without a restart"

    def model_directories(self, manifest: Manifest, default_name: str) -> dict[str, str]:
        configs = (file.path for file in manifest.files if name_of(file.path) == ADAPTER_CONFIG)
        return {name_of(directory) or default_name: directory for directory in map(directory_of, configs)}

    def load(self, name: str, directory: str) -> ReloadRequest:
        """Send a new spelling of the directory's path each time, with a random run of `/.` and `//` appended.

        vLLM keys its prefix cache by an adapter's name and the text of its path, so a reload from the same
        text would reuse blocks that the old weights computed. The run is not derived from the weights:
        requests that span a reload fill the old key with the new weights' blocks, for a rollback to find.
        """
        path = directory + "".join(secrets.choice(("/.", "//")) for _ in range(_RANDOM_PATH_BITS))
        return ReloadRequest("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})

    def load_steps(self, name: str, directory: str, get_json: GetJson) -> Sequence[ReloadRequest]:
        """Replace an adapter in place, which keeps the old one if the new one cannot be loaded.

        Older releases remember load_inplace. They then read the adapter from disk for every token, and die
        if it is damaged or gone. So there it is unloaded afterwards, and loaded again without the flag.
        """
        load, loaded = self.load(name, directory), self.loaded_models(get_json)
        if loaded is not None and name not in loaded:
            return [load]
        in_place = load._replace(body=load.body | {"load_inplace": True})
        release = _release(get_json("/version"))
        if release and release >= _FORGETS_IN_PLACE:
            return [in_place]
        afresh = [self.unload(name), self.load(name, directory)]
        return afresh if release and release < _HAS_IN_PLACE and loaded else [in_place, *afresh]

    def unload(self, name: str) -> ReloadRequest:
        return ReloadRequest("/v1/unload_lora_adapter", {"lora_name": name})

    def loaded_models(self, get_json: GetJson) -> Collection[object] | None:
        match get_json("/v1/models"):
            case {"data": list(cards)}:
                return [card.get("id") for card in cards if isinstance(card, dict)]
        return None


def _release(response: object) -> tuple[int, int] | None:
    """Parse vLLM's version. A build from source with no tags calls itself 0.1.devN, which says nothing."""
    version = response.get("version") if isinstance(response, dict) else None
    match = re.match(r"(\d{1,4})\.(\d{1,4})\.\d", str(version))
    return (int(match[1]), int(match[2])) if match else None


class Vllm(Server):
    reload_requests = _AdapterRequests()

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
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
        open_weights_by_suffix(editor, report, names, is_mistral=is_mistral)
        check_tensors(editor, report, "", None if is_mistral else config)
        if config is not None:
            weights.ignore_other_weights(editor, report, "")
        if is_mistral:
            # Older releases, such as 0.11, take no notice of Mistral's format and open the other weights.
            report.ignored -= {*_matching(names, "*.safetensors"), SAFETENSORS_INDEX}
        if is_mistral and (
            own := [name for name in names if name == "tekken.json" or "tokenizer.model.v" in name]
        ):
            report.opens(own[0])
        else:
            text_only = bool(editor.tree.discovered and editor.tree.discovered.text_only)
            check_preprocessors(editor, report, "", config or {}, text_only=text_only)
        transformers.check_sentence_modules_leniently(editor, report, "")

    def arrange(self, editor: LayoutEditor) -> None:
        weights.lift_model(editor)
        names = editor.files_in("")
        mistral = _mistral_weights(editor)
        if all("/" in path for path in mistral) and CONFIG in names and _matching(names, "*.safetensors"):
            editor.drop(
                filter(editor.may_move, mistral),
                "vLLM would look for weights of this name in the top directory",
            )
        whole = _matching(names, "*.safetensors")
        if len(whole) == 1 and not series_of(whole) and is_stale_index(editor, SAFETENSORS_INDEX):
            editor.drop(
                [SAFETENSORS_INDEX], f"none of its shards is there, and it hides {whole[0]} from vLLM"
            )

    def takes_as_adapters(self, files: Collection[str]) -> bool:
        return CONFIG not in files and any(name_of(path) == ADAPTER_CONFIG for path in files)

    def competing_files(self, others: Iterable[str], ours: Collection[str], layout: Layout) -> Iterable[str]:
        if not any(path.startswith(("model", "pytorch_model")) for path in ours):
            return ()
        # vLLM prefers Mistral's format. Otherwise it loads every safetensors file, unless it has an index.
        pattern = MISTRAL_WEIGHTS if SAFETENSORS_INDEX in ours else "*.safetensors"
        return _matching([path for path in others if "/" not in path], pattern)


def _mistral_weights(editor: LayoutEditor) -> list[str]:
    """Return the files in Mistral's format. One at any depth makes vLLM choose that format."""
    return [path for path in editor.relevant if fnmatchcase(name_of(path), MISTRAL_WEIGHTS)]


def _matching(names: list[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatchcase(name, pattern) and not name.startswith(".")]


def open_weights_by_suffix(
    editor: LayoutEditor, report: LoadReport, names: list[str], *, is_mistral: bool = False
) -> None:
    """Open the weights that the loader chooses from these files in the top directory."""
    index = _MISTRAL_INDEX if is_mistral else SAFETENSORS_INDEX
    found = _matching(names, MISTRAL_WEIGHTS if is_mistral else "*.safetensors")
    if not found and not is_mistral:
        found = _matching(names, "*.bin") or _matching(names, "*.pt")
        found = [name for name in found if not name.endswith(weights.TRAINING_STATE)]
    # vLLM reads the index in any case, but falls back on other weights if there is no safetensors file.
    falls_back = bool(found) and not found[0].endswith(".safetensors")
    if index in names and not (falls_back and is_stale_index(editor, index)):
        weights.open_weights(editor, report, index)
    elif not found:
        wanted = (
            f"{MISTRAL_WEIGHTS}, which another directory has"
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
    """Check files that vLLM loads as one model. If two hold a tensor, it keeps the one read last."""
    from initializer.formats.safetensors import find_conflict

    message = f"with no index, the server will load all of {listed(paths)} as one model"
    fix = "remove those that are not the model's, or leave them out with STORAGE_IGNORE_PATTERNS."
    if conflict := find_conflict({path: editor.files[path] for path in paths}, editor.open):
        first, second, tensor = conflict
        report.error("mixed-weights", f"{message}, and {first} and {second} differ in {tensor[:100]}", fix)
    elif is_suspect:
        report.warn("mixed-weights", message, fix)


def _check_gguf(report: LoadReport, names: list[str]) -> bool:
    """Warn if the only weights are GGUF, for which vLLM needs a file's path. Return whether they are."""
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
