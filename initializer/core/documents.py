"""Writes and reads the JSON documents that we store, such as the manifest and the lock file.

The standard library writes them, and pydantic checks them when they are read. Importing pydantic takes
longer than fetching a small model, and a first run reads no document.
"""

import functools
import json
from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")

_adapters: dict[object, "TypeAdapter[Any]"] = {}


class Unreadable(ValueError):
    """A document cannot be used. The message says why, and quotes nothing from the document."""


class TooNew(Unreadable):
    """A document was written by a later release, in a format that this one does not know."""


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))


def _as_object(record: object) -> dict[str, Any]:
    kind: type = type(record)
    return {name: getattr(record, name) for name in _field_names(kind)}


def to_json(value: object, indent: int | None = None) -> str:
    """Return a value as JSON, with each dataclass as an object."""
    return json.dumps(value, default=_as_object, indent=indent)


def encode(document: object) -> Iterator[str]:
    """Yield a document's text in pieces, with one line for each member of a list.

    A long list then needs little memory, and a change to it reads well in a diff.
    """
    compact = json.JSONEncoder(default=_as_object).encode
    opener = "{"
    for name, value in _as_object(document).items():
        yield f'{opener}\n  "{name}": '
        opener = ","
        if isinstance(value, tuple) and value:
            for position, member in enumerate(value):
                yield f"{',' if position else '['}\n    {compact(member)}"
            yield "\n  ]"
        else:
            yield to_json(value, indent=2).replace("\n", "\n  ")
    yield "\n}\n"


def decode(kind: type[T], data: bytes, newest_version: int) -> T:
    """Parse a document and check it against the dataclass `kind`, or raise Unreadable."""
    from pydantic import ValidationError

    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not JSON{place_of(error)}") from None
    del data
    version = document.get("schema_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise Unreadable("it has no schema_version")
    if version > newest_version:
        raise TooNew(f"its format is version {version}, and this release reads up to {newest_version}")
    try:
        checked: T = adapter_for(kind).validate_python(document)
    except ValidationError as error:
        raise Unreadable(first_error(error)) from None
    return checked


def place_of(error: Exception) -> str:
    """Return a clause that says where JSON is malformed, or "". It quotes nothing from the text."""
    return f" at line {error.lineno}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""


def adapter_for(kind: Any) -> "TypeAdapter[Any]":
    """Return pydantic's validator for a type. It is cached, as building one is slow."""
    from pydantic import TypeAdapter

    if kind not in _adapters:
        _adapters[kind] = TypeAdapter(kind)
    return _adapters[kind]


def first_error(error: "ValidationError") -> str:
    """Say where a document is wrong, without quoting its values."""
    first = error.errors(include_input=False)[0]
    return f"{'.'.join(map(str, first['loc'])) or 'the document'}: {first['msg']}"
