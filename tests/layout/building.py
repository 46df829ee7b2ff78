"""Builds checkpoints and graphs of any shape, with real headers and zeros for weights."""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]

INDEX = "model.safetensors.index.json"
LLAMA_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "tie_word_embeddings": False,
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FLOAT, INT64 = 1, 7


def checkpoint(shapes: Shapes, packed: str | tuple[str, ...] = ()) -> bytes:
    """A safetensors file. The tensors whose names end in `packed` are integers."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        kind = "I16" if name.endswith(packed) else "F16"
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(end)


def llama_shapes(layers: int = 4, width: int = 8) -> dict[str, tuple[int, ...]]:
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (width // 2, width),
        "mlp.down_proj": (width, 12),
    }
    return {
        "model.embed_tokens.weight": (20, width),
        **{f"model.layers.{n}.{name}.weight": layer[name] for n in range(layers) for name in layer},
        "model.norm.weight": (width,),
        "lm_head.weight": (20, width),
    }


def as_json(value: object) -> bytes:
    return json.dumps(value).encode()


def tokenizer(tokens: int) -> bytes:
    added = [{"id": number, "content": f"<{number}>"} for number in range(tokens, tokens + 50)]
    return as_json({"added_tokens": added, "model": {"vocab": {f't"{n}': n for n in range(tokens)}}})


def llama(
    shapes: Shapes | None = None, packed: str | tuple[str, ...] = (), **settings: Any
) -> dict[str, bytes]:
    return {
        "config.json": as_json(LLAMA_CONFIG | settings),
        "model.safetensors": checkpoint(llama_shapes() if shapes is None else shapes, packed),
        "tokenizer.json": tokenizer(20),
    }


def shard_name(number: int, total: int = 2) -> str:
    return f"model-{number:05}-of-{total:05}.safetensors"


def sharded(shapes: Shapes, total: int = 2, lost: str | tuple[str, ...] = ()) -> dict[str, bytes]:
    """Shards and their index. The tensors whose names start with `lost` are only in the index."""
    names = list(shapes)
    shards = {
        name: shard_name(1 + position * total // len(names), total) for position, name in enumerate(names)
    }
    contents: dict[str, dict[str, tuple[int, ...]]] = {shard: {} for shard in shards.values()}
    for name in (name for name in names if not name.startswith(lost)):
        contents[shards[name]][name] = shapes[name]
    files = {shard: checkpoint(tensors) for shard, tensors in contents.items()}
    return files | {INDEX: as_json({"metadata": {}, "weight_map": shards})}


def lora(width: int = 8, sides: Iterable[str] = "AB", **settings: Any) -> dict[str, bytes]:
    shapes = {"A": (2, width), "B": (width, 2)}
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    return {
        "adapter_config.json": as_json({"peft_type": "LORA", "r": 2} | settings),
        "adapter_model.safetensors": checkpoint(
            {f"{module}.lora_{side}.weight": shapes[side[0]] for side in sides}
        ),
    }


def gguf(shapes: Shapes, metadata: Mapping[str, int | str | list[str]]) -> bytes:
    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value)) + value.encode()

    def typed(value: int | str | list[str]) -> bytes:
        if isinstance(value, list):
            return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(text, value))
        return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<I", 8) + text(value)

    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(metadata)), 0
    header += b"".join(text(key) + typed(value) for key, value in metadata.items())
    for name, shape in shapes.items():
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)
        offset += 32 * math.ceil(math.prod(shape) / 8)
    return header + bytes(-len(header) % 32 + offset)


def field(number: int, value: int | bytes) -> bytes:
    """One field of a protobuf message."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def value_info(name: str, kind: int, *shape: int | str) -> bytes:
    """An ONNX graph's input or output."""
    sizes = (field(1, size) if isinstance(size, int) else field(2, size.encode()) for size in shape)
    tensor = field(1, kind) + field(2, b"".join(field(1, size) for size in sizes))
    return field(1, name.encode()) + field(2, field(1, tensor))


def graph(inputs: list[bytes], outputs: list[bytes], defaults: tuple[str, ...] = ()) -> bytes:
    """An ONNX model with no nodes."""
    parts = [field(5, field(8, name.encode())) for name in defaults]
    parts += [field(11, value) for value in inputs] + [field(12, value) for value in outputs]
    return field(1, 9) + field(2, b"test") + field(7, b"".join(parts)) + field(8, field(2, 17))


def sentencepiece(pieces: int) -> bytes:
    return b"".join(field(1, field(1, b"piece%d" % number)) for number in range(pieces)) + field(2, b"")
