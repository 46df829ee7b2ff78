"""A checkpoint's tensors against its index, its config and its tokenizer, and an adapter against its base."""

import json
import sys

import pytest

from initializer.formats import torch
from initializer.formats.reading import Reader
from tests.fs.test_volume import PEAK_MEMORY
from tests.layout import building as b
from tests.layout.building import INDEX, llama, llama_shapes, lora, shard_name, sharded
from tests.layout.examining import examined, without
from tests.layout.formats.models import content, opener
from tests.layout.samples import under
from tests.support.command import COMMAND, Exit, run, write_tree
from tests.support.minio import is_download
from tests.support.samples import MIB, tar_of

SHAPES = llama_shapes()
BARE = without(llama(), "model.safetensors")
SHARDED = BARE | sharded(SHAPES)
TWINS = SHARDED | {shard_name(2): SHARDED[shard_name(1)]}
NO_TOKENIZER = without(llama(), "tokenizer.json")
DOWN = "model.layers.2.mlp.down_proj.weight"
EXPERTS = {f"model.layers.{n}.mlp.experts.{e}.w1.weight": (3, 8) for n in range(4) for e in range(3)}
TOWER = {"visual.blocks.0.mlp.fc2.weight": (6, 7), "merger.linear.weight": (8, 6)}
PACKED = {
    name.replace("proj.weight", "proj.qweight"): (1, 3) if "proj" in name else shape
    for name, shape in SHAPES.items()
}
GPTQ = {"quantization_config": {"quant_method": "gptq"}}
LOADERS = ("transformers", "vllm", "huggingface", "sglang")


def lacking(*starts):
    return {name: shape for name, shape in SHAPES.items() if not name.startswith(starts)}


def renamed(form):
    return {form.format(name): shape for name, shape in SHAPES.items()}


LOADING = {
    "whole": llama(),
    "sharded": SHARDED,
    "tied": llama(lacking("lm_head"), tie_word_embeddings=True),
    "tied, with the head in the index": without(llama(tie_word_embeddings=True), "model.safetensors")
    | sharded(SHAPES, lost="lm_head"),
    "a buffer in the index": BARE
    | sharded(SHAPES | {"model.layers.0.rope.inv_freq": (2,)}, lost="model.layers.0.rope"),
    "a layer for predicting ahead": llama(llama_shapes(5), num_nextn_predict_layers=1),
    "that layer only in the index": BARE | sharded(llama_shapes(5), lost="model.layers.4"),
    "a vision tower only in the index": BARE | sharded(SHAPES | TOWER, lost=("visual", "merger")),
    "the index of a deeper model": without(llama(num_hidden_layers=None, n_layer=4), "model.safetensors")
    | sharded(llama_shapes(6), lost=("model.layers.4", "model.layers.5")),
    "a key that the model does not read": llama(num_layers=16, dim=99),
    "a padded vocabulary": llama() | {"tokenizer.json": b.tokenizer(5)},
    "added tokens after the vocabulary": llama()
    | {"tokenizer.json": b.as_json(dict(reversed(json.loads(b.tokenizer(20)).items())))},
    "a special token with no row": llama() | {"tokenizer.json": b.tokenizer(21)},
    "saved without its head, for embeddings": llama(
        {name.removeprefix("model."): shape for name, shape in lacking("lm_head").items()}
    ),
    "GPTQ": llama(PACKED, "qweight", **GPTQ),
    "AWQ with a config of its own": llama(PACKED, "qweight") | {"quant_config.json": b"{}"},
    "bitsandbytes in floats": llama(
        SHAPES | {name: (9, 1) for name in SHAPES if "proj" in name},
        quantization_config={"quant_method": "bitsandbytes"},
    ),
    "experts": llama(SHAPES | EXPERTS, num_experts=3),
    "a dense first layer": llama(
        SHAPES | {n: v for n, v in EXPERTS.items() if "layers.0" not in n}, num_experts=3
    ),
    "shared layers": llama(lacking("model.layers.3.self_attn.k_proj"), num_kv_shared_layers=1),
    "a layer that a list singles out": llama(SHAPES | {DOWN: (8, 24)}, layer_types=["a", "a", "b", "a"]),
    "nested": llama(renamed("language_model.{}") | TOWER, text_config=b.LLAMA_CONFIG, vocab_size=99),
    "SentencePiece": NO_TOKENIZER | {"tokenizer.model": b.sentencepiece(20)},
    "tiktoken": NO_TOKENIZER | {"tokenizer.model": b"IQ== 0\nIg== 1\n"},
    "a tokenizer.model that is not opened": llama() | {"tokenizer.model": b"Please sign in."},
}
# The files, the code, and a phrase of the message.
FAILING = {
    "a shard under two names": (TWINS, "missing-tensor", "hold the same tensors"),
    "the same with no index": (without(TWINS, INDEX), "missing-tensor", "under the name of another"),
    "a tensor in no shard": (BARE | sharded(SHAPES, lost=DOWN), "missing-tensor", DOWN),
    "an untied head in no shard": (
        BARE | sharded(SHAPES, lost="lm_head"),
        "missing-tensor",
        "lm_head.weight",
    ),
    "a deeper config": (llama(num_hidden_layers=6), "config-mismatch", "no model.layers.4, model.layers.5"),
    "a wider config": (llama(hidden_size=16), "config-mismatch", "hidden_size is 16"),
    "another vocabulary": (llama(vocab_size=19), "config-mismatch", "vocab_size is 19"),
    "another inner size": (llama(intermediate_size=13), "config-mismatch", "has the shape [8, 12]"),
    "other heads": (llama(num_key_value_heads=1), "config-mismatch", "4 in k_proj"),
    "more experts": (llama(SHAPES | EXPERTS, num_experts=4), "config-mismatch", "have 3 of"),
    "a nested config": (
        llama(renamed("language_model.{}"), text_config=b.LLAMA_CONFIG | {"num_hidden_layers": 5}),
        "config-mismatch",
        "language_model.model.layers.4",
    ),
    "a lost layer": (llama(lacking("model.layers.1.")), "config-mismatch", "no model.layers.1"),
    "a lost tensor": (llama(lacking(DOWN)), "config-mismatch", f"no {DOWN}"),
    "a transposed tensor": (llama(SHAPES | {DOWN: (12, 8)}), "config-mismatch", "the others have [8, 12]"),
    "no head": (llama(lacking("lm_head")), "config-mismatch", "tie_word_embeddings is false"),
    "no last norm": (llama(lacking("model.norm")), "config-mismatch", "no norm"),
    "no classifier": (llama(architectures=["LlamaForSequenceClassification"]), "config-mismatch", "2 labels"),
    "no tensor": (llama({}), "config-mismatch", "no tensor"),
    "a trainer's module": (llama(renamed("net.{}")), "config-mismatch", "wrapper"),
    "compiled layers": (
        llama({n.replace(".mlp", "._orig_mod.mlp"): v for n, v in SHAPES.items()}),
        "config-mismatch",
        "wrapper",
    ),
    "Keras's names": (
        llama({n.replace(".weight", ".kernel"): v for n, v in SHAPES.items()}),
        "config-mismatch",
        "another framework",
    ),
    "no grouped queries": (llama(num_key_value_heads=4), "config-mismatch", "4 in k_proj"),
    "an empty index": (SHARDED | {INDEX: b'{"metadata": {}, "weight_map": {}}'}, "damaged", "names no shard"),
    "a flat parameter": (llama({"flat": (500,)}), "config-mismatch", "no matrix"),
    "a number in quotes": (llama(hidden_size="8"), "config-mismatch", "without quotes"),
    "a compiled model": (llama(renamed("_orig_mod.{}")), "config-mismatch", "wrapper"),
    "quantised in secret": (llama(PACKED, "qweight"), "config-mismatch", "no quantization_config"),
    "a larger tokenizer": (llama() | {"tokenizer.json": b.tokenizer(30)}, "tokenizer-mismatch", "30 tokens"),
    "a larger unigram tokenizer": (
        llama() | {"tokenizer.json": b.as_json({"model": {"vocab": [["a", -1.5]] * 30}})},
        "tokenizer-mismatch",
        "30 tokens",
    ),
    "a larger SentencePiece model": (
        NO_TOKENIZER | {"tokenizer.model": b.sentencepiece(30)},
        "tokenizer-mismatch",
        "30 tokens",
    ),
    "a message for a tokenizer": (
        NO_TOKENIZER | {"tokenizer.model": b"Please sign in."},
        "damaged",
        "not a SentencePiece model",
    ),
    "the Hub's message": (
        NO_TOKENIZER | {"tokenizer.model": b"Access to model a/b is restricted."},
        "error-page",
        "an error message",
    ),
    "half a tokenizer": (
        NO_TOKENIZER | {"tokenizer.model": b.sentencepiece(20)[:99]},
        "truncated",
        "has 99 bytes",
    ),
    "no merges": (NO_TOKENIZER | {"vocab.json": b.as_json({"\u0120the": 0})}, "no-tokenizer", "merges.txt"),
    "no tokenizer, and no vocab_size": (
        NO_TOKENIZER | {"config.json": b.as_json(without(b.LLAMA_CONFIG, "vocab_size"))},
        "no-tokenizer",
        "no tokenizer.json",
    ),
    "a comment": (
        llama() | {"config.json": b"\n// Llama\n" + llama()["config.json"]},
        "damaged",
        "comment at line 2",
    ),
}


@pytest.mark.parametrize("case", LOADING)
def test_a_model_that_loads_passes_in_silence(case):
    assert {server: examined(LOADING[case], server).problems for server in (*LOADERS, None)} == {
        server: [] for server in (*LOADERS, None)
    }


@pytest.mark.parametrize("case", FAILING)
def test_a_model_that_does_not_is_refused(case):
    files, code, phrase = FAILING[case]
    for server in LOADERS:
        result = examined(files, server)
        assert result.codes("error") == [code], server
        assert phrase in result.text
    # Code of its own may read any config and bring its own tokenizer.
    is_damage = not code.endswith(("-mismatch", "-tokenizer"))
    assert examined(files).problems == [code if is_damage else f"{code}?"]


@pytest.mark.parametrize(
    ("files", "code"),
    [
        (llama(num_hidden_layers=6, model_type="own"), "config-mismatch"),
        (llama(num_hidden_layers=6, auto_map={"AutoModel": "org/code--net.Net"}), "config-mismatch"),
        (llama(num_hidden_layers=3), "config-mismatch"),
        (
            without(llama(**GPTQ), "model.safetensors") | sharded(PACKED) | {INDEX: SHARDED[INDEX]},
            "missing-tensor",
        ),
    ],
    ids=[
        "another library's model",
        "code of its own",
        "layers left unused",
        "the index from before quantising",
    ],
)
def test_what_may_be_meant_is_a_warning(files, code):
    assert examined(files, "vllm").problems == [f"{code}?"]


def test_only_transformers_needs_an_index_to_have_metadata():
    files = SHARDED | {INDEX: SHARDED[INDEX].replace(b'"metadata": {}, ', b"")}
    assert [examined(files, server).problems for server in ("transformers", "vllm")] == [
        ["invalid-config"],
        [],
    ]


@pytest.mark.parametrize("name", ["state.pt", "legacy.pt"])
def test_the_tensors_of_a_pickled_state_dict_are_read(name):
    data = content(name)
    tensors = dict(torch.tensors(Reader(name, len(data), opener({name: data})(name))))
    assert [(name, tensors[name].shape) for name in tensors][:2] == [("0.weight", (8, 4)), ("0.bias", (8,))]
    assert (len(tensors), tensors["1.num_batches_tracked"].shape) == (7, ())


def test_a_pipelines_component_and_a_custom_model_are_held_to_their_index():
    pipeline = {"model_index.json": b'{"text_encoder": ["transformers", "T5"]}'}
    for files, problems in ((sharded(SHAPES), []), (sharded(SHAPES, lost=DOWN), ["missing-tensor"])):
        assert examined(pipeline | under("text_encoder", files)).problems == problems
        assert examined(files).problems == problems


def test_a_dense_step_is_held_to_its_config():
    steps = b.as_json(
        [{"type": "models.Transformer", "path": ""}, {"type": "models.Dense", "path": "2_Dense"}]
    )
    files = llama() | {
        "modules.json": steps,
        "2_Dense/model.safetensors": b.checkpoint({"linear.weight": (4, 8)}),
    }
    for width, problems in ((4, []), (5, ["config-mismatch"])):
        settings = {"2_Dense/config.json": b.as_json({"in_features": 8, "out_features": width})}
        assert examined(files | settings, "transformers").problems == problems


@pytest.mark.parametrize(
    ("settings", "refusing"),
    [
        ({"rope_scaling": {"type": "linear"}}, {"transformers", "vllm"}),
        ({"rope_parameters": {"full_attention": {"rope_type": "llama3"}}}, {"transformers", "vllm"}),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, set()),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, set()),
        ({"quantization_config": {"quant_algo": "FP8"}}, {"transformers"}),
        ({"quantization_config": {"load_in_8bit": True}}, set()),
        ({"quantization_config": None}, set()),
    ],
)
def test_a_setting_that_lacks_its_companion(settings, refusing):
    servers = ("transformers", "vllm", None)
    assert {name for name in servers if examined(llama(**settings), name).codes("error")} == refusing


def test_a_models_config_in_the_place_of_its_poolings():
    steps = [{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "1_Pooling"}]
    files = llama() | {"modules.json": b.as_json(steps), "1_Pooling/config.json": llama()["config.json"]}
    assert examined(files, "transformers").problems == ["config-mismatch"]
    assert examined(files, "vllm").problems == ["config-mismatch?"]


def test_an_archive_with_no_tokenizer_is_refused(tmp_path):
    source = write_tree(tmp_path / "source", {"model.tar.gz": tar_of(NO_TOKENIZER, "gz")})
    run(source / "model.tar.gz", tmp_path / "dest", "--server=huggingface").fails(
        Exit.BAD_LAYOUT, "no tokenizer.json"
    )


@pytest.mark.parametrize(
    ("adapter", "problems"),
    [
        (lora(), []),
        (lora(width=16), ["adapter-mismatch"]),
        (lora(sides="A"), ["missing-tensor"]),
        (lora(sides=""), ["missing-tensor"]),
        (lora(r=4), ["adapter-mismatch?"]),
        (lora(r=4, rank_pattern={"q_proj": 2}), []),
        (lora(sides=("A.default", "B.default")), ["adapter-mismatch"]),
        (lora() | {"adapter_config.json": llama()["config.json"]}, ["adapter-mismatch"]),
        (lora(target_modules=[".*q_proj"]), ["adapter-mismatch?"]),
        (lora(target_modules=".*q_proj"), []),
        (lora(target_modules=["k_proj", "layers.0.self_attn.q_proj"]), []),
    ],
)
def test_an_adapter_is_held_to_the_base_that_it_is_mapped_into(adapter, problems):
    assert examined(SHARDED | under("lora", adapter), "vllm", {"pairs": ("", "lora")}).problems == problems


def test_an_adapter_that_may_be_unused_or_has_a_packed_base_is_not_refused():
    assert examined(llama() | under("lora", lora(width=16)), "vllm").problems == ["adapter-mismatch?"]
    packed = llama({name: (9, 1) if "proj" in name else shape for name, shape in SHAPES.items()}, **GPTQ)
    assert examined(packed | under("lora", lora()), "vllm", {"pairs": ("", "lora")}).problems == []


def test_an_adapter_is_held_to_the_base_that_it_names():
    named = {"base_model_name_or_path": "/mnt/models/base"}
    assert examined(lora(**named) | under("base", llama()), "transformers").problems == []
    assert examined(lora(16, **named) | under("base", llama()), "transformers").problems == [
        "adapter-mismatch"
    ]
    assert examined(lora(**named), "transformers").problems == ["missing-file"]
    assert examined(lora(**named), "transformers", {"foreign": ["base/"]}).problems == []


@pytest.mark.parametrize("options", [(), ("--server=vllm",)])
def test_an_adapter_is_held_to_the_base_in_another_destination(tmp_path, options):
    source = write_tree(
        tmp_path / "s", under("base", llama()) | under("wide", lora(16)) | under("right", lora())
    )
    base = (source / "base", tmp_path / "models")
    run(*base, source / "right", tmp_path / "right", *options).ok()
    run(*base, source / "wide", tmp_path / "wide", *options).fails(Exit.BAD_LAYOUT, "for another base model")


def test_a_remote_model_is_compared_without_its_weights(bucket, proxy):
    large = sharded(SHAPES | {"model.extra.weight": (4 * MIB,)} | {"a.weight": (4 * MIB,)})
    bucket.put(BARE | large | {shard_name(1): large[shard_name(2)]})
    run("inspect", bucket.uri(), env=bucket.env(proxy.url)).fails(Exit.BAD_LAYOUT, "hold the same tensors")
    assert proxy.sent(is_download) < MIB


def test_a_hundred_thousand_tensors_are_compared_in_under_100_mib(tmp_path, dest):
    names = (
        f"model.layers.{n}.mlp.experts.{e}.{part}_proj.weight"
        for n in range(4)
        for e in range(8500)
        for part in ("up", "down", "gate")
    )
    shapes = SHAPES | dict.fromkeys(names, (1,))
    files = without(llama(num_experts=8501), "model.safetensors") | sharded(shapes, total=4)
    measured = [sys.executable, "-Sc", PEAK_MEMORY, *COMMAND]
    result = run("inspect", write_tree(tmp_path / "source", files), "--server=vllm", command=measured)
    assert "have 8500 of" in result.stderr
    assert int(result.stdout.split()[-1]) <= 100 * 1024
