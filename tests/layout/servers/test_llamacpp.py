"""llama.cpp's rules. tests/servers/test_llamacpp.py lets the real server judge them."""

import pytest

from initializer.core.errors import BadConfig
from initializer.core.settings import Settings
from initializer.servers.check import check_settings
from initializer.servers.fitting import unneeded
from tests.layout import samples as s
from tests.layout.building import gguf
from tests.layout.examining import examined, in_memory
from tests.layout.formats.models import content
from tests.layout.samples import GGUF, under
from tests.support.samples import MIB

FIRST, SECOND = (f"split-0000{number}-of-00002.gguf" for number in (1, 2))
SPLIT = {name: content(name) for name in (FIRST, SECOND)}


@pytest.mark.parametrize(
    ("files", "given", "problems"),
    [
        ({"q4.gguf": GGUF, "mmproj-f16.gguf": GGUF}, None, []),
        ({"blobs/weights": GGUF}, None, []),
        ({"a/q4.gguf": GGUF, "q8.gguf": GGUF[:-99]}, "./a/q4.gguf", []),
        ({"a/q4.gguf": GGUF, "q8.gguf": GGUF[:-99]}, None, ["truncated?"]),
        (SPLIT, FIRST, []),
        (SPLIT, None, []),
        ({"a/q4.gguf": GGUF, "q8.gguf": GGUF[:-99]}, "q8.gguf", ["truncated"]),
        ({"q4.gguf": s.LFS_POINTER, "q8.gguf": GGUF[:-99]}, None, ["lfs-pointer", "truncated"]),
        ({"q4.gguf": GGUF}, "q8.gguf", ["misplaced"]),
        ({"q4.gguf": GGUF, "q8.gguf": GGUF}, "model.gguf", ["ambiguous"]),
        ({SECOND: SPLIT[SECOND]}, None, ["missing-shard"]),
        (SPLIT, "model.gguf", ["misplaced"]),
        (s.TRANSFORMER, None, ["no-model"]),
    ],
)
def test_only_the_file_that_the_server_may_be_given_is_judged(files, given, problems):
    result = examined(files, "llamacpp", model_file=given)
    assert (result.problems, result.files) == (problems, files)


@pytest.mark.parametrize(
    ("files", "given", "published"),
    [
        ({"out/q4.gguf": GGUF}, "model.gguf", {"model.gguf": GGUF}),
        (under("out", SPLIT) | {"q4.gguf": GGUF}, FIRST, SPLIT | {"q4.gguf": GGUF}),
    ],
)
def test_a_model_moves_to_the_path_that_the_server_is_given(files, given, published):
    result = examined(files, "llamacpp", model_file=given)
    assert (result.problems, result.files) == ([], published)


def test_a_file_that_something_else_put_in_dest_is_not_missed():
    files = {"adapter.gguf": GGUF}
    result = examined(files, "llamacpp", {"foreign": ["model.gguf"]}, model_file="model.gguf")
    assert (result.problems, result.files) == ([], files)


@pytest.mark.parametrize(
    ("files", "given", "advice", "followed"),
    [
        (SPLIT, SECOND, f"give the server {FIRST}", (SPLIT, FIRST)),
        ({"q4.gguf": GGUF}, "q8.gguf", "one of these paths", ({"q4.gguf": GGUF}, "q4.gguf")),
        ({"q4.gguf": GGUF}, "q8.gguf", "under that name", ({"q8.gguf": GGUF}, "q8.gguf")),
        (SPLIT | {"q4.gguf": GGUF}, None, "set --model-file", (SPLIT | {"q4.gguf": GGUF}, "q4.gguf")),
        (s.TRANSFORMER, None, "convert the model", (s.TRANSFORMER | {"q4.gguf": GGUF}, None)),
    ],
)
def test_following_the_advice_ends_the_finding(files, given, advice, followed):
    assert advice in examined(files, "llamacpp", model_file=given).text
    assert examined(followed[0], "llamacpp", model_file=followed[1]).layout.findings == ()


def test_only_needed_skips_other_quantisations_and_keeps_what_may_be_loaded_beside_the_model():
    given = "UD-Q4_K_XL/Chat-3B-UD-Q4_K_XL-00001-of-00002.gguf"
    kept = (
        given,
        given.replace("00001", "00002"),
        "mmproj-Chat-3B-F16.gguf",
        "Chat-1B-Q8_0.gguf",
        "lora.gguf",
    )
    others = ("Chat-3B.IQ2_XXS.gguf", "Chat-3B-bf16.gguf", "Q8_0/Chat-3B-Q8_0-00001-of-00001.gguf")
    tree = in_memory(dict.fromkeys((*kept, *others, "model.safetensors"), bytes(2 * MIB)))
    assert unneeded(tree, Settings(server="llamacpp", model_file=given)) == {*others, "model.safetensors"}
    assert unneeded(tree, Settings(server="llamacpp")) == {"model.safetensors"}


@pytest.mark.parametrize("path", ["/mnt/models/model.gguf", "../model.gguf", "a/.."])
def test_the_model_file_lies_inside_dest(path):
    with pytest.raises(BadConfig, match="not the path of a file inside DEST"):
        check_settings(Settings(model_file=path))


TOKENS, MERGES = "tokenizer.ggml.tokens", "tokenizer.ggml.merges"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, None),
        ({"x.block_count": 3}, "block_count is 3, and the tensors end with blk.1"),
        ({"x.block_count": 3, "x.nextn_predict_layers": 1}, None),
        ({"x.block_count": 3, "x.attention.head_count": ["2", "2", "0"]}, None),
        ({TOKENS: ["a", "b"]}, "2 tokens, and embeddings for 3"),
        ({TOKENS: ["a", "b"], "x.vocab_size": 3}, None),
        ({MERGES: None}, "has no merges"),
        ({MERGES: None, "tokenizer.ggml.model": "llama"}, None),
    ],
)
def test_a_model_is_held_to_its_own_metadata(changes, cause):
    metadata = {"general.architecture": "x", "x.block_count": 2, "tokenizer.ggml.model": "gpt2"}
    metadata |= {TOKENS: ["a", "b", "ab"], MERGES: ["a b"]} | changes
    shapes = {"token_embd.weight": (8, 3), "blk.0.attn_norm.weight": (8,), "blk.1.attn_norm.weight": (8,)}
    files = {"m.gguf": gguf(shapes, {key: value for key, value in metadata.items() if value})}

    result = examined(files, "llamacpp")

    assert result.problems == (["config-mismatch"] if cause else [])
    assert (cause or "") in result.text
    assert examined(files).codes("error") == []
