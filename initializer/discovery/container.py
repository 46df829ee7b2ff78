"""The model server's container, and the paths that its command tells the server to load."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal, Self

from initializer.core.environment import Environment
from initializer.servers import registry
from initializer.servers.registry import LaunchSpec

PREDICTOR = "predictor"
# The variable in which the webhook hands over its `Conclusions`.
CONCLUSIONS_VARIABLE = "STORAGE_SERVER_CONCLUSIONS"
# Among the withheld names, this stands for envFrom, which may set any variable.
ANY_NAME = "*"
# `$(NAME)`, which Kubernetes expands, or a shell's `${NAME}` or `$NAME`.
_REFERENCE = re.compile(r"\$\((\w+)\)|\$\{(\w+)\}|\$([A-Za-z_]\w*)")

# An absolute path in a flag, a shell script or JSON. It does not match inside a URL or a relative path.
_PATH = re.compile(r"""(?:(?<![\w/.:-])|(?<=file://))/[^\s"',;=\\)\]}]+""")
# The flags for adapters and for a draft model, with every value up to the next flag.
_ADAPTER_ARGUMENTS = re.compile(r"--(?:lora.modules|speculative.config).*?(?=\s--|\Z)", re.DOTALL)
# Arguments are read up to this length, and so are variables, as a pod waits for its admission meanwhile.
_MAX_CHARACTERS = 30_000
# Expansion stops here, as variables that refer to each other can multiply without bound.
_MAX_EXPANDED_CHARACTERS = 2**16
_SHELL_OR_SCRIPT = re.compile(r"\S*(?:sh|\.py|python[\d.]*)(?: |$)")
_HOLDS_ARGUMENTS = re.compile("ARG|OPT|FLAG|PARAM", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ServerContainer:
    """What is known about the container that loads the model."""

    read_from: Literal["variables", "pod"]
    image: str
    # "container": its arguments and variables were read. "pod": only the pod's labels and annotations were.
    # "image": someone named an image, which stands for that image with its stock arguments.
    known: Literal["container", "pod", "image"] = "container"
    # The pod's role in its service: a predictor, a transformer, an explainer or a tokenizer.
    role: str = PREDICTOR
    # The name by which clients call the model: the InferenceService's, or the Seldon node's.
    service: str = ""
    # The command and arguments, one on each line, and each variable's name and value. Both may hold keys.
    arguments: str = field(default="", repr=False)
    variables: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    # The names of the variables that are set to a value that we were not given.
    withheld: frozenset[str] = frozenset()
    # "remounted" if it has the model's volume at another path or subPath than we do, and "reused" if a
    # later init container mounts that volume.
    volume: str = ""

    @classmethod
    def from_environment(cls, env: Environment) -> Self:
        """Read the STORAGE_SERVER_* variables, with which a manifest can describe its server."""

        def has(*names: str) -> bool:
            return any(f"STORAGE_SERVER_{name}" in env for name in names)

        # An empty variable counts as unset, so INITIALIZER alone stands for a server with no arguments.
        # The webhook sets it too, but keeps the arguments to itself.
        is_read = has("ARGS", "ENV", "WITHHELD_ENV", "INITIALIZER") and CONCLUSIONS_VARIABLE not in env
        lines = env.get("STORAGE_SERVER_ENV", "")
        return cls(
            read_from="variables",
            image=env["STORAGE_SERVER_IMAGE"],
            known="container" if is_read else "pod" if has("SERVICE", "ROLE") else "image",
            role=env.get("STORAGE_SERVER_ROLE", PREDICTOR).lower(),
            service=env.get("STORAGE_SERVER_SERVICE", ""),
            arguments=env.get("STORAGE_SERVER_ARGS", ""),
            variables=tuple(re.findall(r"^(\w+)=(.*?)(?=^\w+=|\Z)", lines, re.MULTILINE | re.DOTALL)),
            withheld=frozenset(env.get("STORAGE_SERVER_WITHHELD_ENV", "").split()),
            volume=env.get("STORAGE_SERVER_VOLUME", ""),
        )

    @property
    def is_too_long(self) -> bool:
        """Whether some of the arguments or variables are not read."""
        return max(len(self.arguments), sum(len(value) for _, value in self.variables)) > _MAX_CHARACTERS

    @cached_property
    def values(self) -> Mapping[str, str]:
        """The variables by name, each expanded from those before it as Kubernetes does."""
        values: dict[str, str] = {}
        max_length, unread = _MAX_EXPANDED_CHARACTERS, _MAX_CHARACTERS
        for name, value in self.variables:
            values[name] = _expand(value[:unread].strip(), values, max_length)
            max_length, unread = max_length - len(values[name]), max(0, unread - len(value))
        return values

    @cached_property
    def assigned(self) -> frozenset[str]:
        """The variables that a shell script in the arguments gives a value of its own."""
        return frozenset(re.findall(r"(?<![^\s;&|(\"'])(\w+)\+?=", self.arguments[:_MAX_CHARACTERS]))

    @cached_property
    def command(self) -> str:
        """The arguments, with each variable that we know replaced by its value."""
        known = {name: value for name, value in self.values.items() if name not in self.assigned}
        return _expand(self.arguments[:_MAX_CHARACTERS], known, _MAX_EXPANDED_CHARACTERS)

    def is_withheld(self, name: str) -> bool:
        """Whether the pod may set this variable to a value that we were not given."""
        return name in self.withheld or (ANY_NAME in self.withheld and name not in self.values)

    def may_set(self, name: str) -> bool:
        """Whether this variable is set, or may be."""
        return self.known != "container" or name in self.values or self.is_withheld(name)

    def has_flag(self, flag: str) -> bool:
        """Whether the server is given `--name` or `--name=value`. Servers take both `--a-b` and `--a_b`.

        A value from an unknown variable matches, since it may be the one that is asked for.
        """
        name, _, value = flag.partition("=")
        pattern = re.escape(name).replace(r"\-", "[-_]")
        pattern += rf"""(?:=|\s+)["']?(?:{re.escape(value)}(?![\w-])|\$)""" if value else r"(?![\w-])"
        return re.search(rf"""(?<![^\s="']){pattern}""", self._text(), re.IGNORECASE) is not None

    def flag_value(self, flag: str) -> str | None:
        """Return a flag's last value, as argparse would. The flag may be inside a shell script."""
        values = re.findall(rf"""(?<!\S){flag}(?:=|\s+)["']?([^\s"']+)""", self.command)
        return values[-1] if values else None

    def paths(self, *, with_adapters: bool = True) -> set[str]:
        """Return every absolute path that the arguments and variables mention."""
        if with_adapters or not _ADAPTER_ARGUMENTS.search(self._text()):
            return set(self._all_paths)
        return paths_in(_ADAPTER_ARGUMENTS.sub("", self._text()))

    @cached_property
    def _all_paths(self) -> set[str]:
        return paths_in(self._text())

    def _text(self) -> str:
        """Return the arguments and variables. A variable such as VLLM_ADDITIONAL_ARGS holds arguments."""
        return "\n".join((self.command, *self.values.values()))


def paths_in(text: str) -> set[str]:
    return {posixpath.normpath(path) for path in set(_PATH.findall(text))}


def _expand(text: str, values: Mapping[str, str], max_length: int) -> str:
    """Replace references to variables, except unknown ones and those that would exceed `max_length`."""

    def value_of(reference: re.Match[str]) -> str:
        nonlocal max_length
        value = values.get(reference[1] or reference[2] or reference[3])
        if value is None or len(value) > max_length:
            return reference[0]
        max_length -= len(value)
        return value

    return _REFERENCE.sub(value_of, text)


class Launch:
    """A container's command, parsed by its server's LaunchSpec."""

    def __init__(self, container: ServerContainer, server: str) -> None:
        self._container = container
        self.spec = row.launch if (row := registry.find(server)) else LaunchSpec()
        # Quotes only group words, and no path that we accept has a space in it.
        text = " ".join(re.sub(r"""["']|\\(?=[\n"'])""", "", container.command).split())
        program = re.search(rf"(?<![^\s/;&|(])(?:{self.spec.program})(?![^\s;])", text)
        # Arguments with no command go to the image's entrypoint.
        to_entrypoint = not text or text.startswith("-")
        if self.spec.entrypoint_takes_path and not program and not _SHELL_OR_SCRIPT.match(text):
            to_entrypoint = True
        start = program.span() if program and not text.startswith("--") else (0, 0)
        self.is_recognised = bool(program) or to_entrypoint
        # What a script does before it starts the server.
        self.preamble = text[: start[0]]
        self._words = [word.rstrip(";&") for word in text[start[1] :].split()] if self.is_recognised else []

    def paths(self) -> list[tuple[str, str]]:
        """Return each path that the server is given, with the path in DEST that our rules expect."""
        spec, values = self.spec, self._container.values
        paths = list(self._flag_paths())
        if spec.has_positional_path and self._words and not self._words[0].startswith("-"):
            paths.append((self._words[0], ""))
        paths += (
            (values[name], expected) for name, expected in spec.path_variables.items() if name in values
        )
        if not values.keys().isdisjoint(parts := self._path_parts()):
            paths.append(("/".join(values.get(*part) for part in parts.items()), ""))
        return [(path.removeprefix("file://"), expected) for path, expected in paths]

    def unknown_variable(self) -> str | None:
        """Return a variable that decides what the server loads, and whose value we do not know."""
        container, spec = self._container, self.spec
        for name in (
            *spec.path_variables,
            *spec.option_variables.values(),
            *spec.other_variables,
            *self._path_parts(),
        ):
            is_unexpanded = "$" in container.values.get(name, "")
            if container.is_withheld(name) or name in container.assigned or is_unexpanded:
                return name
        return None

    def has_unknown_arguments(self) -> bool:
        """Whether an expansion that we cannot follow may add a flag, or name a path inside DEST."""
        for before, word in pairwise(["", *self._words]):
            if re.search("[$`]", word.rpartition("/")[0]):
                return True
            if not word.startswith(("$", "`")):
                continue
            reference = _REFERENCE.match(word) or re.match(r"\$\{(\w+)", word)
            name = reference[reference.lastindex or 0] if reference else ""
            if before.startswith("--") and "=" not in before and not _HOLDS_ARGUMENTS.search(name):
                continue
            # A shell drops a variable that is not set, and `$@` is further arguments, which we have.
            if word.startswith(("$(", "`")) or (name and self._container.is_withheld(name)):
                return True
        return False

    def _flag_paths(self) -> Iterator[tuple[str, str]]:
        for word, following in pairwise([*self._words, ""]):
            flag, equals, value = word.partition("=")
            if (expected := self.spec.path_flags.get(flag.replace("_", "-"))) is not None:
                yield value if equals else following, expected

    def _path_parts(self) -> Mapping[str, str]:
        return {} if any(self._flag_paths()) else self.spec.path_parts
