"""One file's format, from its first bytes where they can be read and from its name where not."""

import re
from itertools import islice

from initializer.layouts.draft import Draft
from initializer.layouts.names import (
    COMPRESSED_PICKLE_SUFFIXES,
    PICKLE_SUFFIXES,
    WEIGHT_SUFFIXES,
    depth_of,
    is_clutter,
    name_of,
    suffix_of,
)

UNKNOWN = "unknown"
# The limit that the safetensors library sets.
_LONGEST_SAFETENSORS_HEADER = 100_000_000
# A zip ends with a record of 22 bytes and a comment of up to 64 KiB.
_ZIP_TAIL = 22 + 2**16
# Up to this many files, a model is looked for under any name. Beyond it, only this many are opened.
_CANDIDATES = 64

_TORCH_MAGIC = rb"\x80[\x02-\x05](?:\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_SIGNATURES = (
    ("pytorch", _TORCH_MAGIC),
    ("pickle", rb"\x80[\x02-\x05]|c[a-z_][\w.]+\n\w+\n[pq(]|\([dl]p\d+\n|[}\]]q[\x00\x01]"),
    ("xgboost", rb'\s*\{\s*(?:"version"[^"]*)?"learner"|\{(?:L\x00{7}|[iU])\x07learner'),
    # Its old binary form has a header of 136 bytes, then the objective's name and the booster's.
    ("xgboost", rb"binf|.{136,200}\x00{7}(?:gbtree|gblinear|dart)"),
    ("lightgbm", rb"tree\r?\n(?:version|num_class)="),
    ("gguf", rb"GGUF"),
    ("hdf5", rb"\x89HDF\r\n"),
    ("tflite", rb".{4}TFL3"),
)
_COMPRESSIONS = (
    ("gzip", (b"\x1f\x8b",)),
    ("zlib", (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")),
    ("bz2", (b"BZh",)),
    ("xz", (b"\xfd7zXZ",)),
    ("lzma", (b"\x5d\x00\x00",)),
    ("lz4", (b"\x04\x22\x4d\x18",)),
    ("zfile", (b"ZF0x",)),
)
# These have no signature that every writer gives them, so the name decides unless the bytes say otherwise.
_BY_NAME_ALONE = {".onnx": "onnx", ".bst": "xgboost", ".plan": "tensorrt", ".engine": "tensorrt"}
_BY_NAME = {
    **_BY_NAME_ALONE,
    **dict.fromkeys(PICKLE_SUFFIXES, "pickle"),
    ".pt": "pytorch",
    ".pth": "pytorch",
    ".safetensors": "safetensors",
    ".gguf": "gguf",
    ".ubj": "xgboost",
    ".mar": "torchserve",
    ".h5": "hdf5",
    ".keras": "keras",
    ".tflite": "tflite",
}
_ALSO_BY_NAME = {".pt": "torchscript", ".pth": "torchscript", ".bst": "lightgbm"}
_NEVER_MODELS = (".md", ".py", ".yaml", ".yml", ".csv", ".png", ".jpg", ".html", ".ipynb", ".pbtxt", ".zip")


def format_of(draft: Draft, path: str) -> str:
    origin = draft.origin(path)
    if origin not in draft.formats:
        head = draft.head(path)
        draft.formats[origin] = _from_name(origin) if head is None else _from_bytes(draft, path, head)
    return draft.formats[origin]


def model_files(draft: Draft, *formats: str) -> list[str]:
    """The files in these formats, or in any that we know, outermost first."""
    if len(draft.files) > _CANDIDATES:
        endings = (*WEIGHT_SUFFIXES, "model.json", "model.txt")
        paths = list(islice((path for path in draft.notable if path.endswith(endings)), _CANDIDATES))
    else:
        paths = [path for path in draft.files if not is_clutter(path) and not path.endswith(_NEVER_MODELS)]
        paths.sort(key=lambda path: (depth_of(path), path))
    if formats:
        return [path for path in paths if _may_be(draft, path, formats)]
    return [path for path in paths if format_of(draft, path) != UNKNOWN]


def _may_be(draft: Draft, path: str, formats: tuple[str, ...]) -> bool:
    """A plan reads no weights, so it gives the benefit of the doubt to a name that does not settle it."""
    if (format := format_of(draft, path)) in formats or draft.head(path) is not None:
        return format in formats
    origin = draft.origin(path)
    if format == UNKNOWN:
        return len(draft.tree.files) == 1 or name_of(origin) in ("model", "model.txt", "model.json")
    return _ALSO_BY_NAME.get(suffix_of(origin)) in formats


def compression_of(head: bytes) -> str | None:
    return next((name for name, starts in _COMPRESSIONS if head.startswith(starts)), None)


def stand_in(head: bytes) -> str | None:
    """What was saved where a model should have been: "lfs-pointer" or "error-page"."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"version https://git-lfs.github.com/spec/", b"version https://hawser.github.com/")):
        return "lfs-pointer"
    page = rb"(?:<\?xml[^>]*>\s*|<!--.*?-->\s*){0,3}<(?:!doctype\s+html|html|head|body|error)[\s>]"
    return "error-page" if text.startswith(b"<") and re.match(page, text, re.DOTALL) else None


def safetensors_header_size(head: bytes) -> int | None:
    size = int.from_bytes(head[:8], "little")
    return size if 2 <= size <= _LONGEST_SAFETENSORS_HEADER and head[8:9] == b"{" else None


def zip_tail(draft: Draft, path: str) -> bytes | None:
    return draft.read(path, max(0, draft.files[path] - _ZIP_TAIL), _ZIP_TAIL)


def _from_name(path: str) -> str:
    if path.endswith(COMPRESSED_PICKLE_SUFFIXES):
        return "pickle"
    return "pytorch" if name_of(path) == "pytorch_model.bin" else _BY_NAME.get(suffix_of(path), UNKNOWN)


def _from_bytes(draft: Draft, path: str, head: bytes) -> str:
    origin = draft.origin(path)
    if not head or stand_in(head):
        return UNKNOWN
    if safetensors_header_size(head):
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return _zip_format(draft, path, head)
    if compression := compression_of(head):
        from initializer.layouts.formats.inflate import inflated_head

        inside = inflated_head(draft, path, compression)
        # joblib alone reads through compression. If we cannot, the name is all there is to go by.
        holds_pickle = _from_name(origin) == "pickle" if inside is None else _by_signature(inside) == "pickle"
        return "pickle" if holds_pickle else UNKNOWN
    return _by_signature(head) or _BY_NAME_ALONE.get(suffix_of(origin), UNKNOWN)


def _by_signature(head: bytes) -> str | None:
    return next((name for name, pattern in _SIGNATURES if re.match(pattern, head, re.DOTALL)), None)


def _zip_format(draft: Draft, path: str, head: bytes) -> str:
    # The last members' names are enough, and a whole directory can be of any size.
    names = head + (zip_tail(draft, path) or b"")
    if b"MAR-INF/MANIFEST.json" in names or draft.origin(path).endswith(".mar"):
        return "torchserve"
    if b"/constants.pkl" in names:
        return "torchscript"
    if b"/data.pkl" in names:
        return "pytorch"
    return "keras" if b"model.weights.h5" in names else _from_name_if_zip(draft.origin(path))


def _from_name_if_zip(path: str) -> str:
    named = _from_name(path)
    return named if named in ("pytorch", "keras") else UNKNOWN
