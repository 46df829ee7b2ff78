"""Files that no server could load, although they arrived as the store holds them."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from initializer.core.paths import join
from initializer.layouts.draft import Draft
from initializer.layouts.formats.detection import safetensors_header_size, stand_in, zip_tail
from initializer.layouts.names import WEIGHT_SUFFIXES, folder_of, listed, name_of, suffix_of
from initializer.layouts.verdict import Verdict

# A tree of very many small files must not pay for opening each of them again.
_MOST_FILES = 1000
_MOST_INDEXES = 32
_LONGEST_SCAN = 32 * 2**20
_BLOCK = 256 * 1024
_OVERLAP = 1024
_LARGEST_STAND_IN = 4 * 2**20

_AS_VITAL_AS_WEIGHTS = ("tokenizer.json", "model.json", "model.txt", ".index.json")
_STATE_THEIR_LENGTH = (".safetensors", ".pt", ".pth", ".pt2", ".bin", ".ckpt", ".mar", ".keras")
_INDEX = r"\.(?:safetensors|bin|h5|msgpack)\.index(?:\.\w+)?\.json$"
_SHARD = r"(.*)-(\d{5,6})-of-(\d{5,6})(\.\w+)?"
_UPLOAD_AGAIN = "upload the file again, or wait for the upload to end."


def check(draft: Draft, verdict: Verdict) -> None:
    paths = _worth_opening(draft)
    for path in paths[:_MOST_FILES]:
        _check_file(draft, verdict, path)
    if len(paths) > _MOST_FILES:
        verdict.note("partly-checked", f"the headers of {_MOST_FILES} of {len(paths)} weight files were read")
    indexes = [path for path in draft.notable if ".index." in path and re.search(_INDEX, path)]
    for path in indexes[:_MOST_INDEXES]:
        _check_index(draft, verdict, path)
    indexed = {folder_of(path) for path in indexes}
    for message in incomplete_series(
        [p for p in draft.notable if "-of-" in p and folder_of(p) not in indexed]
    ):
        verdict.warn("incomplete-shards", message, "upload the rest, or wait for the upload to end.")


def _worth_opening(draft: Draft) -> list[str]:
    vital = (*WEIGHT_SUFFIXES, *_AS_VITAL_AS_WEIGHTS)
    paths = [path for path in draft.notable if path.endswith(vital)]
    if len(draft.files) == 1:
        paths += (path for path in draft.files if not suffix_of(path))
    for graph in draft.named("saved_model.pb")[:_MOST_FILES]:
        paths += draft.below(join(folder_of(graph), "variables"))
    sizes = draft.files
    paths = [p for p in paths if sizes[p] <= _LARGEST_STAND_IN or p.endswith(_STATE_THEIR_LENGTH)]
    # If not all can be opened: safetensors, then the smallest, as a pointer or a page is small.
    paths.sort(key=sizes.__getitem__)
    return sorted(paths, key=lambda path: not path.endswith(".safetensors"))


def _check_file(draft: Draft, verdict: Verdict, path: str) -> None:
    if (head := draft.head(path)) is None:
        return
    size, kind = draft.files[path], stand_in(head)
    if kind == "lfs-pointer":
        verdict.error(
            kind,
            f"{path} is a Git LFS pointer of {size} bytes, not the file that it points to",
            "run `git lfs pull` in the clone, and upload the file again.",
            path,
        )
    elif kind == "error-page":
        verdict.error(
            kind,
            f"{path} is an HTML or XML page, not a model",
            "a login or error page was saved in its place: use the file's direct link, with credentials.",
            path,
        )
    elif path.endswith(".safetensors"):
        _check_safetensors(draft, verdict, path, head)
    elif head.startswith(b"PK\x03\x04") and (tail := zip_tail(draft, path)) and b"PK\x05\x06" not in tail:
        verdict.error("truncated", f"{path} is a zip archive that has lost its end", _UPLOAD_AGAIN, path)


def _check_safetensors(draft: Draft, verdict: Verdict, path: str, head: bytes) -> None:
    if (header := safetensors_header_size(head)) is None:
        verdict.warn("wrong-format", f"{path} does not start with a safetensors header", _UPLOAD_AGAIN, path)
        return
    size, needed = draft.files[path], 8 + header
    if needed <= size:
        end = re.compile(rb'"data_offsets"\s*:\s*\[\s*\d+\s*,\s*(\d{1,20})\s*\]')
        needed += max(
            (int(n) for text in _windows(draft, path, needed) for n in end.findall(text)), default=0
        )
    if size < needed:
        message = f"{path} has {size} bytes, and its safetensors header needs at least {needed}"
        verdict.error("truncated", message, _UPLOAD_AGAIN, path)


def _windows(draft: Draft, path: str, end: int) -> Iterator[bytes]:
    """Overlapping pieces of a JSON text that may be too large to parse within our memory."""
    left, window = min(end, _LONGEST_SCAN), b""
    try:
        with draft.open(path) as file:
            while left > 0 and (block := file.read(min(left, _BLOCK))):
                left -= len(block)
                window = window[-_OVERLAP:] + block
                yield window
    except OSError:
        return


def shards_of(draft: Draft, index: str) -> set[str]:
    """The paths that an index's weight_map names."""
    value = re.compile(rb'"\s*:\s*("(?:[^"\\]|\\.){1,500}")')
    quoted: set[bytes] = set()
    started = False
    for window in _windows(draft, index, draft.files[index]):
        _, marker, text = window.partition(b'"weight_map"')
        started = started or bool(marker)
        if started:
            text, ended, _ = (text if marker else window).partition(b"}")
            quoted.update(value.findall(text))
            if ended or len(quoted) > 100 * _MOST_FILES:
                break
    try:
        return {posixpath.normpath(join(folder_of(index), json.loads(name))) for name in quoted}
    except ValueError:
        return set()


def _check_index(draft: Draft, verdict: Verdict, index: str) -> None:
    shards = shards_of(draft, index)
    if not (missing := sorted(shards - draft.files.keys())):
        return
    message = f"{index} names {len(shards)} shards, of which {len(missing)} are missing: {listed(missing)}"
    filtered = draft.settings.allow_patterns or draft.settings.ignore_patterns
    siblings = draft.files_in(folder_of(index))
    other_weights = any(name.endswith((".safetensors", "model.bin", ".gguf", ".onnx")) for name in siblings)
    if len(missing) == len(shards) and (filtered or other_weights):
        # A whole set is left out on purpose, as when a repository holds two formats.
        verdict.warn("unused-index", message, "leave the index out too, with STORAGE_IGNORE_PATTERNS.", index)
    else:
        fix = "upload them, or wait for the upload to end"
        fix += "; check that the allow and ignore patterns let them through." if filtered else "."
        verdict.error("missing-shard", message, fix, index)


def incomplete_series(paths: list[str]) -> Iterator[str]:
    """An index is often uploaded last, but names such as model-00001-of-00003 give the count too."""
    series: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for path in paths:
        if match := re.fullmatch(_SHARD, path):
            series[match[1], match[3], match[4] or ""].append(name_of(path))
    for (stem, total, suffix), present in series.items():
        if len(present) < int(total):
            yield f"only {len(present)} of {int(total)} shards {stem}-*{suffix} are there: {listed(present)}"
