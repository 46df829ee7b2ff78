"""Python models and an ensemble. The real Triton starts on each tree, and is asked for a prediction."""

import functools
from collections.abc import Iterator
from pathlib import Path

from tests.layout.formats.models import written
from tests.layout.samples import under
from tests.mutation.families import Family
from tests.mutation.loaders import Outcome
from tests.mutation.mutants import Files, Mutant
from tests.servers.serving import infer
from tests.servers.test_triton import CONFIG, ENSEMBLE, model, triton
from tests.support import tools

LABELLED = CONFIG.replace(b'name: "y"', b'name: "y" label_filename: "labels.txt"')
PYTHON = under("m", model(1, 2, config=b'name: "m"\n' + LABELLED) | {"labels.txt": b"small\nlarge\n" * 4})
PIPELINE = under("m", model(1)) | {"e/config.pbtxt": ENSEMBLE % -1, "e/1/.keep": b""}
# After this line Triton neither exits nor listens.
HANGS = "Failed to preinitialize Python stub"


def predict(name: str, directory: Path) -> Outcome:
    log = directory.with_name("log")
    try:
        with triton(directory, log, until=("Started HTTPService", HANGS)) as server:
            if HANGS in server.output():
                return Outcome(None, HANGS)
            # It logs that line just before it listens.
            tools.wait_until(lambda: tools.listening(server.port), "Triton's port", 60)
            answer = infer(f"{server.url}/v2/models/{name}", [[2.0]])
            is_ready = tools.answers(server.port, "/v2/health/ready")
    except ChildProcessError:
        errors = (line for line in log.read_text(errors="replace").splitlines() if line.startswith("E"))
        return Outcome(None, next(errors, "")[-300:])
    return Outcome(str(answer)) if is_ready and isinstance(answer, list) else Outcome(None, str(answer))


def slips(path: str, files: Files, older: Files) -> Iterator[Mutant]:
    for kind, old, new in (
        ("bare-type", b"TYPE_FP64", b"FP64"),
        ("platform", b'backend: "python"', b'platform: "python"'),
        ("misspelt", b"dims", b"dim"),
        ("quoted-number", b"size: 0", b'size: "0"'),
        ("twice", b"max_batch_size: 0", b'default_model_filename: "a" default_model_filename: "a"'),
        ("other-tensor", b'value: "y"', b'value: "z"'),
        ("circle", b'model_name: "m"', b'model_name: "e"'),
        ("spaced-minus", b"[ 1, 1 ]", b"[ - 1, 1 ]"),
    ):
        if old in files[path]:
            yield Mutant(kind, path, {**files, path: files[path].replace(old, new)})


FAMILIES = [
    Family(
        "triton-python",
        "triton",
        model=functools.partial(written, "triton-python", PYTHON),
        load=functools.partial(predict, "m"),
        special=functools.partial(slips, "m/config.pbtxt"),
    ),
    Family(
        "triton-ensemble",
        "triton",
        model=functools.partial(written, "triton-ensemble", PIPELINE),
        load=functools.partial(predict, "e"),
        is_target=lambda path: path.startswith("e/"),
        special=functools.partial(slips, "e/config.pbtxt"),
    ),
]
