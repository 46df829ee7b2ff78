"""Reads a config.pbtxt, validates it by Triton's rules, and sets its version policy."""

import difflib
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Literal, NamedTuple

from initializer.core.errors import BadConfig
from initializer.layout.names import TRITON_FILES
from initializer.servers.triton import text_format
from initializer.servers.triton.text_format import Message, Unknown

_FLAG_VALUES = ("int32_false_true", "fp32_false_true", "bool_false_true")
# The backend and the default file of each platform.
PLATFORMS = {
    "tensorflow_savedmodel": ("tensorflow", "model.savedmodel"),
    "tensorflow_graphdef": ("tensorflow", "model.graphdef"),
    "tensorrt_plan": ("tensorrt", "model.plan"),
    "onnxruntime_onnx": ("onnxruntime", "model.onnx"),
    "pytorch_libtorch": ("pytorch", "model.pt"),
    "torch_aoti": ("pytorch", "model.pt2"),
    "ensemble": ("ensemble", ""),
}
# Only early releases have these.
_OLD_PLATFORMS = ("custom", "caffe2_netdef")
_MAX_DIMENSIONS = 64
_MAX_ERRORS = 5


class VersionPolicy(NamedTuple):
    """Which of a model's versions Triton serves. The default, like Triton's, is the latest alone."""

    kind: Literal["all", "latest", "specific"] = "latest"
    # For "latest", how many.
    numbers: tuple[int, ...] = (1,)

    @classmethod
    def parse(cls, text: str) -> "VersionPolicy":
        """Parse the value of --version-policy, or raise BadConfig."""
        word = re.sub(r"\s*([:,])\s*", r"\1", text.strip().lower())
        if word == "all":
            return cls("all", ())
        if match := re.fullmatch(r"latest(?::([1-9]\d{0,8}))?", word, re.ASCII):
            return cls("latest", (int(match[1] or 1),))
        if re.fullmatch(r"\d{1,18}(,\d{1,18})*", word, re.ASCII):
            return cls("specific", tuple(sorted({int(number) for number in word.split(",")})))
        raise BadConfig(
            f"--version-policy (STORAGE_VERSION_POLICY) is {text!r}",
            "set it to all, to latest:N, or to versions such as 1,3.",
        )

    def served(self, present: Collection[int]) -> tuple[int, ...]:
        versions = sorted(present)
        if self.kind == "specific":
            return tuple(sorted(set(versions) & set(self.numbers)))
        return tuple(versions if self.kind == "all" else versions[max(0, len(versions) - self.numbers[0]) :])

    def as_field(self) -> str:
        """Return the policy as a field of config.pbtxt."""
        numbers = ", ".join(map(str, self.numbers))
        body = {"all": "", "latest": f" num_versions: {numbers} ", "specific": f" versions: [{numbers}] "}
        return f"version_policy: {{ {self.kind}: {{{body[self.kind]}}} }}"

    def __str__(self) -> str:
        numbers = ",".join(map(str, self.numbers))
        return {"all": "all", "latest": f"latest:{numbers}", "specific": numbers}[self.kind]


class Tensor(NamedTuple):
    """An input or an output of a model."""

    # "TYPE_INVALID" and () where the config leaves them to the backend.
    data_type: str
    dims: tuple[int, ...]
    is_optional: bool
    # The dimensions that the backend sees, which are those of the reshape if there is one.
    shape: tuple[int, ...]
    # It is ragged or a batch_output, so the backend does not hold it to `shape`.
    is_irregular: bool


class EnsembleStep(NamedTuple):
    """One call of a model by an ensemble."""

    model: str
    # -1 stands for the latest.
    version: int
    # The ensemble's tensor, by the name that the step's model has for it.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


class Config(NamedTuple):
    """The parts of a config.pbtxt that the checks need."""

    name: str
    platform: str
    backend: str
    runtime: str
    default_model_filename: str
    max_batch_size: int
    policy: VersionPolicy
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    steps: tuple[EnsembleStep, ...]
    parameters: Mapping[str, str]
    # Relative to the model's directory. The data is for warm-up and for initial states.
    label_files: tuple[str, ...]
    data_files: tuple[str, ...]
    # The model file's name for each kind of GPU.
    files_by_gpu: tuple[str, ...]
    # A repository agent may fetch, decrypt or replace the model's files.
    has_agents: bool
    # The scheduler supplies inputs of its own, for batches or sequences.
    has_implicit_inputs: bool
    # Why every Triton would refuse the config.
    errors: tuple[str, ...]
    # Names that no Triton knows, each with the name that was probably intended.
    misspelt: tuple[tuple[str, str], ...]
    # Names that a newer Triton may know.
    unknown: tuple[str, ...]


@functools.lru_cache(maxsize=64)
def parse(content: bytes) -> Config:
    """Parse a config, or raise InvalidConfig. Empty content gives Triton's defaults."""
    config, unknown, _ = text_format.parse(content.decode("latin-1"))
    intended = {item.name: _intended_name(item) for item in unknown}
    return Config(
        **{key: config[key] for key in ("name", "platform", "backend", "runtime", "default_model_filename")},
        max_batch_size=config["max_batch_size"],
        policy=_policy(config),
        inputs={tensor["name"]: _tensor(config, tensor) for tensor in config["input"]},
        outputs={tensor["name"]: _tensor(config, tensor) for tensor in config["output"]},
        steps=tuple(
            EnsembleStep(
                step["model_name"], step["model_version"], _map(step["input_map"]), _map(step["output_map"])
            )
            for step in config["ensemble_scheduling"]["step"]
        ),
        parameters={pair["key"]: pair["value"]["string_value"] for pair in config["parameters"]},
        label_files=tuple(dict.fromkeys(filter(None, (t["label_filename"] for t in config["output"])))),
        data_files=tuple(dict.fromkeys(_data_files(config))),
        files_by_gpu=tuple(_map(config["cc_model_filenames"]).values()),
        has_agents=bool(config["model_repository_agents"]["agents"]),
        has_implicit_inputs=bool(config["batch_input"]) or "sequence_batching" in config,
        errors=tuple(islice(_config_errors(config), _MAX_ERRORS)),
        misspelt=tuple((name, other) for name, other in intended.items() if other),
        unknown=tuple(sorted(name for name, other in intended.items() if not other)),
    )


def with_policy(content: bytes, policy: VersionPolicy) -> bytes:
    """Return the config with this version policy. Every byte outside that field stays as it is."""
    text = content.decode("latin-1")
    if span := text_format.parse(text).spans.get("version_policy"):
        text = text[: span[0]] + policy.as_field() + text[span[1] :]
    else:
        newline = "\r\n" if "\r\n" in text else "\n"
        text += ("" if not text or text.endswith("\n") else newline) + policy.as_field() + newline
    return text.encode("latin-1")


def _map(pairs: list[Message]) -> dict[str, str]:
    return {pair["key"]: pair["value"] for pair in pairs}


def _tensor(config: Message, tensor: Message) -> Tensor:
    """Read a tensor. An ensemble's steps see its tensors after the reshape."""
    shape = tuple(tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"])
    dims = shape if "ensemble_scheduling" in config else tuple(tensor["dims"])
    is_irregular = bool(tensor.get("allow_ragged_batch") or config["batch_output"])
    return Tensor(tensor["data_type"], dims, bool(tensor.get("optional")), shape, is_irregular)


def _policy(config: Message) -> VersionPolicy:
    if "version_policy" not in config:
        return VersionPolicy()
    policy = config["version_policy"]
    if "specific" in policy:
        return VersionPolicy("specific", tuple(sorted(set(policy["specific"]["versions"]))))
    if "latest" in policy:
        return VersionPolicy("latest", (policy["latest"]["num_versions"],))
    return VersionPolicy("all", ())


def _data_files(config: Message) -> Iterator[str]:
    # Triton skips a sample whose batch size is zero.
    for sample in (sample for sample in config["model_warmup"] if sample["batch_size"]):
        yield from (
            f"warmup/{name}" for pair in sample["inputs"] if (name := pair["value"]["input_data_file"])
        )
    for state in config["sequence_batching"]["state"]:
        yield from (
            f"initial_state/{name}" for initial in state["initial_state"] if (name := initial["data_file"])
        )


def _intended_name(unknown: Unknown) -> str | None:
    """Return the known name that this one misspells. No release would add a name so close to an old one."""
    if not unknown.is_field:
        # An enum's values share their first word, such as TYPE_.
        prefix = unknown.known[0][: unknown.known[0].find("_") + 1]
        if unknown.name.startswith(prefix) and unknown.name.isupper():
            return None
        return difflib.get_close_matches(prefix + unknown.name.upper(), unknown.known, 1, 0)[0]
    name = unknown.name.lower().replace("_", "")
    for known in unknown.known:
        shorter, longer = sorted((name, known.replace("_", "")), key=len)
        one_less = (longer[:n] + longer[n + 1 :] for n in range(len(longer)))
        if sorted(shorter) == sorted(longer) or shorter in one_less:
            return known
    return None


def _config_errors(config: Message) -> Iterator[str]:
    """Yield the reasons why Triton would refuse a config that parses.

    A tensor with no type or dimensions passes, since a backend may complete the config from the model.
    """
    if config["max_batch_size"] < 0:
        yield "max_batch_size is negative"
    for tensor in (*config["input"], *config["output"]):
        yield from (f"the tensor {tensor['name'][:100]} {problem}" for problem in _tensor_errors(tensor))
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
    yield from _platform_errors(config)
    yield from _batching_errors(config)
    yield from _control_errors(config["sequence_batching"]["control_input"])
    if config["platform"] == "ensemble":
        yield from _ensemble_errors(config)
    elif "ensemble_scheduling" in config:
        yield 'ensemble_scheduling needs platform: "ensemble"'


def _platform_errors(config: Message) -> Iterator[str]:
    """Check the platform. A backend with no platform of its own, such as Python's, takes any."""
    platform = config["platform"]
    backend = config["backend"] or TRITON_FILES.get(config["default_model_filename"], "")
    own = [name for name, (implied, _) in PLATFORMS.items() if implied == backend]
    if not platform or platform in (*own, *_OLD_PLATFORMS, "libtorch", "ensemble"):
        return
    if own and (config["backend"] or platform not in PLATFORMS):
        yield f'the {backend} backend needs platform: "{own[0]}" or none, not "{platform[:100]}"'
    elif not backend and platform in TRITON_FILES.values():
        yield f'{platform} is a backend and not a platform, so it needs backend: "{platform}"'
    elif not backend and platform not in PLATFORMS:
        yield f'there is no platform "{platform[:100]}", only {", ".join(PLATFORMS)}'


def _tensor_errors(tensor: Message) -> Iterator[str]:
    dims, shape = tensor["dims"], tensor["reshape"]["shape"]
    is_reshaped = dims and "reshape" in tensor and len(dims) + len(shape) < _MAX_DIMENSIONS
    if any(length < 1 and length != -1 for length in (*dims, *shape)):
        yield "has a dimension that is neither positive nor -1"
    elif is_reshaped and _fixed_sizes(dims) != _fixed_sizes(shape):
        yield "has different sizes in dims and reshape"
    if dims and len(dims) != 3 and tensor.get("format") in ("FORMAT_NHWC", "FORMAT_NCHW"):
        yield f"is in {tensor['format']}, which needs three dims"


def _fixed_sizes(dims: Sequence[int]) -> list[int]:
    """Return the number of elements before, between and after the dimensions of variable size."""
    sizes = [1]
    for is_variable, run in groupby(dims, lambda length: length == -1):
        if is_variable:
            sizes += [1] * len(list(run))
        else:
            sizes[-1] = math.prod(run)
    return sizes


def _batching_errors(config: Message) -> Iterator[str]:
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


def _control_errors(inputs: Sequence[Message]) -> Iterator[str]:
    names = [tensor["name"] for tensor in inputs]
    if "" in names or len(set(names)) < len(names):
        yield "each control_input needs a name of its own"
    controls = [control for tensor in inputs for control in tensor["control"]]
    yield from (f"{kind} is given twice" for kind, n in Counter(c["kind"] for c in controls).items() if n > 1)
    for control in controls:
        lengths = [len(control[key]) for key in _FLAG_VALUES if control[key]]
        if control["kind"].endswith(("_START", "_READY", "_END")) and lengths != [2]:
            yield f"{control['kind']} needs two values in exactly one of {', '.join(_FLAG_VALUES)}"


def _ensemble_errors(config: Message) -> Iterator[str]:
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
        yield from _flow_errors(config, steps)


def _flow_errors(config: Message, steps: Sequence[Message]) -> Iterator[str]:
    """Check that each tensor is written once, follows from the inputs, and is then read or is an output."""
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
    for names, problem in (
        ({name for name, count in written.items() if count > 1}, "is written by more than one step"),
        ((outputs | readers.keys()) - ready, "cannot be computed from the ensemble's inputs"),
        ((inputs | written.keys()) - outputs - readers.keys(), "is never used"),
    ):
        if names:
            yield f"the tensor {min(names)[:100]} {problem}"
