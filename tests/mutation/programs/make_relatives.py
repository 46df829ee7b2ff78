"""Saves a tiny model for each MODEL_TYPE:CLASS in the arguments, and relatives to mix it up with."""

import shutil
import sys
from pathlib import Path

import peft
import tokenizers
import torch
import transformers as hf

SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "embedding_size"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 40),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "encoder_layers", "decoder_layers"), 4),
    **dict.fromkeys(
        ("num_attention_heads", "n_head", "encoder_attention_heads", "decoder_attention_heads"), 4
    ),
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rotary_dim": 4,
    "moe_intermediate_size": 24,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "image_size": 16,
    "patch_size": 4,
    "vocab_size": 100,
    "max_position_embeddings": 60,
    "n_positions": 60,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
RELATIVES = {
    "deeper": {key: 6 for key in SIZES if "layer" in key},
    "shallower": {key: 3 for key in SIZES if "layer" in key},
    "wider": {key: 2 * size for key, size in SIZES.items() if size in (8, 32, 40)},
    "longer": {"max_position_embeddings": 120, "n_positions": 120, "image_size": 24},
    "other-task": {"vocab_size": 150, "num_labels": 5},
    "retrained": {},
}


def built(kind, name, seed=0, **changes):
    defaults = hf.CONFIG_MAPPING[kind]().to_dict()
    settings = {key: value for key, value in (SIZES | changes).items() if key in defaults}
    if "Classification" in name:
        settings["num_labels"] = changes.get("num_labels", 3)
    torch.manual_seed(seed)
    return getattr(hf, name)(hf.CONFIG_MAPPING[kind](**settings))


def save(model, directory, shards=3):
    size = sum(4 * tensor.numel() for tensor in model.parameters())
    model.save_pretrained(directory, max_shard_size=int(1.15 * size / shards))
    if size := getattr(model.config, "vocab_size", 0):
        # The words of the test's text are spread over the vocabulary, as those of any text are.
        words = {f"w{number}": number for number in range(size)}
        for position, word in enumerate(("a", "small", "model", "loads"), 1):
            words[word] = words.pop(f"w{position * size // 4 - 1}")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w3"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    else:
        side = {"height": model.config.image_size, "width": model.config.image_size}
        hf.ViTImageProcessor(size=side).save_pretrained(directory)


for kind, name in (argument.split(":") for argument in sys.argv[1:]):
    save(built(kind, name), f"{kind}/sharded")
    save(built(kind, name), f"{kind}/resharded", shards=2.7)
    save(built(kind, name), f"{kind}/whole", shards=0.5)
    save(built(kind, name).base_model, f"{kind}/headless", shards=0.5)
    for relative, changes in RELATIVES.items():
        save(built(kind, name, seed=1, **changes), f"{kind}/{relative}")
    shutil.copytree(f"{kind}/whole", f"{kind}/pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(built(kind, name).state_dict(), f"{kind}/pickled/pytorch_model.bin")
    Path(kind, "training").mkdir()
    torch.save({"epoch": 3, "state_dict": built(kind, name).state_dict()}, f"{kind}/training/checkpoint.pt")
    adapted = peft.get_peft_model(built(kind, name), peft.LoraConfig(r=2, target_modules="all-linear"))
    adapted.save_pretrained(f"{kind}/adapter")
