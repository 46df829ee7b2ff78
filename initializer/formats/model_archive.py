"""TorchServe's model archive: a zip named .mar, a .tar.gz or a directory, with a manifest in it."""

import json
from collections.abc import Container

from initializer.core.log import abbreviate_list
from initializer.formats import tar
from initializer.formats.compression import compression_of, open_decompressed
from initializer.formats.kinds import ZIP_TAIL_BYTES
from initializer.formats.reading import FormatError, Reader, WrongFormat
from initializer.formats.zip import DIRECTORY_ENTRY_SIGNATURE, open_model_zip

MANIFEST = "MAR-INF/MANIFEST.json"
_MAX_MANIFEST_BYTES = 2**20
_RUNTIMES = ("python", "python3", "LSP")
_MAKE_AGAIN = (
    "make the archive again with torch-model-archiver, giving --model-name, --version and --handler."
)


def read(reader: Reader) -> None:
    """Check the manifest. As in TorchServe, the name decides the format: all but a .mar is a .tar.gz."""
    is_tar = compression_of(reader.head) == "gzip" and not reader.path.endswith(".mar")
    manifest, members = _read_tar(reader) if is_tar else _read_zip(reader)
    files_named_by(manifest, members)


def files_named_by(manifest: bytes | None, members: Container[str]) -> list[str]:
    """Return the members that a manifest names. Raise FormatError if it is invalid, or one is missing."""
    if manifest is None:
        raise FormatError("missing-file", f"has no {MANIFEST}", _MAKE_AGAIN)
    try:
        document = json.loads(manifest.decode())
        model = document.get("model") or {}
        absent = [key for key in ("modelName", "modelVersion") if model.get(key) is None]
    except (ValueError, AttributeError, RecursionError):
        raise FormatError(
            "invalid-config", f"has a {MANIFEST} that is not a JSON object", _MAKE_AGAIN
        ) from None
    absent += ["runtime"] if document.get("runtime", "python") not in _RUNTIMES else []
    if absent:
        raise FormatError(
            "invalid-config", f"has no valid {' or '.join(absent)} in its {MANIFEST}", _MAKE_AGAIN
        )
    named = [model[key] for key in ("serializedFile", "modelFile") if model.get(key)]
    # A handler with no suffix may be one of TorchServe's own, or an installed module.
    if (handler := str(model.get("handler")).partition(":")[0]).endswith(".py"):
        named.append(handler.rpartition("/")[2])
    if missing := [str(name)[:200] for name in named if str(name) not in members]:
        raise FormatError(
            "missing-file", f"lacks what its {MANIFEST} names: {abbreviate_list(missing)}", _MAKE_AGAIN
        )
    return [str(name) for name in named]


def _read_zip(reader: Reader) -> tuple[bytes | None, set[str]]:
    try:
        archive = open_model_zip(reader)
    except FormatError as error:
        # Java reads the members in order, and never needs the directory that follows them.
        if error.code == "truncated" and DIRECTORY_ENTRY_SIGNATURE in reader.tail(ZIP_TAIL_BYTES):
            error.severity = "warning"
        raise
    infos = {info.filename.removeprefix("./").rstrip("/"): info for info in archive.infos}
    if MANIFEST not in infos:
        return None, set(infos)
    with archive.open(infos[MANIFEST], reader.budget) as file:
        return file.read(_MAX_MANIFEST_BYTES), set(infos)


def _read_tar(reader: Reader) -> tuple[bytes | None, set[str]]:
    content = open_decompressed(reader.file, "gzip", reader.budget)
    if not tar.is_tar(content.read(tar.BLOCK_BYTES)):
        raise WrongFormat
    manifest, names = None, set()
    for path, file in tar.tar_files(content, reader.budget):
        # TorchServe drops the first part of each path.
        names.add(name := path.split("/", 1)[-1])
        if name == MANIFEST:
            manifest = file.read(_MAX_MANIFEST_BYTES)
    return manifest, names
