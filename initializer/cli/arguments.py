"""Turns the command line and the variables into an `Invocation`."""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

from initializer.cli.help import ALL_OPTIONS, COMMANDS
from initializer.core.environment import Environment, is_service_variable
from initializer.core.errors import BadConfig
from initializer.core.log import parse_user_url
from initializer.core.settings import (
    DEFAULT_DESTINATION,
    GATE_VARIABLES,
    OPTIONS,
    Settings,
    parse_option,
    variable_for,
)
from initializer.core.version import GENERATOR

# Our variables, without their STORAGE_.
_OUR_NAMES = (
    *map(str.upper, ALL_OPTIONS),
    *(name.removeprefix("STORAGE_") for name in GATE_VARIABLES.values()),
)
# The admission policy describes the server in these. They are not options, and not misspellings.
_DISCOVERY_VARIABLES = re.compile(r"STORAGE_SERVER_\w{3,}")
_MIN_SIMILARITY = 0.82


@dataclass(frozen=True)
class Invocation:
    """A command with its operands and options."""

    # "download", or a key of COMMANDS.
    command: str
    operands: list[str]
    settings: Settings
    json: bool = False
    output: str | None = None
    help: bool = False


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadConfig(message, "see storage-initializer --help.")


def _parser() -> _Parser:
    """Return one parser for all commands, so that the same options can be given to each of them."""
    parser = _Parser(prog="storage-initializer", usage="", add_help=False, allow_abbrev=False)
    parser.add_argument("operands", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="version", version=GENERATOR)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("-o", "--output")
    for option in OPTIONS.values():
        flags = (option.flag, "-n") if option.name == "namespace" else (option.flag,)
        parser.add_argument(*flags, action=argparse.BooleanOptionalAction if option.type is bool else "store")
    return parser


def parse(words: Sequence[str], env: Environment) -> Invocation:
    """Parse a command line, or raise BadConfig. A flag takes precedence over its variable."""
    # argparse quotes the words that it refuses, so their secrets must be registered first.
    for word in words:
        parse_user_url(word.partition("=")[2] if word.startswith("-") else word)
    parser = _parser()
    given = parser.parse_intermixed_args(words)
    operands: list[str] = given.operands
    command = operands.pop(0) if operands and operands[0] in COMMANDS else "download"
    if given.help:
        return Invocation(command, operands, Settings(), help=True)
    if about := COMMANDS.get(command):
        max_operands = len(operands) if about.max_operands is None else about.max_operands
        if not about.min_operands <= len(operands) <= max_operands:
            takes = about.operands or "only options"
            parser.error(f"{command} takes {takes}, and was given {len(operands)} arguments")
    elif len(operands) == 1:
        operands.append(DEFAULT_DESTINATION)
    elif not operands or len(operands) % 2:
        parser.error(f"expected SRC [DEST] or SRC DEST pairs, and got {len(operands)} arguments")
    # An empty flag, as from an unset shell variable, undoes the option's variable.
    overrides = {
        name: parse_option(name, value.strip() if isinstance(value, str) else value, option.flag)
        for name, option in OPTIONS.items()
        if (value := getattr(given, name)) is not None
    }
    return Invocation(
        command,
        operands,
        Settings.from_environment(env, **overrides),
        json=given.json or bool(env.flag(variable_for("json"))),
        output=given.output or env.get(variable_for("output")),
    )


def near_misses(env: Environment) -> Iterator[tuple[str, str]]:
    """Yield each variable that looks like a misspelling of one of ours, with the right name."""
    for name in env:
        spelled = name.upper().replace("-", "_")
        ending = spelled.removeprefix("STORAGE_")
        is_foreign = (
            ending == spelled or is_service_variable(spelled) or _DISCOVERY_VARIABLES.fullmatch(spelled)
        )
        if is_foreign or (name == spelled and ending in _OUR_NAMES):
            continue
        from difflib import get_close_matches

        for near in get_close_matches(ending, _OUR_NAMES, 1, _MIN_SIMILARITY):
            yield name, variable_for(near)
