"""KServe's Hugging Face server. It runs vLLM if its image has it and vLLM knows the architecture.

Which of the two loaders it will use cannot be told from the files, so only what stops both is an error.
"""

from dataclasses import replace

from initializer.layout.editor import LayoutEditor
from initializer.layout.report import LoadReport, check_server
from initializer.servers.base import Server
from initializer.servers.huggingface import transformers, vllm
from initializer.servers.huggingface.config import CONFIG

_BACKENDS = {"transformers": transformers.check_with_preprocessors, "vLLM": vllm.Vllm().check}


class HuggingFaceServer(Server):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        answers = {name: check_server(editor, check) for name, check in _BACKENDS.items()}
        working = [answer for answer in answers.values() if not answer.errors]
        for answer in working or [answers["transformers"]]:
            report.adopt(answer)
        for name, answer in answers.items():
            report.ignored = {path for path in report.ignored if path in answer.ignored}
            report.ignored -= answer.opened.keys()
            if working and editor.settings.server:
                for error in answer.errors:
                    message = f"if the server chooses {name}, it will fail: {error.message}"
                    report.findings.append(replace(error, severity="warning", message=message))

    def arrange(self, editor: LayoutEditor) -> None:
        vllm.Vllm().arrange(editor)
        transformers.Transformers().arrange(editor)

    def apply_options(self, editor: LayoutEditor) -> None:
        """Weights that only vLLM would find get an index, which serves both loaders and moves nothing."""
        if CONFIG in editor.files:
            transformers.make_weights_reachable(editor, may_rename=False)
