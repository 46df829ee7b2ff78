"""SGLang's rules, where they differ from vLLM's."""

import pytest

from tests.layout import samples as s
from tests.layout.examining import examined, without
from tests.layout.samples import TRANSFORMER, under
from tests.layout.test_only_needed import LARGE, MODEL, NOT_UNDERSTOOD, WASTE, skipped

WEIGHTS = TRANSFORMER["model.safetensors"]
NO_WEIGHTS = without(TRANSFORMER, "model.safetensors")
VISION = b'{"model_type": "gemma3", "text_config": {}, "vision_config": {"image_size": 8}}'


@pytest.mark.parametrize(
    ("files", "problems"),
    [
        (NO_WEIGHTS | {"any.safetensors": WEIGHTS}, []),
        (TRANSFORMER | {"consolidated.safetensors": s.LFS_POINTER, "params.json": b"{}"}, []),
        (TRANSFORMER | {"original/consolidated.safetensors": WEIGHTS}, []),
        ({"consolidated.safetensors": WEIGHTS, "params.json": b"{}", "tekken.json": b"{}"}, []),
        (TRANSFORMER | {"config.json": VISION}, []),
        ({"model_index.json": b"{}"} | under("unet", TRANSFORMER), []),
        (NO_WEIGHTS | {"transformer/model.safetensors": WEIGHTS}, ["no-model?"]),
        (TRANSFORMER | {"old.safetensors": WEIGHTS[:-1] + b"\1"}, ["mixed-weights?"]),
        (TRANSFORMER | {"model.safetensors": WEIGHTS[:-1]}, ["truncated"]),
        ({"consolidated.safetensors": WEIGHTS[:-1], "params.json": b"{}"}, ["truncated"]),
        (NO_WEIGHTS | {"model-00001-of-00002.safetensors": WEIGHTS}, ["missing-shard"]),
        (NO_WEIGHTS, ["no-model"]),
        (without(TRANSFORMER, "vocab.txt"), ["no-tokenizer"]),
        (s.ADAPTER, ["no-config"]),
    ],
)
def test_only_what_stops_the_loader_is_refused(files, problems):
    result = examined(files, "sglang")
    assert (result.problems, result.files) == (problems, files)


def test_a_model_is_lifted_out_of_its_directory():
    result = examined(under("export", TRANSFORMER), "sglang")
    assert (result.problems, result.files) == ([], TRANSFORMER)


def test_only_needed_skips_other_formats():
    waste = WASTE | {"consolidated.safetensors": LARGE}
    assert skipped(MODEL | waste | NOT_UNDERSTOOD, "sglang") == waste.keys()
