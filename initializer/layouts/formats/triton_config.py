"""Reads and edits config.pbtxt with protobuf's own text parser, and a schema of the fields we need."""

import functools
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from initializer.layouts.formats.version_policy import VersionPolicy

# Field names and types, by message. "*" marks a repeated field. Numbers do not matter in text.
_SCHEMA = {
    "Config": {
        **dict.fromkeys(("name", "platform", "backend", "runtime", "default_model_filename"), "string"),
        "version_policy": "Policy",
        "ensemble_scheduling": "Ensemble",
    },
    "Policy": {"latest": "Latest", "all": "All", "specific": "Specific"},
    "Latest": {"num_versions": "uint32"},
    "All": {},
    "Specific": {"versions": "*int64"},
    "Ensemble": {"step": "*Step"},
    "Step": {"model_name": "string", "model_version": "int64"},
}
_OTHER_FIELDS = (
    *("max_batch_size", "input", "output", "batch_input", "batch_output", "optimization", "instance_group"),
    *("dynamic_batching", "sequence_batching", "cc_model_filenames", "metric_tags", "parameters"),
    *("model_warmup", "model_operations", "model_transaction_policy", "model_repository_agents"),
    *("response_cache", "model_metrics"),
)
_BETWEEN_TOKENS = re.compile(r"(?:\s+|#[^\n]*)*+")
_DEEPEST = 50


class InvalidConfig(Exception):
    """Says where, and never quotes the line: parameters may hold credentials."""


class Config(NamedTuple):
    name: str = ""
    platform: str = ""
    backend: str = ""
    runtime: str = ""
    default_model_filename: str = ""
    policy: VersionPolicy = VersionPolicy()
    # An ensemble's models, each with its version or -1 for the latest.
    steps: tuple[tuple[str, int], ...] = ()
    # The model's files may come from elsewhere, or have other names.
    finds_its_own_files: bool = False
    unknown_fields: tuple[str, ...] = ()


class _Token(NamedTuple):
    text: str
    start: int
    # How many brackets are open around it. A bracket is outside itself.
    depth: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@functools.lru_cache(maxsize=16)
def parse(content: bytes) -> Config:
    text = _decode(content)
    tokens = list(_tokens(text))
    message = _message_class()()
    lines = _with_colons(text, tokens).rstrip().split("\n")
    unread = iter(lines)
    try:
        text_format.ParseLines(unread, message, allow_unknown_field=True)  # type: ignore[attr-defined]
    except (text_format.ParseError, ValueError) as error:
        # Not every error has a line, but the parser reads no further than it must.
        line = getattr(error, "GetLine", int)() or len(lines) - len(list(unread))
        raise InvalidConfig(f"line {line} cannot be parsed") from None
    fields = [tokens[index].text for index in _field_starts(tokens)]
    return Config(
        name=message.name,
        platform=message.platform,
        backend=message.backend,
        runtime=message.runtime,
        default_model_filename=message.default_model_filename,
        policy=_policy(message),
        steps=tuple((step.model_name, step.model_version) for step in message.ensemble_scheduling.step),
        finds_its_own_files="model_repository_agents" in fields or "cc_model_filenames" in fields,
        unknown_fields=tuple(sorted(set(fields) - {*_SCHEMA["Config"], *_OTHER_FIELDS})),
    )


def with_policy(content: bytes, policy: VersionPolicy) -> bytes:
    """Every byte outside the version_policy field stays as it is."""
    if parse(content).policy == policy:
        return content
    text = _decode(content)
    tokens = list(_tokens(text))
    for index in _field_starts(tokens):
        if tokens[index].text == "version_policy":
            last = next(token for token in tokens[index:] if token.depth == 0 and token.text in ("}", ">"))
            text = text[: tokens[index].start] + policy.as_field() + text[last.end :]
            break
    else:
        newline = "\r\n" if "\r\n" in text else "\n"
        text += ("" if not text or text.endswith("\n") else newline) + policy.as_field() + newline
    return text.encode("latin-1")


def _decode(content: bytes) -> str:
    if content.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise InvalidConfig("it starts with a byte order mark")
    # One character for each byte, so that a comment in any encoding survives an edit.
    return content.decode("latin-1")


def _tokens(text: str) -> Iterator[_Token]:
    tokenizer: Any = text_format.Tokenizer(text.split("\n"))
    position = depth = 0
    while not tokenizer.AtEnd():
        word = tokenizer.token
        gap = _BETWEEN_TOKENS.match(text, position)
        position = gap.end() if gap else position
        depth -= word in ("}", "]", ">")
        yield _Token(word, position, depth)
        depth += word in ("{", "[", "<")
        if depth > _DEEPEST:
            raise InvalidConfig("it is nested too deeply")
        position += len(word)
        tokenizer.NextToken()


def _with_colons(text: str, tokens: list[_Token]) -> str:
    """The parser skips an unknown `input: [...]` but not `input [...]`, which is the usual form."""
    pairs = pairwise(tokens)
    cuts = [
        0,
        *(name.end for name, after in pairs if after.text == "[" and name.text.isidentifier()),
        len(text),
    ]
    joined = ":".join(text[start:end] for start, end in pairwise(cuts))
    return joined.encode("latin-1").decode(errors="replace")


def _field_starts(tokens: list[_Token]) -> Iterator[int]:
    for index, token in enumerate(tokens):
        if token.depth == 0 and token.text.isidentifier() and (index == 0 or tokens[index - 1].text != ":"):
            yield index


def _policy(message: Any) -> VersionPolicy:
    if not message.HasField("version_policy"):
        return VersionPolicy()
    policy = message.version_policy
    if len(policy.ListFields()) > 1:
        raise InvalidConfig("version_policy makes more than one choice")
    if policy.HasField("specific"):
        return VersionPolicy("specific", tuple(sorted(set(policy.specific.versions))))
    if policy.HasField("latest"):
        return VersionPolicy("latest", (policy.latest.num_versions,))
    return VersionPolicy("all", ())


@functools.cache
def _message_class() -> Any:
    field_type: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="config.proto", package="triton")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field_name, written) in enumerate(fields.items(), 1):
            kind = written.removeprefix("*")
            field = message.field.add(name=field_name, number=number)
            field.label = field_type.LABEL_OPTIONAL if kind == written else field_type.LABEL_REPEATED
            if kind in _SCHEMA:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".triton.{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("triton.Config"))
