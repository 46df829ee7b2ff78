"""Saves tiny chat models, their adapters and sentence encoders, as MODEL_TYPE/RELATIVE/."""

import argparse
import shutil
from pathlib import Path

import peft
import tokenizers
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer, models

CHAT = ("qwen2", "granite", "gemma3_text", "cohere2", "stablelm", "smollm3")
ENCODERS = ("mpnet", "distilbert", "albert", "deberta-v2")
TEXT = "a small model loads system user assistant You are helpful.\n"
TEMPLATE = (
    "{{ '<|im_start|>system\\nYou are helpful.<|im_end|>\\n' }}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' }}{{ message['content'] }}{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SIZES = {
    **dict.fromkeys(("hidden_size", "dim", "embedding_size", "pooler_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "hidden_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "n_layers"), 3),
    **dict.fromkeys(("num_attention_heads", "n_heads"), 4),
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 66,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def config_of(kind, tokenizer):
    defaults = hf.CONFIG_MAPPING[kind]().to_dict()
    sizes = {key: value for key, value in SIZES.items() if key in defaults}
    torch.manual_seed(0)
    return hf.CONFIG_MAPPING[kind](vocab_size=len(tokenizer), **sizes)


def chat_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator([TEXT], trainer)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def save_chat(kind):
    tokenizer = chat_tokenizer()
    model = hf.AutoModelForCausalLM.from_config(config_of(kind, tokenizer))
    model.save_pretrained(f"{kind}/whole")
    model.save_pretrained(f"{kind}/sharded", max_shard_size="80KB")
    for relative in ("whole", "sharded", "adapter"):
        tokenizer.save_pretrained(f"{kind}/{relative}")
    for relative in ("with-arguments", "unmerged", "new-tokens"):
        shutil.copytree(f"{kind}/whole", f"{kind}/{relative}")

    Path(kind, "with-arguments/model.safetensors").unlink()
    state = model.state_dict() | {"args": argparse.Namespace(lr=0.001)}
    torch.save(state, f"{kind}/with-arguments/pytorch_model.bin")

    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("<|im_start|>", "<|turn|>")
    tokenizer.save_pretrained(f"{kind}/new-tokens")

    lora = peft.LoraConfig(
        r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    base = hf.AutoModelForCausalLM.from_pretrained(Path(kind, "whole").resolve())
    adapted = peft.get_peft_model(base, lora)
    adapted.save_pretrained(f"{kind}/adapter")
    adapted.get_base_model().save_pretrained(f"{kind}/unmerged")


def save_encoder(kind):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "small", "model", "loads"]
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    hf.AutoModel.from_config(config_of(kind, tokenizer)).save_pretrained(f"{kind}/bare")
    tokenizer.save_pretrained(f"{kind}/bare")
    steps = [models.Transformer(f"{kind}/bare", max_seq_length=64), models.Pooling(32), models.Normalize()]
    SentenceTransformer(modules=steps).save(f"{kind}/sentence", create_model_card=False)


for name in CHAT:
    save_chat(name)
for name in ENCODERS:
    save_encoder(name)
