"""Reads from a container's command which paths its server is told to load."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from initializer.discovery.container import REFERENCE, ServerContainer


@dataclass(frozen=True)
class Interface:
    """How a server is started, and where it is told its model's path."""

    # A pattern for the words that start it.
    program: str
    # The flags and the variables that give a path, each with the place in DEST that our rules assume for it.
    flags: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    # The word after the program is the path, unless it is a flag.
    is_positional: bool = False
    # Each path adds a repository, and does not replace the one before it.
    takes_several: bool = False
    # Further variables that decide what is loaded.
    also_reads: tuple[str, ...] = ()


_KSERVE = Interface(r"(?:sklearn|xgb|lgb|pytorch)server", {"--model-dir": ""})
_SELDON = Interface("seldon-core-microservice", also_reads=("PREDICTIVE_UNIT_PARAMETERS",))
_INTERFACES = {
    **dict.fromkeys(("sklearnserver", "xgbserver", "lgbserver", "pytorchserver"), _KSERVE),
    **dict.fromkeys(("seldon-sklearn", "seldon-xgboost", "mlflow"), _SELDON),
    "huggingface": Interface("huggingfaceserver", {"--model-dir": "", "--model": ""}),
    "vllm": Interface(r"vllm serve|vllm\.entrypoints\.[\w.]+", {"--model": ""}, is_positional=True),
    "mlserver": Interface(
        "mlserver start",
        variables={"MLSERVER_MODEL_URI": "", "MLSERVER_MODELS_DIR": ""},
        is_positional=True,
        also_reads=("MLSERVER_MODEL_IMPLEMENTATION",),
    ),
    "triton": Interface("tritonserver", {"--model-repository": "", "--model-store": ""}, takes_several=True),
    "tfserving": Interface(r"tensorflow_model_server|tf_serving_entrypoint\.sh", {"--model-base-path": ""}),
    "torchserve": Interface(
        "torchserve",
        {"--model-store": "model-store", "--ts-config": "config/config.properties"},
        {
            "TS_MODEL_STORE": "model-store",
            "TS_CONFIG_FILE": "config/config.properties",
            "CONFIG_PATH": "config/config.properties",
        },
    ),
}
# For a server with no program of its own, such as a script that calls transformers.
_NO_INTERFACE = Interface("(?!)")
# Unless a flag overrides it, TensorFlow Serving's entrypoint joins these. The image sets both defaults.
_BASE_PATH_PARTS = {"MODEL_BASE_PATH": "/models", "MODEL_NAME": "model"}
_HOLDS_ARGUMENTS = re.compile("ARG|OPT|FLAG|PARAM", re.IGNORECASE)


class Launch:
    def __init__(self, container: ServerContainer, server: str) -> None:
        self._container = container
        self._server = server
        self.interface = _INTERFACES.get(server, _NO_INTERFACE)
        # Quotes only group words, and no path that we accept has a space in it.
        text = " ".join(re.sub(r"""["']|\\(?=[\n"'])""", "", container.command).split())
        program = re.search(rf"(?<![^\s/;&|(])(?:{self.interface.program})(?![^\s;])", text)
        # Arguments with no command go to the image's entrypoint. Only vLLM's takes a path first.
        to_entrypoint = not text or text.startswith("-")
        if server == "vllm" and not program and not re.match(r"\S*(?:sh|\.py|python[\d.]*)(?: |$)", text):
            to_entrypoint = True
        start = program.span() if program and not text.startswith("--") else (0, 0)
        self.is_recognised = bool(program) or to_entrypoint
        # What a script does before it starts the server.
        self.preamble = text[: start[0]]
        self._words = [word.rstrip(";&") for word in text[start[1] :].split()] if self.is_recognised else []

    def paths(self) -> list[tuple[str, str]]:
        """Each path that the server is given, with the place in DEST that our rules assume for it."""
        interface, values = self.interface, self._container.values
        paths = list(self._flag_paths())
        if interface.is_positional and self._words and not self._words[0].startswith("-"):
            paths.append((self._words[0], ""))
        paths += ((values[name], place) for name, place in interface.variables.items() if name in values)
        if self._uses_base_path_parts() and not values.keys().isdisjoint(_BASE_PATH_PARTS):
            paths.append(("/".join(values.get(*part) for part in _BASE_PATH_PARTS.items()), ""))
        return [(path.removeprefix("file://"), place) for path, place in paths]

    def unknown_variable(self) -> str | None:
        """A variable that decides what the server loads, and whose value we do not know."""
        container, names = self._container, [*self.interface.variables, *self.interface.also_reads]
        names += _BASE_PATH_PARTS if self._uses_base_path_parts() else ()
        for name in names:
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
            reference = REFERENCE.match(word) or re.match(r"\$\{(\w+)", word)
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
            if (place := self.interface.flags.get(flag.replace("_", "-"))) is not None:
                yield value if equals else following, place

    def _uses_base_path_parts(self) -> bool:
        return self._server == "tfserving" and not any(self._flag_paths())
