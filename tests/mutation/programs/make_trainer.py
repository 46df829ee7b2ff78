"""Trains a small BERT for three steps with transformers' Trainer, and leaves its output folder as out/.

The argument is the size of the vocabulary, which sets the size of the weights.
"""

import sys

import torch
import transformers as hf

size = int(sys.argv[1])
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "small", "model", "loads"]
tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
torch.manual_seed(0)
config = hf.BertConfig(
    vocab_size=size,
    hidden_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
    max_position_embeddings=16,
)
examples = [{**tokenizer("a small model"), "label": number % 2} for number in range(8)]
options = hf.TrainingArguments(
    "out", max_steps=3, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
)
model = hf.BertForSequenceClassification(config)
trainer = hf.Trainer(model, options, train_dataset=examples, processing_class=tokenizer)
trainer.train()
trainer.save_model()
