"""Real libraries judge the refusals that no family of mutants covers."""

import pytest

from initializer.formats.vocabulary import token_count
from tests.layout.examining import examined
from tests.layout.formats import libraries
from tests.layout.formats.models import SAMPLES, content, opener
from tests.layout.samples import under
from tests.mutation.families.mixups import MODELS
from tests.mutation.loaders import OFFLINE, made
from tests.mutation.trials import files_in
from tests.servers.environments import transformers
from tests.support import tools

pytestmark = pytest.mark.servers

SENTENCEPIECE = """
import pathlib, sentencepiece as s
s.SentencePieceTrainer.train(
    sentence_iterator=iter(["a small model loads"] * 9), model_prefix="tokenizer", vocab_size=20,
    model_type="bpe", minloglevel=2,
)
pathlib.Path("message.model").write_text("Please sign in.")
print(s.SentencePieceProcessor("tokenizer.model").vocab_size(), flush=True)
try:
    s.SentencePieceProcessor("message.model")
except RuntimeError:
    print("refused")
"""
ADAPT = """
import sys, peft, transformers
for base in sys.argv[2:]:
    try:
        peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), sys.argv[1])
        print("loads")
    except RuntimeError as error:
        print("mismatch" if "size mismatch" in str(error) else error)
"""


def test_xgboost_3_2_does_not_load_the_old_binary_format():
    load = "import sys, xgboost; xgboost.Booster(model_file=sys.argv[1])"
    with pytest.raises(RuntimeError, match="XGBoostError"):
        tools.call(libraries.python(), "-c", load, SAMPLES / "old.bst")
    result = examined({"model.bst": content("old.bst")}, "xgbserver", runtime="xgboost==3.2.0")
    assert result.problems == ["runtime-mismatch"]


def test_sentencepiece_counts_and_refuses_as_we_do(tmp_path):
    said = tools.call(transformers() / "bin/python", "-c", SENTENCEPIECE, cwd=tmp_path).split()
    files = files_in(tmp_path)
    counts = [
        token_count(name, len(files[name]), opener(files)) for name in ("tokenizer.model", "message.model")
    ]
    assert (said, counts) == (["20", "refused"], [20, None])


def test_peft_refuses_the_adapter_that_we_refuse():
    family = made(transformers, "make_relatives.py", *MODELS) / "gemma2"
    adapter, bases = family / "adapter", (family / "sharded", family / "wider")
    said = tools.call(transformers() / "bin/python", "-c", ADAPT, adapter, *bases, env=OFFLINE).split()
    trees = (files_in(base) | under("lora", files_in(adapter)) for base in bases)
    ours = [examined(tree, "vllm", {"pairs": ("", "lora")}).problems for tree in trees]
    assert (said, ours) == (["loads", "mismatch"], [[], ["adapter-mismatch"]])
