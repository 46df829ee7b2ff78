"""Compares staged files with those that a signature lists."""

import hashlib
from collections.abc import Callable, Mapping
from typing import BinaryIO, Protocol

from initializer.core.errors import Mismatch
from initializer.core.log import log
from initializer.core.paths import parents
from initializer.core.text import abbreviate_list
from initializer.policy.signature.statement import WHOLE_MODEL, Piece, Statement

_CHUNK = 2**20


class _File(Protocol):
    size: int
    sha256: str


class Files(Protocol):
    """A fetched model. The caller supplies the bytes, which only a sharded or BLAKE signature needs."""

    @property
    def files(self) -> Mapping[str, _File]: ...
    def open(self, path: str) -> BinaryIO: ...


def check_files(
    tree: Files, statement: Statement, bundle_sha256: str, wanted: Callable[[str], bool]
) -> set[str]:
    """Raise Mismatch, naming each file that is changed, missing or not signed. Return those left out."""
    present = {
        path
        for path, file in tree.files.items()
        if path in statement.pieces or not (path.endswith(".sig") and file.sha256 == bundle_sha256)
    }
    signed = statement.pieces
    if WHOLE_MODEL in signed:
        signed = {_sole_file(present): signed[WHOLE_MODEL]}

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
    if uncovered:
        log.warning(
            "not publishing what the signature does not vouch for: %s", abbreviate_list(sorted(uncovered))
        )
    return uncovered


def _sole_file(present: set[str]) -> str:
    if len(present) != 1:
        raise Mismatch(
            f"the signature is for one file, but the model has {len(present)} ({abbreviate_list(sorted(present))})",
            "sign the directory; for an archive, sign its unpacked content or set STORAGE_UNPACK=false.",
        )
    return next(iter(present))


def _left_out_by_signer(path: str, tree: Files, statement: Statement) -> bool:
    # An empty file has no shards, so a sharded signature cannot list it.
    if statement.sharded and tree.files[path].size == 0:
        return True
    return not statement.ignored.isdisjoint((path, *parents(path)))


def _matches(tree: Files, path: str, pieces: list[Piece], statement: Statement) -> bool:
    staged = tree.files[path]
    spans = sorted((start, staged.size if end is None else end, digest) for start, end, digest in pieces)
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
    while length > 0 and (chunk := file.read(min(length, _CHUNK))):
        digest.update(chunk)
        length -= len(chunk)
    return digest.digest()
