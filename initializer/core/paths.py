"""The rules for paths in a model: which are safe, reserved or filtered out, and which name archives.

Names from stores and archives are untrusted, and `clean_path` turns them into paths that stay inside DEST.
"""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterator

from initializer.core.errors import UnsafeContent
from initializer.core.settings import Settings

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
_MAX_NAME_BYTES = 255
_MAX_PATH_BYTES = 3000
_TAR = r"\.tar(\.(gz|bz2|xz|zst|zstd))?|\.(tgz|tbz2?|txz|tzst)"
_ARCHIVE = re.compile(rf"(?<=.)({_TAR}|\.(zip|gz|bz2|xz|zst))$", re.IGNORECASE)
_COMPRESSED_ONLY = re.compile(r"(?<!\.tar)\.(gz|bz2|xz|zst)$", re.IGNORECASE)


def clean_path(name: str, max_depth: int) -> str:
    """Return `name` without empty and `.` parts, so that "" is DEST itself, or raise UnsafeContent."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise _bad_name(name, "holds '..'")
    if "\0" in name:
        raise _bad_name(name, "holds a NUL")
    if len(parts) > max_depth:
        raise UnsafeContent(f"{name[:200]} is over {max_depth} levels deep", "raise STORAGE_MAX_DEPTH.")
    try:
        encoded = name.encode()
    except UnicodeError:
        raise _bad_name(name, "is not UTF-8") from None
    if len(encoded) > _MAX_PATH_BYTES or any(len(part) > _MAX_NAME_BYTES for part in encoded.split(b"/")):
        raise _bad_name(name, "is too long for a file system")
    path = "/".join(parts)
    # Returning the same object lets a long listing hold each name once.
    return name if path == name else path


def is_reserved(path: str) -> bool:
    """Return whether a path is one of our own files, or lost+found.

    A source holds these if a published directory was uploaded again.
    """
    return path.startswith((WORK, WATCH)) or path.partition("/")[0] in _RESERVED


def is_plain(path: str) -> bool:
    """Return whether a path read back from the volume is one that we could have published."""
    parts = path.split("/")
    return not ({"", ".", ".."} & set(parts) or "\0" in path or is_reserved(path))


def join(directory: str, path: str) -> str:
    """Join two relative paths, of which either may be ""."""
    return f"{directory}/{path}" if directory and path else directory or path


def parents(path: str) -> Iterator[str]:
    """Yield the directories above a path, innermost first, without the top one."""
    while path := path.rpartition("/")[0]:
        yield path


def refuse_file_directory_clash(paths: Collection[str]) -> None:
    """Raise UnsafeContent if one of these files' paths is also a directory of another."""
    for directory in {path.rpartition("/")[0] for path in paths}:
        for candidate in (directory, *parents(directory)):
            if candidate in paths:
                raise UnsafeContent(
                    f"{candidate} is both a file and a directory in the model",
                    "remove one from the source, or leave it out with STORAGE_IGNORE_PATTERNS.",
                )


def too_many_files(subject: str, limit: int) -> UnsafeContent:
    return UnsafeContent(f"{subject} holds over {limit} files", "narrow the URI, or raise STORAGE_MAX_FILES.")


def _bad_name(name: str, reason: str) -> UnsafeContent:
    return UnsafeContent(f"the name {name[:200]} {reason}", "rename it at the source.")


def is_archive(name: str) -> bool:
    """Return whether a name is an archive's. A model that is a zip inside, such as a .pt file, is not."""
    return bool(_ARCHIVE.search(name))


def is_compressed_file(name: str) -> bool:
    """Return whether a name, such as model.bin.gz, is that of one compressed file."""
    return bool(_COMPRESSED_ONLY.search(name))


def without_archive_suffix(name: str) -> str:
    return _ARCHIVE.sub("", name)


FIX_FILTERS = "correct STORAGE_ALLOW_PATTERNS and STORAGE_IGNORE_PATTERNS."


def path_filter(settings: Settings) -> Callable[[str], bool]:
    """Return a test for whether a path, relative to its source, belongs to the model.

    Our own files and the upload's marker never do. A signature that is required always does.
    """
    allowed, ignored = _matcher(settings.allow_patterns), _matcher(settings.ignore_patterns)
    needs_signature = bool(settings.signature_key or settings.signature_ca)

    def passes(path: str) -> bool:
        if path == SIGNATURE and needs_signature:
            return True
        if is_reserved(path) or path == settings.wait_marker or (ignored and ignored(path)):
            return False
        return bool(not allowed or allowed(path))

    return passes


def unmatched_patterns(settings: Settings, listed: Collection[str]) -> list[str]:
    """Return the patterns that match none of the `listed` paths."""
    patterns = (*settings.allow_patterns, *settings.ignore_patterns)
    return [one for one in patterns if (matches := _matcher((one,))) and not any(map(matches, listed))]


def _matcher(patterns: tuple[str, ...]) -> Callable[[str], object] | None:
    # As on the Hugging Face Hub, "directory/" stands for everything in it.
    globs = (pattern + "*" if pattern.endswith("/") else pattern for pattern in patterns)
    return re.compile("|".join(map(fnmatch.translate, globs))).match if patterns else None
