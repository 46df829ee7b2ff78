"""Takes a JWE file apart, in its compact or its JSON form, leaving the ciphertext on disk."""

import base64
import codecs
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from initializer.core.errors import Corrupt

# A multiple of four, so that each block is whole base64.
_BLOCK_BYTES = 2**20
# For the fields before the ciphertext, and again for those after it.
_MAX_FIELDS_BYTES = 2**16
_JSON_START = re.compile(
    rb'\{\s*"(aad|ciphertext|encrypted_key|header|iv|protected|recipients|tag|unprotected)"\s*:'
)
_CIPHERTEXT_START = re.compile(rb'"ciphertext"\s*:\s*"')
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class Envelope:
    """The fields of a JWE file, and where in the file its ciphertext lies."""

    path: str
    # For each holder of a key: the whole JOSE header, and the content key as wrapped for them.
    recipients: list[tuple[dict[str, Any], bytes]]
    associated_data: bytes
    iv: bytes
    tag: bytes
    stream: BinaryIO
    # Where the ciphertext's base64 lies in the file.
    start: int
    end: int

    def ciphertext(self) -> Iterator[bytes]:
        for offset in range(self.start, self.end, _BLOCK_BYTES):
            try:
                yield decode(os.pread(self.stream.fileno(), min(_BLOCK_BYTES, self.end - offset), offset))
            except ValueError:
                raise malformed(self.path) from None


def decode(text: bytes | str) -> bytes:
    """Decode base64 or base64url, with or without padding. Raise ValueError for any other character."""
    data = (text.encode() if isinstance(text, str) else text).rstrip(b"=")
    return base64.b64decode(data.translate(_TO_STANDARD) + b"=" * (-len(data) % 4), validate=True)


def malformed(path: str) -> Corrupt:
    return Corrupt(f"{path} is not a whole, valid JWE file", "encrypt and upload it again.")


def looks_encrypted(stream: BinaryIO, *, in_doubt: bool) -> bool:
    """Whether the file starts as a JWE does. Returns `in_doubt` if it does, but its header is unreadable."""
    head = _without_preamble(stream.read(_MAX_FIELDS_BYTES))
    # These are base64 for a brace, followed by a quote or by white space.
    if not head.startswith((b"ey", b"ew")):
        return bool(_JSON_START.match(head) and _CIPHERTEXT_START.search(head))
    try:
        return "enc" in json.loads(decode(head.partition(b".")[0].strip()))
    except (ValueError, RecursionError):
        return in_doubt and head.startswith(b"eyJ")


def read_envelope(stream: BinaryIO, path: str) -> Envelope:
    """Read everything but the ciphertext, or raise Corrupt. `path` is for messages."""
    raw = stream.read(_MAX_FIELDS_BYTES)
    head = _without_preamble(raw)
    tail_offset = stream.seek(max(0, stream.seek(0, os.SEEK_END) - _MAX_FIELDS_BYTES))
    tail = stream.read().rstrip()
    try:
        if head.startswith(b"{"):
            fields, start, end = _split_json(stream, raw)
        else:
            protected, key, iv, rest = head.split(b".", 3)
            start, end = len(raw) - len(rest), tail_offset + tail.rindex(b".")
            fields = {"protected": protected.decode(), "encrypted_key": key, "iv": iv}
            fields["tag"] = tail.rpartition(b".")[2]
        if end < start:
            raise malformed(path)
        shared = json.loads(decode(fields.get("protected", "")) or "{}")
        recipients = [
            (
                fields.get("unprotected", {}) | one.get("header", {}) | shared,
                decode(one.get("encrypted_key", "")),
            )
            for one in fields.get("recipients", [fields])
        ]
        associated = fields.get("protected", "") + (f".{fields['aad']}" if "aad" in fields else "")
        iv, tag = decode(fields["iv"]), decode(fields["tag"])
        return Envelope(path, recipients, associated.encode(), iv, tag, stream, start, end)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise malformed(path) from None


def _split_json(stream: BinaryIO, head: bytes) -> tuple[dict[str, Any], int, int]:
    """Return the JSON form's other fields, and the offsets at which its ciphertext starts and ends."""
    if not (match := _CIPHERTEXT_START.search(head)):
        raise ValueError("no ciphertext")
    end = stream.seek(match.end())
    while (block := stream.read(_BLOCK_BYTES)) and b'"' not in block:
        end += len(block)
    end = stream.seek(end + block.index(b'"'))
    return json.loads(head[: match.end()] + stream.read(_MAX_FIELDS_BYTES)), match.end(), end


def _without_preamble(head: bytes) -> bytes:
    return head.removeprefix(codecs.BOM_UTF8).lstrip()
