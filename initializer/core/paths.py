"""Turns names from stores and archives, which are untrusted, into paths that stay inside DEST."""

import re
from collections.abc import Collection, Iterator

from initializer.core.errors import UnsafeContent

# MERGED: Which names are archives. Models that merely are zips inside (.pt, .mar, .keras, .npz) are not.

_TAR = r"\.tar(\.(gz|bz2|xz|zst|zstd))?|\.(tgz|tbz2?|txz|tzst)"
_ARCHIVE = re.compile(rf"(?<=.)({_TAR}|\.(zip|gz|bz2|xz|zst))$", re.IGNORECASE)
_COMPRESSED_ONLY = re.compile(r"(?<!\.tar)\.(gz|bz2|xz|zst)$", re.IGNORECASE)


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name))


def is_compressed_file(name: str) -> bool:
    """Such as model.bin.gz, whose name promises one file."""
    return bool(_COMPRESSED_ONLY.search(name))


def without_archive_suffix(name: str) -> str:
    return _ARCHIVE.sub("", name)


MANIFEST = ".model-manifest"
MUTEX = ".initializer-lock"
WORK = ".initializer-work"
# Starts the names of the files that `watch` keeps between its runs.
WATCH = ".initializer-watch"
# Starts the name of a file that was moved aside. It is the user's, so it is not reserved.
KEPT = ".initializer-kept-"
SIGNATURE = "model.sig"
LOST_AND_FOUND = "lost+found"

_RESERVED = (MANIFEST, MUTEX, LOST_AND_FOUND)
_MAX_NAME = 255
_MAX_PATH = 3000


def clean_path(name: str, max_depth: int) -> str:
    """`name` without empty and `.` parts, so "" is DEST itself."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise _refused(name, "holds '..'")
    if "\0" in name:
        raise _refused(name, "holds a NUL")
    if len(parts) > max_depth:
        raise UnsafeContent(f"{name[:200]} is over {max_depth} levels deep", "raise STORAGE_MAX_DEPTH.")
    try:
        encoded = name.encode()
    except UnicodeError:
        raise _refused(name, "is not UTF-8") from None
    if len(encoded) > _MAX_PATH or any(len(part) > _MAX_NAME for part in encoded.split(b"/")):
        raise _refused(name, "is too long for a file system")
    path = "/".join(parts)
    # Returning the same object lets a long listing hold each name once.
    return name if path == name else path


def is_reserved(path: str) -> bool:
    """Our own bookkeeping, as found when a published directory was uploaded again, or the volume's."""
    return path.startswith((WORK, WATCH)) or path.partition("/")[0] in _RESERVED


def is_plain(path: str) -> bool:
    """Whether a path read back from the volume is one that we could have published."""
    parts = path.split("/")
    return not ({"", ".", ".."} & set(parts) or "\0" in path or is_reserved(path))


def join(directory: str, path: str) -> str:
    return f"{directory}/{path}" if directory and path else directory or path


def parents(path: str) -> Iterator[str]:
    """Innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def refuse_file_directory_clash(paths: Collection[str]) -> None:
    for directory in {path.rpartition("/")[0] for path in paths}:
        for candidate in (directory, *parents(directory)):
            if candidate in paths:
                raise UnsafeContent(
                    f"{candidate} is both a file and a directory in the model",
                    "remove one from the source, or leave it out with STORAGE_IGNORE_PATTERNS.",
                )


def too_many_files(subject: str, limit: int) -> UnsafeContent:
    return UnsafeContent(f"{subject} holds over {limit} files", "narrow the URI, or raise STORAGE_MAX_FILES.")


def _refused(name: str, reason: str) -> UnsafeContent:
    return UnsafeContent(f"the name {name[:200]} {reason}", "rename it at the source.")
