"""Words and variables in, one request out."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.settings import DEFAULT_DESTINATION, OPTIONS, Settings, checked, variable_for
from initializer.core.version import GENERATOR

_USAGE = f"""storage-initializer [options] SRC [DEST] [SRC DEST ...]
       storage-initializer plan SRC [DEST]
       storage-initializer inspect DIR|URI
       storage-initializer verify [DEST]
       storage-initializer lock SRC [SRC ...]

Puts one verified version of a model in DEST (default: {DEFAULT_DESTINATION}).

  plan      show what would land where, without fetching the model
  inspect   say what a model is, and whether --server could load it
  verify    hash the files in DEST, and compare them with its manifest
  lock      write the versions and SHA-256s that --lock holds a run to"""

# The least and most operands that each takes.
_COMMANDS = {"plan": (1, 2), "inspect": (1, 1), "verify": (0, 1), "lock": (1, None)}


@dataclass(frozen=True)
class Request:
    # "download", or a key of _COMMANDS.
    command: str
    operands: list[str]
    settings: Settings
    json: bool
    output: str | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadConfig(message, "see storage-initializer --help.")


def _parser() -> _Parser:
    parser = _Parser(
        prog="storage-initializer",
        usage=_USAGE,
        epilog="Each option is also a variable: --retry-seconds is STORAGE_RETRY_SECONDS. A flag wins.",
        allow_abbrev=False,
    )
    parser.add_argument("operands", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=GENERATOR)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="where `lock` writes (default: standard output)"
    )
    for name, option in OPTIONS.items():
        if option.kind == "switch":
            parser.add_argument(_flag(name), action=argparse.BooleanOptionalAction, help=option.summary)
        else:
            parser.add_argument(_flag(name), metavar=option.metavar, help=option.summary)
    return parser


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def parse(words: Sequence[str], env: Environment) -> Request:
    parser = _parser()
    given = parser.parse_intermixed_args(words)
    operands: list[str] = given.operands
    command = operands.pop(0) if operands and operands[0] in _COMMANDS else "download"
    if command != "download":
        least, most = _COMMANDS[command]
        if len(operands) < least or len(operands) > (most or len(operands)):
            parser.error(f"{command} was given {len(operands)} arguments")
    elif len(operands) == 1:
        operands.append(DEFAULT_DESTINATION)
    elif not operands or len(operands) % 2:
        parser.error(f"expected SRC [DEST] or SRC DEST pairs, and got {len(operands)} arguments")
    # An empty flag, as from an unset shell variable, undoes the option's variable.
    overrides = {
        name: checked(name, value.strip() if isinstance(value, str) else value, _flag(name))
        for name in OPTIONS
        if (value := getattr(given, name)) is not None
    }
    return Request(
        command,
        operands,
        Settings.from_environment(env, **overrides),
        json=given.json or bool(env.flag(variable_for("json"))),
        output=given.output or env.get(variable_for("output")),
    )
