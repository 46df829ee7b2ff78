"""How an option is declared, and how a value is checked against its type. The options are in `settings.py`.

An option's type is an annotated type, and pydantic's `TypeAdapter` checks it. The annotations are plain data
that is handed to pydantic on first use, so a run that sets no option does not spend 0.07 s importing it.
"""

import contextlib
import functools
import json
import os
import re
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from initializer.core.urls import QUOTES, unquoted

if TYPE_CHECKING:
    from pydantic import ConfigDict, TypeAdapter

T = TypeVar("T")

CommandName = Literal[
    "download",
    "plan",
    "inspect",
    "verify",
    "lock",
    "watch",
    "push",
    "releases",
    "status",
    "webhook",
    "prefetch",
]
# The headings in --help and in docs/configuration.md, in their order.
Group = Literal[
    "Which files", "The model server", "Trust", "Transfer", "Limits", "For watch", "In a cluster", "Output"
]
# What a change to an option can change. A rerun is "up to date" only if no such option has changed.
Effect = Literal[
    # Which of a source's files are taken.
    "selection",
    # What is published, or whether the run succeeds.
    "result",
    # Only the time or the log; or the option is checked again on every run, as a lock file is.
    "nothing",
]


@dataclass(frozen=True, eq=False)
class Accepts:
    """The annotation of an option's type, which says what values it takes."""

    # Completes the message "set it to ...".
    description: str
    # Stands for the value in --help.
    metavar: str = ""
    # Converts text to what pydantic can check.
    from_text: Callable[[str], object] = str
    # Arguments for pydantic's `Field`.
    constraints: Mapping[str, Any] = field(default_factory=dict)
    config: "ConfigDict | None" = None
    # Converts the value after the check.
    finish: Callable[[Any], object] = lambda value: value


_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SECONDS_IN = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
# Other programs' words for the same choice.
_SYNONYMS = {
    **dict.fromkeys(("trace", "verbose"), "debug"),
    **dict.fromkeys(("information", "notice"), "info"),
    "warn": "warning",
    **dict.fromkeys(("err", "critical", "fatal"), "error"),
    **dict.fromkeys(("plain", "console"), "text"),
}


def _parse_size(text: str) -> int:
    word = text.lower().removesuffix("b")
    number = word.rstrip("kmgti")
    return int(float(number) * _UNITS[word[len(number) :]])


def _parse_count(text: str) -> object:
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        return text.replace(",", "")
    return float(text) if "e+" in text else text  # Helm writes a million as 1e+06.


def _parse_seconds(text: str) -> object:
    """Read a duration such as 1h30m or 5 minutes. Anything else is left to be read as a number."""
    term = r"(\d{1,18}(?:\.\d+)?|\.\d+) ?([a-z]+) ?"
    if not re.fullmatch(f"(?:{term})+", text := text.lower()):
        return text
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(term, text))


def _parse_digest(text: str) -> str:
    """Also read it as it follows an image's name, and as `sha256sum` prints it for its input."""
    return "sha256:" + re.sub(r"^@?sha-?256[:=-] ?|\s\s?\*?-$", "", text.lower())


def _parse_choice(text: str) -> str:
    return _SYNONYMS.get(text.lower(), text.lower())


def _parse_list(text: str) -> object:
    """Read a list as JSON, Python, YAML, Helm or a shell writes it. Return None for one that is broken."""
    text = text.removeprefix("\ufeff")
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), list | dict | None):
            return value
    # `[ab]` and `[ab]*.[ch]` are patterns.
    if re.fullmatch(rf"\[(\s*[{QUOTES}].*|(?=.*[\s.,*/])[^\[\]]*)\]", text, re.DOTALL):
        text = text[1:-1] if re.search(f"[,{QUOTES}]", text) else ",".join(text[1:-1].split())
    lines = (line.strip().removeprefix("- ") for line in re.split("[\r\n]", text))
    # A comma between braces separates a pattern's alternatives.
    found = (re.findall(r"(?:\{[^{}]*\}|[^,])+", line) for line in lines if not line.startswith("# "))
    items = [unquoted(word) for line in found for item in line for word in _words_of(item.strip())]
    if any(re.match(rf"\[?[{QUOTES}]", item) for item in items):
        return None
    return [alternative for item in items for alternative in _alternatives_of(item)]


def _words_of(item: str) -> list[str]:
    """Split at spaces and semicolons, but only between URIs or patterns, as a name may hold either."""
    words = re.findall(r"[^;\s]+", item)
    if "://" in item:
        return words if all("://" in word for word in words) else [item]
    bare = [word.strip(QUOTES) for word in words]
    are_patterns = all(re.search(r"\*|\.\w+$|/$", word) for word in bare)
    return words if are_patterns and any(word.startswith("*") for word in bare) else [item]


def _alternatives_of(item: str) -> list[str]:
    """Expand `*.{json,bin}` as a shell would."""
    match = re.fullmatch(r"([^{}]*)\{([^{}]*)\}([^{}]*)", item)
    if not (match and "," in match[2]):
        return [item]
    return [match[1] + unquoted(middle) + match[3] for middle in match[2].split(",")]


_ANY_TEXT = Accepts("text", "TEXT")

# An option may also be a `Literal` of words, and any of these may be `| None`.
Switch = Annotated[bool, Accepts("true or false")]
Text = Annotated[str, _ANY_TEXT]
Name = Annotated[str, Accepts("a name", "NAME", config={"str_to_lower": True})]
Count = Annotated[int, Accepts("a whole number, 1 or more", "N", _parse_count, {"ge": 1})]
Size = Annotated[int, Accepts("a size such as 500Mi or 20Gi", "SIZE", _parse_size, {"ge": 1})]
_DURATION = "or a duration such as 2m or 1h30m"
Seconds = Annotated[
    float,
    Accepts(
        f"a number of seconds, {_DURATION}", "SECONDS", _parse_seconds, {"ge": 0, "allow_inf_nan": False}
    ),
]
PositiveSeconds = Annotated[
    float,
    Accepts(
        f"more than 0 seconds, {_DURATION}", "SECONDS", _parse_seconds, {"gt": 0, "allow_inf_nan": False}
    ),
]
Digest = Annotated[
    str, Accepts("sha256: and 64 hex digits", "DIGEST", _parse_digest, {"pattern": "^sha256:[0-9a-f]{64}$"})
]
TextList = Annotated[
    tuple[str, ...],
    Accepts(
        "a JSON list, or items separated by commas or lines",
        "LIST",
        _parse_list,
        config={"str_strip_whitespace": True},
        finish=lambda items: tuple(filter(None, items)),
    ),
]


def option(
    default: T,
    *,
    group: Group,
    commands: tuple[CommandName, ...],
    affects: Effect,
    help: str,
    metavar: str = "",
    alias: str | None = None,
) -> T:
    """Declare a dataclass field as an option. `Option` explains the arguments."""
    about = {"group": group, "commands": commands, "affects": affects, "help": help}
    return field(default=default, metadata=about | {"metavar": metavar, "alias": alias})


@dataclass(frozen=True, kw_only=True)
class Option:
    """All that a field declares about an option."""

    name: str
    # Without its annotation, and without `| None`.
    type: Any
    accepts: Accepts
    default: Any
    group: Group
    # The commands that use it, and list it in their help. The others accept it and ignore it.
    commands: tuple[CommandName, ...]
    affects: Effect
    help: str
    # Stands for the value in --help, if the type's own word is too vague.
    metavar: str
    # KServe's variable for the same thing.
    alias: str | None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def validate(self, value: object) -> Any:
        """Return the value in the option's type, or raise ValueError with a description of what it takes."""
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(value, str) and not (value := unquoted(value)):
            return self.default
        if self.accepts is _ANY_TEXT and isinstance(value, str):
            return value  # There is nothing to check, so pydantic need not be imported.
        try:
            given = self.accepts.from_text(value) if isinstance(value, str) else value
            return self.accepts.finish(_adapter(self.type, self.accepts).validate_python(given))
        except (ValueError, KeyError, OverflowError, RecursionError):
            raise ValueError(self.accepts.description) from None


@functools.cache
def _adapter(value_type: Any, accepts: Accepts) -> "TypeAdapter[Any]":
    from pydantic import Field, TypeAdapter

    return TypeAdapter(Annotated[value_type, Field(**accepts.constraints)], config=accepts.config)


def options_of(declared: type) -> dict[str, Option]:
    """Return the options that a dataclass declares, by name and in the order of its fields."""
    options = {}
    for one in fields(declared):
        hint: Any = one.type
        if get_origin(hint) in (Union, types.UnionType):
            hint = get_args(hint)[0]
        if get_origin(hint) is Literal:
            hint = Annotated[hint, Accepts("one of " + ", ".join(get_args(hint)), "NAME", _parse_choice)]
        value_type, accepts = get_args(hint)
        options[one.name] = Option(
            name=one.name, type=value_type, accepts=accepts, default=one.default, **one.metadata
        )
    return options
