"""Faults and harmless oddities from public bug reports on Hugging Face models, adapters and encoders.

The comment on each kind says what was reported. The loader alone decides whether a mutant works.
"""

import functools
import json
import math
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tests.mutation.checkpoints import Stored, dropping, packed, shards_of, with_json, with_tensors
from tests.mutation.families import Family
from tests.mutation.families.mixups import CONFIG, INDEX, WEIGHTS, Changes, Relative
from tests.mutation.families.surgery import renamed
from tests.mutation.loaders import Forking, made
from tests.mutation.mutants import Files, Mutant
from tests.mutation.trials import files_in
from tests.servers.environments import transformers

TOKENIZER, TOKENIZER_CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
POOLING, ENCODER_CONFIG = "1_Pooling/config.json", "sentence_bert_config.json"


def family(model_type: str, original: str, function: str, *kinds: Callable[[Relative], Changes]) -> Family:
    def directory(relative: str) -> Path:
        return made(transformers, "make_reported.py") / model_type / relative

    def special(*_: Files) -> Iterator[Mutant]:
        relative = functools.cache(lambda name: files_in(directory(name)))
        return (Mutant(what, "", files) for changes in kinds for what, files in changes(relative))

    return Family(
        f"reported-{original}-{model_type}",
        "transformers",
        functools.partial(directory, original),
        Forking(transformers, "load_reported.py", function),
        special=special,
        is_special_only=True,
    )


def setting(files: Files, path: str, **values: Any) -> Files:
    return with_json(files, path, lambda old: old | values)


def replacing(files: Files, path: str, old: bytes, new: bytes) -> Files:
    assert old in files[path]
    return {**files, path: files[path].replace(old, new)}


def tokenizers(relative: Relative) -> Changes:
    whole = relative("whole")
    # Fine-tuning tools that copy a fixed list of files lose the template's own file.
    yield "chat template left behind", dropping(whole, TEMPLATE)
    # An edited system prompt ends its string early.
    yield "apostrophe in the chat template", replacing(whole, TEMPLATE, b"You are", b"You're")
    # The first conversions of LLaMA spelt the class so, and fine-tunes inherited it.
    yield "unknown tokenizer class", setting(whole, TOKENIZER_CONFIG, tokenizer_class="LLaMATokenizer")
    # Saved by a newer tokenizers library, or a fork: "data did not match any variant".
    yield "unknown tokenizer step", setting(whole, TOKENIZER, pre_tokenizer={"type": "ScriptSplit"})
    # Vocabulary trimmers remove tokens that the merges still produce.
    bpe = json.loads(whole[TOKENIZER])["model"]
    kept = {token: number for token, number in bpe["vocab"].items() if number < len(bpe["vocab"]) - 5}
    yield "vocabulary pruned, merges kept", setting(whole, TOKENIZER, model=bpe | {"vocab": kept})
    # A chat token was added, and resize_token_embeddings was not called.
    yield "token without an embedding", relative("new-tokens")


def configs(relative: Relative) -> Changes:
    whole = relative("whole")
    config = json.loads(whole[CONFIG])
    # A compression tool wrote its version and nothing else.
    yield "quantisation without a method", setting(whole, CONFIG, quantization_config={"version": "0.6.0"})
    # Published configurations have a scaling type that lacks its factor.
    rope, linear = config["rope_parameters"], {"rope_type": "linear"}
    scaled = rope | linear if "rope_type" in rope else {name: own | linear for name, own in rope.items()}
    yield "rope scaling without a factor", setting(whole, CONFIG, rope_parameters=scaled)
    # The list also covers a prediction layer, or layers that were pruned.
    types = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
    yield "more layer types than layers", setting(whole, CONFIG, layer_types=[*types, types[-1]])
    # Tools outside Python write 12.0 as 12, which strict validation has rejected.
    text = json.loads(whole[CONFIG], parse_float=lambda n: int(float(n)) if n.endswith(".0") else float(n))
    yield "whole floats as integers", with_json(whole, CONFIG, lambda _: text)


def weights(relative: Relative) -> Changes:
    def diverged(tensor: Stored) -> Stored:
        return Stored(tensor.shape, struct.pack("<f", math.nan) * math.prod(tensor.shape))

    # Training overflowed, and the merge carried the result into the projections.
    yield (
        "NaN weights",
        with_tensors(
            relative("whole"), lambda ts: {n: diverged(t) if "v_proj" in n else t for n, t in ts.items()}
        ),
    )
    # The model inside a PeftModel was saved without merge_and_unload, so names have "base_layer".
    yield "LoRA layers saved unmerged", relative("unmerged")
    # torch.load has refused argparse.Namespace since weights_only became its default.
    yield "training arguments in the pickle", relative("with-arguments")


def oddities(relative: Relative) -> Changes:
    whole, sharded = relative("whole"), relative("sharded")
    # MLX and plain save_file write no format.
    blank = b'"__metadata__":{"format":"pt"},'
    yield "safetensors without metadata", replacing(whole, WEIGHTS, blank, b" " * len(blank))
    # Llama 2 and Vicuna were published so.
    yield (
        "sampling settings without sampling",
        setting(whole, "generation_config.json", do_sample=False, temperature=0.9, top_p=0.6),
    )
    # SmolLM3 marks replies for training, with a tag that plain Jinja lacks.
    content = b"{{ message['content'] }}"
    tagged = b"{% generation %}" + content + b"{% endgeneration %}"
    yield "generation tags in the chat template", replacing(whole, TEMPLATE, content, tagged)
    # A merge dropped the prediction layer, and kept its line in the index.
    names = json.loads(sharded[INDEX])["weight_map"] | {"mtp.fc.weight": shards_of(sharded)[-1]}
    yield "index lists an unused, absent tensor", setting(sharded, INDEX, weight_map=names)
    # transformers 5 writes a list where transformers 4 wants a mapping.
    yield (
        "special tokens as a list",
        setting(whole, TOKENIZER_CONFIG, extra_special_tokens=["<|im_start|>", "<|im_end|>"]),
    )
    # Qwen pads its embeddings beyond the tokenizer.
    size = json.loads(whole[CONFIG])["vocab_size"]
    yield (
        "more embeddings than tokens",
        with_tensors(
            setting(whole, CONFIG, vocab_size=384),
            lambda ts: {n: t.resized(384, t.shape[1]) if t.shape[0] == size else t for n, t in ts.items()},
        ),
    )


def adapters(relative: Relative) -> Changes:
    adapter = relative("adapter")
    # Trainer under ZeRO-3 wrote a file of 40 bytes.
    yield "adapter with no tensors", {**adapter, ADAPTER: packed({})}
    for what, (pattern, new) in {
        # The state dictionary was saved directly, and not by PEFT.
        "adapter's name in its tensors": (r"(lora_[AB])\.", r"\1.ranking."),
        # Trained through a multimodal wrapper, and served on the text model, or the reverse.
        "adapter for a wrapped model": (r"\.layers\.", ".language_model.layers."),
    }.items():
        yield what, with_tensors(adapter, functools.partial(renamed, pattern=pattern, new=new), ADAPTER)
    # People rename config.json when told that adapter_config.json is missing.
    yield "model's config as the adapter's", {**adapter, ADAPTER_CONFIG: relative("whole")[CONFIG]}
    # A pattern counts as one only when it is not in a list.
    yield "target pattern in a list", setting(adapter, ADAPTER_CONFIG, target_modules=[".*[qv]_proj"])
    # Harmless: keys of other releases of PEFT.
    yield (
        "adapter settings of another release",
        setting(adapter, ADAPTER_CONFIG, enable_lora=None, merge_weights=False),
    )


def encoders(relative: Relative) -> Changes:
    model = relative("sentence")
    # Files were downloaded one by one, and the wrong config.json went into the folder.
    yield "model's config as the pooling's", {**model, POOLING: model[CONFIG]}
    # SGPT was published with a pooling mode from a fork.
    old = {"word_embedding_dimension": 32, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    fork = old | {"pooling_mode_mean_tokens": False, "pooling_mode_learntmean_tokens": True}
    yield "pooling mode of a fork", with_json(model, POOLING, lambda _: fork)
    # The limit was raised beyond the position embeddings, so long texts fail.
    yield "sequence limit beyond the positions", setting(model, ENCODER_CONFIG, max_seq_length=512)
    # Harmless: most published encoders have the settings of release 2.
    model = with_json(model, POOLING, lambda _: old)
    model = with_json(model, ENCODER_CONFIG, lambda _: {"max_seq_length": 64, "do_lower_case": False})
    yield (
        "encoder settings of an old release",
        with_json(
            model,
            "modules.json",
            lambda ms: [m | {"type": f"sentence_transformers.models.{m['type'].split('.')[-1]}"} for m in ms],
        ),
    )


CHAT = ("qwen2", "granite", "gemma3_text", "cohere2", "stablelm", "smollm3")
ENCODERS = ("mpnet", "distilbert", "albert", "deberta-v2")
FAMILIES = [
    *(family(name, "whole", "chat", tokenizers, configs, weights, oddities) for name in CHAT),
    *(family(name, "adapter", "chat", adapters) for name in CHAT),
    *(family(name, "sentence", "sentences", encoders) for name in ENCODERS),
]
