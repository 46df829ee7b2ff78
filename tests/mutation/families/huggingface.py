"""Hugging Face directories, on transformers, sentence-transformers, vLLM and KServe's server."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.mutation.families import Family
from tests.mutation.loaders import Forking, made
from tests.mutation.mutants import POINTER, Files, Mutant
from tests.mutation.trials import files_in
from tests.servers.environments import transformers, vllm_source

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def trainer_directory(vocabulary: int = 34_000) -> Path:
    """A real Trainer's output, with three checkpoints. By default the weights take 8.4 MiB."""
    return made(transformers, "make_trainer.py", vocabulary) / "out"


def model(name: str, age: str = "new") -> Path:
    return made(transformers, "make_huggingface.py") / age / name


def family(server: str, name: str, function: str, **fields: Any) -> Family:
    load = Forking(transformers, "load_huggingface.py", function, (vllm_source,) if server == "vllm" else ())
    fields.setdefault("model", lambda: model(name))
    fields.setdefault("older", lambda: model(name, "old"))
    return Family(f"{server}-{name}", server, load=load, **fields)


def is_weights(path: str) -> bool:
    return path.endswith((".safetensors", ".bin", ".index.json"))


def leftovers(files: Files, older: Files) -> Iterator[Mutant]:
    """What an earlier save into the same directory, or a partial pull of a repository, leaves behind."""
    whole, pickled = (
        files_in(model("plain", "old"))[WEIGHTS],
        files_in(model("bin", "old"))["pytorch_model.bin"],
    )
    for path, content in {
        WEIGHTS: whole,
        INDEX: files_in(model("sharded", "old"))[INDEX],
        "pytorch_model.bin": pickled,
        "flax_model.msgpack": POINTER,
        "consolidated.safetensors": whole[:-9],
        "original/consolidated.safetensors": POINTER,
        "onnx/model.onnx": POINTER,
    }.items():
        if path not in files:
            yield Mutant("leftover", path, {**files, path: content})
    if WEIGHTS in files:
        config = json.dumps(json.loads(files["config.json"]) | {"transformers_weights": "w.safetensors"})
        renamed = {"w.safetensors" if path == WEIGHTS else path: content for path, content in files.items()}
        yield Mutant("named-weights", WEIGHTS, {**renamed, "config.json": config.encode()})
        yield Mutant("no-tokenizer", "", {path: files[path] for path in files if "tokenizer" not in path})


def leftovers_or_an_adapter(files: Files, older: Files) -> Iterator[Mutant]:
    yield from leftovers(files, older)
    yield Mutant("adapter", "", files_in(model("adapter")))


def in_training(files: Files, older: Files) -> Iterator[Mutant]:
    state = {path: files[f"checkpoint-1/{path}"] for path in ("optimizer.pt", "training_args.bin")}
    yield Mutant("unfinished", "", state | {path: files[path] for path in files if path.endswith(".json")})


TRAINER: dict[str, Any] = {
    "model": lambda: trainer_directory(9),
    "older": None,
    "is_target": lambda path: path in (WEIGHTS, "training_args.bin", "checkpoint-3/model.safetensors"),
    "special": in_training,
}
FAMILIES = [
    family("transformers", "plain", "text", special=leftovers),
    family("transformers", "sharded", "text", is_target=is_weights, special=leftovers),
    family("transformers", "bin", "text", is_target=is_weights),
    family("transformers", "trainer", "text", **TRAINER),
    family("transformers", "adapter", "text", is_target=lambda path: path.startswith("adapter")),
    family("transformers", "vision", "vision"),
    family("transformers", "code", "text", is_target=lambda path: path.endswith(".py")),
    family("transformers", "sentence", "sentence", is_target=lambda path: "tokenizer" not in path),
    family("huggingface", "plain", "kserve", special=leftovers_or_an_adapter),
    family("huggingface", "sharded", "kserve", is_target=is_weights),
    family("vllm", "plain", "vllm", special=leftovers_or_an_adapter),
    family("vllm", "sharded", "vllm", is_target=is_weights, special=leftovers),
    family("vllm", "bin", "vllm", is_target=is_weights),
    family("vllm", "trainer", "vllm", **TRAINER),
]
