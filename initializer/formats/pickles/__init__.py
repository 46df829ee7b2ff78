"""Checks and describes pickles and joblib files from their opcodes. Nothing is unpickled."""

import contextlib
import re
import sys
from typing import BinaryIO, NamedTuple

from initializer.core.log import abbreviate_list
from initializer.core.manifest import Serialiser
from initializer.formats.compression import compression_of, open_decompressed
from initializer.formats.pickles.machine import UNREADABLE, PickleScan, walk
from initializer.formats.reading import (
    FormatError,
    Open,
    ReadBudget,
    Reader,
    Severity,
    Unchecked,
    WrongFormat,
)

_SCRIPT_MODULES = ("__main__", "__mp_main__")
_REPORTED_LIBRARIES = (
    "sklearn",
    "numpy",
    "joblib",
    "scipy",
    "pandas",
    "xgboost",
    "lightgbm",
    "cloudpickle",
    "__main__",
)
# Pickles of protocol 2 and below use these names, and Python maps them to today's.
_PYTHON_2_MODULES = ("__builtin__", "copy_reg")
_MAX_MODULES = 64
# An opcode takes 2 or 3 microseconds.
_DEFAULT_STEPS, _MAX_STEPS = 200_000, 1_500_000
_TAIL_BYTES = 64 * 1024
_VERSION = r"\d{1,4}\.\d{1,4}(?:\.\d{1,4}|\.?(?:dev|rc|post|a|b)\d{1,4}){0,4}"
_VERSION_IN_BYTES = re.compile(rb"_sklearn_version.{1,20}?(%b)" % _VERSION.encode(), re.DOTALL)


class Description(NamedTuple):
    serialiser: Serialiser
    # What it imports from outside the standard library and the libraries that `serialiser` reports.
    other_imports: tuple[str, ...]


def read(reader: Reader) -> None:
    scan, compression = PickleScan(), compression_of(reader.head)
    # The last opcode is STOP. Loaders ignore what follows it, so another end only raises the budget.
    ends_with_stop = compression or reader.tail(256).rstrip(b"\0 \r\n").endswith(b".")
    reader.seek(0)
    reader.budget.steps = _DEFAULT_STEPS if ends_with_stop else _MAX_STEPS
    content = _content(reader, compression)
    try:
        walk(content, scan, reader.budget)
    except FormatError:
        if scan.protocol is None and not scan.calls_something and not compression:
            raise WrongFormat from None
        raise
    except Unchecked:
        refuse_script_imports(scan)
        if not ends_with_stop:
            raise FormatError("truncated", "does not end as a pickle does", severity="warning") from None
        raise
    refuse_script_imports(scan)
    try:
        content.read(1)
    except FormatError as error:
        # joblib loads a file whose compression checksum was cut off, so only extra bytes are an error.
        if error.code == "too-long":
            raise


def refuse_script_imports(scan: PickleScan, severity: Severity = "error") -> None:
    """Raise FormatError if the pickle imports from the script that saved it, which no server has.

    cloudpickle and dill store a script's classes by value. A plain pickle stores only their names.
    """
    if any(imported.module.partition(".")[0] == "dill" for imported in scan.imports):
        return
    if names := sorted(str(imported) for imported in scan.imports if imported.module in _SCRIPT_MODULES):
        detail = f"refers to a class or function of the script that saved it ({abbreviate_list(names, 3)})"
        fix = "move that code into a module that the server can import, or save the model with cloudpickle."
        raise FormatError("needs-training-script", detail, fix, severity)


def describe(path: str, size: int, open: Open, budget_bytes: int) -> Description:
    """Describe a pickle, as far as about `budget_bytes` of its opcodes show."""
    scan, compression = PickleScan(), None
    with contextlib.suppress(OSError, FormatError), open(path) as file:
        reader = Reader(path, size, file)
        reader.budget = ReadBudget(min(budget_bytes // 8, _MAX_STEPS), budget_bytes)
        compression = compression_of(reader.head)
        try:
            walk(_content(reader, compression), scan, reader.budget)
        except Unchecked:
            # An estimator's version follows its other attributes, and so ends the file.
            reader.budget = ReadBudget()
            if not compression and (match := _VERSION_IN_BYTES.search(reader.tail(_TAIL_BYTES))):
                scan.scikit_learn = scan.scikit_learn or match[1].decode()
    modules = {i.module for i in scan.imports if i.module.partition(".")[0] in _REPORTED_LIBRARIES}
    version = re.match(_VERSION, scan.scikit_learn or "")
    serialiser = Serialiser(
        path=path,
        compression=compression,
        pickle_protocol=scan.protocol,
        joblib="<0.10" if compression == "zfile" else _joblib_release(scan),
        scikit_learn=version[0] if version else None,
        numpy=_numpy_generation(modules),
        modules=tuple(sorted(modules)[:_MAX_MODULES]),
    )
    usual = {*sys.stdlib_module_names, *_PYTHON_2_MODULES, *_REPORTED_LIBRARIES, *_SCRIPT_MODULES, UNREADABLE}
    others = sorted(str(i) for i in scan.imports if i.module.partition(".")[0] not in usual)
    return Description(serialiser, tuple(others))


def _content(reader: Reader, compression: str | None) -> BinaryIO:
    if not compression:
        return reader.file
    # joblib hangs on a zlib or gzip file with bytes after its stream.
    return open_decompressed(
        reader.file, compression, reader.budget, one_stream=compression in ("zlib", "gzip")
    )


def _joblib_release(scan: PickleScan) -> str | None:
    """Return the range of joblib releases that write arrays in the way that this pickle has them."""
    if any(imported.module == "sklearn.externals.joblib.numpy_pickle" for imported in scan.imports):
        return "bundled"
    if scan.padded_arrays is not None:
        return ">=1.2" if scan.padded_arrays else "<1.2"
    return "<0.10" if "joblib.numpy_pickle.NDArrayWrapper" in map(str, scan.imports) else None


def _numpy_generation(modules: set[str]) -> str | None:
    for generation, package in (("2", "numpy._core."), ("1", "numpy.core.")):
        if any(module.startswith(package) for module in modules):
            return generation
    return None
