"""Tells what kind of model file a file is, from its first bytes or from its name."""

import posixpath
import re

from initializer.formats.compression import compression_of, decompressed_head
from initializer.formats.reading import Open, Reader, Unchecked

UNKNOWN = "unknown"
ZIP_SIGNATURE = b"PK\x03\x04"
# A zip ends with a record of 22 bytes and a comment of up to 64 KiB.
ZIP_TAIL_BYTES = 22 + 2**16
LEGACY_TORCH = rb"\x80[\x02-\x05](?:\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
# A header of 136 bytes, then the objective's name and the booster's.
LEGACY_XGBOOST = rb"binf|.{136,200}\x00{7}(?:gbtree|gblinear|dart)"

_PICKLE = rb"\x80[\x02-\x05]|c[a-z_][\w.]+\n\w+\n[pq(]|\([dl]p\d+\n|[}\]]q[\x00\x01]"
_SIGNATURES = (
    ("safetensors", rb".{3}[\x00-\x05]\x00{4}\s*\{\s*[\"}]"),
    ("pytorch", LEGACY_TORCH),
    ("pickle", _PICKLE),
    ("xgboost", rb'(?:\xef\xbb\xbf)?\s*\{\s*(?:"version"[^"]*)?"learner"|\{(?:L\x00{7}|[iU])\x07learner'),
    ("xgboost", LEGACY_XGBOOST),
    ("lightgbm", rb"(?:\xef\xbb\xbf)?tree\r?\n(?:version|num_class)="),
    ("catboost", rb"CBM1"),
    ("gguf", rb"GGUF"),
    ("hdf5", rb"\x89HDF\r\n"),
    ("tflite", rb".{4}TFL3"),
    ("openvino", rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<net\s"),
    # The IR version, then one of the fields that come before the graph, or the graph.
    ("onnx", rb"\x08[\x03-\x1f](?:[\x12\x1a\x22\x32].[ -~]{2}|\x3a.{1,5}\x0a)"),
)
# A member's name that shows which kind of model a zip is.
_ZIP_MEMBERS = (
    ("torchserve", b"MAR-INF/MANIFEST.json"),
    ("torchscript", b"/constants.pkl"),
    ("pytorch", b"/data.pkl"),
    ("keras", b"model.weights."),
    ("skops", b"schema.json"),
)
_NAMES = (
    ("pickle", r"\.(?:joblib|pkl|pickle)(?:\.(?:z|gz|bz2|xz|lzma|lz4|zst))?"),
    ("shard-index", r"\.(?:safetensors|bin|h5|msgpack)\.index(?:\.\w+)?\.json"),
    ("pytorch", r"\.pth?|(?:pytorch|adapter)_model(?:[.-][\w-]+)?\.bin"),
    ("savedmodel", r"(?:^|/)saved_model\.pb"),
    ("xgboost", r"\.(?:bst|ubj)"),
    ("tensorrt", r"\.(?:plan|engine)"),
    ("torchserve", r"\.mar"),
    ("catboost", r"\.cbm"),
    ("hdf5", r"\.h5"),
    *((kind, rf"\.{kind}") for kind in ("safetensors", "gguf", "onnx", "keras", "skops", "tflite", "json")),
)
_BY_NAME = re.compile("|".join(f"({pattern})$" for _, pattern in _NAMES))
# Not every writer gives these a signature, so the name decides unless the bytes say otherwise.
_WITHOUT_SIGNATURE = ("onnx", "xgboost", "tensorrt", "savedmodel")
_ZIPPED = ("pytorch", "keras", "skops", "torchserve")
_WEB_PAGE = rb"(?:<\?xml[^>]*>\s*|<!--.*?-->\s*){0,3}<(?:!doctype\s+html|html|head|body|error)[\s>]"
# What the Hugging Face Hub answers in plain text, which `curl -o` saves under the file's name.
_HUB_ERROR = (
    rb"access to model \S+ is restricted|(?:found|temporary redirect)\. redirecting to "
    rb"|(?:invalid username or password\.|(?:entry|repository) not found)\s*$"
)


def kind_by_name(path: str) -> str:
    match = _BY_NAME.search(posixpath.basename(path))
    return _NAMES[match.lastindex - 1][0] if match and match.lastindex else UNKNOWN


def identify(path: str, size: int, open: Open) -> str:
    """Return the kind of model in the file, from its name if its bytes are not available.

    JSON other than an XGBoost model is no model, and so is UNKNOWN.
    """
    try:
        with open(path) as file:
            return kind_by_content(Reader(path, size, file))
    except (OSError, Unchecked):
        named = kind_by_name(path)
        return UNKNOWN if named in ("json", "shard-index") else named


def kind_by_content(reader: Reader) -> str:
    head, named = reader.head, kind_by_name(reader.path)
    # A .dill file is a pickle too, but an explainer and not a model.
    if not head or placeholder_code(head) or reader.path.endswith(".dill"):
        return UNKNOWN
    if head.startswith(ZIP_SIGNATURE):
        # The names of the first and last members are enough, and the whole list can be of any size.
        names = head + reader.tail(ZIP_TAIL_BYTES)
        found = (kind for kind, member in _ZIP_MEMBERS if member in names)
        return named if named == "torchserve" else next(found, named if named in _ZIPPED else UNKNOWN)
    if kind := next((kind for kind, pattern in _SIGNATURES if re.match(pattern, head, re.DOTALL)), None):
        return kind
    if compression := compression_of(head):
        # joblib is the only loader that reads through compression.
        inside = decompressed_head(reader.file, compression, reader.budget)
        holds_pickle = named == "pickle" if inside is None else re.match(_PICKLE, inside)
        return "pickle" if holds_pickle else UNKNOWN
    return named if named in _WITHOUT_SIGNATURE else UNKNOWN


def has_tar_magic(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def placeholder_code(head: bytes) -> str | None:
    """Return the finding code if the file is a Git LFS pointer or a web page, saved in place of a model."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"version https://git-lfs.github.com/spec/", b"version https://hawser.github.com/")):
        return "lfs-pointer"
    return "error-page" if re.match(_WEB_PAGE + b"|" + _HUB_ERROR, text, re.DOTALL) else None
