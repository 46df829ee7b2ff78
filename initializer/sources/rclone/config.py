"""Parses `remote,option=value:path`, and looks up a remote's options in the places where rclone does."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from initializer.core import log
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.settings import boolean, parse_setting

_NAME = re.compile(r":?[\w.+@][\w.+@ -]*(?=[,:])")
_PARAMETER = re.compile(
    r""",(?P<name>[\w.]+)(?:=(?P<value>"(?:[^"]|"")*"|'(?:[^']|'')*'|(?!["'])[^,:]*))?(?=[,:])"""
)
_OPTION = re.compile(r'''(?:("""|"|`)(?P<quoted>[^"`]+)\1\s*|(?P<name>[^=:]+))[=:](?P<value>.*)''', re.DOTALL)
# Only backticks and triple quotes enclose a value, and what follows them is dropped. Other quotes are kept.
_QUOTED_VALUE = re.compile(r'(`|""")(.*)\1', re.DOTALL)
_DEFINITION = re.compile(r"RCLONE_CONFIG_(.+)_TYPE")

Sections = Mapping[str, Mapping[str, str]]


class RemotePath(NamedTuple):
    """The three parts of `remote,option=value:path`."""

    # Begins with `:` if it names a backend, not a remote.
    name: str
    parameters: dict[str, str]
    path: str


def parse_target(uri: str) -> RemotePath | None:
    """Parse a URI, or return None if rclone would take it for a local path."""
    if not (name := _NAME.match(uri)) or ":" not in uri[1:]:
        return None
    parameters, position = {}, name.end()
    while uri[position] == ",":
        if not (match := _PARAMETER.match(uri, position)):
            # The message does not quote the text, which may hold a key.
            raise BadConfig(
                f"the options after the remote {name[0]} cannot be read",
                'write them as remote,name=value:path, with quotes around a value that holds "," or ":".',
            )
        value = "true" if match["value"] is None else match["value"]
        if value.startswith(("'", '"')):
            value = value[1:-1].replace(value[0] * 2, value[0])
        parameters[match["name"]], position = value, match.end()
    _hide_secrets(parameters)
    return RemotePath(name[0], parameters, uri[position + 1 :])


def read_config_file(env: Environment) -> Sections:
    """Return the options of each remote in rclone's config file, if there is such a file."""
    home = env.get("HOME", "/")
    usual = [f"{home}/.config/rclone/rclone.conf", f"{home}/.rclone.conf"]
    if directory := env.get("XDG_CONFIG_HOME"):
        usual.insert(0, f"{directory}/rclone/rclone.conf")
    path = env.get("RCLONE_CONFIG") or next(filter(os.path.exists, usual), None)
    if path is None:
        return {}
    try:
        with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
            return _parse_sections(file.read(2**22), path)
    except FileNotFoundError:
        return {}  # As in rclone, whose manual suggests naming a missing file to have none.
    except OSError as error:
        raise BadConfig(
            f"the rclone configuration {path} cannot be read ({error.strerror})",
            "mount it readable for this UID, or correct RCLONE_CONFIG.",
        ) from None


def _parse_sections(text: str, path: str) -> Sections:
    # configparser would quote a bad line in its error, and join an indented line to the one above.
    if "\n" not in text and "]\r" in text.strip():
        raise BadConfig(f"line 1 of {path} ends in a carriage return alone", "save it with Unix line ends.")
    sections: dict[str, dict[str, str]] = {}
    section: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith(("#", ";")):
            continue
        if line.startswith("RCLONE_ENCRYPT_V"):
            raise BadConfig(f"{path} is encrypted", "mount the output of `rclone config show` as a Secret.")
        if line.startswith("[") and line.endswith("]"):
            section = sections.setdefault(line[1:-1].strip(), {})
        elif option := _OPTION.fullmatch(line):
            value = option["value"].strip()
            if quoted := _QUOTED_VALUE.match(value):
                value = quoted[2]
            section[option["quoted"] or option["name"].strip()] = value
        else:
            raise BadConfig(f"line {number} of {path} cannot be read", "write it as name = value, in UTF-8.")
    return sections


def _hide_secrets(options: Mapping[str, str]) -> None:
    log.register_secret_variables({f"_{name}": value for name, value in options.items()})
    for name in ("service_account_credentials", "headers"):
        log.register_secret(options.get(name))


def defined_remotes(env: Environment, sections: Sections) -> list[str]:
    return sorted({*sections, *(match[1].lower() for name in env if (match := _DEFINITION.fullmatch(name)))})


@dataclass
class Remote:
    """One remote's options, from the URI, the variables and the config file, in that order."""

    target: RemotePath
    env: Environment
    sections: Sections
    # The type's name in variables, such as S3 in RCLONE_S3_ENDPOINT. It is set once the type is known.
    backend: str = field(default="", init=False)

    def __post_init__(self) -> None:
        _hide_secrets(self.sections.get(self.target.name, {}))

    def variable(self, option: str) -> str:
        return f"RCLONE_CONFIG_{self.target.name}_{option}".upper()

    def get(self, option: str) -> str:
        """Return an option's value, or "" if it is unset."""
        if option in self.target.parameters:
            return self.target.parameters[option]
        # rclone keeps a remote's `-` in the variable's name, but many tools cannot set such a name.
        names = [self.variable(option), self.variable(option).replace("-", "_")]
        names += [f"RCLONE_{self.backend}_{option}".upper()] if self.backend else []
        return self.env.first(*names) or self.sections.get(self.target.name, {}).get(option, "")

    def flag(self, option: str, default: bool = False) -> bool:
        text = self.get(option)
        return parse_setting(self.describe(option), text, boolean) if text else default

    def file(self, option: str) -> str:
        """Return an option that names a file, with `~` and variables expanded."""
        path = re.sub(r"^~(?=/)", "$HOME", self.get(option))
        return re.sub(r"\$\{?(\w+)\}?", lambda match: self.env.get(match[1], ""), path)

    def global_option(self, option: str) -> str:
        """Return one of rclone's own flags, which a remote may override."""
        own = self.get(f"override.{option}") or self.get(f"global.{option}")
        return own or self.env.get(f"RCLONE_{option.upper()}", "")

    def has_variables(self) -> bool:
        """Whether a variable sets one of its options, and not one of a remote with a longer name."""
        prefix = self.variable("")
        others = (f"RCLONE_CONFIG_{name.upper()}_" for name in defined_remotes(self.env, self.sections))
        longer = tuple(other for other in others if len(other) > len(prefix))
        return any(name.startswith(prefix) and not name.startswith(longer) for name in self.env)

    def bucket_and_path(self) -> tuple[str, str]:
        bucket, _, path = self.target.path.lstrip("/").partition("/")
        if not bucket:
            name = self.target.name
            raise BadConfig(f"{name}: names no bucket or container", f"write the URI as {name}:BUCKET/PATH.")
        return bucket, path

    def describe(self, option: str) -> str:
        return f"the option {option} of the rclone remote {self.target.name}"

    def how_to_sign_in(self, *options: str) -> str:
        names = options if self.target.name.startswith(":") else map(self.variable, options)
        return f"set {' or '.join(names)}."

    def missing(self, option: str) -> BadConfig:
        """Return the error for a required option that is not set."""
        adhoc = self.target.name.startswith(":")
        how = f"write {self.target.name},{option}=VALUE:PATH" if adhoc else f"set {self.variable(option)}"
        return BadConfig(f"{self.describe(option)} is not set", f"{how}.")
