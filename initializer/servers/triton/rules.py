"""Why Triton would refuse a config that parses.

A backend may complete a config from the model, so a tensor with no type or dimensions is no fault here.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from initializer.servers.triton.text_format import Message

_FLAG_VALUES = ("int32_false_true", "fp32_false_true", "bool_false_true")
_MAX_DIMENSIONS = 64


def faults(config: Message) -> Iterator[str]:
    if config["max_batch_size"] < 0:
        yield "max_batch_size is negative"
    for tensor in (*config["input"], *config["output"]):
        yield from (f"the tensor {tensor['name'][:100]} {fault}" for fault in _tensor_faults(tensor))
    for entry in (*config["batch_input"], *config["batch_output"]):
        if len(entry["source_input"]) != 1:
            yield "a batch_input or batch_output must have exactly one source_input"
    for group in config["instance_group"]:
        if group["gpus"] and group["kind"] in ("KIND_CPU", "KIND_MODEL"):
            yield f"an instance_group of {group['kind']} lists gpus"
    if config["response_cache"]["enable"] and (
        "sequence_batching" in config or config["model_transaction_policy"]["decoupled"]
    ):
        yield "response_cache cannot be used with sequence_batching or a decoupled model"
    yield from _batching_faults(config)
    yield from _control_faults(config["sequence_batching"]["control_input"])
    if config["platform"] == "ensemble":
        yield from _ensemble_faults(config)
    elif "ensemble_scheduling" in config:
        yield 'ensemble_scheduling needs platform: "ensemble"'


def _tensor_faults(tensor: Message) -> Iterator[str]:
    dims, shape = tensor["dims"], tensor["reshape"]["shape"]
    is_reshaped = dims and "reshape" in tensor and len(dims) + len(shape) < _MAX_DIMENSIONS
    if any(length < 1 and length != -1 for length in (*dims, *shape)):
        yield "has a dimension that is neither positive nor -1"
    elif is_reshaped and _fixed_sizes(dims) != _fixed_sizes(shape):
        yield "has different sizes in dims and reshape"
    if dims and len(dims) != 3 and tensor.get("format") in ("FORMAT_NHWC", "FORMAT_NCHW"):
        yield f"is in {tensor['format']}, which needs three dims"


def _fixed_sizes(dims: Sequence[int]) -> list[int]:
    """The number of elements before, between and after the dimensions of variable size."""
    sizes = [1]
    for is_variable, run in groupby(dims, lambda length: length == -1):
        if is_variable:
            sizes += [1] * len(list(run))
        else:
            sizes[-1] = math.prod(run)
    return sizes


def _batching_faults(config: Message) -> Iterator[str]:
    dynamic, sequence = config["dynamic_batching"], config["sequence_batching"]
    preferred = (*dynamic["preferred_batch_size"], *sequence["oldest"]["preferred_batch_size"])
    if any(not 0 < size <= config["max_batch_size"] for size in preferred):
        yield "each preferred_batch_size must be between 1 and max_batch_size"
    levels, by_level = dynamic["priority_levels"], dynamic["priority_queue_policy"]
    used = (dynamic["default_priority_level"], *(pair["key"] for pair in by_level))
    if levels and any(not 0 < level <= levels for level in used):
        yield "default_priority_level and each priority_queue_policy must be between 1 and priority_levels"
    policies = (dynamic["default_queue_policy"], *(pair["value"] for pair in by_level))
    delays = any(p["default_timeout_microseconds"] and p["timeout_action"] == "DELAY" for p in policies)
    if dynamic["preserve_ordering"] and (levels > 1 or delays):
        yield "preserve_ordering allows neither several priority_levels nor the timeout_action DELAY"
    if not 0 <= sequence["direct"]["minimum_slot_utilization"] <= 1:
        yield "minimum_slot_utilization must be between 0 and 1"


def _control_faults(inputs: Sequence[Message]) -> Iterator[str]:
    names = [tensor["name"] for tensor in inputs]
    if "" in names or len(set(names)) < len(names):
        yield "each control_input needs a name of its own"
    controls = [control for tensor in inputs for control in tensor["control"]]
    yield from (f"{kind} is given twice" for kind, n in Counter(c["kind"] for c in controls).items() if n > 1)
    for control in controls:
        lengths = [len(control[key]) for key in _FLAG_VALUES if control[key]]
        if control["kind"].endswith(("_START", "_READY", "_END")) and lengths != [2]:
            yield f"{control['kind']} needs two values in exactly one of {', '.join(_FLAG_VALUES)}"


def _ensemble_faults(config: Message) -> Iterator[str]:
    for key in ("backend", "instance_group", "model_warmup"):
        if config[key]:
            yield f"an ensemble cannot have {key}"
    if "optimization" in config:
        yield "an ensemble cannot have optimization"
    if any(not t["dims"] or t["data_type"] == "TYPE_INVALID" for t in (*config["input"], *config["output"])):
        yield "each input and output of an ensemble needs data_type and dims"
    if not (steps := config["ensemble_scheduling"]["step"]):
        yield "an ensemble needs ensemble_scheduling with at least one step"
    elif not all(step["model_name"] and step["input_map"] and step["output_map"] for step in steps):
        yield "each step needs model_name, input_map and output_map"
    else:
        yield from _flow_faults(config, steps)


def _flow_faults(config: Message, steps: Sequence[Message]) -> Iterator[str]:
    """Every tensor must be written once, from the inputs onward, and then be read or be an output."""
    reads = [set({pair["key"]: pair["value"] for pair in step["input_map"]}.values()) for step in steps]
    writes = [list({pair["key"]: pair["value"] for pair in step["output_map"]}.values()) for step in steps]
    written = Counter(name for names in writes for name in names)
    readers = defaultdict(list)
    for number, names in enumerate(reads):
        for name in names:
            readers[name].append(number)
    inputs, outputs = ({tensor["name"] for tensor in config[key]} for key in ("input", "output"))
    ready, waiting = set(), list(inputs)
    while waiting:
        if (name := waiting.pop()) not in ready:
            ready.add(name)
            for number in readers.get(name, ()):
                reads[number].remove(name)
                waiting += () if reads[number] else writes[number]
    for names, fault in (
        ({name for name, count in written.items() if count > 1}, "is written by more than one step"),
        ((outputs | readers.keys()) - ready, "cannot be computed from the ensemble's inputs"),
        ((inputs | written.keys()) - outputs - readers.keys(), "is never used"),
    ):
        if names:
            yield f"the tensor {min(names)[:100]} {fault}"
