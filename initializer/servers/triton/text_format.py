"""Parses protobuf's text format as Triton's C++ parser does.

The protobuf package's parser differs from that one: it refuses `- 1` and a default value given twice, cannot
skip `unknown [ ... ]`, and does not say where a field lies in the text.
"""

import re
from typing import Any, NamedTuple

from initializer.servers.triton.schema import ENUMS, MESSAGES, ROOT, Field

_ESCAPE = r"""\\(?:[abfnrtv\\?'"0-7]|[xX][0-9a-fA-F]|u[0-9a-fA-F]{4}|U00[01][0-9a-fA-F]{5})"""
_STRING = "|".join(rf"{quote}(?:[^{quote}\\\n\0]++|{_ESCAPE})*+{quote}" for quote in "\"'")
_TOKEN = re.compile(
    r"(?:[ \t\r\n\v\f]+|#[^\n]*)*+(?:"
    r"(?P<word>[A-Za-z_]\w*)"
    r"|(?P<number>\.?\d(?:[eE][+-]\d|[\w.])*)"
    rf"|(?P<string>{_STRING})"
    r"|(?P<symbol>.)|(?P<end>))",
    re.ASCII | re.DOTALL,
)
_INTEGER = re.compile(r"0[xX][0-9a-fA-F]{1,99}|0[0-7]{0,99}|[1-9]\d{0,19}")
_RANGES = {
    "int32": range(-(2**31), 2**31),
    "int64": range(-(2**63), 2**63),
    "uint32": range(2**32),
    "uint64": range(2**64),
}
_BOOLEANS = dict.fromkeys(("true", "True", "t", "1"), True) | dict.fromkeys(
    ("false", "False", "f", "0"), False
)
_CLOSERS = {"{": "}", "<": ">"}
_UNKNOWN_FIELD = Field("", is_repeated=True, is_alternative=False)
_DEEPEST = 50
_MAX_NAME = 100
_MAX_UNKNOWN = 20


class InvalidConfig(Exception):
    """Says where and why, and never quotes a value: parameters may hold credentials."""


class Message(dict[str, Any]):
    """The fields that were given. Any other reads as its type's default."""

    __slots__ = ("type",)

    def __init__(self, type: str) -> None:
        self.type = type

    def __missing__(self, name: str) -> Any:
        field = MESSAGES[self.type][name]
        if field.is_repeated:
            return ()
        if field.type in MESSAGES:
            return Message(field.type)
        return ENUMS[field.type][0] if field.type in ENUMS else "" if field.type == "string" else 0


class Unknown(NamedTuple):
    """A field or an enum value that the schema lacks, with the names that it has in that place."""

    name: str
    known: tuple[str, ...]
    is_field: bool


class Parsed(NamedTuple):
    config: Message
    unknown: list[Unknown]
    # Where each top-level field starts and ends.
    spans: dict[str, tuple[int, int]]


def parse(text: str) -> Parsed:
    """`text` has one character for each byte of the file."""
    parser = _Parser(text)
    return Parsed(parser.message(ROOT, "", 0), parser.unknown, parser.spans)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._tokens = text, _TOKEN.finditer(text)
        self._kind, self._token, self._start, self._taken_end = "", "", 0, 0
        self.unknown: list[Unknown] = []
        self.spans: dict[str, tuple[int, int]] = {}
        self._take()

    def _take(self) -> str:
        taken, self._taken_end = self._token, self._start + len(self._token)
        if match := next(self._tokens, None):
            self._kind = match.lastgroup or ""
            self._token, self._start = match[self._kind], match.start(self._kind)
        return taken

    def _accept(self, token: str) -> bool:
        return self._token == token and bool(self._take())

    def _invalid(self, reason: str) -> InvalidConfig:
        if self._kind == "end":
            reason = "the text ends too soon"
        elif self._token in ('"', "'"):
            reason = "a string has no end, or a backslash in it is not doubled"
        line = self._text.count("\n", 0, min(self._start, len(self._text.rstrip()))) + 1
        return InvalidConfig(f"line {line} cannot be parsed: {reason}")

    def _note_unknown(self, name: str, known: tuple[str, ...], *, is_field: bool) -> None:
        unknown = Unknown(name[:_MAX_NAME], known, is_field)
        if len(self.unknown) < _MAX_UNKNOWN and unknown not in self.unknown:
            self.unknown.append(unknown)

    def message(self, type: str, closer: str, depth: int) -> Message:
        """The type "" is that of an unknown field, whose content is only held to the syntax."""
        if depth > _DEEPEST:
            raise self._invalid("it is nested too deeply")
        message, fields = Message(type), MESSAGES.get(type, {})
        while self._token != closer:
            if self._kind != "word":
                raise self._invalid("a field's name should come here")
            name, start = self._token, self._start
            if field := fields.get(name):
                self._refuse_repeat(message, name, field)
            elif type:
                self._note_unknown(name, tuple(fields), is_field=True)
            self._take()
            values = self._values(name[:_MAX_NAME], field or _UNKNOWN_FIELD, depth)
            if field and field.is_repeated:
                message.setdefault(name, []).extend(values)
            elif field:
                (message[name],) = values
            if field and not depth:
                self.spans[name] = (start, self._taken_end)
            if self._token in (",", ";"):
                self._take()
        self._take()
        return message

    def _refuse_repeat(self, message: Message, name: str, field: Field) -> None:
        fields = MESSAGES[message.type]
        if field.is_alternative:
            if other := next((other for other in message if fields[other].is_alternative), None):
                raise self._invalid(f"{name} is given twice" if other == name else f"{name} excludes {other}")
        # A scalar that was given its default value counts as not given.
        elif name in message and not field.is_repeated:
            is_default = field.type not in MESSAGES and message[name] == Message(message.type)[name]
            if not is_default:
                raise self._invalid(f"{name} is given twice")

    def _values(self, name: str, field: Field, depth: int) -> list[Any]:
        if not self._accept(":") and field.type and field.type not in MESSAGES:
            raise self._invalid(f"a colon should follow {name}")
        if not (field.is_repeated and self._accept("[")):
            return [self._value(name, field.type, depth)]
        values: list[Any] = []
        while not self._accept("]"):
            if values and not self._accept(","):
                raise self._invalid(f"a comma or ] should follow an item of {name}")
            values.append(self._value(name, field.type, depth))
        return values

    def _value(self, name: str, type: str, depth: int) -> Any:
        if self._token in _CLOSERS and (not type or type in MESSAGES):
            return self.message(type, _CLOSERS[self._take()], depth + 1)
        if self._kind == "string" and type in ("", "string"):
            pieces = []
            while self._kind == "string":
                pieces.append(self._take()[1:-1])
            return _unescape("".join(pieces))
        negative = self._accept("-")
        if (value := self._scalar(type, negative)) is None:
            expected = (
                "a message in braces" if type in MESSAGES else f"of the type {type or 'that it declares'}"
            )
            raise self._invalid(f"the value of {name} must be {expected}")
        self._take()
        return value

    def _scalar(self, type: str, negative: bool) -> object:
        """The value of the current token. None if it is not of this type."""
        token, sign = self._token, -1 if negative else 1
        if self._kind not in ("word", "number"):
            return None
        if type == "bool":
            return None if negative else _BOOLEANS.get(token)
        if type in ("float", "double"):
            try:
                return sign * float(token if self._kind == "word" else token.rstrip("fF"))
            except ValueError:
                return None
        if type in ENUMS and self._kind == "word" and not negative:
            if token not in ENUMS[type]:
                self._note_unknown(token, ENUMS[type], is_field=False)
            return token[:_MAX_NAME]
        if (type in ENUMS or type in _RANGES) and _INTEGER.fullmatch(token):
            number = sign * int(token, 16 if token[1:2] in ("x", "X") else 8 if token[0] == "0" else 10)
            if type in ENUMS:
                return ENUMS[type][number] if 0 <= number < len(ENUMS[type]) else str(number)
            return number if number in _RANGES[type] else None
        return None if type else token


def _unescape(text: str) -> str:
    def byte_of(match: re.Match[str]) -> str:
        escape = match[1]
        if escape[0] in "uU":
            return chr(min(int(escape[1:], 16), 0x10FFFF)).encode(errors="replace").decode("latin-1")
        if escape[0] in "xX01234567":
            return chr((int(escape, 8) if escape.isdigit() else int(escape[1:], 16)) % 256)
        return dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True)).get(escape, escape)

    text = re.sub(r"\\([0-7]{1,3}|[xX][0-9a-fA-F]{1,2}|u.{4}|U.{8}|.)", byte_of, text)
    return text.encode("latin-1").decode(errors="replace")
