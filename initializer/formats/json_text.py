"""JSON, as Python's `json.load` reads it from a UTF-8 file, and the JSON index of a sharded checkpoint."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any

from initializer.formats.kinds import kind_by_name
from initializer.formats.reading import (
    FileReference,
    FormatError,
    Reader,
    Unchecked,
    WrongFormat,
    cut_short,
    damaged,
    refuse_byte_order_mark,
)

# Parsed JSON takes up to 30 times its size in memory. In a longer text only the brackets are followed.
MAX_PARSED_BYTES = 2**20
_MAX_SCANNED_BYTES = 128 * 2**20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}

_STRING_VALUE = re.compile(rb'"\s*:\s*("[^"\\]{0,500}+(?:\\.[^"\\]{0,500}+){0,50}+")')
_STRING_PAIR = re.compile(rb'[{,]\s*"([^"\\]{1,1000})"\s*:\s*"([^"\\]{1,500})"')
_MAX_SHARDS = 50_000


def read(reader: Reader) -> None:
    parse(reader)
    if reader.size > MAX_PARSED_BYTES:
        raise Unchecked("in JSON of over 1 MiB, only the brackets and strings are followed")


def parse(reader: Reader, *, may_continue: bool = False) -> Any:
    """Return the file's value, or None if it is too long to parse and only its brackets were checked.

    `may_continue` allows other bytes after the value.
    """
    refuse_byte_order_mark(reader.head)
    refuse_comment(reader.head)
    if not re.match(rb'\s*(?:[-\d"\[{]|true|false|null|$)', reader.head) or _is_binary(reader.head):
        raise WrongFormat
    if reader.size > MAX_PARSED_BYTES:
        _follow_brackets(reader, may_continue=may_continue)
        return None
    try:
        text = reader.take(reader.size).decode(errors="replace" if may_continue else "strict")
        return json.JSONDecoder().raw_decode(text.lstrip())[0] if may_continue else json.loads(text)
    except UnicodeDecodeError as error:
        raise FormatError("damaged", f"is not UTF-8 at byte {error.start}", "save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        if error.doc.startswith(("//", "/*", "#"), error.pos):
            raise _not_allowed(error.lineno) from None
        if error.msg == "Extra data":
            raise _too_long() from None
        reader.seek(0)
        _follow_brackets(reader, may_continue=True)
        raise FormatError("damaged", f"is not valid JSON at line {error.lineno}", "correct it.") from None
    except (RecursionError, ValueError):
        raise Unchecked("it is nested too deeply, or holds too long a number") from None


def _follow_brackets(reader: Reader, *, may_continue: bool) -> None:
    """Check where the outermost object or array ends. Works on whole blocks, as a loop over bytes is slow."""
    if not re.match(rb"\s*[\[{]", reader.head):
        return
    if reader.size > _MAX_SCANNED_BYTES:
        if not may_continue and not reader.tail(4096).rstrip().endswith((b"}", b"]")):
            raise cut_short("its JSON has no end")
        raise Unchecked("only the ends of so long a JSON text are read")
    depth, in_string, escape = 0, False, b""
    for block in reader.blocks(reader.size):
        text = (escape + block).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        depths = list(
            accumulate(map(_DEPTH_CHANGE.__getitem__, b"".join(pieces[in_string::2])), initial=depth)
        )
        depth, in_string = depths[-1], in_string != (len(pieces) % 2 == 0)
        if 0 in depths[1:]:
            ends_here = depths.index(0, 1) == len(depths) - 1 and block.rstrip().endswith((b"}", b"]"))
            if may_continue or (ends_here and not any(rest.strip() for rest in reader.blocks(reader.size))):
                return
            raise _too_long()
        if b"\0" in block:
            raise damaged("its JSON holds a zero byte")
    raise cut_short("its JSON has no end")


def _is_binary(head: bytes) -> bool:
    """Whether `head` has many control characters. Zeros do not count: an unfinished upload leaves them."""
    return len(re.findall(rb"[\x01-\x08\x0e-\x1f]", head)) > 8


def refuse_comment(head: bytes) -> None:
    """Raise FormatError for a text that starts with a comment, or with the fence of a block in Markdown."""
    if (start := re.match(rb"(\s*)(//|/\*|#|```)", head)) and not _is_binary(head):
        raise _not_allowed(
            start[1].count(b"\n") + 1, "a Markdown fence" if start[2] == b"```" else "a comment"
        )


def _not_allowed(line: int, what: str = "a comment") -> FormatError:
    return FormatError("damaged", f"has {what} at line {line}, which JSON does not allow", "remove it.")


def _too_long() -> FormatError:
    return FormatError("too-long", "has more text after the end of its JSON")


def read_shard_index(reader: Reader) -> Iterator[FileReference]:
    """Yield the shards that the index's weight_map names."""
    index = parse(reader)
    if reader.size > MAX_PARSED_BYTES:
        names = _scan_weight_map(reader)
    elif isinstance(index, dict) and isinstance(shards := index.get("weight_map"), dict):
        names = {name for name in shards.values() if isinstance(name, str)}
    else:
        raise damaged("it has no weight_map")
    if not names:
        raise damaged("its weight_map names no shard")
    for name in sorted(names):
        kind = "pytorch" if name.endswith(".bin") else kind_by_name(name)
        yield FileReference(name, kind, code_if_missing="missing-shard")


def weight_map(reader: Reader) -> Iterator[tuple[str, str]]:
    """Yield each tensor's name and shard from an index of any size. A name with an escape is left out."""
    for match in reader.matches(_STRING_PAIR, reader.size):
        if match[2].endswith((b".safetensors", b".bin")):
            yield match[1].decode(errors="replace"), match[2].decode(errors="replace")


def _scan_weight_map(reader: Reader) -> Collection[str]:
    """Return the values in the weight_map of an index that is too long to parse."""
    quoted: set[bytes] = set()
    started = False
    reader.seek(0)
    for window in reader.windows(reader.size):
        _, marker, text = window.partition(b'"weight_map"')
        if started := started or bool(marker):
            text, ended, _ = (text if marker else window).partition(b"}")
            quoted.update(_STRING_VALUE.findall(text))
            if len(quoted) > _MAX_SHARDS:
                raise Unchecked("it names too many files")
            if ended:
                break
    if not started:
        raise damaged("it has no weight_map")
    try:
        return {json.loads(name) for name in quoted}
    except ValueError:
        raise damaged("a shard's name is not valid JSON") from None
