"""What a signer vouches for: the in-toto statement inside a verified envelope."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from initializer.core.errors import Mismatch

# The name under which a model that is one file is signed.
WHOLE_MODEL = "."

_STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
_PREDICATE_TYPE = "https://model_signing/signature/v1.0"
_HASHES = ("sha256", "blake2b", "blake3")
# model-signing 1.0 skips these by default, and does not record that it did.
_GIT_PATHS = (".git", ".gitattributes", ".github", ".gitignore")


class Piece(NamedTuple):
    """The digest of a file's bytes from `start` to `end`; with no `end`, of the whole file."""

    start: int
    end: int | None
    digest: bytes


class _Resource(NamedTuple):
    name: str
    digest: bytes


@dataclass(frozen=True)
class Statement:
    hash_name: str
    sharded: bool
    pieces: dict[str, list[Piece]]
    # Files and directories that the signer left out on purpose.
    ignored: frozenset[str]

    @classmethod
    def parse(cls, payload: bytes) -> "Statement":
        try:
            return cls._from_json(json.loads(payload, object_hook=_compact))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _unsupported("its list of files cannot be read") from None

    @classmethod
    def _from_json(cls, statement: Any) -> "Statement":
        if (statement["_type"], statement["predicateType"]) != (_STATEMENT_TYPE, _PREDICATE_TYPE):
            raise _unsupported(f"it is a statement of type {str(statement['predicateType'])[:100]}")
        serialization, resources = (statement["predicate"][key] for key in ("serialization", "resources"))
        method, hash_name = serialization["method"], serialization["hash_type"]
        if method not in ("files", "shards") or hash_name not in _HASHES:
            raise _unsupported(f"it hashes {method} with {hash_name}")
        if not resources:
            raise _unsupported("it lists no files")

        root = hashlib.sha256()
        pieces: dict[str, list[Piece]] = {}
        for name, digest in resources:
            root.update(digest)
            if method == "shards":
                path, start, end = name.rsplit(":", 2)
                pieces.setdefault(path, []).append(Piece(int(start), int(end), digest))
            else:
                pieces[name] = [Piece(0, None, digest)]
        (subject,) = statement["subject"]
        if subject["digest"]["sha256"] != root.hexdigest():
            raise _unsupported("its model digest disagrees with its list of files")
        ignored = frozenset(path.rstrip("/") for path in serialization.get("ignore_paths", _GIT_PATHS))
        return cls(hash_name, method == "shards", pieces, ignored)


def _compact(item: dict[str, Any]) -> object:
    """Shrinks each resource as it is parsed, since there may be 100,000."""
    if isinstance(item.get("digest"), str) and isinstance(item.get("name"), str):
        return _Resource(item["name"], bytes.fromhex(item["digest"]))
    return item


def _unsupported(reason: str) -> Mismatch:
    return Mismatch(
        f"the signature is genuine but cannot vouch for a model: {reason}",
        "sign the model with model-signing 1.x.",
    )
