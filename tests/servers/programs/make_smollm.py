"""Converts the SmolLM2 in argv[1] to GGUF, or makes random LoRA adapters for it, in the current directory."""

import json
import sys
from pathlib import Path


def gguf(source: Path) -> None:
    import gguf
    from safetensors.torch import load_file

    config = json.loads((source / "config.json").read_text())
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter("SmolLM2-Q8_0.gguf", "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary = tokenizer["model"]["vocab"]
    tokens, added = sorted(vocabulary, key=vocabulary.get), {t["content"] for t in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in added else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        array, renamed = tensor.float().numpy(), names.get_name(name, try_suffixes=(".weight",))
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of each head, where transformers rotates its two halves.
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 1:
            writer.add_tensor(renamed, array)
        else:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(renamed, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def adapters(source: Path) -> None:
    import peft
    import torch
    import transformers

    for seed, rank in ((1, 8), (2, 8), (3, 16)):
        base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=rank, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(base, config).save_pretrained(str(seed))


{"gguf": gguf, "adapters": adapters}[sys.argv[2]](Path(sys.argv[1]))
