"""What is known about the model server's container."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

from initializer.core.environment import Environment

PREDICTOR = "predictor"
# Among the withheld names, this stands for envFrom, which may set any variable.
ANY_NAME = "*"
# `$(NAME)`, which Kubernetes expands, or a shell's `${NAME}` or `$NAME`.
REFERENCE = re.compile(r"\$\((\w+)\)|\$\{(\w+)\}|\$([A-Za-z_]\w*)")

# An absolute path in a flag, a shell script or JSON. It does not match inside a URL or a relative path.
_PATH = re.compile(r"""(?:(?<![\w/.:-])|(?<=file://))/[^\s"',;=\\)\]}]+""")
# vLLM's adapters and draft model, with every value up to the next flag.
_ADDITIONS = re.compile(r"--(?:lora.modules|speculative.config).*?(?=\s--|\Z)", re.DOTALL)
# Expansion stops here, as variables that refer to each other can multiply without bound.
_MAX_EXPANDED = 2**18


@dataclass(frozen=True, kw_only=True)
class ServerContainer:
    read_from: Literal["variables", "pod"]
    image: str
    # "container": its arguments and variables were read. "pod": only the pod's labels and annotations were.
    # "image": someone named an image, which stands for that image with its stock arguments.
    known: Literal["container", "pod", "image"] = "container"
    # The pod's part in its service: a predictor, a transformer, an explainer or a tokenizer.
    role: str = PREDICTOR
    # The name by which clients call the model: the InferenceService's, or the Seldon node's.
    service: str = ""
    # The command and arguments, one on each line, and NAME=value lines. Both may hold keys.
    arguments: str = field(default="", repr=False)
    variables: str = field(default="", repr=False)
    # The names of the variables that are set to a value that we were not given.
    withheld: frozenset[str] = frozenset()
    # "remounted" if it has the model's volume at another path or subPath than we do, and "reused" if a
    # later init container mounts that volume.
    volume: str = ""

    @classmethod
    def from_environment(cls, env: Environment) -> Self:
        """Read the variables that the policy in k8s/auto sets, or the few that k8s/kserve can."""

        def has(*names: str) -> bool:
            return any(f"STORAGE_SERVER_{name}" in env for name in names)

        # An empty variable counts as unset, but the policy always names the initializer that it replaced.
        is_read = has("ARGS", "ENV", "WITHHELD_ENV", "INITIALIZER")
        return cls(
            read_from="variables",
            image=env["STORAGE_SERVER_IMAGE"],
            known="container" if is_read else "pod" if has("SERVICE", "ROLE") else "image",
            role=env.get("STORAGE_SERVER_ROLE", PREDICTOR).lower(),
            service=env.get("STORAGE_SERVER_SERVICE", ""),
            arguments=env.get("STORAGE_SERVER_ARGS", ""),
            variables=env.get("STORAGE_SERVER_ENV", ""),
            withheld=frozenset(env.get("STORAGE_SERVER_WITHHELD_ENV", "").split()),
            volume=env.get("STORAGE_SERVER_VOLUME", ""),
        )

    @cached_property
    def values(self) -> Mapping[str, str]:
        """The variables by name, each expanded from those before it as Kubernetes does."""
        values: dict[str, str] = {}
        room = _MAX_EXPANDED
        for name, value in re.findall(r"^(\w+)=(.*?)(?=^\w+=|\Z)", self.variables, re.MULTILINE | re.DOTALL):
            values[name] = _expand(value.strip(), values, room)
            room -= len(values[name])
        return values

    @cached_property
    def assigned(self) -> frozenset[str]:
        """The variables that a shell script in the arguments gives a value of its own."""
        return frozenset(re.findall(r"(?<![^\s;&|(\"'])(\w+)\+?=", self.arguments))

    @cached_property
    def command(self) -> str:
        """The arguments, with each variable that we know replaced by its value."""
        known = {name: value for name, value in self.values.items() if name not in self.assigned}
        return _expand(self.arguments, known, _MAX_EXPANDED)

    def is_withheld(self, name: str) -> bool:
        """Whether the pod may set this variable to a value that we were not given."""
        return name in self.withheld or (ANY_NAME in self.withheld and name not in self.values)

    def has_flag(self, flag: str) -> bool:
        """`flag` is `--name` or `--name=value`. Servers take both `--a-b` and `--a_b`.

        A value that comes from an unknown variable may be the one that is asked for.
        """
        name, _, value = flag.partition("=")
        pattern = re.escape(name).replace(r"\-", "[-_]")
        pattern += rf"""(?:=|\s+)["']?(?:{re.escape(value)}(?![\w-])|\$)""" if value else r"(?![\w-])"
        return re.search(rf"""(?<![^\s="']){pattern}""", self._text(), re.IGNORECASE) is not None

    def flag_value(self, flag: str) -> str | None:
        """The last value of `--flag=value` or `--flag value`, as in argparse. A shell script may hold it."""
        values = re.findall(rf"""(?<!\S){flag}(?:=|\s+)["']?([^\s"']+)""", self.command)
        return values[-1] if values else None

    def paths(self, *, with_adapters: bool = True) -> set[str]:
        """Every absolute path that the arguments and variables mention."""
        return paths_in(self._text() if with_adapters else _ADDITIONS.sub("", self._text()))

    def _text(self) -> str:
        """A variable such as VLLM_ADDITIONAL_ARGS holds more arguments."""
        return "\n".join((self.command, *self.values.values()))


def paths_in(text: str) -> set[str]:
    return {posixpath.normpath(path) for path in _PATH.findall(text)}


def _expand(text: str, values: Mapping[str, str], room: int) -> str:
    """A reference stays as it is written if its value is unknown, or is longer than the `room` left."""

    def value_of(reference: re.Match[str]) -> str:
        nonlocal room
        value = values.get(reference[1] or reference[2] or reference[3])
        if value is None or len(value) > room:
            return reference[0]
        room -= len(value)
        return value

    return REFERENCE.sub(value_of, text)
