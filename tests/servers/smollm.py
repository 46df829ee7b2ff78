"""SmolLM2-135M-Instruct in the forms that LLM servers load, and a question that it can answer."""

from pathlib import Path

from tests.mutation.loaders import OFFLINE
from tests.servers import environments
from tests.servers.serving import PROGRAMS, from_the_hub, post
from tests.support import tools

QUESTION, ANSWER = "The capital of France is", " Paris"

_NAMES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)


def pretrained() -> Path:
    return from_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct", *_NAMES)


def made(kind: str) -> Path:
    """The directory that a function in make_smollm.py filled."""
    program = PROGRAMS / "make_smollm.py"
    command = (environments.transformers() / "bin/python", "-P", program, pretrained(), kind)
    return tools.cached(
        [f"smollm-{kind}", program.read_text()], lambda to: tools.call(*command, env=OFFLINE, cwd=to)
    )


def complete(server: tools.Server, prompt: str = QUESTION, model: str = "smol", tokens: int = 1) -> str:
    """The likeliest text after the prompt, by OpenAI's API, or the server's error."""
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    reply = post(f"{server.url}/v1/completions", body)
    return reply["choices"][0]["text"] if "choices" in reply else str(reply)
