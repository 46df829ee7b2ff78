"""Which of a model's versions Triton serves."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from initializer.core.errors import BadConfig


class VersionPolicy(NamedTuple):
    """With no arguments it is Triton's default: the latest version alone."""

    kind: Literal["all", "latest", "specific"] = "latest"
    # For "latest", how many.
    numbers: tuple[int, ...] = (1,)

    @classmethod
    def parse(cls, text: str) -> "VersionPolicy":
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
        numbers = ", ".join(map(str, self.numbers))
        body = {"all": "", "latest": f" num_versions: {numbers} ", "specific": f" versions: [{numbers}] "}
        return f"version_policy: {{ {self.kind}: {{{body[self.kind]}}} }}"

    def __str__(self) -> str:
        numbers = ",".join(map(str, self.numbers))
        return {"all": "all", "latest": f"latest:{numbers}", "specific": numbers}[self.kind]
