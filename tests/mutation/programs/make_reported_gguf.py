"""Saves a tiny random GGUF model of each architecture in the arguments, as ARCHITECTURE/KIND/."""

import sys
from pathlib import Path

import gguf
import numpy

WIDTH, HEADS, MLP, BLOCKS = 64, 2, 96, 2
MERGES = ["s m", "a l", "m o", "d e", "l o"]
TOKENS = ["<|endoftext|>", "Ġ", "Ċ", *"abcdefghijklmnopqrstuvwxyz", *(m.replace(" ", "") for m in MERGES)]
KINDS = {
    "original": {},
    # Converters warn that they found no merges, and write the file all the same.
    "GGUF without merges": {"merges": []},
    # A fine-tune grew the embeddings, and the converter read the base model's tokenizer.
    "GGUF with more embeddings than tokens": {"tokens": TOKENS[:-1], "merges": MERGES[:-1]},
    # The count includes a prediction layer that the converter left out.
    "GGUF that counts an absent block": {"blocks": BLOCKS + 1},
    # The converter kept tensors that the architecture does not use.
    "GGUF with unused tensors": {"extra": {"blk.0.attn_rot_embd.weight": (16,)}},
    # Harmless: -1 for "no such token", written as an unsigned number.
    "GGUF with a padding token of -1": {"padding": 2**32 - 1},
    # Harmless: the tags for training on replies alone, which some template engines lack.
    "GGUF with generation tags": {
        "template": "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    },
}


def shapes(architecture):
    block = {f"attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    block |= {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,), "ffn_down.weight": (WIDTH, MLP)}
    block |= {"ffn_gate.weight": (MLP, WIDTH), "ffn_up.weight": (MLP, WIDTH)}
    whole = {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    if architecture != "gemma":
        whole["output.weight"] = (len(TOKENS), WIDTH)
    if architecture == "qwen3":
        block |= {f"attn_{name}_norm.weight": (WIDTH // HEADS,) for name in "qk"}
    return whole | {f"blk.{n}.{name}": shape for n in range(BLOCKS) for name, shape in block.items()}


def save(path, architecture, tokens=TOKENS, merges=MERGES, blocks=BLOCKS, extra=(), padding=0, template=""):
    path.parent.mkdir(parents=True)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(blocks)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL, *[gguf.TokenType.NORMAL] * (len(tokens) - 1)])
    if merges:
        writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_pad_token_id(padding)
    writer.add_chat_template(template or "{% for m in messages %}{{ m.content }}{% endfor %}")
    random = numpy.random.default_rng(0)
    for name, shape in (shapes(architecture) | dict(extra)).items():
        writer.add_tensor(name, random.normal(len(shape) == 1, 0.2, shape).astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


for name in sys.argv[1:]:
    for kind, changes in KINDS.items():
        save(Path(name, kind, "model.gguf"), name, **changes)
