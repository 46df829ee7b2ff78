"""What a config.pbtxt says, reduced to what the checks need, and how to set its version policy."""

import difflib
import functools
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from initializer.servers.triton import rules, text_format
from initializer.servers.triton.text_format import Message, Unknown
from initializer.servers.triton.version_policy import VersionPolicy

_MAX_FAULTS = 5


class Tensor(NamedTuple):
    # "TYPE_INVALID" and () where the config leaves them to the backend.
    data_type: str
    dims: tuple[int, ...]
    is_optional: bool


class Step(NamedTuple):
    model: str
    # -1 stands for the latest.
    version: int
    # The ensemble's tensor, by the name that the step's model has for it.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


class Config(NamedTuple):
    name: str
    platform: str
    backend: str
    runtime: str
    default_model_filename: str
    max_batch_size: int
    policy: VersionPolicy
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    steps: tuple[Step, ...]
    parameters: Mapping[str, str]
    # Relative to the model's directory. The data is for warm-up and for initial states.
    label_files: tuple[str, ...]
    data_files: tuple[str, ...]
    # The model file's name for each kind of GPU.
    files_by_gpu: tuple[str, ...]
    # A repository agent may fetch, decrypt or replace the model's files.
    has_agents: bool
    # Why every Triton would refuse the config.
    faults: tuple[str, ...]
    # Names that no Triton knows, each with the name that was probably meant.
    misspelt: tuple[tuple[str, str], ...]
    # Names that a newer Triton may know.
    unknown: tuple[str, ...]


@functools.lru_cache(maxsize=64)
def parse(content: bytes) -> Config:
    """Raises InvalidConfig. Empty content gives Triton's defaults."""
    config, unknown, _ = text_format.parse(content.decode("latin-1"))
    meant = {item.name: _meant(item) for item in unknown}
    is_ensemble = "ensemble_scheduling" in config
    return Config(
        **{key: config[key] for key in ("name", "platform", "backend", "runtime", "default_model_filename")},
        max_batch_size=config["max_batch_size"],
        policy=_policy(config),
        inputs={tensor["name"]: _tensor(tensor, is_ensemble) for tensor in config["input"]},
        outputs={tensor["name"]: _tensor(tensor, is_ensemble) for tensor in config["output"]},
        steps=tuple(
            Step(step["model_name"], step["model_version"], _map(step["input_map"]), _map(step["output_map"]))
            for step in config["ensemble_scheduling"]["step"]
        ),
        parameters={pair["key"]: pair["value"]["string_value"] for pair in config["parameters"]},
        label_files=tuple(dict.fromkeys(filter(None, (t["label_filename"] for t in config["output"])))),
        data_files=tuple(dict.fromkeys(_data_files(config))),
        files_by_gpu=tuple(_map(config["cc_model_filenames"]).values()),
        has_agents=bool(config["model_repository_agents"]["agents"]),
        faults=tuple(islice(rules.faults(config), _MAX_FAULTS)),
        misspelt=tuple((name, other) for name, other in meant.items() if other),
        unknown=tuple(sorted(name for name, other in meant.items() if not other)),
    )


def with_policy(content: bytes, policy: VersionPolicy) -> bytes:
    """Every byte outside the version_policy field stays as it is."""
    text = content.decode("latin-1")
    if span := text_format.parse(text).spans.get("version_policy"):
        text = text[: span[0]] + policy.as_field() + text[span[1] :]
    else:
        newline = "\r\n" if "\r\n" in text else "\n"
        text += ("" if not text or text.endswith("\n") else newline) + policy.as_field() + newline
    return text.encode("latin-1")


def _map(pairs: list[Message]) -> dict[str, str]:
    return {pair["key"]: pair["value"] for pair in pairs}


def _tensor(tensor: Message, is_ensemble: bool) -> Tensor:
    """An ensemble's steps see its tensors after the reshape."""
    dims = tensor["reshape"]["shape"] if is_ensemble and "reshape" in tensor else tensor["dims"]
    return Tensor(tensor["data_type"], tuple(dims), bool(tensor.get("optional")))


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


def _meant(unknown: Unknown) -> str | None:
    """The known name of which this one is a slip. No release would add a name so close to an old one."""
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
