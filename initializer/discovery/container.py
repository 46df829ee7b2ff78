"""What is known about the model server's container."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Literal, Self

from initializer.core.environment import Environment

PREDICTOR = "predictor"

# An absolute path in a flag, a shell script or JSON. It does not match inside a URL or a relative path.
_PATH = re.compile(r"""(?:(?<![\w/.:-])|(?<=file://))/[^\s"',;=\\)\]}]+""")
# vLLM's adapters and draft model, with every value up to the next flag.
_ADDITIONS = re.compile(r"--(?:lora.modules|speculative.config).*?(?=\s--|\Z)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class ServerContainer:
    read_from: Literal["variables", "pod"]
    image: str
    # The pod's part in its service: a predictor, a transformer, an explainer or a tokenizer.
    role: str = PREDICTOR
    # The name by which clients call the model: the InferenceService's, or the Seldon node's.
    service: str = ""
    # The command and arguments, one on each line, and NAME=value lines. Both may hold keys.
    arguments: str = field(default="", repr=False)
    variables: str = field(default="", repr=False)

    @classmethod
    def from_environment(cls, env: Environment) -> Self:
        """Read the variables that the policy in k8s/auto sets."""
        return cls(
            read_from="variables",
            image=env["STORAGE_SERVER_IMAGE"],
            role=env.get("STORAGE_SERVER_ROLE", PREDICTOR).lower(),
            service=env.get("STORAGE_SERVER_SERVICE", ""),
            arguments=env.get("STORAGE_SERVER_ARGS", ""),
            variables=env.get("STORAGE_SERVER_ENV", ""),
        )

    def has_flag(self, flag: str) -> bool:
        """`flag` is `--name` or `--name=value`. Servers take both `--a-b` and `--a_b`."""
        pattern = re.escape(flag).replace(r"\-", "[-_]").replace("=", r"(?:=|\s+)")
        return re.search(rf"(?<![^\s=]){pattern}(?![\w-])", self._text(), re.IGNORECASE) is not None

    def variable(self, name: str) -> str | None:
        values = re.findall(rf"^{name}=(.*)", self.variables, re.MULTILINE)
        return values[-1] if values else None

    def flag_value(self, flag: str) -> str | None:
        """The last value of `--flag=value` or `--flag value`, as in argparse. A shell script may hold it."""
        values = re.findall(rf"""(?<!\S){flag}(?:=|\s+)["']?([^\s"']+)""", self.arguments)
        return values[-1] if values else None

    def paths(self, *, with_adapters: bool = True) -> set[str]:
        """Every absolute path that the arguments and variables mention."""
        text = self._text() if with_adapters else _ADDITIONS.sub("", self._text())
        return {posixpath.normpath(path) for path in _PATH.findall(text)}

    def _text(self) -> str:
        """A variable such as VLLM_ADDITIONAL_ARGS holds more arguments."""
        return f"{self.arguments}\n{self.variables}"
