"""Saves tiny Hugging Face models under new/, and others like them under old/. Nothing is downloaded."""

import importlib
import shutil
import sys
from pathlib import Path

import peft
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer, models

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "small", "model", "loads"]
SIZE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
CODE = {
    "configuration_own.py": "from transformers import BertConfig\n\n\n"
    'class OwnConfig(BertConfig):\n    model_type = "own"\n',
    "layers_own.py": "def doubled(values):\n    return 2 * values\n",
    "modeling_own.py": "from transformers import BertModel\n\nfrom .configuration_own import OwnConfig\n"
    "from .layers_own import doubled\n\n\nclass OwnModel(BertModel):\n    config_class = OwnConfig\n\n"
    "    def forward(self, **inputs):\n        return (doubled(super().forward(**inputs)[0]),)\n",
}

tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
Path("own").mkdir()
for name, text in CODE.items():
    Path("own", name).write_text(text)
sys.path.append(".")
own = importlib.import_module("own.modeling_own")
own.OwnConfig.register_for_auto_class()
own.OwnModel.register_for_auto_class()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)


for seed, age in enumerate(("new", "old")):
    torch.manual_seed(seed)
    bert = hf.BertModel(hf.BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **SIZE))
    save(bert, f"{age}/plain")
    save(bert, f"{age}/sharded", max_shard_size="8KB")
    shutil.copytree(f"{age}/plain", f"{age}/bin", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(bert.state_dict(), f"{age}/bin/pytorch_model.bin")
    save(
        own.OwnModel(own.OwnConfig(vocab_size=len(WORDS), max_position_embeddings=16, **SIZE)), f"{age}/code"
    )

    base = hf.BertModel.from_pretrained(Path(age, "plain").resolve())
    save(peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)), f"{age}/adapter")

    hf.ViTModel(hf.ViTConfig(image_size=8, patch_size=4, **SIZE)).save_pretrained(f"{age}/vision")
    hf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(f"{age}/vision")

    steps = [models.Transformer(f"{age}/plain"), models.Pooling(16), models.Dense(16, 4), models.Normalize()]
    SentenceTransformer(modules=steps).save(f"{age}/sentence", create_model_card=False)
