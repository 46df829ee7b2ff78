"""Saves a random model of every architecture that transformers can build with no download.

Each is saved at its default sizes and with those shrunk. One that is small enough goes under small/, by
save_pretrained. Any other goes under full/, as the header that save_pretrained would write, with no data.
"""

import contextlib
import json
import signal
import warnings
from pathlib import Path

import torch
import transformers as hf
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.models.auto import modeling_auto

TASKS = (
    *("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "CTC"),
    *("OBJECT_DETECTION", "TEXT_TO_WAVEFORM"),
)
CLASSIFIERS = ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION")
# No two sizes are equal, so that a rule cannot pass by taking one for another.
SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embed_dim"), 48),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "d_ff"), 56),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "depth"), 5),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    "decoder_layers": 3,
    "decoder_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "moe_intermediate_size": 40,
    "num_experts_per_tok": 2,
    "vocab_size": 333,
}
MAX_SMALL_PARAMETERS = 3_000_000
CPU_SECONDS = 4


def shrunk(settings):
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            small[key] = shrunk(value)
        elif type(value) is int:
            small[key] = SMALL.get(key, min(value, 300) if key.endswith("token_id") else value)
        elif isinstance(value, list) and key.endswith("layer_types"):
            small[key] = value[:5]
        else:
            small[key] = value
    return small


def save_header(model, directory):
    state = remove_tied_weights_from_state_dict(model.state_dict(), model)
    state = {name: state[name] for name in state if name not in (model._keys_to_ignore_on_save or ())}
    header = {
        name: {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [0, 0]}
        for name, tensor in revert_weight_conversion(model, state).items()
    }
    text = json.dumps(header).encode()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(directory)
    (directory / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)


def save(kind, name, is_small):
    config = hf.CONFIG_MAPPING[kind]()
    if is_small:
        config = type(config).from_dict(shrunk(config.to_dict()))
    if name.endswith("Classification"):
        config.num_labels = 7
    with torch.device("meta"):
        model = getattr(hf, name)(config)
    if is_small and model.num_parameters() < MAX_SMALL_PARAMETERS:
        getattr(hf, name)(config).to(torch.bfloat16).save_pretrained(Path("small", f"{kind}.{name}"))
    elif model.state_dict():
        save_header(model, Path("full", f"{kind}.{name}{'.shrunk' * is_small}"))


def first_class(kind, tasks):
    mappings = (getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES") for task in tasks)
    names = next((mapping[kind] for mapping in mappings if kind in mapping), None)
    return names[0] if isinstance(names, tuple) else names


def give_up(*_):
    raise TimeoutError


warnings.simplefilter("ignore")
hf.logging.set_verbosity(hf.logging.CRITICAL)
signal.signal(signal.SIGPROF, give_up)
# The first model imports most of the library, which must not be interrupted.
save("bert", "BertModel", is_small=True)
for kind in hf.CONFIG_MAPPING.keys():  # noqa: SIM118
    main = first_class(kind, [*(f"FOR_{task}_" for task in TASKS), ""])
    classifier = first_class(kind, [f"FOR_{task}_" for task in CLASSIFIERS])
    for name, is_small in ((main, False), (main, True), (classifier, True)):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        # Some have no default configuration, need another library, or do not take the small sizes.
        with contextlib.suppress(Exception):
            save(kind, name, is_small) if name else None
        signal.setitimer(signal.ITIMER_PROF, 0)
