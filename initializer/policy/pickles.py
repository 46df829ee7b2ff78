"""`--pickles`: finds the pickles in a model's files, and refuses those that the mode does not admit.

Pickles are found by content, through compression and inside archives. None is ever loaded.
"""

import contextlib
import functools
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from importlib import resources
from typing import BinaryIO, NamedTuple

from initializer.core.errors import UnsafeContent
from initializer.core.log import abbreviate_list
from initializer.formats import Open, tar
from initializer.formats.compression import compression_of, decompressed_head, open_decompressed
from initializer.formats.kinds import ZIP_SIGNATURE
from initializer.formats.pickles.machine import PickleScan, walk
from initializer.formats.pickles.opcodes import InvalidPickle
from initializer.formats.pickles.values import Import
from initializer.formats.reading import HEAD_BYTES, FormatError, ReadBudget, Unchecked
from initializer.formats.zip import ZipReader

_PICKLE_NAME = re.compile(
    r"(?!\._).*\.(?:pkl|pickle|joblib|dill)(?:\.(?:z|gz|bz2|xz|lzma|lz4|zst))?", re.IGNORECASE
)
_NUMPY_SIGNATURE = b"\x93NUMPY"
# Archives and compressions inside one another, as with a joblib file in a PyTorch zip in a .tar.gz.
_MAX_NESTING_DEPTH = 6
# The work that a file may cost grows with its size, so a small file cannot hold the run for long.
_MAX_STEPS, _MAX_STEPS_PER_BYTE = 10_000_000, 2
_MAX_INFLATED_BYTES, _MAX_INFLATED_BYTES_PER_BYTE = 2**30, 100
_STEPS_PER_PICKLE = 20

# The same code under the names that older releases, and pickle protocols before 3, give it.
_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "numpy.core._multiarray_umath": "numpy._core._multiarray_umath",
    "numpy.matrixlib.defmatrix": "numpy",
    "sklearn.externals.joblib.numpy_pickle": "joblib.numpy_pickle",
}

_LEAVE_OUT_FIX = "leave the file out with STORAGE_IGNORE_PATTERNS if the server does not open it."
_SAFER_FORMAT_FIX = (
    "save the model in a format that holds no code, such as safetensors, ONNX or XGBoost's JSON"
)


class _FoundPickle(NamedTuple):
    """A pickle, or something that could hide one because it cannot be read to its end."""

    # The file, and the members that lead to the pickle.
    place: str
    imports: frozenset[Import] = frozenset()
    # Why the rest could not be read. It completes a sentence that starts with `place`.
    problem: str | None = None


def refuse_pickles(
    sizes: Mapping[str, int], open: Open, mode: str, extra_imports: Collection[str] = ()
) -> None:
    """Raise UnsafeContent for the first pickle that `mode` does not admit: "allow", "known" or "none"."""
    if mode == "allow":
        return
    extra = frozenset(extra_imports)
    for path in sorted(sizes):
        with open(path) as file:
            for found in _pickles_in(path, sizes[path], file):
                _check_pickle(found, mode, extra)


def _check_pickle(found: _FoundPickle, mode: str, extra_imports: frozenset[str]) -> None:
    place = found.place[:400]
    if mode == "none" and not found.problem:
        raise UnsafeContent(
            f"{place} holds a pickle, and --pickles is none", f"{_SAFER_FORMAT_FIX}, or {_LEAVE_OUT_FIX}"
        )
    refused = sorted(str(i) for i in found.imports if not _is_known(i) and str(i) not in extra_imports)
    if mode == "known" and refused:
        raise UnsafeContent(
            f"{place} holds a pickle that imports {abbreviate_list(refused)}, "
            "which --pickles known does not admit",
            "add the names that you trust to --pickle-imports (STORAGE_PICKLE_IMPORTS); "
            f"or {_SAFER_FORMAT_FIX}.",
        )
    if found.problem:
        message = f"{place} {found.problem}, so --pickles {mode} cannot tell what loading it would run"
        raise UnsafeContent(message, f"save it again with its own library, or {_LEAVE_OUT_FIX}")


def _is_known(imported: Import) -> bool:
    # TorchScript's name for the classes that an archive defines. It is not a Python module.
    if imported.module.partition(".")[0] == "__torch__":
        return True
    return Import(_RENAMED_MODULES.get(imported.module, imported.module), imported.name) in known_imports()


@functools.cache
def known_imports() -> frozenset[Import]:
    """Return the names that `--pickles known` admits. They are listed singly, as no whole module is safe."""
    names, module = set(), ""
    for line in resources.files(__package__).joinpath("known_imports.txt").read_text().splitlines():
        for word in line.partition("#")[0].split():
            if word.endswith(":"):
                module = word.removesuffix(":")
            else:
                names.add(Import(module, word))
    return frozenset(names)


def _pickles_in(path: str, size: int, file: BinaryIO) -> Iterator[_FoundPickle]:
    budget = ReadBudget(
        _MAX_STEPS + _MAX_STEPS_PER_BYTE * size, _MAX_INFLATED_BYTES + _MAX_INFLATED_BYTES_PER_BYTE * size
    )
    return _search(path, file, budget, 0)


def _search(place: str, file: BinaryIO, budget: ReadBudget, depth: int) -> Iterator[_FoundPickle]:
    """Yield the pickles in a file. Loaders detect formats differently, so every possible reading is tried."""
    is_named = bool(_PICKLE_NAME.fullmatch(posixpath.basename(place)))
    try:
        head = file.read(HEAD_BYTES)
        compression = compression_of(head)
        inside = compression and decompressed_head(file, compression, budget)
        is_zip, is_tar = head.startswith(ZIP_SIGNATURE), tar.is_tar(head)
        is_container = bool(inside) or is_zip or is_tar
        if is_container and depth == _MAX_NESTING_DEPTH:
            raise Unchecked("its archives are nested too deeply")
        start = _after_numpy_header(head)
        yield from _consecutive_pickles(
            place, file, start, budget, is_expected=is_named and not is_container and not start
        )
        if compression and inside:
            yield from _search(place, open_decompressed(file, compression, budget), budget, depth + 1)
        if is_zip:
            for name, member in _zip_files(file, budget):
                yield from _search(f"{place}/{name}", member, budget, depth + 1)
        if is_tar:
            for name, member in tar.tar_files(file, budget):
                yield from _search(f"{place}/{name}", member, budget, depth + 1)
    except (FormatError, Unchecked) as error:
        yield _FoundPickle(place, problem=_problem(error))


def _zip_files(file: BinaryIO, budget: ReadBudget) -> Iterator[tuple[str, BinaryIO]]:
    archive = ZipReader(file)
    # In the order of the file, which may itself be a stream that is slow to rewind.
    for member in sorted(archive.infos, key=lambda member: member.header_offset):
        budget.step(_STEPS_PER_PICKLE)
        yield member.filename, archive.open(member, budget)


def _after_numpy_header(head: bytes) -> int:
    """Return where a .npy file's data starts, or 0 for any other file. An array of objects is a pickle."""
    if not head.startswith(_NUMPY_SIGNATURE):
        return 0
    end = 10 if head[6:7] == b"\1" else 12
    return end + int.from_bytes(head[8:end], "little")


def _consecutive_pickles(
    place: str, file: BinaryIO, start: int, budget: ReadBudget, *, is_expected: bool
) -> Iterator[_FoundPickle]:
    """Yield the pickles that follow one another from `start`, as in a legacy PyTorch file.

    `is_expected` means that the file's name promises a pickle, so that anything else is a problem.
    """
    while True:
        budget.step(_STEPS_PER_PICKLE)
        file.seek(start)
        scan = PickleScan()
        try:
            walk(file, scan, budget)
        except (FormatError, Unchecked) as error:
            # Any bytes may begin like a pickle, as the line "cat" begins an import. Few go on to make a call.
            is_pickle = is_expected or scan.calls_something or (scan.protocol and scan.imports)
            if is_pickle or not isinstance(error, InvalidPickle):
                yield _FoundPickle(place, frozenset(scan.imports if is_pickle else ()), _problem(error))
            return
        end = file.tell()
        # Bytes such as "N." are a whole pickle by chance, and do nothing.
        if is_expected or scan.imports or scan.protocol or (end - start > 4 and not file.read(1)):
            yield _FoundPickle(place, frozenset(scan.imports))
        if scan.padded_arrays is not None:
            file.seek(start)
            yield _without_joblib(place, file, scan, budget)
        start, is_expected = end, False


def _without_joblib(place: str, file: BinaryIO, first: PickleScan, budget: ReadBudget) -> _FoundPickle:
    """Walk the pickle again as `pickle.load` would. It takes raw arrays for opcodes, which may import."""
    scan = PickleScan()
    with contextlib.suppress(InvalidPickle):
        walk(file, scan, budget, as_joblib=False)
    # In a harmless file, this walk pairs known names with modules from the wrong memo. Ignore those.
    names = {imported.name for imported in first.imports}
    return _FoundPickle(place, frozenset(imported for imported in scan.imports if imported.name not in names))


def _problem(error: Exception) -> str:
    return error.detail if isinstance(error, FormatError) else f"cannot be read to its end ({error})"
