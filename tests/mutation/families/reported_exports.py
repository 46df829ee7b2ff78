"""Faults and harmless oddities from public bug reports on GGUF, ONNX and MLflow models.

The formats' own libraries write the mutants, so the kinds are described in the programs that make them.
"""

import functools
import json
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.mutation.families import Family
from tests.mutation.loaders import Forking, Outcome, made
from tests.mutation.mutants import Files, Mutant
from tests.mutation.trials import files_in
from tests.servers.environments import llama_cpp, mlflow_flavors, transformers
from tests.support import tools

ARCHITECTURES = ("qwen3", "gemma", "internlm2", "exaone")
GRAPHS = ("perceptron", "normalised", "scaled")
PIPELINES = ("ridge", "neighbours", "svr")


def family(name: str, server: str, root: Callable[[], Path], load: Callable[[Path], Outcome]) -> Family:
    def special(*_: Files) -> Iterator[Mutant]:
        kinds = sorted((root() / name).iterdir())
        return (Mutant(kind.name, "", files_in(kind)) for kind in kinds if kind.name != "original")

    return Family(
        f"reported-{server}-{name}",
        server,
        lambda: root() / name / "original",
        load,
        special=special,
        is_special_only=True,
    )


def llama_server(directory: Path) -> Outcome:
    port, log = tools.free_port(), directory.with_name("log")
    options = ("--host", "127.0.0.1", "--port", port, "--ctx-size", 256, "--threads", 1, "--offline")
    command = [llama_cpp() / "llama-server", "-m", directory / "model.gguf", *options]
    body = json.dumps({"prompt": "a small model loads", "n_predict": 8, "temperature": 0}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with (
            tools.Server(command, port=port, log=log, env={"HOME": str(log.parent)}, health="/health") as up,
            direct.open(f"{up.url}/completion", body, timeout=60) as reply,
        ):
            return Outcome(json.dumps(json.load(reply)["content"]))
    except (ChildProcessError, urllib.error.HTTPError) as error:
        lines = log.read_text(errors="replace").splitlines()
        return Outcome(None, next((line for line in lines if "error" in line), str(error))[-300:])


ggufs = functools.partial(made, transformers, "make_reported_gguf.py", *ARCHITECTURES)
exports = functools.partial(made, mlflow_flavors, "make_reported_exports.py")
ONNX = Forking(mlflow_flavors, "load_reported_onnx.py")
MLFLOW = Forking(mlflow_flavors, "load_flavors.py", "mlflow")
FAMILIES = [
    *(family(name, "llamacpp", ggufs, llama_server) for name in ARCHITECTURES),
    *(family(name, "triton", exports, ONNX) for name in GRAPHS),
    *(family(name, "mlflow", exports, MLFLOW) for name in PIPELINES),
]
