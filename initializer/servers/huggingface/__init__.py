"""KServe's Hugging Face server, and the loaders that it chooses between: transformers and vLLM."""

from dataclasses import replace

from initializer.layout.editor import LayoutEditor
from initializer.layout.report import LoadReport, check_server
from initializer.servers.base import Server
from initializer.servers.huggingface import transformers, vllm
from initializer.servers.huggingface.config import CONFIG

_BACKENDS = {"transformers": transformers.check_with_preprocessors, "vLLM": vllm.Vllm().check}


class HuggingFaceServer(Server):
    """Runs vLLM if its image has it and vLLM knows the architecture, and otherwise transformers.

    The files do not show which it will choose, so only what stops both is an error.
    """

    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        reports = {name: check_server(editor, check) for name, check in _BACKENDS.items()}
        working = [backend for backend in reports.values() if not backend.errors]
        for backend in working or [reports["transformers"]]:
            report.adopt(backend)
        for name, backend in reports.items():
            report.ignored = {path for path in report.ignored if path in backend.ignored}
            report.ignored -= backend.opened.keys()
            if working and editor.settings.server:
                for error in backend.errors:
                    message = f"if the server chooses {name}, it will fail: {error.message}"
                    report.findings.append(replace(error, severity="warning", message=message))

    def arrange(self, editor: LayoutEditor) -> None:
        vllm.Vllm().arrange(editor)
        transformers.Transformers().arrange(editor)

    def apply_options(self, editor: LayoutEditor) -> None:
        """Write an index for weights that only vLLM would find. It serves both loaders, and moves nothing."""
        if CONFIG in editor.files:
            transformers.make_weights_reachable(editor, may_rename=False)
