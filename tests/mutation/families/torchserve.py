"""Model archives. The real TorchServe starts on each tree, and is asked for a prediction."""

import re
from pathlib import Path

from tests.mutation.families import Family
from tests.mutation.loaders import Outcome, made
from tests.servers import environments
from tests.servers.serving import post
from tests.servers.test_torchserve import torchserve
from tests.support import tools

# TorchServe stays up when a model fails, so its log has to say.
FAILED = re.compile(
    r"Backend worker (process died|error)|Retry worker"
    r"|Error while registering|Invalid snapshot|Exception in.*"
)


def predict(directory: Path) -> Outcome:
    scratch = directory.parent
    command, env, port = torchserve(directory, scratch)
    log = scratch / "log"

    def is_settled() -> bool:
        text = log.read_text(errors="replace")
        is_loading = "Model triple loaded" in text and "WORKER_MODEL_LOADED" not in text
        return bool(FAILED.search(text)) or ("Metrics API bind to" in text and not is_loading)

    try:
        with tools.Server(command, port=port, log=log, env=env, cwd=scratch, ready=is_settled) as server:
            failure = FAILED.search(server.output())
            if failure or not tools.listening(port):
                return Outcome(None, failure[0] if failure else "it ignored its settings")
            answer = post(f"{server.url}/predictions/triple", [2.0])
    except ChildProcessError:
        answer = log.read_text(errors="replace")[-300:]
    return Outcome(str(answer)) if isinstance(answer, list) else Outcome(None, str(answer))


def family(name: str, form: str, **fields) -> Family:
    def model() -> Path:
        return made(environments.torch, "make_archives.py") / form

    return Family(name, "torchserve", model, predict, settings={"model_name": "triple"}, **fields)


FAMILIES = [
    family("torchserve-mar", "default"),
    family("torchserve-unpacked", "no-archive", is_target=lambda path: path.startswith("model-store/")),
]
