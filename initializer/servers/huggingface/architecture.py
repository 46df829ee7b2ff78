"""Holds a checkpoint's tensors to the model that its config.json describes.

No architecture is known here. The rules use the names that transformers gives to settings and to tensors
across its models, and each applies only if both names are there. tests/mutation/test_architectures.py runs
them on every architecture that transformers has.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

from initializer.formats.reading import Tensor
from initializer.layout.checkpoint import DEPTH_SETTINGS, NUMBERED, is_untied, text_settings
from initializer.layout.names import listed

# The tensors of each layer by the rest of their names, by the layer's number.
_Layers = Mapping[int, Mapping[str, Tensor]]

_EMBEDDINGS = re.compile(
    r"(|.*?\.)(?:embed_tokens|(?:embeddings\.)?word_embeddings|wte|embed_in|shared|tok_embeddings)\.weight"
)
_LAYERS = r"(?:encoder\.|decoder\.|transformer\.)?(?:layers?|h|blocks?)\."
# A layer of a transformer or of a state space model has one of these, and one of convolutions does not.
_MIXES_TOKENS = re.compile(r"(?i)att[ne]|mixer|layernorm")
# A setting under each of its names, how the names of the tensors that it shapes end, and the axis.
_OUTER_SIZES = (
    (
        ("max_position_embeddings", "n_positions"),
        (".position_embeddings.weight", ".embed_positions.weight", ".wpe.weight"),
        0,
    ),
    (("type_vocab_size",), (".token_type_embeddings.weight",), 0),
    (("patch_size",), (".patch_embeddings.projection.weight",), -1),
)
_LAYER_SIZES = (
    (("intermediate_size",), ("mlp.down_proj.weight", "mlp.dense_4h_to_h.weight", "output.dense.weight"), 1),
    (("intermediate_size", "ffn_dim", "decoder_ffn_dim"), ("fc2.weight", "mlp.fc2.weight"), 1),
    (("ffn_hidden_size",), ("mlp.dense_4h_to_h.weight",), 1),
    (("n_inner",), ("mlp.c_proj.weight", "mlp.fc_out.weight"), 1),
    (("d_ff",), ("layer.1.DenseReluDense.wo.weight",), 1),
    (("moe_intermediate_size",), ("mlp.experts.0.down_proj.weight",), 1),
    (("intermediate_size",), ("block_sparse_moe.experts.0.w2.weight",), 1),
)
_WIDTH = ("hidden_size", "d_model", "n_embd", "dim")
_DEPTH_OF_PART = {
    "encoder.": ("encoder_layers", "num_layers"),
    "decoder.": ("decoder_layers", "num_decoder_layers"),
}
_NUMBERS = ("vocab_size", "hidden_size", "d_model", "n_embd", "num_hidden_layers", "num_attention_heads")
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_EXPERT = re.compile(r"(.*\bexperts\.)(\d{1,6})\.(.+)")
# Settings which say that layers reuse the weights of others, or have lost some.
_IRREGULAR = re.compile(r"shared_layers|layers?_shar|loop|cycle|recurr|pruned")
# What DistributedDataParallel, torch.compile and PEFT put into the names of a model that they wrap.
_WRAPPED = re.compile(r"^module\.|^base_model\.model\.")
# The same inside a name, also from FSDP and activation checkpointing.
_WRAPPED_PART = re.compile(r"\b_orig_mod\.|_wrapped_module\.|\.base_layer\.weight$")
_CLASSIFIER = re.compile(r"For(?:Sequence|Token|Image)Classification$")
_LANGUAGE_MODEL = ("ForCausalLM", "LMHeadModel", "ForMaskedLM")
# Some models keep this many positions for padding.
_MAX_EXTRA_POSITIONS = 2
# Besides its patches, an image has tokens for its class and for registers.
_MAX_EXTRA_PATCHES = 8


class ConfiguredModel:
    """A config.json beside the tensors that are to fill its model."""

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self._config, self._settings, self._tensors = config, text_settings(config), tensors
        classes = config.get("architectures")
        self._class = str(classes[0]) if isinstance(classes, list) and classes else ""
        # It has further models inside, such as a vision tower, whose tensors have the same usual names.
        self._is_composite = any(
            key != "quantization_config" and isinstance(value, dict) and _describes_model(value)
            for key, value in config.items()
        )
        # Quantisers reshape the matrices that they pack, whatever type they give them.
        self._is_quantised = any(
            "quant" in key and value for key, value in (*config.items(), *self._settings.items())
        )
        self._outer: dict[str, Tensor] = {}
        self._lists: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
        names: dict[str, str] = {}
        for name, tensor in tensors.items():
            if match := NUMBERED.match(name):
                self._lists[match[1]][int(match[2])][names.setdefault(match[3], match[3])] = tensor
            else:
                self._outer[name] = tensor
        self._embeddings = {n: t for n, t in self._outer.items() if _EMBEDDINGS.fullmatch(n)}
        self._is_packed = not all(tensor.is_float for tensor in self._embeddings.values())
        self._sizes = {size for tensor in set(tensors.values()) for size in tensor.shape}

    @property
    def vocabulary_size(self) -> int:
        """How many tokens the model can take, or 0 if it has no embeddings under a usual name."""
        return max((t.shape[0] for t in self._embeddings.values() if len(t.shape) == 2), default=0)

    def mismatches(self, *, needs_head: bool) -> Iterator[str]:
        """Yield the ways in which the tensors do not fill the model.

        Without `needs_head`, the model is loaded without the output layer of its `architectures`.
        """
        if quoted := [key for key in _NUMBERS if isinstance(self._settings.get(key), str)]:
            yield f"{listed(quoted)} must be written as numbers, without quotes"
        yield from self._rope_mismatches()
        if not self._tensors:
            yield "the weights hold no tensor"
            return
        if (wrapped := self._wrapped_name()) is not None:
            yield f"the weights were saved from a wrapper around the model, with names such as {wrapped}"
            return
        yield from self._outer_mismatches()
        if not self._is_composite and self._setting(*DEPTH_SETTINGS, "encoder_layers")[0]:
            yield from self._absent_parts()
        for prefix, layers in self._layers.items():
            yield from self._depth_mismatches(prefix, layers)
            yield from self._expert_mismatches(prefix, layers)
            if not self._is_quantised:
                yield from self._layer_mismatches(prefix, layers)
                yield from self._width_mismatches(prefix, layers)
                yield from self._attention_mismatches(prefix, layers)
        if needs_head and not self._is_composite:
            yield from self._head_mismatches()

    def unused_layers(self) -> Iterator[str]:
        """Yield each list with more layers than the model has, unless those are for predicting ahead."""
        if not any(value for key, value in self._settings.items() if re.search("mtp|nextn", key)):
            for prefix, layers in self._layers.items():
                key, count = self._depth(prefix)
                if key and max(layers) >= count:
                    yield f"{key} is {count}, and the weights go on to {prefix}{max(layers)}"

    def _rope_mismatches(self) -> Iterator[str]:
        """Check that a scaling of rotary positions has its factor. Each type of layer may have a scaling."""
        for key in ("rope_scaling", "rope_parameters"):
            if isinstance(rope := self._settings.get(key), dict):
                for own in (rope, *(value for value in rope.values() if isinstance(value, dict))):
                    kind = own.get("rope_type", own.get("type"))
                    if kind in ("linear", "dynamic", "llama3") and {"factor", "alpha"}.isdisjoint(own):
                        yield f"{key} is of the type {kind}, and has no factor"

    def _setting(self, *names: str) -> tuple[str, int]:
        """Return the first of these settings that is a positive number, or ("", 0)."""
        found = ((name, self._settings.get(name)) for name in names)
        return next(((name, value) for name, value in found if type(value) is int and value > 0), ("", 0))

    def _depth(self, prefix: str) -> tuple[str, int]:
        has_parts = bool(self._setting(*_DEPTH_OF_PART["decoder."])[0])
        parts = (names for part, names in _DEPTH_OF_PART.items() if part in prefix)
        # A config may hold several of these names, of which its model reads one.
        found = filter(all, map(self._setting, next(parts, ()) if has_parts else DEPTH_SETTINGS))
        return min(found, key=lambda setting: setting[1], default=("", 0))

    @cached_property
    def _layers(self) -> dict[str, _Layers]:
        """The lists of layers that the settings describe. In a composite they lie beside the embeddings."""
        parents = [re.escape(_EMBEDDINGS.sub(r"\1", name)) for name in self._embeddings]
        if "depths" in self._settings or (
            self._is_composite and (len(parents) != 1 or self._settings is self._config)
        ):
            return {}
        pattern = re.compile((parents[0] if self._is_composite else r"(?:\w+\.)?") + _LAYERS)
        found: dict[str, _Layers] = {
            prefix: layers
            for prefix, layers in self._lists.items()
            if pattern.fullmatch(prefix) and any(map(_MIXES_TOKENS.search, layers[min(layers)]))
        }
        # Of several lists, only an encoder and a decoder show which settings are theirs.
        return found if len(found) == 1 or self._setting(*_DEPTH_OF_PART["decoder."])[0] else {}

    def _wrapped_name(self) -> str | None:
        """Return a tensor's name if the names are those of a module that holds the model."""
        first = next(iter(self._tensors))
        prefix = first.partition(".")[0] + "."
        # A model's layers are at most one name deep, and that name is one of these.
        own = "|".join(("model", "transformer", re.escape(str(self._config.get("model_type")))))
        too_deep = re.compile(rf"{re.escape(prefix)}(?:{own})\.{_LAYERS}")
        is_held = (
            "For" in self._class
            and not (self._is_composite or self._layers)
            and any(map(too_deep.fullmatch, self._lists))
        )
        if all(_WRAPPED.search(name) or (is_held and name.startswith(prefix)) for name in self._tensors):
            return first
        return next(filter(_WRAPPED_PART.search, self._tensors), None)

    def _wrong_size(self, names: tuple[str, ...], tensors: Mapping[str, Tensor], axis: int) -> Iterator[str]:
        """Yield a mismatch if no tensor at all has a setting's size, as a model may derive others."""
        key, size = self._setting(*names)
        extra = _MAX_EXTRA_POSITIONS if "position" in key else 0
        stated = (size for _, size in map(self._setting, names) if size)
        is_used = any(not self._sizes.isdisjoint(range(size, size + extra + 1)) for size in stated)
        for name, tensor in tensors.items() if key and not is_used else ():
            if tensor.is_float:
                yield f"{key} is {size}, and {name} has the shape {list(tensor.shape)}"
                return

    def _outer_mismatches(self) -> Iterator[str]:
        if self._settings is self._config and self._is_composite:
            return
        key, size = self._setting("vocab_size")
        # Embeddings may have further rows, as for images, if the output layer has the vocabulary's size.
        if key and not any(tensor.shape[:1] == (size,) for tensor in self._outer.values()):
            for name, tensor in islice(self._embeddings.items(), 1) if not self._is_packed else ():
                yield f"{key} is {size}, and {name} has the shape {list(tensor.shape)}"
        yield from self._wrong_size(_WIDTH, self._embeddings, 1)
        if self._is_composite:
            return
        for names, endings, axis in _OUTER_SIZES:
            yield from self._wrong_size(
                names, {n: t for n, t in self._outer.items() if f".{n}".endswith(endings)}, axis
            )
        width = self._setting(*_WIDTH)[1]
        for name, tensor in self._embeddings.items():
            if tensor.shape == (width, size) != (size, width):
                yield f"{name} has the shape {list(tensor.shape)}, which is that of its transpose"
            # Embeddings of another width than the model's have a setting of their own.
            elif (
                width
                and tensor.is_float
                and tensor.shape[1:]
                and tensor.shape[1] not in self._settings.values()
            ):
                yield f"no setting gives the width of {name}, which has the shape {list(tensor.shape)}"
        side, patch = self._setting("image_size")[1], self._setting("patch_size")[1]
        if side and patch and self._class.endswith("ForImageClassification"):
            patches = (side // patch) ** 2
            for name, tensor in self._outer.items():
                rows = tensor.shape[1] if len(tensor.shape) == 3 else patches
                if name.endswith(".position_embeddings") and not 0 <= rows - patches <= _MAX_EXTRA_PATCHES:
                    yield f"image_size gives {patches} patches, and {name} has the shape {list(tensor.shape)}"

    def _absent_parts(self) -> Iterator[str]:
        """Yield what every model with layers and these settings has, and the weights lack."""
        ranks = {len(tensor.shape) for tensor in set(self._tensors.values())}
        size = self._setting("vocab_size")[1]
        is_text = self._class.endswith(_LANGUAGE_MODEL) or "type_vocab_size" in self._settings
        # A head puts the model under a prefix, which its layers share with its embeddings.
        parents = tuple("".join(_EMBEDDINGS.sub(r"\1", name).partition(".")[:2]) for name in self._embeddings)
        if max(ranks) < 2:
            yield "the weights hold no matrix"
        elif not any(name.endswith(".weight") for name in self._tensors):
            yield f"the tensors have another framework's names, such as {next(iter(self._tensors))}"
        elif is_text and any(name.endswith(".weight_orig") for name in self._tensors):
            yield "the weights were saved while PyTorch's pruning was in place, as weight_orig"
        elif (
            "For" in self._class and parents and not any(prefix.startswith(parents) for prefix in self._lists)
        ):
            yield f"the weights have no layers beside {next(iter(self._embeddings))}"
        elif is_text and not self._embeddings and max(self._sizes) < size:
            yield f"vocab_size is {size}, and the weights have no embeddings of that size"
        elif 1 not in ranks and any(key.startswith("layer_norm_eps") for key in self._settings):
            yield "the weights hold only matrices, and no norm"

    def _depth_mismatches(self, prefix: str, layers: _Layers) -> Iterator[str]:
        key, count = self._depth(prefix)
        if not key or any(value for name, value in self._settings.items() if _IRREGULAR.search(name)):
            return
        if absent := [n for n in range(min(count, len(layers) + 8)) if n not in layers]:
            yield f"{key} is {count}, and the weights have no {listed([f'{prefix}{n}' for n in absent])}"
        used = {number: layer for number, layer in layers.items() if number < count}
        # Many models give the first layer a form of its own.
        for number, problem in _odd_layers(prefix, used, by_shape=not self._is_quantised):
            if number and not self._is_singled_out(number, count):
                yield problem

    def _is_singled_out(self, number: int, count: int) -> bool:
        """Whether a list in the settings names this layer, or gives it a value that few others have."""
        for value in self._settings.values():
            if isinstance(value, list) and len(value) == count:
                if value.count(value[number]) == 1:
                    return True
            elif isinstance(value, list) and len(value) in (1, count - 1) and isinstance(value[0], int):
                return True
        return False

    def _layer_mismatches(self, prefix: str, layers: _Layers) -> Iterator[str]:
        for names, endings, axis in _LAYER_SIZES:
            found = {
                f"{prefix}{n}.{e}": layer[e] for n, layer in layers.items() for e in endings if e in layer
            }
            yield from self._wrong_size(names, found, axis)

    def _width_mismatches(self, prefix: str, layers: _Layers) -> Iterator[str]:
        """Check that each layer works at the model's width, if some do. A shard may be from a wider model."""
        key, width = self._setting(*_WIDTH)
        others = [n for n, layer in layers.items() if not any(width in t.shape for t in layer.values())]
        # Only a model for images widens from layer to layer.
        if key and self._embeddings and 0 < len(others) < len(layers):
            yield f"{key} is {width}, and no tensor of {prefix}{min(others)} has that size"

    def _attention_mismatches(self, prefix: str, layers: _Layers) -> Iterator[str]:
        """Check the projections of a decoder's attention, unless other settings for heads may shape them."""
        heads, shared, width = (self._setting(name)[1] for name in _HEADS)
        has_others = any(re.search("head|linear|lora", key) and key not in _HEADS for key in self._settings)
        if has_others or not (heads and shared) or "For" not in self._class:
            return
        problems = []
        for number, layer in layers.items():
            query, key = (layer.get(f"self_attn.{part}_proj.weight") for part in "qk")
            if query and key and query.shape and key.shape:
                # A gate for the attention's output doubles the rows of the query's projection.
                output = layer.get("self_attn.o_proj.weight")
                has_gate = bool(output and output.shape[1:] == (query.shape[0] / 2,))
                fits = query.shape[0] * shared == (1 + has_gate) * key.shape[0] * heads
                if fits and (not width or key.shape[0] == shared * width):
                    return
                rows = f"{query.shape[0]} rows in q_proj and {key.shape[0]} in k_proj"
                problems.append(f"{prefix}{number}.self_attn has {rows}")
        if problems:
            settings = ", ".join(
                f"{name} is {self._settings[name]}" for name in _HEADS if self._setting(name)[0]
            )
            yield f"{settings}, and {problems[0]}"

    def _expert_mismatches(self, prefix: str, layers: _Layers) -> Iterator[str]:
        key, count = self._setting(*_EXPERTS)
        for number, layer in layers.items() if key else ():
            groups: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
            for match in filter(None, map(_EXPERT.match, layer)):
                groups[f"{prefix}{number}.{match[1]}"][int(match[2])][match[3]] = layer[match[0]]
            for group, experts in groups.items() if number < self._depth(prefix)[1] else ():
                # A quantiser may number the shared experts after the others.
                if len(experts) < count or (len(experts) > count and not self._is_quantised):
                    yield f"{key} is {count}, and the weights have {len(experts)} of {group}*"
                yield from (problem for _, problem in _odd_layers(group, experts, by_shape=False))

    def _head_mismatches(self) -> Iterator[str]:
        rows = Counter(tensor.shape[0] for tensor in self._tensors.values() if len(tensor.shape) > 1)
        labels = self._config.get("id2label")
        counts = {len(labels) if isinstance(labels, dict) else 2, self._setting("num_labels")[1]}
        # vLLM can also make a classifier of some rows of the embeddings.
        is_classifier = _CLASSIFIER.search(self._class) and "classifier_from_token" not in self._config
        if is_classifier and not self._is_quantised and counts.isdisjoint(rows):
            yield f"{self._class} has {max(counts)} labels, and the weights have no classifier of that size"
        # Weights with no prefix were saved from the model without its head, as for embeddings.
        if self._class.endswith("ForCausalLM") and not any(map(re.compile(_LAYERS).fullmatch, self._lists)):
            size = self._setting("vocab_size")[1]
            modules = {
                name.rpartition(".")[0] for name, tensor in self._tensors.items() if size in tensor.shape
            }
            has_packed_head = any("lm_head." in name and not t.is_float for name, t in self._outer.items())
            if is_untied(self._config) and len(modules) == 1 and not has_packed_head:
                yield f"tie_word_embeddings is false, and only {modules.pop()} has the size of the vocabulary"
            has_norms = any("input_layernorm.weight" in layers.get(0, ()) for layers in self._layers.values())
            if has_norms and not any(len(tensor.shape) == 1 for tensor in self._outer.values()):
                yield "the weights have no norm after the last layer"


def _describes_model(settings: Mapping[str, Any]) -> bool:
    return any(key in settings for key in ("model_type", *_WIDTH, *DEPTH_SETTINGS))


def _odd_layers(prefix: str, layers: _Layers, *, by_shape: bool) -> Iterator[tuple[int, str]]:
    """Yield each layer that lacks a tensor which all of the others have, or has it in another shape.

    A layer with a tensor of its own is of another kind, and is not compared.
    """
    others = len(layers) - 1
    if others < 2:
        return
    names = Counter(name for layer in layers.values() for name in layer)
    shapes = Counter(item for layer in layers.values() for item in layer.items())
    usual = {
        name: tensor
        for (name, tensor), n in shapes.items()
        if n == others and name.endswith((".weight", ".bias"))
    }
    for number, layer in layers.items() if usual else ():
        if all(names[name] > 1 for name in layer):
            for name, tensor in usual.items():
                if name not in layer:
                    yield (
                        number,
                        f"the weights have no {prefix}{number}.{name}, which the others of {prefix}* have",
                    )
                elif by_shape and layer[name].shape != tensor.shape:
                    own, expected = list(layer[name].shape), list(tensor.shape)
                    yield (
                        number,
                        f"{prefix}{number}.{name} has the shape {own}, and the others have {expected}",
                    )
