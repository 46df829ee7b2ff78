"""transformers, PEFT and sentence-transformers, and vLLM's own functions for choosing weight files."""

import ast
import contextlib
import fnmatch
import glob
import json
import logging
import os
import tempfile
import types
from pathlib import Path

import numpy
import peft  # noqa: F401
import safetensors.torch
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

TEXT = "a small model loads"
torch.set_num_threads(1)


def rounded(tensor):
    return [round(value, 4) for value in tensor.flatten().tolist()[:8]]


def predict(model, directory):
    inputs = hf.AutoTokenizer.from_pretrained(directory, trust_remote_code=True)(TEXT, return_tensors="pt")
    with torch.no_grad():
        return rounded(model.eval()(**inputs)[0])


def text(directory):
    return predict(hf.AutoModel.from_pretrained(directory, trust_remote_code=True), directory)


def kserve(directory):
    """KServe's server reads the configuration before it chooses a backend."""
    return predict(
        hf.AutoModel.from_pretrained(directory, config=hf.AutoConfig.from_pretrained(directory)), directory
    )


def task(directory, auto_class):
    """A server for one task. Starting with weights that the files did not supply counts as a failure."""
    model, loading = getattr(hf, auto_class).from_pretrained(directory, output_loading_info=True)
    assert not loading["missing_keys"], f"weights are missing: {sorted(loading['missing_keys'])}"
    if "Image" in auto_class:
        image = numpy.arange(192, dtype="uint8").reshape(8, 8, 3)
        inputs = hf.AutoImageProcessor.from_pretrained(directory)(image, return_tensors="pt")
    else:
        tokens = hf.PreTrainedTokenizerFast.from_pretrained(directory)(TEXT, return_tensors="pt")["input_ids"]
        inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if "Seq2Seq" in auto_class else {})
    with torch.no_grad():
        return rounded(model.eval()(**inputs).logits[0, ..., :8].flip(0))


def warm(directory, *arguments):
    """Import the class of a model for `task` before the fork."""
    with contextlib.suppress(Exception):
        getattr(hf, json.loads(Path(directory, "config.json").read_text())["architectures"][0])


def vision(directory):
    image = numpy.arange(192, dtype="uint8").reshape(8, 8, 3)
    inputs = hf.AutoImageProcessor.from_pretrained(directory)(image, return_tensors="pt")
    with torch.no_grad():
        return rounded(hf.AutoModel.from_pretrained(directory)(**inputs)[0])


def sentence(directory):
    return rounded(SentenceTransformer(directory, device="cpu").encode(TEXT))


def vllm_functions(source):
    """vLLM cannot be imported without its GPU libraries, so its functions are compiled out of its files."""
    logger = logging.getLogger("vllm")
    logger.warning_once = logger.warning
    names = {"os": os, "glob": glob, "json": json, "fnmatch": fnmatch, "Path": Path, "logger": logger}
    names |= {
        "SAFE_WEIGHTS_INDEX_NAME": "model.safetensors.index.json",
        "SAFE_WEIGHTS_NAME": "model.safetensors",
    }
    names |= {"maybe_download_from_modelscope": lambda *_: None, "with_retry": lambda function, _: function()}
    for file, wanted in {
        "model_executor/model_loader/default_loader.py": ("_prepare_weights",),
        "model_executor/model_loader/weight_utils.py": (
            "get_safetensors_files_in",
            "filter_dup",
            "filter_files",
        ),
        "transformers_utils/repo_utils.py": ("list_repo_files", "list_filtered_repo_files"),
    }.items():
        for node in ast.walk(ast.parse(Path(source, "vllm", file).read_text())):
            if isinstance(node, ast.FunctionDef) and node.name.startswith(wanted):
                node.decorator_list = []
                exec(compile(ast.Module([node], []), file, "exec"), names)
    return names


def vllm(directory, source):
    """The files that vLLM chooses go into transformers' class, which like vLLM's needs every tensor."""
    loader = types.SimpleNamespace(load_config=types.SimpleNamespace(load_format="auto"))
    _, files, is_safetensors, _ = vllm_functions(source)["_prepare_weights"](
        loader, directory, None, None, True, None
    )
    tensors = {}
    for file in sorted(files):
        tensors |= (
            safetensors.torch.load_file(file) if is_safetensors else torch.load(file, weights_only=True)
        )
    config = hf.AutoConfig.from_pretrained(directory)
    model = getattr(hf, config.architectures[0])(config)
    model.load_state_dict(tensors)
    return predict(model, directory)


# transformers imports most of itself on first use, which should happen before the forks.
with tempfile.TemporaryDirectory() as scratch:
    config = hf.BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1, intermediate_size=4)
    hf.BertModel(config).save_pretrained(scratch)
    hf.BertTokenizer().save_pretrained(scratch)
    text(scratch)
    _ = hf.ViTModel, hf.AutoImageProcessor, hf.ViTImageProcessor
