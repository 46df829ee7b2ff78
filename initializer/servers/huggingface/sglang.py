"""SGLang with its default load format. Its loader is a fork of vLLM's that prefers Hugging Face's format."""

from fnmatch import filter as matching

from initializer.layout.editor import LayoutEditor
from initializer.layout.report import LoadReport, check_server
from initializer.servers.base import Server
from initializer.servers.huggingface import vllm, weights
from initializer.servers.huggingface.config import CONFIG, check_config, check_preprocessors, report_no_config
from initializer.servers.huggingface.tensors import check_tensors

_PIPELINES = ("model_index.json", "modular_model_index.json")


class SGLang(Server):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        names = editor.files_in("")
        if pipeline := next((name for name in _PIPELINES if name in names), None):
            report.unchecked(pipeline, "SGLang's diffusion pipelines choose their own files")
        elif matching(names, vllm.MISTRAL_WEIGHTS) and not matching(names, "model*.safetensors"):
            vllm.open_weights_by_suffix(editor, report, names, is_mistral=True)
        elif CONFIG not in names:
            report_no_config(editor, report, "")
        else:
            config = check_config(editor, report, "", imports_model=False)
            _open_weights(editor, report)
            check_tensors(editor, report, "", config)
            if config is not None and any(name.endswith((".safetensors", ".bin", ".pt")) for name in names):
                weights.ignore_other_weights(editor, report, "")
            # Whether it loads a processor depends on the architecture and on several flags.
            check_preprocessors(editor, report, "", config or {}, text_only=True)

    def arrange(self, editor: LayoutEditor) -> None:
        weights.lift_model(editor)


def _open_weights(editor: LayoutEditor, report: LoadReport) -> None:
    names = editor.files_in("")
    if matching(names, "*.safetensors") == ["consolidated.safetensors", "model.safetensors"]:
        names.remove("consolidated.safetensors")
    trial = check_server(editor, lambda _, trial: vllm.open_weights_by_suffix(editor, trial, names))
    # SGLang starts with files that overlap, and some architectures have it look in directories.
    is_elsewhere = not trial.opened and any(path.endswith(".safetensors") for path in editor.relevant)
    if is_elsewhere or [error.code for error in trial.errors] == ["mixed-weights"]:
        trial.findings = trial.as_warnings()
    report.adopt(trial)
