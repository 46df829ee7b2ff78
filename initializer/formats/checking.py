"""Checks a file against its own structure, and then the files that it names."""

import importlib
import posixpath
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from initializer.core.log import abbreviate_list
from initializer.core.manifest import Finding
from initializer.formats.kinds import UNKNOWN, kind_by_content, placeholder_code
from initializer.formats.reading import (
    UPLOAD_AGAIN,
    FileReference,
    FormatError,
    MissingFiles,
    Open,
    Reader,
    Severity,
    Unchecked,
    WrongFormat,
)


class _FormatSpec(NamedTuple):
    # "module.function", imported on use. The function takes a Reader, raises FormatError or Unchecked, and
    # may yield FileReferences.
    reader: str | None
    # What writes such a file, for the advice when a file is of another kind.
    writer: str


_FORMATS = {
    "safetensors": _FormatSpec("safetensors.read", "save_pretrained or safetensors' save_file"),
    "gguf": _FormatSpec("gguf.read", "llama.cpp's converter"),
    "onnx": _FormatSpec("onnx.read", "an ONNX exporter"),
    "openvino": _FormatSpec("openvino.read", "OpenVINO's save_model"),
    "savedmodel": _FormatSpec("tensorflow.read_savedmodel", "tf.saved_model.save"),
    "variables-index": _FormatSpec("tensorflow.read_variables_index", "tf.saved_model.save"),
    "tflite": _FormatSpec("tensorflow.read_tflite", "the TFLite converter"),
    "pytorch": _FormatSpec("torch.read", "torch.save(model.state_dict(), ...)"),
    "torchscript": _FormatSpec("torch.read_torchscript", "torch.jit.save"),
    "keras": _FormatSpec("keras.read_keras", "Keras's model.save"),
    "skops": _FormatSpec("zip.read_skops", "skops.io.dump"),
    "torchserve": _FormatSpec("model_archive.read", "torch-model-archiver"),
    "hdf5": _FormatSpec("keras.read_hdf5", "Keras's model.save"),
    "catboost": _FormatSpec("boosters.read_catboost", "CatBoost's save_model"),
    "json": _FormatSpec("json_text.read", "the library that reads it"),
    "shard-index": _FormatSpec("json_text.read_shard_index", "save_pretrained"),
    "xgboost": _FormatSpec("boosters.read_xgboost", "XGBoost's save_model"),
    "lightgbm": _FormatSpec("boosters.read_lightgbm", "LightGBM's save_model"),
    "pickle": _FormatSpec("pickles.read", "joblib.dump"),
    "sentencepiece": _FormatSpec("sentencepiece.read", "the tokenizer's save_pretrained"),
    "python": _FormatSpec("python_source.read", "a text editor"),
    "tensorrt": _FormatSpec(None, "TensorRT's builder"),
}
_MAX_OPENED_FILES = 2000
_MAX_REFERENCES = 100_000


class Checked(NamedTuple):
    """The result of `check`."""

    # An error means that the real loader fails, a warning that it may, and info that we hit a limit.
    findings: tuple[Finding, ...]
    # The file itself, and those of the files that it names that exist.
    opened: tuple[str, ...]


def check(path: str, sizes: Mapping[str, int], open: Open, *kinds: str) -> Checked:
    """Check the file at `path`, and the files that it names. `sizes` lists all of the model's files.

    `kinds` are the formats that the loader accepts. With none, only an empty file, a Git LFS pointer or a web
    page fails.
    """
    findings: list[Finding] = []
    opened = {path: None}
    queue: deque[tuple[str, Sequence[str]]] = deque([(path, kinds)])
    for _ in range(_MAX_OPENED_FILES):
        if not queue:
            break
        current, accepted = queue.popleft()
        # Raw data that a file names may be empty, if none of it is needed.
        is_raw_data = current != path and not accepted
        named, finding = _read(current, sizes[current], open, accepted, may_be_empty=is_raw_data)
        targets = [(_resolve(current, reference), reference) for reference in named]
        findings += [*filter(None, [finding]), *_missing(current, targets, sizes)]
        for target, reference in targets:
            if target not in sizes or target in opened:
                continue
            opened[target] = None
            if sizes[target] < reference.min_size:
                findings.append(_too_short(target, sizes[target], open, current, reference.min_size))
            elif reference.severity == "error":
                queue.append((target, [reference.kind] if reference.kind else []))
    if queue:
        findings.append(_partly_checked(path, f"{len(queue)} of the files that it names were not opened"))
    return Checked(tuple(dict.fromkeys(findings)), tuple(opened))


def references(path: str, size: int, open: Open, kind: str) -> tuple[str, ...]:
    """Return the paths that this file names, present or not. One outside the model starts with `../`."""
    named, _ = _read(path, size, open, [kind])
    return tuple(dict.fromkeys(_resolve(path, reference) for reference in named))


def _read(
    path: str, size: int, open: Open, kinds: Sequence[str], *, may_be_empty: bool = False
) -> tuple[list[FileReference], Finding | None]:
    """Read one file. Return the files that it names, and the finding that ended the reading, if any."""
    named: list[FileReference] = []
    try:
        with open(path) as file:
            # Tested after opening, which fails during `plan`: there an unknown size is given as 0.
            if not size and not may_be_empty:
                raise FormatError("truncated", "is empty")
            for reference in _read_as(Reader(path, size, file), [k for k in kinds if k in _FORMATS]):
                named.append(reference)
                if len(named) > _MAX_REFERENCES:
                    raise Unchecked("it names too many files")
    except OSError:
        return named, None
    except Unchecked as limit:
        return named, _partly_checked(path, str(limit))
    except FormatError as error:
        message = f"{path} {error.detail}"
        return named, Finding(
            severity=error.severity, code=error.code, message=message, fix=error.fix, path=path
        )
    return named, None


def _read_as(reader: Reader, kinds: Sequence[str]) -> Iterator[FileReference]:
    """Run the reader of the accepted format that the file is in, or else of the first accepted format."""
    _refuse_placeholder(reader)
    if not kinds:
        return
    actual = kind_by_content(reader)
    kind = actual if actual in kinds else kinds[0]
    function, writer = _FORMATS[kind]
    is_other_kind = actual not in (kind, UNKNOWN)
    try:
        if function:
            module, name = function.split(".")
            reader.seek(0)
            yield from getattr(importlib.import_module(f"{__package__}.{module}"), name)(reader) or ()
        elif is_other_kind:
            raise WrongFormat
    except FormatError as error:
        # An XGBoost model is JSON too, and PyTorch loads TorchScript, so there the error itself stands.
        is_related = kind in ("json", "shard-index") or {kind, actual} == {"pytorch", "torchscript"}
        if not isinstance(error, WrongFormat) and (is_related or not is_other_kind):
            raise
        state = f"is in the {actual} format" if is_other_kind else error.detail
        fix = f"save the model with {writer}, or choose the server for its format."
        raise FormatError("wrong-format", f"{state}, and the server reads it as {kind}", fix) from None


def _refuse_placeholder(reader: Reader) -> None:
    if (code := placeholder_code(reader.head)) == "lfs-pointer":
        detail = f"is a Git LFS pointer of {reader.size} bytes, not the file that it points to"
        raise FormatError(code, detail, "run `git lfs pull` in the clone, and upload the file again.")
    if code:
        fix = "a login or error page was saved in its place: use the file's direct link, with credentials."
        raise FormatError(code, "is a web page or an error message, not a model", fix)


def _resolve(path: str, reference: FileReference) -> str:
    name = reference.name
    return (
        ".." + name
        if name.startswith("/")
        else posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
    )


def _missing(
    path: str, targets: Sequence[tuple[str, FileReference]], sizes: Mapping[str, int]
) -> Iterator[Finding]:
    """Yield a finding for each target outside the model, and one for each group of absent targets."""
    groups: dict[tuple[str, Severity], dict[str, str]] = {}
    for target, reference in targets:
        if target.partition("/")[0] == "..":
            message = f"{path} names {reference.name[:200]}, which is outside the model's directory"
            fix = "save the model again with its files beside it."
            yield Finding(severity="warning", code="missing-file", message=message, fix=fix, path=path)
        elif target not in sizes and reference.code_if_missing:
            group = groups.setdefault((reference.code_if_missing, reference.severity), {})
            group[target[:300]] = reference.name[:300]
    for (code, severity), names in groups.items():
        total = sum(reference.code_if_missing == code for _, reference in targets)
        noun = "shards" if code == "missing-shard" else "files"
        count = f"{total} {noun}, of which {len(names)} are" if total > 1 else "a file that is"
        message = f"{path} names {count} missing: {abbreviate_list(sorted(names), 8)}"
        fix = "upload what is missing, or wait for the upload to end; check that no pattern leaves it out."
        yield MissingFiles(
            severity=severity, code=code, message=message, fix=fix, path=path, names=(*names.values(),)
        )


def _too_short(path: str, size: int, open: Open, needed_by: str, needed: int) -> Finding:
    # A pointer or a page is short too, and has a better explanation.
    _, finding = _read(path, size, open, (), may_be_empty=True)
    message = f"{path} has {size} bytes, and {needed_by} needs at least {needed}"
    return finding or Finding(
        severity="error", code="truncated", message=message, fix=UPLOAD_AGAIN, path=path
    )


def _partly_checked(path: str, reason: str) -> Finding:
    return Finding(
        severity="info", code="partly-checked", message=f"{path} was checked in part: {reason}", path=path
    )
