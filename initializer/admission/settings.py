"""Reads the webhook's settings from a mounted ConfigMap, in which each key is a file.

A mistake is always an error. A value that was read as empty would turn the gate off with no sign of it.
"""

import os
import re
import textwrap
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from initializer.core import documents
from initializer.core.errors import BadConfig
from initializer.core.settings import GATE_VARIABLES, OPTIONS, Settings, boolean
from initializer.discovery.images import ImageEntry
from initializer.servers import registry
from initializer.servers.check import check_settings

# The name of a Secret, a claim or a namespace.
OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
# A value may become a variable, and the kernel takes 128 KiB for one.
_MAX_VALUE_BYTES = 100_000
_SOURCE_PREFIX = re.compile(r"""(?:[A-Za-z][\w+.-]*:|/)[^\s"'\[\]{}]*|\w+://\[[0-9A-Fa-f:]+]\S*""")
_IMPORT = re.compile(r"[\w.*:]+")


class UnknownSetting(BadConfig):
    """A key that the settings do not have. It may be a misspelled rule of the gate."""


def _parse_yaml(text: str) -> Any:
    """Parse YAML, and keep every scalar as text."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError("it is not valid YAML") from None


def _lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]


def _parse_list(text: str) -> object:
    """Read a list in YAML or JSON, or items separated by commas or lines."""
    lines = _lines(text)
    if lines and lines[0].startswith(("[", "-")):
        return _parse_yaml(text)
    items = [item for line in lines for item in map(str.strip, line.split(",")) if item]
    if lines and not items:
        raise ValueError("it has separators but no item")
    return items


def _parse_options(text: str) -> dict[str, str]:
    """Read `name=value` lines, a YAML list of those, or a YAML map. Names are spelled as fields."""
    lines = _lines(text)
    given = lines if not lines or re.match(r"\w[\w-]*\s*=", lines[0]) else _parse_yaml(text)
    if isinstance(given, list) and all(isinstance(line, str) and "=" in line for line in given):
        given = dict(line.split("=", 1) for line in given)
    if not isinstance(given, dict):
        raise ValueError("it must have one name=value on each line, or be a YAML map")
    return {
        name.strip().lower().replace("-", "_"): (
            value.strip() if isinstance(value, str) else documents.to_json(value)
        )
        for name, value in given.items()
    }


_Switch = Annotated[bool, BeforeValidator(boolean)]
_List = Annotated[tuple[str, ...], BeforeValidator(_parse_list)]
_Names = Annotated[
    tuple[Annotated[str, StringConstraints(pattern=f"^{OBJECT_NAME}$")], ...], BeforeValidator(_parse_list)
]


class AdmissionSettings(BaseModel):
    """All that an installation sets. Each field is validated from the text of the key with its name."""

    model_config = ConfigDict(frozen=True, alias_generator=lambda name: name.replace("_", "-"))

    image: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9\[][\w.:/@\[\]-]*$")]
    # More images to replace, beside the stock ones that are built in.
    replaces: re.Pattern[str] | None = None
    image_pull_secrets: _Names = ()
    # Defaults that a namespace or a model can override, by their fields in `Settings`.
    options: Annotated[dict[str, str], BeforeValidator(_parse_options)] = {}
    image_table: str = ""
    only_needed: _Switch = False
    server_limits: _Switch = False
    # The namespaces in which the chart has made a claim for the node cache.
    cache_namespaces: _Names = ()

    # The gate.
    allow_sources: _List = ()
    pickles: Annotated[Literal["allow", "known", "none"], BeforeValidator(str.lower)] = "allow"
    pickle_imports: _List = ()
    signature_key: str = ""
    signature_ca: str = ""
    # Text that the chart derives from the gate, and that it requires on each pod that the gate covers.
    stamp: str = ""

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, str]) -> dict[str, str]:
        if unknown := sorted(options.keys() - OPTIONS.keys()):
            raise ValueError(f"there is no option {unknown[0].replace('_', '-')!r:.80}")
        values: dict[str, Any] = {name: value for name, value in options.items() if value != "auto"}
        try:
            check_settings(Settings(**values))
        except BadConfig as error:
            raise ValueError(f"{error.cause}; {error.fix.rstrip('.')}") from None
        return options

    @field_validator("image_table")
    @classmethod
    def _check_image_table(cls, text: str) -> str:
        try:
            table = documents.adapter_for(dict[str, ImageEntry]).validate_python(tomllib.loads(text))
        except ValidationError as error:
            raise ValueError(documents.first_error(error)) from None
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"it is not valid TOML ({error})") from None
        if unknown := [one.server for one in table.values() if one.server and not registry.find(one.server)]:
            raise ValueError(f"there is no server named {unknown[0]!r:.80}")
        # Text with no `=` has no entry, and the initializer would take it for a path.
        return text if "=" in text else ""

    @field_validator("allow_sources", "pickle_imports")
    @classmethod
    def _check_items(cls, items: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        pattern, example = (
            (_SOURCE_PREFIX, "the start of a URI, such as s3://models/")
            if info.field_name == "allow_sources"
            else (_IMPORT, "a module or a name in one, such as ranker.model.Ranker")
        )
        for position, item in enumerate(items, 1):
            if not pattern.fullmatch(item):
                raise ValueError(f"item {position} is not {example}")
        return items

    @field_validator("signature_key", "signature_ca")
    @classmethod
    def _check_signers(cls, text: str, info: ValidationInfo) -> str:
        from initializer.policy.signers import TrustedSigners

        keys, roots = (text.encode(), None) if info.field_name == "signature_key" else (None, text.encode())
        try:
            TrustedSigners.from_pem(keys, roots, "STORAGE_POLICY_")
        except BadConfig as error:
            raise ValueError(f"{error.cause}; {error.fix.rstrip('.')}") from None
        return text

    @property
    def gate(self) -> dict[str, str]:
        """The variables for the rules that are in force. It is empty if there is no gate."""
        rules = {"signature_key": self.signature_key, "signature_ca": self.signature_ca}
        rules["allow_sources"] = _as_variable(self.allow_sources)
        rules = {name: value for name, value in rules.items() if value}
        if self.pickles != "allow":
            # The imports are set even if there are none, because a variable hides a Secret's key of its name.
            rules |= {"pickles": self.pickles, "pickle_imports": _as_variable(self.pickle_imports)}
        return {GATE_VARIABLES[name]: value for name, value in rules.items()}


def _as_variable(items: tuple[str, ...]) -> str:
    return documents.to_json(items) if any("," in item for item in items) else ",".join(items)


def load_settings(directory: str | os.PathLike[str]) -> AdmissionSettings:
    """Read and validate the settings. Raise BadConfig, which names the key, for any mistake."""
    texts = _read_keys(Path(directory))
    try:
        return AdmissionSettings.model_validate({key: text for key, text in texts.items() if text})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        reason = first["msg"].removeprefix("Value error, ")
        if first["type"] == "missing":
            reason = f"it is not set in {directory}"
        elif reason == "true or false":
            reason = "it must be true or false"
        raise BadConfig(
            f"the setting {first['loc'][0]} cannot be used: {reason}", "correct it in the settings."
        ) from None


def _read_keys(directory: Path) -> dict[str, str]:
    known = [field.alias for field in AdmissionSettings.model_fields.values() if field.alias]
    # The kubelet updates all keys at once, by pointing this link at a new directory.
    if (current := directory / "..data").is_dir():
        directory = current.resolve()
    try:
        keys = sorted(name for name in os.listdir(directory) if not name.startswith("."))
        if unknown := [key for key in keys if key not in known]:
            raise UnknownSetting(f"there is no setting {unknown[0]}", f"use one of {', '.join(known)}.")
        return {key: _read_key(directory / key) for key in keys}
    except OSError as error:
        raise BadConfig(
            f"cannot read the settings in {error.filename}: {error.strerror}",
            "mount the ConfigMap at the directory that --settings names.",
        ) from None


def _read_key(path: Path) -> str:
    if path.stat().st_size > _MAX_VALUE_BYTES:
        raise BadConfig(f"the setting {path.name} is over {_MAX_VALUE_BYTES} bytes", "shorten it.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise BadConfig(f"the setting {path.name} is not UTF-8 text", "save it as UTF-8.") from None
    # Stripping only the first line would break the indentation of a YAML list.
    return textwrap.dedent(text).strip()
