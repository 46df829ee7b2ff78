"""Hugging Face's text-embeddings-inference, whose images differ in the loaders that they try."""

from typing import Any

from initializer.layout.editor import LayoutEditor
from initializer.layout.report import LoadReport, check_server
from initializer.servers.base import Server
from initializer.servers.huggingface import transformers, weights
from initializer.servers.huggingface.config import CONFIG, open_json, report_no_config
from initializer.servers.huggingface.tensors import check_tensors

_TOKENIZER = "tokenizer.json"
_POOLING = "1_Pooling/config.json"
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
# In the order that each loader tries them.
_FOR_ONNX_RUNTIME = ("model.onnx", "onnx/model.onnx")
_FOR_CANDLE = (weights.SAFETENSORS, "pytorch_model.bin", weights.SAFETENSORS_INDEX)


class TextEmbeddingsInference(Server):
    """The CPU image tries ONNX Runtime and then Candle, the GPU images Candle, and Intel's transformers.

    Only what stops all three is an error.
    """

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        if CONFIG not in editor.files:
            report_no_config(editor, report, "")
            return
        config = open_json(editor, report, CONFIG)
        for name in _SETTINGS:
            open_json(editor, report, name)
        _open_tokenizer(editor, report)
        _check_pooling(editor, report, config or {})
        _open_weights(editor, report)

    def arrange(self, editor: LayoutEditor) -> None:
        weights.lift_model(editor)
        if not any(path in editor.files for path in _FOR_ONNX_RUNTIME):
            transformers.make_weights_reachable(editor)


def _open_tokenizer(editor: LayoutEditor, report: LoadReport) -> None:
    if _TOKENIZER in editor.visible_in(""):
        report.opens(_TOKENIZER, "json")
        return
    # Another mapping may bring it.
    add_finding = report.warn if editor.tree.one_of_several else report.error
    add_finding(
        "no-tokenizer",
        f"the top directory has no {_TOKENIZER}, and the server reads no other vocabulary",
        "load the tokenizer with AutoTokenizer, and call its save_pretrained on the same directory.",
    )


def _check_pooling(editor: LayoutEditor, report: LoadReport, config: dict[str, Any]) -> None:
    """Warn of an embedding model with no pooling settings. The server may have its own, in --pooling."""
    architectures = config.get("architectures")
    if _POOLING in editor.files or not architectures or "Classification" in str(architectures):
        return
    is_bert = "bert" in str(config.get("model_type")).lower()
    result = "use the first token's embedding" if is_bert else "not start"
    fix = "upload all that sentence-transformers' save method wrote, or start the server with --pooling."
    report.warn("no-pooling", f"there is no {_POOLING}, so without --pooling the server will {result}", fix)


def _open_weights(editor: LayoutEditor, report: LoadReport) -> None:
    loaders = (_load_with_transformers, _load_with_candle, _load_with_onnx_runtime)
    trials = [check_server(editor, load) for load in loaders]
    # A loader that finds none of its files says nothing of the model.
    tried = [trial for trial in trials if trial.opened] or trials[:1]
    working = [trial for trial in tried if not trial.errors]
    for trial in tried:
        if working and trial.errors:
            report.findings += trial.as_warnings()
        else:
            report.adopt(trial)
    if not any(trial.errors for trial in tried):
        weights.ignore_other_weights(editor, report, "")
    # A graph may keep its weights in files of any name beside it, so only other graphs are skipped.
    report.ignored = {path for path in report.ignored if path != "onnx" and ".onnx" not in path}
    report.ignored.update(path for path in editor.relevant if path.endswith(".onnx"))


def _load_with_transformers(editor: LayoutEditor, report: LoadReport) -> None:
    transformers.check_model(editor, report, "")
    if not any(path.endswith((".safetensors", ".bin", ".index.json")) for path in report.opened):
        report.opened.clear()


def _load_with_candle(editor: LayoutEditor, report: LoadReport) -> None:
    if path := next((path for path in _FOR_CANDLE if path in editor.files), None):
        weights.open_weights(editor, report, path)
        check_tensors(editor, report, "", open_json(editor, report, CONFIG))


def _load_with_onnx_runtime(editor: LayoutEditor, report: LoadReport) -> None:
    if path := next((path for path in _FOR_ONNX_RUNTIME if path in editor.files), None):
        report.opens(path, "onnx")
