"""Finds what wrote a pickle by searching its bytes. Nothing is unpickled.

joblib puts raw arrays between the opcodes, so a walk through them would have to rebuild each array's
shape and type. The few strings that matter can be found without that, framed by their own opcodes.
"""

import contextlib
import re
from collections.abc import Sequence

from initializer.core.layout import Serialiser
from initializer.layouts.draft import Draft
from initializer.layouts.formats.detection import compression_of, format_of
from initializer.layouts.formats.inflate import Undecodable, blocks

# (files, bytes among them all). With --runtime the answer decides the run, so it may cost more.
_GLANCE = (8, 2**20)
_SEARCH = (64, 128 * 2**20)
_LEAST_FOR_A_FILE = 128 * 1024
_TAIL = 64 * 1024
_OVERLAP = 256
_MOST_MODULES = 64

# Between two values there may be a memo opcode, and the start of a new frame.
_GAP = rb"(?:\x94|q.|r.{4}|\np\d+\n)?(?:\x95.{8})?"
_VERSION = re.compile(
    rb"_sklearn_version'?"
    + _GAP
    + rb"(?:[\x8cU].|X.\0\0\0|V|S')(\d{1,4}\.\d{1,4}(?:\.\d+|\.?(?:dev|rc|post|a|b)\d+)*)",
    re.DOTALL,
)
_ALIGNED = re.compile(rb"numpy_array_alignment_bytes" + _GAP + rb"[KI]", re.DOTALL)
_LIBRARIES = (b"sklearn", b"numpy", b"joblib", b"scipy", b"pandas", b"xgboost", b"lightgbm", b"cloudpickle")
_MODULES = [re.compile(library + rb"(?:\.\w{1,60}){0,8}") for library in (*_LIBRARIES, b"__main__")]


def describe_all(draft: Draft, paths: Sequence[str]) -> tuple[Serialiser, ...]:
    most_files, budget = _SEARCH if draft.settings.runtime else _GLANCE
    paths = [path for path in paths[:most_files] if draft.head(path) and format_of(draft, path) == "pickle"]
    return tuple(_describe(draft, path, max(budget // len(paths), _LEAST_FOR_A_FILE)) for path in paths)


def is_cut_short(draft: Draft, path: str) -> bool:
    """The last opcode is always STOP. Loaders ignore what follows it, so padding is allowed."""
    end = (draft.read(path, max(0, draft.files[path] - _OVERLAP), _OVERLAP) or b"").rstrip(b"\0 \r\n")
    return bool(end) and not end.endswith(b".")


class _Search:
    def __init__(self) -> None:
        self.protocol: int | None = None
        self.version: str | None = None
        self.modules: set[str] = set()
        self.markers: set[str] = set()
        self.length = 0
        self._window = b""

    def feed(self, block: bytes) -> None:
        if not self.length and block.startswith(b"\x80") and len(block) > 1:
            self.protocol = block[1]
        self.length += len(block)
        self._window = self._window[-_OVERLAP:] + block
        self.search(self._window)

    def search(self, data: bytes) -> None:
        if not self.version and (match := _VERSION.search(data)):
            self.version = match[1][:40].decode()
        if _ALIGNED.search(data):
            self.markers.add("aligned")
        self.markers.update(name for name in ("NumpyArrayWrapper", "NDArrayWrapper") if name.encode() in data)
        for pattern in _MODULES:
            for match in pattern.finditer(data):
                if len(self.modules) < _MOST_MODULES and _is_a_module(data, match):
                    self.modules.add(match[0].decode())

    def joblib(self) -> str | None:
        if "sklearn.externals.joblib.numpy_pickle" in self.modules:
            return "bundled"
        if "joblib.numpy_pickle" not in self.modules:
            return None
        if "NumpyArrayWrapper" in self.markers:
            return ">=1.2" if "aligned" in self.markers else "<1.2"
        return "<0.10" if "NDArrayWrapper" in self.markers else None

    def numpy(self) -> str | None:
        for generation, package in (("2", "numpy._core."), ("1", "numpy.core.")):
            if any(module.startswith(package) for module in self.modules):
                return generation
        return None


def _is_a_module(data: bytes, match: re.Match[bytes]) -> bool:
    """As GLOBAL gives one, or as the memoised string that STACK_GLOBAL takes."""
    start, end = match.span()
    before, after = data[max(0, start - 2) : start], data[end : end + 1]
    if before.endswith(b"c") and after == b"\n":
        return True
    return before == bytes((0x8C, min(end - start, 255))) and after == b"\x94"


def _describe(draft: Draft, path: str, limit: int) -> Serialiser:
    compression, search = compression_of(draft.head(path) or b""), _Search()
    with contextlib.suppress(OSError, Undecodable), draft.open(path) as file:
        for block in blocks(file, compression, limit):
            search.feed(block)
        # An estimator's version follows its arrays, and so ends the file.
        if not compression and search.length < draft.files[path]:
            file.seek(max(0, draft.files[path] - _TAIL))
            search.search(file.read(_TAIL))
    return Serialiser(
        path=path,
        compression=compression,
        pickle_protocol=search.protocol,
        joblib="<0.10" if compression == "zfile" else search.joblib(),
        scikit_learn=search.version,
        numpy=search.numpy(),
        modules=tuple(sorted(search.modules)),
    )
