"""The rules of text-embeddings-inference."""

import pytest

from tests.layout import samples as s
from tests.layout.examining import examined, without
from tests.layout.samples import under
from tests.layout.test_only_needed import LARGE, skipped

POOLING = "1_Pooling/config.json"
ENCODER = without(s.TRANSFORMER, "vocab.txt") | {
    "config.json": b'{"model_type": "bert", "architectures": ["BertModel"]}',
    "tokenizer.json": b"{}",
    POOLING: b"{}",
}
NO_WEIGHTS = without(ENCODER, "model.safetensors")
RERANKER = b'{"model_type": "qwen3", "architectures": ["Qwen3ForSequenceClassification"]}'


@pytest.mark.parametrize(
    ("files", "problems"),
    [
        (ENCODER | {"tokenizer_config.json": b"{"}, []),
        (NO_WEIGHTS | {"onnx/model.onnx": s.ONNX}, []),
        (NO_WEIGHTS | {"pytorch_model.bin": s.STATE_DICT}, []),
        (without(NO_WEIGHTS, POOLING) | {"config.json": RERANKER, "model.onnx": s.ONNX}, []),
        (ENCODER | {"onnx/model.onnx": s.LFS_POINTER}, ["lfs-pointer?"]),
        (ENCODER | {"model.onnx": s.ONNX, "model.safetensors": s.LFS_POINTER}, ["lfs-pointer?"]),
        (ENCODER | {"model.safetensors": s.LFS_POINTER}, ["lfs-pointer"]),
        (ENCODER | {"tokenizer.json": b'{"a'}, ["truncated"]),
        (ENCODER | {"sentence_bert_config.json": b'{"a'}, ["truncated"]),
        (NO_WEIGHTS | {"onnx/model_qint8.onnx": s.ONNX}, ["no-model"]),
    ],
)
def test_only_what_stops_every_image_is_refused(files, problems):
    result = examined(files, "tei")
    assert (result.problems, result.files) == (problems, files)


@pytest.mark.parametrize(
    ("missing", "problem", "advice"),
    [
        ("tokenizer.json", "no-tokenizer", "call its save_pretrained"),
        (POOLING, "no-pooling?", "upload all that sentence-transformers' save method wrote"),
    ],
)
def test_a_missing_file_is_named_and_uploading_it_is_enough(missing, problem, advice):
    result = examined(without(ENCODER, missing) | {"vocab.txt": b"a"}, "tei")
    assert result.problems == [problem]
    assert missing in result.text and advice in result.text
    assert examined(ENCODER | {"vocab.txt": b"a"}, "tei").problems == []


def test_a_model_is_lifted_and_its_lone_weights_are_renamed():
    files = under("export", NO_WEIGHTS | {"encoder.safetensors": ENCODER["model.safetensors"]})
    result = examined(files, "tei")
    assert (result.problems, result.files) == ([], ENCODER)


def test_only_needed_keeps_the_weights_of_every_image():
    kept = ("model.safetensors", "onnx/model.onnx", "onnx/Constant_7", "2_Dense/model.safetensors")
    waste = ("pytorch_model.bin", "tf_model.h5", "onnx/model_O4.onnx", "openvino/openvino_model.bin")
    assert skipped(ENCODER | dict.fromkeys((*kept, *waste), LARGE), "tei") == set(waste)


def test_the_little_that_it_opens_excuses_no_damage_when_no_server_is_named():
    assert examined(without(ENCODER, POOLING) | {"tokenizer_config.json": b'{"a'}).problems == ["truncated"]
