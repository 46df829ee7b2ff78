"""Whatever calls from_pretrained on DEST: KServe's Hugging Face server, vLLM, transformers itself."""

from initializer.layouts.broken import incomplete_series, shards_of
from initializer.layouts.draft import Draft
from initializer.layouts.names import folder_of, listed
from initializer.layouts.recognition import TRANSFORMERS_WEIGHTS
from initializer.layouts.servers._steps import expect_format, lift, rename, report_missing
from initializer.layouts.verdict import Verdict

# The last two are Mistral's own format, which vLLM reads, and a PEFT adapter.
_CONFIGS = ("config.json", "params.json", "adapter_config.json")
# In the order that transformers tries them.
_WEIGHTS = (
    *(
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
    *("consolidated.safetensors", "adapter_model.safetensors", "adapter_model.bin"),
)
_PREPROCESSORS = ("tokenizer.json", "tekken.json", "vocab.txt", "vocab.json", ".model", ".tiktoken", ".spm")


def arrange(draft: Draft) -> None:
    if "model_index.json" in draft.files:
        return
    configured = set(map(folder_of, draft.named(*_CONFIGS)))
    weighted = {folder_of(path) for path in draft.notable if path.endswith(TRANSFORMERS_WEIGHTS)}
    lift(draft, configured & weighted or configured, "models")
    names = draft.files_in("")
    weights = [name for name in names if name.endswith(".safetensors")]
    is_whole = len(weights) == 1 and "-of-" not in weights[0]
    if is_whole and "config.json" in names and set(_WEIGHTS).isdisjoint(names):
        rename(draft, weights[0], "model.safetensors")


def check(draft: Draft, verdict: Verdict) -> None:
    names = draft.files_in("")
    if set(_CONFIGS).isdisjoint(names):
        if len(quantised := [name for name in names if name.endswith(".gguf")]) == 1:
            verdict.file = quantised[0]
            fix = "give vLLM the file's own path as its model."
            verdict.warn("gguf-only", f"{quantised[0]} does not load from its folder", fix, quantised[0])
        else:
            near = [] if "model_index.json" in names else draft.named(*_CONFIGS)
            report_missing(draft, verdict, "", "config.json", near)
        return
    if "config.json" in names:
        _check_config(draft, verdict)
    _check_weights(draft, verdict, names)
    if not any(name.endswith((*_PREPROCESSORS, "processor_config.json")) for name in names):
        fix = "call the tokenizer's save_pretrained on the same folder, unless the server gets one elsewhere."
        verdict.warn("no-tokenizer", "there is no tokenizer or preprocessor beside the weights", fix)


def _check_config(draft: Draft, verdict: Verdict) -> None:
    path, fix = "config.json", "write it with the model's save_pretrained."
    try:
        config = draft.json_object(path)
    except ValueError as error:
        verdict.error("invalid-config", f"{path} is not valid: {error}", fix, path)
        return
    if config is not None and not {"model_type", "auto_map", "architectures"} & config.keys():
        verdict.error("invalid-config", f"{path} has no model_type", fix, path)


def _check_weights(draft: Draft, verdict: Verdict, names: list[str]) -> None:
    chosen = next((name for name in _WEIGHTS if name in names), None)
    upload = "upload the rest, or wait for the upload to end."
    if chosen is None:
        loose = [name for name in names if name.endswith((".safetensors", ".bin", ".pt"))]
        for message in incomplete_series(loose):
            verdict.error("missing-shard", message, upload)
        if loose:
            message = f"vLLM may load {listed(loose)}, but transformers needs {_WEIGHTS[0]} or an index"
            verdict.warn("no-index", message, "upload all that save_pretrained wrote.")
        else:
            report_missing(draft, verdict, "", "model.safetensors, pytorch_model.bin or index of shards")
        return
    paths = sorted(shards_of(draft, chosen)) if chosen.endswith(".json") else [chosen]
    if missing := [path for path in paths if path not in draft.files]:
        verdict.error(
            "missing-shard", f"the server reads {chosen}, which needs {listed(missing)}", upload, chosen
        )
    for path in paths:
        expect_format(draft, verdict, path, "safetensors" if path.endswith(".safetensors") else "pytorch")
