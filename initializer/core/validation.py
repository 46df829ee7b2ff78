"""The values that each kind of option accepts, as text or in its own type.

It uses pydantic's validator directly, as importing the rest of pydantic would add a tenth of a second
to the start of every pod that sets an option.
"""

import json
import os
import re
from collections.abc import Callable
from typing import Any

from pydantic_core import CoreSchema, SchemaValidator, ValidationError
from pydantic_core import core_schema as schema

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def _from_text(read: Callable[[str], object], then: CoreSchema) -> CoreSchema:
    return schema.no_info_before_validator_function(lambda v: read(v) if isinstance(v, str) else v, then)


def _byte_count(text: str) -> int:
    word = text.lower().removesuffix("b")
    number = word.rstrip("kmgti")
    return int(float(number) * _UNITS[word[len(number) :]])


def _items(text: str) -> object:
    text = text.removeprefix("\ufeff")
    try:
        value = json.loads(text)
    except ValueError:
        # `[ab]*.bin` is a pattern, but `["a", ` is a broken list.
        return None if text.startswith(('["', "['")) else re.split(r"[,\r\n]", text)
    return [str(value)] if isinstance(value, str | int | float) else value


def _seconds(**bounds: Any) -> CoreSchema:
    return _from_text(lambda text: text.removesuffix("s"), schema.float_schema(allow_inf_nan=False, **bounds))


_LIST = schema.no_info_after_validator_function(
    lambda items: tuple(filter(None, items)), schema.list_schema(schema.str_schema(strip_whitespace=True))
)
_DIGEST = schema.str_schema(pattern="^sha256:[0-9a-f]{64}$")

# The schema, and what an error says that the option accepts.
KINDS: dict[str, tuple[CoreSchema, str]] = {
    "text": (schema.str_schema(), "text"),
    "word": (schema.str_schema(to_lower=True), "a name"),
    "switch": (schema.bool_schema(), "true or false"),
    "count": (schema.int_schema(ge=1), "a whole number, 1 or more"),
    "seconds": (_seconds(ge=0), "a number of seconds"),
    "timeout": (_seconds(gt=0), "more than 0 seconds"),
    "size": (_from_text(_byte_count, schema.int_schema(ge=1)), "a size such as 500Mi or 20Gi"),
    "list": (_from_text(_items, _LIST), "a JSON list, or items separated by commas or lines"),
    "digest": (
        _from_text(lambda text: "sha256:" + text.lower().removeprefix("sha256:"), _DIGEST),
        "sha256: and 64 hex digits",
    ),
}


def validate(kind: str | tuple[str, ...], value: object) -> Any:
    """Raise ValueError, whose text describes the accepted values."""
    if isinstance(kind, tuple):
        rule, accepted = _from_text(str.lower, schema.literal_schema(list(kind))), "one of " + ", ".join(kind)
    else:
        rule, accepted = KINDS[kind]
    try:
        return SchemaValidator(rule).validate_python(
            os.fspath(value) if isinstance(value, os.PathLike) else value
        )
    except (ValidationError, KeyError, OverflowError, RecursionError):
        raise ValueError(accepted) from None
