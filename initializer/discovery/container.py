"""What is known about the model server's container."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from initializer.core.environment import Environment

PREDICTOR = "predictor"

# An absolute path in a flag, a shell script or JSON. It does not match inside a URL or a relative path.
_PATH = re.compile(r"""(?:(?<![\w/.:-])|(?<=file://))/[^\s"',;=\\)\]}]+""")


@dataclass(frozen=True, kw_only=True)
class ServerContainer:
    read_from: Literal["variables", "pod"]
    image: str
    # The pod's part in its service: a predictor, a transformer, an explainer or a tokenizer.
    role: str = PREDICTOR
    # The name by which clients call the model: the InferenceService's, or the Seldon node's.
    service: str = ""
    # The command and arguments, one on each line. They and the variables may hold keys.
    arguments: str = field(default="", repr=False)
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_environment(cls, env: Environment) -> Self:
        """Read the variables that the policy in k8s/auto sets."""
        lines = (line.partition("=") for line in env.get("STORAGE_SERVER_ENV", "").splitlines())
        return cls(
            read_from="variables",
            image=env["STORAGE_SERVER_IMAGE"],
            role=env.get("STORAGE_SERVER_ROLE", PREDICTOR).lower(),
            service=env.get("STORAGE_SERVER_SERVICE", ""),
            arguments=env.get("STORAGE_SERVER_ARGS", ""),
            variables={name: value for name, _, value in lines},
        )

    def has_flag(self, flag: str) -> bool:
        """`flag` is `--name` or `--name=value`. Servers take both `--a-b` and `--a_b`."""
        pattern = re.escape(flag).replace(r"\-", "[-_]").replace("=", r"(?:=|\s+)")
        return re.search(rf"(?<!\S){pattern}(?![\w-])", self.arguments, re.IGNORECASE) is not None

    def flag_value(self, flag: str) -> str | None:
        """The last value of `--flag=value` or `--flag value`, as in argparse. A shell script may hold it."""
        values = re.findall(rf"""(?<!\S){flag}(?:=|\s+)["']?([^\s"']+)""", self.arguments)
        return values[-1] if values else None

    def paths(self) -> set[str]:
        """Every absolute path that the arguments and variables mention."""
        text = "\n".join([self.arguments, *self.variables.values()])
        return {posixpath.normpath(path) for path in _PATH.findall(text)}
