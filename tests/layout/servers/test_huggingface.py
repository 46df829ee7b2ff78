"""transformers, vLLM and KServe's server choose different files from the same directory."""

import json

import pytest

from tests.layout import samples as s
from tests.layout.examining import examined, without
from tests.layout.formats.models import content
from tests.layout.samples import ADAPTER, safetensors, shard_index, under
from tests.support.samples import MIB

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
PLAIN = s.TRANSFORMER
BARE = without(PLAIN, WEIGHTS)
SHARDS = {FIRST: safetensors(1), SECOND: safetensors(1).replace(b"layer.0", b"layer.1")}
SHARDED = BARE | SHARDS | {INDEX: shard_index(FIRST, SECOND)}
BIN_SHARDS = BARE | {"a.bin": s.STATE_DICT, "pytorch_model.bin.index.json": shard_index("a.bin")}
MISTRAL = {"params.json": b"{}", "consolidated.safetensors": safetensors(), "tekken.json": b"{}"}
OWN_CODE = {"AutoConfig": "conf.Own", "AutoModel": "net.OwnModel"}


def configured(**config):
    return PLAIN | {"config.json": json.dumps({"model_type": "bert", "vocab_size": 1} | config).encode()}


# The files, and the problems for transformers, for vLLM and with no server. None of these is moved.
CASES = {
    "plain": (PLAIN, [], [], []),
    "sharded": (SHARDED, [], [], []),
    "a pointer in original/": (PLAIN | {"original/consolidated.00.pth": s.LFS_POINTER}, [], [], []),
    "a pointer for another format": (PLAIN | {"pytorch_model.bin": s.LFS_POINTER}, [], [], []),
    "the index of a Flax copy": (
        BIN_SHARDS | {"flax_model.msgpack.index.json": shard_index("flax_model-1.msgpack")},
        [],
        [],
        [],
    ),
    "weights that the config names": (
        without(configured(transformers_weights="w.safetensors"), WEIGHTS) | {"w.safetensors": safetensors()},
        [],
        [],
        [],
    ),
    "old weights beside new shards": (PLAIN | SHARDED, ["shadowed-weights?"], [], ["shadowed-weights?"]),
    "a damaged consolidated copy": (
        PLAIN | {"consolidated.safetensors": safetensors()[:-1]},
        [],
        ["truncated"],
        [],
    ),
    "Mistral's format": (MISTRAL, ["no-config"], [], []),
    "a training that has not ended": (
        BARE | {"training_args.bin": s.STATE_DICT, "optimizer.pt": s.STATE_DICT},
        ["no-model"],
        ["no-model"],
        [],
    ),
    "a missing shard": (without(SHARDED, SECOND), *[["missing-shard"]] * 3),
    "a missing shard and no index": (without(SHARDED, SECOND, INDEX), *[["missing-shard"]] * 3),
    "no tokenizer": (without(PLAIN, "vocab.txt"), ["no-tokenizer"], ["no-tokenizer"], ["no-tokenizer?"]),
    "codes for a vocabulary": (without(PLAIN, "vocab.txt") | {"preprocessor_config.json": b"{}"}, [], [], []),
    "a timm model": (PLAIN | {"config.json": b'{"pretrained_cfg": {"tag": "a1"}}'}, [], [], []),
    "another library's config": (
        PLAIN | {"config.json": b'{"a": 1}'},
        ["invalid-config"],
        ["invalid-config"],
        [],
    ),
    "an encoder in a directory": (
        under("0_T", PLAIN) | {"modules.json": b'[{"type": "models.Transformer", "path": "0_T"}]'},
        [],
        ["misplaced"],
        [],
    ),
    "a tokenizer of bytes": (without(configured(model_type="canine"), "vocab.txt"), [], [], []),
    "no image processor": (
        configured(vision_config={"a": 1}),
        ["no-processor"],
        ["no-processor"],
        ["no-processor?"],
    ),
    "an adapter": (ADAPTER, [], ["no-config"], []),
    "an adapter with no weights": (
        without(ADAPTER, "adapter_model.safetensors"),
        ["missing-file"],
        ["no-config"],
        ["missing-file"],
    ),
    "code that the library has too": (configured(auto_map=OWN_CODE), [], [], []),
    "code that is missing": (
        configured(model_type="own", auto_map=OWN_CODE) | {"conf.py": b"class Own: ..."},
        ["missing-file"],
        [],
        [],
    ),
    "code whose import is missing": (
        configured(model_type="own", auto_map={"AutoConfig": "conf.Own"})
        | {"conf.py": b"from .x import Own"},
        *[["missing-file"]] * 3,
    ),
    "code that is cut short": (
        configured(model_type="own", auto_map={"AutoConfig": "conf.Own"}) | {"conf.py": b"class Own("},
        ["syntax-error"],
        ["syntax-error"],
        ["syntax-error?"],
    ),
    "a pooling step that is missing": (
        PLAIN | {"modules.json": b'[{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]'},
        ["missing-file"],
        ["missing-file"],
        ["missing-file?"],
    ),
    "a pooling step that no list of steps names": (
        PLAIN | {"1_Pooling/config.json": b"{}"},
        ["missing-file"],
        ["missing-file"],
        ["missing-file?"],
    ),
    "only the ONNX copy was pulled": (
        PLAIN | {WEIGHTS: s.LFS_POINTER, "onnx/model.onnx": s.ONNX},
        ["lfs-pointer"],
        ["lfs-pointer"],
        ["lfs-pointer?"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_loader_is_held_to_the_files_that_it_opens(case):
    files, *expected = CASES[case]
    results = [examined(files, server) for server in ("transformers", "vllm", None)]
    assert [result.problems for result in results] == expected
    assert [result.files for result in results] == [files] * 3


def test_a_stale_index_is_dropped_only_for_the_loader_that_it_stops():
    files = PLAIN | {INDEX: shard_index(FIRST, SECOND)}
    assert (examined(files, "vllm").files, examined(files, "vllm").problems) == (PLAIN, [])
    assert (examined(files, "transformers").files, examined(files, "transformers").problems) == (files, [])


def test_kserves_server_fails_only_on_what_stops_both_of_its_loaders():
    either = examined(PLAIN | {INDEX: shard_index(FIRST, SECOND)}, "huggingface")
    assert either.problems == ["missing-shard?"]
    assert "if the server chooses vLLM" in either.text
    assert examined(without(SHARDED, SECOND), "huggingface").problems == ["missing-shard"]
    assert "an adapter for org/base" in examined(ADAPTER, "huggingface").text


@pytest.mark.parametrize("server", ["transformers", "huggingface"])
def test_a_whole_series_of_shards_gets_the_index_that_it_lacks(server):
    result = examined(BARE | SHARDS, server)
    assert result.problems == []
    assert json.loads(result.files[INDEX])["weight_map"] == {"layer.0": FIRST, "layer.1": SECOND}
    assert examined(BARE | SHARDS, "vllm").files == BARE | SHARDS


def test_a_split_gguf_that_has_lost_a_part():
    first = "split-00001-of-00002.gguf"
    assert examined({first: content(first)}, "vllm").problems == ["missing-shard", "gguf-only?"]


def test_of_several_checkpoints_none_is_chosen():
    assert examined(under("checkpoint-1", PLAIN) | under("checkpoint-2", PLAIN), "vllm").problems == [
        "ambiguous"
    ]


@pytest.mark.parametrize(
    ("files", "code"), [(BARE, "no-model"), (BARE | {INDEX: shard_index(FIRST, SECOND)}, "unused-index")]
)
def test_a_filter_may_ask_for_the_tokenizer_alone_unless_a_server_needs_weights(files, code):
    patterns = ("*.json", "*.txt")
    assert examined(files, allow_patterns=patterns).codes("error") == []
    for server in ("transformers", "vllm", "huggingface"):
        assert examined(files, server, allow_patterns=patterns).problems == [code]
    assert examined(files, "vllm", {"foreign": [WEIGHTS]}, allow_patterns=patterns).problems == [f"{code}?"]


def test_an_index_whose_shards_are_filtered_out_does_not_hide_the_other_weights():
    pickled = BARE | {"pytorch_model.bin": s.STATE_DICT}
    files = pickled | {INDEX: shard_index(FIRST, SECOND)}
    result = examined(files, "transformers", ignore_patterns=("*.safetensors",))
    assert (result.problems, result.files) == ([], pickled)


def test_a_tokenizer_is_needed_whatever_the_patterns_and_may_be_in_the_destination_already():
    files = without(PLAIN, "vocab.txt")
    assert examined(files, "vllm", ignore_patterns=("*.txt",)).problems == ["no-tokenizer"]
    assert examined(files, "vllm", {"foreign": ["tokenizer.json"]}).problems == []


@pytest.mark.parametrize(
    ("other", "problems"),
    [
        (safetensors()[:-1] + b"\1", ["mixed-weights"]),
        (safetensors(), ["mixed-weights?"]),
        (safetensors()[:-1].replace(b"F32", b"I32") + b"\1", ["mixed-weights?"]),
    ],
    ids=["another version", "a copy", "another type"],
)
def test_vllm_is_not_given_two_versions_of_a_tensor(other, problems):
    assert examined(PLAIN | {"model-00001-of-00001.safetensors": other}, "vllm").problems == problems


def test_an_index_of_any_size_is_followed():
    index = shard_index(FIRST, SECOND).replace(b'"pt"', b'"pt", "pad": [' + b'"padding",' * 4 * MIB + b"0]")
    assert examined(BARE | {INDEX: index, FIRST: safetensors()}, "vllm").problems == ["missing-shard"]


def test_a_configuration_that_is_too_large_to_read_is_said_to_be_unchecked():
    result = examined(configured(id2label=dict.fromkeys(range(30_000), "label")), "transformers")
    assert (result.problems, result.codes("info")) == ([], ["partly-checked"])
    assert "config.json was not checked" in result.text
