"""Changes to a checkpoint that were left half done, on further architectures."""

import json
import re

from tests.mutation.checkpoints import Stored, Tensors, dropping, packed, shards_of, with_json, with_tensors
from tests.mutation.families.mixups import CONFIG, INDEX, Changes, Relative, families

LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def renumbered(tensors: Tensors, *sources: int | None) -> Tensors:
    """Layer N becomes a copy of layer `sources[N]`, or is left out."""
    changed = {name: tensor for name, tensor in tensors.items() if not LAYER.search(name)}
    for name, tensor in tensors.items():
        if match := LAYER.search(name):
            numbers = (str(n) for n, source in enumerate(sources) if source == int(match[0]))
            changed |= {LAYER.sub(number, name, 1): tensor for number in numbers}
    return changed


def renamed(tensors: Tensors, pattern: str, new: str) -> Tensors:
    return {re.sub(pattern, new, name, count=1): tensor for name, tensor in tensors.items()}


def grown(tensor: Stored) -> Stored:
    """With one more token."""
    return tensor.resized(101, *tensor.shape[1:]) if tensor.shape[0] == 100 else tensor


def conversions(relative: Relative) -> Changes:
    for what, change in {
        "layers counted from 1": lambda ts: renumbered(ts, None, 0, 1, 2, 3),
        "a layer pruned": lambda ts: renumbered(ts, 0, 1, 3),
        "a layer repeated": lambda ts: renumbered(ts, 0, 1, 2, 2, 3),
        "a token added": lambda ts: {name: grown(tensor) for name, tensor in ts.items()},
        "biases stripped": lambda ts: {name: ts[name] for name in ts if not name.endswith(".bias")},
        "an expert pruned": lambda ts: {name: ts[name] for name in ts if ".experts.2." not in name},
        "the last layer's MLP lost": lambda ts: {
            n: ts[n] for n in ts if not re.search(r"\.3\.(mlp|fc|inter)", n)
        },
        "Keras's names": lambda ts: renamed(ts, r"\.weight$", ".kernel"),
        "llama.cpp's names": lambda ts: renamed(ts, r"^.*?\.(\d+)\.", r"blk.\1."),
        "slashes in names": lambda ts: {name.replace(".", "/"): tensor for name, tensor in ts.items()},
        "pruning left in place": lambda ts: renamed(
            ts, r"(\.\d+\..*(proj|dense|fc\w*))\.weight$", r"\1.weight_orig"
        ),
        "activation checkpointing": lambda ts: renamed(ts, r"(\.\d+)\.", r"\1._checkpoint_wrapped_module."),
        "each layer compiled": lambda ts: renamed(ts, r"(\.\d+)\.", r"\1._orig_mod."),
        "gamma and beta": lambda ts: renamed(
            renamed(ts, r"LayerNorm\.weight", "LayerNorm.gamma"), r"LayerNorm\.bias", "LayerNorm.beta"
        ),
        "an optimiser's moments too": lambda ts: ts | {f"{name}.exp_avg": ts[name] for name in ts},
        "rotary buffers too": lambda ts: (
            ts | {"model.layers.0.self_attn.rotary_emb.inv_freq": Stored([1], bytes(4))}
        ),
    }.items():
        yield what, with_tensors(relative("whole"), change)


def settings(relative: Relative) -> Changes:
    whole = relative("whole")
    config = json.loads(whole[CONFIG])
    for what, changes in {
        "vocabulary padded": {"vocab_size": 128},
        "a padding token appended": {"pad_token_id": 100},
        "no grouped queries": {"num_key_value_heads": 4},
        "twice the heads": {"num_attention_heads": 8, "n_head": 8, "encoder_attention_heads": 8},
        "heads that do not divide": {"num_attention_heads": 5, "n_head": 5, "encoder_attention_heads": 5},
        "a larger MLP": {
            "intermediate_size": 48,
            "n_inner": 48,
            "ffn_hidden_size": 48,
            "decoder_ffn_dim": 48,
        },
        "fewer experts": {"num_local_experts": 2, "num_experts": 2},
        "attention biases": {"attention_bias": True},
        "a label added": {"id2label": {str(number): f"L{number}" for number in range(4)}},
        "a longer context": {"max_position_embeddings": 4096, "n_positions": 4096},
    }.items():
        if changes := {key: value for key, value in changes.items() if key in config}:
            yield what, with_json(whole, CONFIG, lambda old, changes=changes: old | changes)
    yield "config inside a key", with_json(whole, CONFIG, lambda old: {"config": old})
    yield "config as Python prints it", {**whole, CONFIG: repr(config).encode()}
    yield "config encoded twice", with_json(whole, CONFIG, json.dumps)


def resharding(relative: Relative) -> Changes:
    sharded = relative("sharded")
    shards = shards_of(sharded)
    from_zero = {name.replace(f"{n + 1:05}-of", f"{n:05}-of"): sharded[name] for n, name in enumerate(shards)}
    moved = {**dropping(sharded, *shards), **{f"weights/{name}": sharded[name] for name in shards}}
    yield "a shard with no tensors", {**sharded, shards[1]: packed({})}
    yield "shards counted from 0", {**dropping(sharded, *shards), **from_zero}
    yield (
        "shards shifted by one",
        {**sharded, **dict(zip(shards[1:], map(sharded.get, shards), strict=False))},
    )
    yield "an empty weight_map", with_json(sharded, INDEX, lambda index: index | {"weight_map": {}})
    yield (
        "weight_map inverted",
        with_json(
            sharded,
            INDEX,
            lambda i: i | {"weight_map": {shard: name for name, shard in i["weight_map"].items()}},
        ),
    )
    yield (
        "shards in a directory",
        with_json(
            moved,
            INDEX,
            lambda i: (
                i | {"weight_map": {name: f"weights/{shard}" for name, shard in i["weight_map"].items()}}
            ),
        ),
    )


MODELS = (
    *("falcon:FalconForCausalLM", "olmo2:Olmo2ForCausalLM", "starcoder2:Starcoder2ForCausalLM"),
    *(
        "qwen3_moe:Qwen3MoeForCausalLM",
        "gptj:GPTJForCausalLM",
        "xlm-roberta:XLMRobertaForTokenClassification",
    ),
    "pegasus:PegasusForConditionalGeneration",
)
FAMILIES = families("surgery", MODELS, conversions, settings, resharding)
