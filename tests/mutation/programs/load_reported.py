"""A chat server on transformers, and an embedding server on sentence-transformers."""

import contextlib
import json
from pathlib import Path

import peft  # noqa: F401
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

TEXT = "a small model loads"
torch.set_num_threads(1)


def rounded(values):
    return [round(value, 4) for value in values.tolist()[:8]]


def warm(directory):
    """Import the model's classes before the fork."""
    _ = hf.AutoTokenizer, hf.AutoModelForCausalLM, hf.BertTokenizer, hf.Qwen2Tokenizer
    with contextlib.suppress(Exception):
        getattr(hf, json.loads(Path(directory, "config.json").read_text())["architectures"][0])


def chat(directory):
    """Starting with weights that the files did not supply counts as a failure."""
    torch.manual_seed(0)
    model, loading = hf.AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not loading["missing_keys"], f"weights are missing: {sorted(loading['missing_keys'])}"
    inputs = hf.AutoTokenizer.from_pretrained(directory).apply_chat_template(
        [{"role": "user", "content": TEXT}], add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.eval().generate(
        inputs["input_ids"], max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    return [reply.sequences[0, -2:].tolist(), rounded(reply.logits[0][0])]


def sentences(directory):
    """The second text is longer than the model's context."""
    vectors = SentenceTransformer(directory, device="cpu").encode([TEXT, f"{TEXT} " * 30])
    return [rounded(vector) for vector in vectors]
