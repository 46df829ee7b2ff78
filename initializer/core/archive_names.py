"""Which names are archives. Models that merely are zips inside (.pt, .mar, .keras, .npz) are not."""

import re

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
