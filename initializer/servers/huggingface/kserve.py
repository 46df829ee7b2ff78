"""KServe's Hugging Face server. It runs vLLM if its image has it and vLLM knows the architecture.

Which of the two loaders it will use cannot be told from the files, so only what stops both is an error.
"""

from dataclasses import replace

from initializer.layout.editor import Draft
from initializer.layout.report import Verdict, judge
from initializer.servers.huggingface import transformers, vllm
from initializer.servers.huggingface.config import CONFIG

_BACKENDS = {"transformers": transformers.check_with_preprocessors, "vLLM": vllm.check}


def check(draft: Draft, verdict: Verdict) -> None:
    answers = {name: judge(draft, check) for name, check in _BACKENDS.items()}
    working = [answer for answer in answers.values() if not answer.errors]
    for answer in working or [answers["transformers"]]:
        verdict.adopt(answer)
    for name, answer in answers.items():
        verdict.passed_over = {path for path in verdict.passed_over if path in answer.passed_over}
        verdict.passed_over -= answer.opened.keys()
        if working and draft.settings.server:
            for error in answer.errors:
                message = f"if the server chooses {name}, it will fail: {error.message}"
                verdict.findings.append(replace(error, severity="warning", message=message))


def arrange(draft: Draft) -> None:
    vllm.arrange(draft)
    transformers.arrange(draft)


def complete(draft: Draft) -> None:
    """Weights that only vLLM would find get an index, which serves both loaders and moves nothing."""
    if CONFIG in draft.files:
        transformers.make_weights_reachable(draft, may_rename=False)
