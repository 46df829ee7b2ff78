"""Files that arrive whole and that no server could load."""

import random

import pytest

from tests.layout import samples as s
from tests.layout.examining import examined
from tests.layout.samples import deliver, safetensors, shard_index, under
from tests.support.samples import MIB, noise

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
LARGE_HEADER = safetensors(tensors=20_000)


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({"model.safetensors": s.LFS_POINTER}, "model.safetensors is a Git LFS pointer"),
        ({"m/1/model.onnx": s.LFS_POINTER.replace(b"\n", b"\r\n")}, "git lfs pull"),
        ({"model": s.LFS_POINTER}, "model is a Git LFS pointer"),
        (s.TRANSFORMER | {"tokenizer.json": s.LFS_POINTER}, "tokenizer.json is a Git LFS pointer"),
        (
            under("1", s.SAVED_MODEL | {"variables/variables.index": s.LFS_POINTER}),
            "variables.index is a Git",
        ),
        ({"model.joblib": b"\xef\xbb\xbf\n <!DOCTYPE html>\n<title>Sign in</title>"}, "a web page"),
        (
            {"model.pt": b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>'},
            "a web page",
        ),
        ({"a.safetensors": safetensors()[:-1]}, f"needs at least {len(safetensors())}"),
        ({"a.safetensors": safetensors()[:20]}, "has 20 bytes"),
        ({"a.safetensors": LARGE_HEADER[:-1]}, f"needs at least {len(LARGE_HEADER)}"),
        ({"model.pth": b""}, "model.pth is empty"),
        ({"model.joblib": b""}, "model.joblib is empty"),
        ({"net.onnx": s.ONNX[:-9]}, "net.onnx has"),
        ({"model.pt": s.STATE_DICT[:-30]}, "lost its end"),
        ({INDEX: shard_index(FIRST, SECOND), FIRST: safetensors()}, f"missing: {SECOND}"),
        ({INDEX: shard_index(FIRST, SECOND, tensors=9000), FIRST: safetensors()}, f"missing: {SECOND}"),
        ({FIRST: safetensors()}, "only 1 of 2 shards"),
        ({"llm/pytorch_model.bin.index.json": shard_index("a.bin")}, "missing: llm/a.bin"),
    ],
)
def test_a_broken_file_stops_the_run(tmp_path, files, phrase):
    delivery = deliver(tmp_path, files)
    delivery.refused(phrase)
    # Every other kind of damage may be an upload that has not ended.
    is_placeholder = "LFS pointer" in delivery.result.stderr or "web page" in phrase
    assert ("--allow-broken" in delivery.result.stderr) == is_placeholder


def test_the_switch_publishes_it_with_a_warning(tmp_path):
    files = s.TRANSFORMER | {"model.safetensors": s.LFS_POINTER}
    delivery = deliver(tmp_path, files, "--allow-broken")
    assert (delivery.files, delivery.codes()) == (files, ["lfs-pointer"])


def test_the_switch_does_not_cover_the_file_that_a_named_server_loads(tmp_path):
    files = s.TRANSFORMER | {"model.safetensors": s.LFS_POINTER}
    deliver(tmp_path, files, "--allow-broken", "--server", "huggingface").refused(
        "model.safetensors is a Git LFS pointer"
    )


@pytest.mark.parametrize(
    ("files", "warnings"),
    [
        ({INDEX: shard_index(FIRST, SECOND), FIRST: safetensors(), SECOND: LARGE_HEADER}, []),
        (s.TRANSFORMER | {"card.html": b"<html></html>", "banner.png": s.LFS_POINTER}, []),
        (s.TRANSFORMER | {"pytorch_model.bin.index.json": shard_index("a.bin")}, []),
        ({f"fp8/{FIRST}": safetensors(), "bf16/model.safetensors": safetensors()}, ["incomplete-shards"]),
        ({"a.safetensors": noise(999)}, ["wrong-format"]),
        ({"q4.gguf": s.GGUF, "q8.gguf": s.LFS_POINTER}, ["lfs-pointer"]),
    ],
)
def test_what_some_server_may_still_load_is_published(tmp_path, files, warnings):
    delivery = deliver(tmp_path, files)
    assert (delivery.files, delivery.codes()) == (files, warnings)


def test_weights_that_a_filter_leaves_out_are_not_a_broken_upload(tmp_path):
    files = {INDEX: shard_index(FIRST, SECOND), FIRST: safetensors(), SECOND: safetensors()}
    assert deliver(tmp_path, files, "--allow-patterns", "*.json").codes() == ["unused-index"]


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"model.{suffix}"
            for suffix in ("onnx", "joblib", "pt", "bst", "safetensors", "gguf", "h5", "tflite")
        ),
        *("m/1/model.onnx", "1/saved_model.pb", "model.mar"),
    ],
)
def test_a_model_that_its_own_server_decrypts_is_not_taken_for_a_damaged_one(name):
    rng = random.Random(name)
    for _ in range(100):
        result = examined({name: rng.randbytes(2000)})
        assert result.codes("error") == [], result.text


@pytest.mark.parametrize(
    ("files", "problems"),
    [
        ({"config.cfg": b"[nlp]", "vectors.bin": b""}, []),
        ({"weights.dat": bytes(2 * MIB), "example.npy": s.LFS_POINTER}, ["lfs-pointer?"]),
    ],
)
def test_a_file_beside_a_model_of_an_unknown_format_does_not_stop_the_run(files, problems):
    assert examined(files).problems == problems
