"""`make DIR SEED` saves a Llama in eight shards. `ask DIR...` prints the answer of each, as JSON."""

import json
import sys

import torch
import transformers as hf

if sys.argv[1] == "make":
    seed = int(sys.argv[3])
    torch.manual_seed(seed)
    size = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, rms_norm_eps=10.0**-seed, **size))
    model.save_pretrained(sys.argv[2], max_shard_size="11MB")
else:
    models = map(hf.AutoModelForCausalLM.from_pretrained, sys.argv[2:])
    print(json.dumps([model(torch.tensor([[1, 2, 3]])).logits[0, -1, :8].tolist() for model in models]))
