"""Turns the command line and the variables into an `Invocation`."""

import argparse
import os
import re
from collections.abc import Iterable, Iterator, Sequence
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
from initializer.core.urls import INVISIBLE, QUOTES
from initializer.core.version import GENERATOR

# Our variables, without their STORAGE_.
_OUR_NAMES = (
    *map(str.upper, ALL_OPTIONS),
    *(name.removeprefix("STORAGE_") for name in GATE_VARIABLES.values()),
)
# The webhook describes the server in these. They are not options, and not misspellings.
_DISCOVERY_VARIABLES = re.compile(r"STORAGE_SERVER_\w{3,}")
_MIN_SIMILARITY = 0.82
_MIN_WORD_SIMILARITY = 0.7
# What other tools call a download, which has no name here.
_DOWNLOAD_WORDS = ("download", "fetch", "get", "pull", "copy", "cp", "sync")
# Each of these would be a valid name for a new directory, in which no server would look.
_MISTAKEN_DESTINATIONS = {
    rf"[{QUOTES}].*[{QUOTES}]": ("has quotes around it", "remove them."),
    rf"[{INVISIBLE}].*|.*[{INVISIBLE}]": ("has an invisible character at one end", "type it again."),
    r"[A-Za-z]:\\.*|\.{0,2}\\.*": ("is a path on Windows", "give the container's path, such as /mnt/models."),
    r"\$\(\w+\).*|\$\{\w+\}.*": ("is a variable that was not expanded", "define it, or write its value."),
}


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
    given, unknown = parser.parse_known_intermixed_args(words)
    operands: list[str] = given.operands
    _refuse_mistaken_flags(unknown, operands)
    command = operands.pop(0) if operands and operands[0] in COMMANDS else "download"
    if given.help:
        return Invocation(command, operands, Settings(), help=True)
    # With --wait, a local source need not exist yet.
    if command == "download" and operands and not (given.wait or variable_for("wait") in env):
        _refuse_mistaken_command(operands[0])
    if command != "prefetch" and (about := COMMANDS.get(command)):
        max_operands = len(operands) if about.max_operands is None else about.max_operands
        if not about.min_operands <= len(operands) <= max_operands:
            takes = about.operands or "only options"
            parser.error(f"{command} takes {takes}, and was given {len(operands)} arguments")
    elif len(operands) == 1:
        operands.append(DEFAULT_DESTINATION)
    elif not operands or len(operands) % 2:
        parser.error(f"expected SRC [DEST] or SRC DEST pairs, and got {len(operands)} arguments")
    for dest in operands[1::2] if command in ("download", "prefetch", "watch") else ():
        _refuse_mistaken_destination(dest)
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


def _nearest(word: str, names: Iterable[str], similarity: float = _MIN_WORD_SIMILARITY) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word, list(names), 1, similarity)), None)


def _refuse_mistaken_flags(unknown: Sequence[str], operands: Sequence[str]) -> None:
    """Raise BadConfig for an unknown flag, and for a flag that argparse has taken for an operand."""
    for word in operands:
        # A manifest's `args` are not split at spaces, and a word processor turns -- into a dash.
        match = re.fullmatch(r"(--|[\u2010-\u2015]-?)([a-z][a-z0-9-]+)([ =].*)?", word, re.DOTALL)
        if match and not os.path.lexists(word):
            problem = "and its value are one argument" if match[1] == "--" else "starts with a long dash"
            value = "=VALUE" if match[3] else ""
            raise BadConfig(f"{match[1]}{match[2]} {problem}", f"write it as --{match[2]}{value}.")
    if unknown:
        flags = [one.flag for one in ALL_OPTIONS.values()]
        flags += [f"--no-{one.flag[2:]}" for one in OPTIONS.values() if one.type is bool]
        name = unknown[0].partition("=")[0]
        near = _nearest(f"--{name.lstrip('-').lower().replace('_', '-')}", (*flags, "--help", "--version"))
        # A value is not shown, as that of another tool's flag may be a secret.
        raise BadConfig(
            f"unrecognized argument {name}" + (f"; did you mean {near}?" if near else ""),
            "see storage-initializer --help.",
        )


def _refuse_mistaken_command(word: str) -> None:
    """Raise BadConfig if the first operand names no file, and is nearly a command."""
    if not re.fullmatch("[A-Za-z]+", word) or os.path.lexists(word):
        return
    near = _nearest(word.lower(), (*COMMANDS, *_DOWNLOAD_WORDS, "help", "version"))
    cause = f"{word} is neither a command nor a local path"
    if near in _DOWNLOAD_WORDS:
        raise BadConfig(cause, "leave it out: a download is just `storage-initializer SRC DEST`.")
    if near:
        near = near if near in COMMANDS else f"--{near}"
        raise BadConfig(f"{cause}; did you mean {near}?", f"run `storage-initializer {near}`.")


def _refuse_mistaken_destination(dest: str) -> None:
    for pattern, (problem, fix) in _MISTAKEN_DESTINATIONS.items():
        if re.fullmatch(pattern, dest) and not os.path.lexists(dest):
            raise BadConfig(f"the destination {parse_user_url(dest)} {problem}", fix)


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
        if near := _nearest(ending, _OUR_NAMES, _MIN_SIMILARITY):
            yield name, variable_for(near)
