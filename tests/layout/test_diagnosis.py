"""Split files and misnamed files, which are the cause of an error that a loader would report otherwise."""

import pytest

from tests.layout import samples as s
from tests.layout.building import llama
from tests.layout.examining import examined, without
from tests.layout.formats.models import content

FIRST, SECOND = (f"split-0000{number}-of-00002.gguf" for number in (1, 2))
SPLIT = {name: content(name) for name in (FIRST, SECOND)}


def pieces(name, data, first, second):
    return {name + first: data[:600], name + second: data[600:]}


def test_a_whole_split_gguf_passes_in_silence():
    assert [examined(SPLIT, server).problems for server in (None, "llamacpp")] == [[], []]


@pytest.mark.parametrize("server", [None, "llamacpp"])
@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({"m.gguf": SPLIT[FIRST] + SPLIT[SECOND]}, "as by cat"),
        ({"m.gguf": SPLIT[FIRST]}, "is part 1 of a model that was split into 2"),
        ({FIRST: SPLIT[FIRST], SECOND: SPLIT[FIRST]}, f"{SECOND} is part 1"),
        ({"m-00001-of-00001.gguf": SPLIT[FIRST]}, "its name does not say so"),
    ],
)
def test_a_part_under_another_name_is_refused(files, phrase, server):
    result = examined(files, server)
    assert result.problems == ["split-file"]
    assert phrase in result.text


@pytest.mark.parametrize(
    "endings",
    [
        (".part1of2", ".part2of2"),
        (".part0", ".part1"),
        ("-split-a", "-split-b"),
        (".aa", ".ab"),
        ("aa", "ab"),
        (".001", ".002"),
        (".part-aa", ".part-ab"),
    ],
)
@pytest.mark.parametrize(
    ("server", "name", "files"),
    [
        ("llamacpp", "m.gguf", {"m.gguf": s.GGUF}),
        ("vllm", "model.safetensors", llama()),
        ("triton", "m/1/model.onnx", {"m/1/model.onnx": s.ONNX, "m/config.pbtxt": b'backend: "onnxruntime"'}),
    ],
)
def test_pieces_are_named_as_the_cause(server, name, files, endings):
    cut = without(files, name) | pieces(name, files[name], *endings)
    result = examined(cut, server)
    assert result.problems == ["split-file"]
    assert "join them in order with cat" in result.text
    # A script may join them when the server starts.
    assert examined(cut).codes("error") == []
    assert examined(cut | files, server).problems == []


def test_a_piece_that_its_name_counts_is_missed():
    files = {"m.gguf.part1of3": s.GGUF[:600], "m.gguf.part2of3": s.GGUF[600:]}
    assert examined(files).problems == ["missing-shard", "split-file?"]


def test_numbered_copies_are_not_pieces():
    assert examined({"model.pkl.12": s.PICKLE, "model.pkl.13": s.PICKLE}).problems == []


@pytest.mark.parametrize("name", ["config.pbtxt.txt", "Config.pbtxt", "config (1).pbtxt"])
def test_a_config_that_triton_does_not_read_is_named(name):
    files = {f"m/{name}": b"max_batch_size: 0", "m/1/model.onnx": s.ONNX}
    result = examined(files, "triton")
    assert (result.problems, result.files) == (["misnamed-file?"], files)
    assert f"m/{name} is not read" in result.text
    assert examined(files | {"m/config.pbtxt": b""}, "triton").problems == []


def test_a_misnamed_config_that_the_model_needs_is_in_the_error():
    files = without(llama(), "config.json") | {"config.json.txt": llama()["config.json"]}
    assert "misnamed-file" in examined(files, "vllm").codes("error")


@pytest.mark.parametrize(
    ("server", "files", "phrase"),
    [
        (
            "vllm",
            llama() | {"config.json": b"```json\n{}\n```"},
            "config.json has a Markdown fence at line 1",
        ),
        ("vllm", llama() | {"config.json": b'{\n"a": 1 # one\n}'}, "config.json has a comment at line 2"),
        ("xgbserver", {"model.json": b"# churn\n" + s.XGBOOST_JSON}, "model.json has a comment at line 1"),
        ("mlflow", {"MLmodel": s.MLMODEL.replace(b"    ", b"\t")}, "not valid YAML at line 3"),
    ],
)
def test_a_slip_in_a_text_is_named_with_its_line(server, files, phrase):
    assert phrase in examined(files, server).text


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_torchserves_properties_may_have_any_line_end(end):
    lines = (b"a=1", b"model_snapshot=\\", b'  {"models": {"m": {"1.0": {"marName": "m.mar"}}}}', b"")
    files = {"model-store/m.mar": s.ARCHIVE, "config/config.properties": end.join(lines)}
    assert examined(files, "torchserve").problems == []
