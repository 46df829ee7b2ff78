"""Finds an image in images.toml, and in the table with which an operator extends it."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from initializer.core import documents
from initializer.core.log import log

_MAX_TABLE_BYTES = 2**20
# v0.15.2, 1.7.1-sklearn. A release candidate may have other libraries than its release.
_RELEASE = re.compile(r"v?(\d+(?:\.\d+)+)(?:-(?!rc|dev)[a-z]+)?")


@dataclass(frozen=True, kw_only=True)
class ImageEntry:
    """One entry of the table. images.toml explains the fields."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    aliases: Sequence[str] = ()
    server: str = ""
    libraries: Mapping[str, str] = field(default_factory=dict)
    needs_path: bool = False
    opens: Sequence[str] = ()
    plain_with: Sequence[str] = ()
    compat: str = ""

    def libraries_of(self, image: str) -> str | None:
        """Return --runtime for the image's digest, tag, release or series, tried in that order."""
        _, tag, digest = _split(image)
        keys = [digest, tag]
        if release := _RELEASE.fullmatch(tag):
            keys += [release[1], release[1].rpartition(".")[0]]
        return next((self.libraries[key] for key in (*keys, "*") if key in self.libraries), None)


class ImageTable:
    """The built-in entries, with an operator's merged over them."""

    def __init__(self, extension: str | None) -> None:
        """`extension` is the path of a TOML file, or the TOML itself. A bad one is only a warning."""
        built_in = tomllib.loads(Path(__file__).with_name("images.toml").read_text())
        try:
            added = _read_extension(extension) if extension else {}
        except (OSError, ValueError) as error:
            log.warning("the image table in STORAGE_IMAGE_TABLE is ignored: %s", error)
            added = {}
        self._entries: dict[str, Any] = {}
        for title, fields in (*built_in.items(), *added.items()):
            for name in map(_flattened, (title, *fields.get("aliases", ()))):
                known = self._entries.get(name, {})
                libraries = known.get("libraries", {}) | fields.get("libraries", {})
                self._entries[name] = known | fields | {"libraries": libraries}

    def find(self, image: str) -> ImageEntry | None:
        """Return the longest entry whose name ends the image's repository, so that any mirror matches."""
        parts = _split(image)[0].split("/")
        endings = (_flattened("/".join(parts[start:])) for start in range(len(parts)))
        return next((ImageEntry(**self._entries[name]) for name in endings if name in self._entries), None)


def _read_extension(extension: str) -> dict[str, Any]:
    from pydantic import ValidationError

    if "=" not in extension:
        with open(extension, encoding="utf-8-sig") as file:
            extension = file.read(_MAX_TABLE_BYTES)
    table = tomllib.loads(extension)
    try:
        documents.adapter_for(dict[str, ImageEntry]).validate_python(table)
    except ValidationError as error:
        raise ValueError(documents.first_error(error)) from None
    return table


def _split(image: str) -> tuple[str, str, str]:
    """Return an image's repository, tag and digest."""
    name, _, digest = image.partition("@")
    repository, colon, tag = name.rpartition(":")
    return (repository, tag, digest) if colon and "/" not in tag else (name, "", digest)


def _flattened(repository: str) -> str:
    """Normalise a repository's name. Some mirrors write kserve/sklearnserver as kserve-sklearnserver."""
    return re.sub("[/_]", "-", repository.lower())
