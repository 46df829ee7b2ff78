"""Checks a staged model against its OpenSSF Model Signing signature.

Once `signers` has accepted the signature, its payload is trusted. That is an in-toto statement, which lists
the digest of each file or shard.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, Protocol

from initializer.core.errors import Mismatch
from initializer.core.log import abbreviate_list, log
from initializer.core.paths import SIGNATURE, parents
from initializer.policy.signers import TrustedSigners, read_bundle

# The name under which a model that is one file is signed.
_WHOLE_MODEL = "."

_STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
_PREDICATE_TYPE = "https://model_signing/signature/v1.0"
_HASHES = ("sha256", "blake2b", "blake3")
# model-signing 1.0 skips these by default, and does not record that it did.
GIT_PATHS = (".git", ".gitattributes", ".github", ".gitignore")

_CHUNK_BYTES = 2**20

# A signature is read whole before it is trusted. An entry for one file or shard takes about 250 bytes.
_MAX_SIGNATURE_BYTES = 8 * 2**20
_MAX_SIGNATURE_BYTES_PER_FILE = 1024


class _HashedFile(Protocol):
    size: int
    sha256: str


class SignedTree(Protocol):
    """A fetched model. The caller supplies the bytes, which only a sharded or BLAKE signature needs."""

    @property
    def files(self) -> Mapping[str, _HashedFile]: ...
    def open(self, path: str) -> BinaryIO: ...


def verify_signature(
    tree: SignedTree, signers: Sequence[TrustedSigners], bundle: bytes | None, wanted: Callable[[str], bool]
) -> set[str]:
    """Raise Mismatch unless a signer whom all `signers` trust signed these files, in `bundle` or model.sig.

    A signed file may be absent only if it was not `wanted`. Return the files that the signer
    left out on purpose, which nothing vouches for.
    """
    signed = read_bundle(_signature_bytes(tree, bundle))
    names = [trusted.identify(signed) for trusted in signers]
    uncovered = _check_files(tree, _Statement.parse(signed.payload), signed.bundle_sha256, wanted)
    log.info("signature verified: signed by %s", names[0])
    return uncovered


def _signature_bytes(tree: SignedTree, given: bytes | None) -> bytes:
    limit = _MAX_SIGNATURE_BYTES + _MAX_SIGNATURE_BYTES_PER_FILE * len(tree.files)
    if given is None:
        if SIGNATURE not in tree.files:
            raise Mismatch(
                f"a signature is required, but the model has no {SIGNATURE}",
                f"upload {SIGNATURE} into the model's directory, or name it with STORAGE_SIGNATURE.",
            )
        with tree.open(SIGNATURE) as file:
            given = file.read(min(tree.files[SIGNATURE].size, limit) + 1)
    if len(given) > limit:
        raise Mismatch(
            f"the signature is over {limit // 2**20} MiB, too large for a model of {len(tree.files)} files",
            "check that it belongs to this model; if it does, sign with larger shards.",
        )
    return given


class _SignedRange(NamedTuple):
    """The digest of a file's bytes from `start` to `end`; with no `end`, of the whole file."""

    start: int
    end: int | None
    digest: bytes


class _SignedResource(NamedTuple):
    name: str
    digest: bytes


@dataclass(frozen=True)
class _Statement:
    """The files that a signer vouches for, with their digests."""

    hash_name: str
    sharded: bool
    ranges: dict[str, list[_SignedRange]]
    # SignedTree and directories that the signer left out on purpose.
    ignored: frozenset[str]

    @classmethod
    def parse(cls, payload: bytes) -> "_Statement":
        try:
            return cls._from_json(json.loads(payload, object_hook=_compact))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _unsupported("its list of files cannot be read") from None

    @classmethod
    def _from_json(cls, statement: Any) -> "_Statement":
        if (statement["_type"], statement["predicateType"]) != (_STATEMENT_TYPE, _PREDICATE_TYPE):
            raise _unsupported(f"it is a statement of type {str(statement['predicateType'])[:100]}")
        serialization, resources = (statement["predicate"][key] for key in ("serialization", "resources"))
        method, hash_name = serialization["method"], serialization["hash_type"]
        if method not in ("files", "shards") or hash_name not in _HASHES:
            raise _unsupported(f"it hashes {method} with {hash_name}")
        if not resources:
            raise _unsupported("it lists no files")

        model_digest = hashlib.sha256()
        ranges: dict[str, list[_SignedRange]] = {}
        for name, digest in resources:
            model_digest.update(digest)
            if method == "shards":
                path, start, end = name.rsplit(":", 2)
                ranges.setdefault(path, []).append(_SignedRange(int(start), int(end), digest))
            else:
                ranges[name] = [_SignedRange(0, None, digest)]
        (subject,) = statement["subject"]
        if subject["digest"]["sha256"] != model_digest.hexdigest():
            raise _unsupported("its model digest disagrees with its list of files")
        ignored = frozenset(path.rstrip("/") for path in serialization.get("ignore_paths", GIT_PATHS))
        return cls(hash_name, method == "shards", ranges, ignored)


def _compact(item: dict[str, Any]) -> object:
    """Shrink each resource as it is parsed, since there may be 100,000."""
    if isinstance(item.get("digest"), str) and isinstance(item.get("name"), str):
        return _SignedResource(item["name"], bytes.fromhex(item["digest"]))
    return item


def _unsupported(reason: str) -> Mismatch:
    return Mismatch(
        f"the signature is genuine but cannot vouch for a model: {reason}",
        "sign the model with model-signing 1.x.",
    )


def _check_files(
    tree: SignedTree, statement: _Statement, bundle_sha256: str, wanted: Callable[[str], bool]
) -> set[str]:
    """Raise Mismatch, naming each file that is changed, missing or not signed.

    Return the files that the signer left out on purpose.
    """
    present = {
        path
        for path, file in tree.files.items()
        if path in statement.ranges or not (path.endswith(".sig") and file.sha256 == bundle_sha256)
    }
    signed = statement.ranges
    if _WHOLE_MODEL in signed:
        signed = {_sole_file(present): signed[_WHOLE_MODEL]}

    unlisted = present - signed.keys()
    uncovered = {path for path in unlisted if _left_out_by_signer(path, tree, statement)}
    differences = {
        "changed": [
            path for path in signed if path in present and not _matches(tree, path, signed[path], statement)
        ],
        "missing": [path for path in signed if path not in present and wanted(path)],
        "not signed": list(unlisted - uncovered),
    }
    if found := [f"{kind}: {abbreviate_list(sorted(paths))}" for kind, paths in differences.items() if paths]:
        raise Mismatch(
            f"the model differs from its signature ({'; '.join(found)})",
            "restore the signed files at the source, or sign the model again.",
        )
    if present == unlisted:
        raise Mismatch("none of the fetched files is signed", "widen the allow and ignore patterns.")
    return uncovered


def _sole_file(present: set[str]) -> str:
    if len(present) != 1:
        names = abbreviate_list(sorted(present))
        raise Mismatch(
            f"the signature is for one file, but the model has {len(present)} ({names})",
            "sign the directory; for an archive, sign its unpacked content or set STORAGE_UNPACK=false.",
        )
    return next(iter(present))


def _left_out_by_signer(path: str, tree: SignedTree, statement: _Statement) -> bool:
    # An empty file has no shards, so a sharded signature cannot list it.
    if statement.sharded and tree.files[path].size == 0:
        return True
    return not statement.ignored.isdisjoint((path, *parents(path)))


def _matches(tree: SignedTree, path: str, ranges: list[_SignedRange], statement: _Statement) -> bool:
    staged = tree.files[path]
    spans = sorted((start, staged.size if end is None else end, digest) for start, end, digest in ranges)
    # Shards must tile the file, or bytes could be added between or after them.
    if [start for start, _, _ in spans] + [staged.size] != [0] + [end for _, end, _ in spans]:
        return False
    if statement.hash_name == "sha256" and len(spans) == 1:
        return spans[0][2].hex() == staged.sha256
    with tree.open(path) as file:
        return all(_hash(file, end - start, statement.hash_name) == digest for start, end, digest in spans)


def _hash(file: BinaryIO, length: int, hash_name: str) -> bytes:
    if hash_name == "blake3":
        from blake3 import blake3
    digest = blake3() if hash_name == "blake3" else hashlib.new(hash_name)
    while length > 0 and (chunk := file.read(min(length, _CHUNK_BYTES))):
        digest.update(chunk)
        length -= len(chunk)
    return digest.digest()
