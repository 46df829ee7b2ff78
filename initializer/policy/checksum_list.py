"""Lists of SHA-256s, as `sha256sum` and `shasum` write them."""

import posixpath
import re

_NAME = re.compile(r"(?:^|/)(?:sha256sums?(?:\.txt)?|checksums?\.txt|[^/]*\.sha256(?:sum)?)$", re.IGNORECASE)
_PLAIN = re.compile(r"\\?(?P<hash>[0-9a-f]{64})[ \t]+\*?(?P<path>.+)", re.IGNORECASE)
_TAGGED = re.compile(r"SHA2?-?256 ?\((?P<path>.+)\) ?= (?P<hash>[0-9a-f]{64})", re.IGNORECASE)


def is_checksum_list(path: str) -> bool:
    return bool(_NAME.search(path))


def parse_checksum_list(data: bytes) -> dict[str, str]:
    """Return each SHA-256 by its relative path. Raise ValueError for a line that is not a checksum."""
    found = {}
    for number, line in enumerate(map(str.strip, data.decode("utf-8-sig", "replace").splitlines()), 1):
        if match := _PLAIN.fullmatch(line) or _TAGGED.fullmatch(line):
            found[posixpath.normpath(match["path"].replace("\\", "/"))] = match["hash"].lower()
        elif line and not line.startswith("#"):
            raise ValueError(f"line {number} is not a SHA-256 and a path")
    return found
