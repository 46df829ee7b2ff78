"""What --only-needed skips, decided with no weights to read."""

import pytest

from initializer.core.settings import Settings
from initializer.servers.fitting import unneeded
from tests.layout import samples as s
from tests.layout.examining import in_memory, without
from tests.layout.samples import shard_index, under
from tests.support.samples import MIB

LARGE = bytes(2 * MIB)
MODEL = s.TRANSFORMER | {"model.safetensors": LARGE}
SHARDS = {"model-00001-of-00001.safetensors": LARGE}
INDEX = {"model.safetensors.index.json": shard_index(*SHARDS)}
WASTE = {
    **dict.fromkeys(
        ("pytorch_model.bin", "tf_model.h5", "flax_model.msgpack", "optimizer.pt", "q4.gguf"), LARGE
    ),
    **under("checkpoint-500", MODEL),
    "original/consolidated.00.pth": LARGE,
    "onnx/model.onnx": LARGE,
}
NOT_UNDERSTOOD = {
    "mm_projector.bin": LARGE,
    "2_Dense/pytorch_model.bin": LARGE,
    "training_args.bin": b"small",
}


def skipped(files, server, **fields):
    opened = []
    paths = unneeded(in_memory(files, opened, **fields), Settings(server=server))
    assert not any(files[path] is LARGE for path in opened)
    return paths


@pytest.mark.parametrize("server", ["transformers", "vllm", "huggingface"])
def test_other_formats_and_checkpoints_are_skipped_and_the_rest_is_kept(server):
    assert skipped(MODEL | WASTE | NOT_UNDERSTOOD, server) == WASTE.keys()
    assert skipped(under("export", MODEL | WASTE), server) == under("export", WASTE).keys()


@pytest.mark.parametrize(
    ("server", "expected"),
    [("transformers", {"consolidated.safetensors"}), ("vllm", set()), ("huggingface", set())],
)
def test_each_loader_keeps_its_own_choice(server, expected):
    """vLLM 0.11 opens the shards, and later releases the consolidated file."""
    files = without(MODEL, "model.safetensors") | SHARDS | INDEX | {"consolidated.safetensors": LARGE}
    assert skipped(files, server) == expected


def test_the_only_weights_are_kept_whatever_their_format():
    files = without(MODEL, "model.safetensors") | {"pytorch_model.bin": LARGE, "tf_model.h5": LARGE}
    assert skipped(files, "huggingface") == {"tf_model.h5"}


def test_a_small_file_at_the_top_is_kept():
    assert skipped(MODEL | {"pytorch_model.bin": b"small", "original/params.json": b"{}"}, "vllm") == {
        "original/params.json"
    }


def test_nothing_is_skipped_when_there_is_doubt():
    assert not skipped(MODEL | WASTE, None)
    assert not skipped(MODEL | WASTE, "vllm", auxiliary=True)
    assert not skipped(without(MODEL, "config.json") | without(WASTE, "checkpoint-500/config.json"), "vllm")
    assert not skipped(MODEL | SHARDS | INDEX, "transformers")
    assert not skipped(MODEL | under("checkpoint-1", MODEL), "vllm", pairs=("", "checkpoint-1"))
