"""Mistakes in saving, converting and uploading a checkpoint, on architectures that no other family has."""

import base64
import functools
import gzip
import re
from collections.abc import Callable, Iterator

from tests.mutation.checkpoints import Stored, dropping, packed, shards_of, unpacked, with_json, with_tensors
from tests.mutation.families import Family
from tests.mutation.loaders import Forking, made
from tests.mutation.mutants import Files, Mutant
from tests.mutation.trials import files_in
from tests.servers.environments import transformers

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# Gives the files of a relative of the model, by its name in make_relatives.py.
Relative = Callable[[str], Files]
Changes = Iterator[tuple[str, Files]]


def families(name: str, models: tuple[str, ...], *kinds: Callable[[Relative], Changes]) -> list[Family]:
    """`models` are MODEL_TYPE:CLASS."""

    def family(model: str) -> Family:
        kind, _, model_class = model.partition(":")

        def directory(relative: str):
            return made(transformers, "make_relatives.py", *models) / kind / relative

        def special(*_: Files) -> Iterator[Mutant]:
            relative = functools.cache(lambda name: files_in(directory(name)))
            originals = (relative("whole"), relative("sharded"))
            changes = (change for mistakes in kinds for change in mistakes(relative))
            return (Mutant(what, "", files) for what, files in changes if files not in originals)

        task = model_class.partition("For")[2].replace("ConditionalGeneration", "Seq2SeqLM")
        load = Forking(transformers, "load_huggingface.py", "task", (f"AutoModelFor{task}",))
        whole = functools.partial(directory, "whole")
        return Family(f"{name}-{kind}", "transformers", whole, load, special=special, is_special_only=True)

    return list(map(family, models))


def mixed_uploads(relative: Relative) -> Changes:
    whole, sharded = relative("whole"), relative("sharded")
    first, *_, last = shards_of(sharded)
    for name in ("deeper", "shallower", "wider", "longer", "other-task"):
        yield f"config of {name}", {**whole, CONFIG: relative(name)[CONFIG]}
    for name in ("deeper", "wider", "resharded", "retrained"):
        yield f"last shard of {name}", {**sharded, last: relative(name)[shards_of(relative(name))[-1]]}
    for name in ("deeper", "resharded"):
        yield f"index of {name}", {**sharded, INDEX: relative(name)[INDEX]}
    yield "preprocessor of other-task", {**relative("other-task"), **dropping(sharded, "tokenizer.json")}
    yield "shards swapped", {**sharded, first: sharded[last], last: sharded[first]}
    yield "first shard as the whole", {**whole, WEIGHTS: sharded[first]}
    yield "adapter as the weights", {**whole, WEIGHTS: relative("adapter")["adapter_model.safetensors"]}
    yield "weights without the head", {**whole, WEIGHTS: relative("headless")[WEIGHTS]}
    yield (
        "training checkpoint",
        {**relative("pickled"), "pytorch_model.bin": relative("training")["checkpoint.pt"]},
    )
    yield "pickled, config of wider", {**relative("pickled"), CONFIG: relative("wider")[CONFIG]}
    if "tokenizer.json" in whole:
        yield "settings as the tokenizer", {**whole, "tokenizer.json": whole["tokenizer_config.json"]}


def bad_saves(relative: Relative) -> Changes:
    def halved(tensor: Stored) -> Stored:
        return tensor.resized(tensor.shape[0] // 2, tensor.shape[1]) if len(tensor.shape) == 2 else tensor

    for what, change in {
        "ZeRO-3 placeholders": lambda ts: {n: t.resized(0) if len(t.shape) > 1 else t for n, t in ts.items()},
        "one tensor-parallel rank": lambda ts: {n: halved(t) for n, t in ts.items()},
        "FSDP's flat parameter": lambda ts: {"_flat_param": Stored([0], b"").resized(5000)},
        "Lightning's prefix": lambda ts: {f"net.{n}": t for n, t in ts.items()},
        "only trained layers": lambda ts: {n: t for n, t in ts.items() if not re.search(r"\.[01]\.", n)},
        "frozen embeddings left out": lambda ts: {n: t for n, t in ts.items() if "embed" not in n},
        "only matrices": lambda ts: {n: t for n, t in ts.items() if len(t.shape) > 1},
        "all transposed": lambda ts: {n: Stored(t.shape[::-1], t.data) for n, t in ts.items()},
        "a value head": lambda ts: ts | {"v_head.summary.weight": Stored([0], b"").resized(1, 32)},
        "a teacher beside it": lambda ts: ts | {f"teacher.{n}": t for n, t in ts.items()},
    }.items():
        yield what, with_tensors(relative("whole"), change)


def bad_transfers(relative: Relative) -> Changes:
    sharded = relative("sharded")
    last = shards_of(sharded)[-1]
    content = sharded[last]
    for what, changed in {
        "gzipped": gzip.compress(content, mtime=0),
        "base64": base64.b64encode(content),
        "as text": content.replace(b"\n", b"\r\n"),
        "decoded as UTF-8": content.decode(errors="replace").encode(),
        "second half never written": content[: len(content) // 2].ljust(len(content), b"\0"),
        "resumed from the start": content[: len(content) // 2] + content,
        "rewritten": packed(dict(reversed(unpacked(content).items()))),
    }.items():
        yield what, {**sharded, last: changed}


def edits(relative: Relative) -> Changes:
    whole, sharded = relative("whole"), relative("sharded")
    last = shards_of(sharded)[-1]
    for what, change in {
        "misspelt model_type": lambda c: c | {"model_type": c["model_type"].capitalize()},
        "numbers in quotes": lambda c: {k: str(v) if type(v) is int else v for k, v in c.items()},
        "tying switched": lambda c: c | {"tie_word_embeddings": not c.get("tie_word_embeddings", True)},
        "no architectures": lambda c: {key: c[key] for key in c if key != "architectures"},
        "a trainer's own keys": lambda c: c | {"num_layers": 2, "dim": 128, "lora": {"num_layers": 16}},
    }.items():
        yield what, with_json(whole, CONFIG, change)
    for what, change in {
        "index without its last shard": lambda m: {n: shard for n, shard in m.items() if shard != last},
        "index with a directory": lambda m: {n: f"output/{shard}" for n, shard in m.items()},
        "index with other names": lambda m: {f"old.{n}": shard for n, shard in m.items()},
    }.items():
        yield (
            what,
            with_json(sharded, INDEX, lambda i, change=change: i | {"weight_map": change(i["weight_map"])}),
        )
    yield "pickled", relative("pickled")


MODELS = (
    *(
        "gemma2:Gemma2ForCausalLM",
        "phi3:Phi3ForCausalLM",
        "gpt_neox:GPTNeoXForCausalLM",
        "opt:OPTForCausalLM",
    ),
    *("mixtral:MixtralForCausalLM", "electra:ElectraForSequenceClassification"),
    *("mbart:MBartForConditionalGeneration", "deit:DeiTForImageClassification"),
)
FAMILIES = families("mixups", MODELS, mixed_uploads, bad_saves, bad_transfers, edits)
