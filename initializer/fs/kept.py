"""Names for the files that an update moves aside, because we did not write their bytes.

They are hidden files at the top of DEST with a suffix of their own. Loaders go by suffix, and Triton takes
every directory for a model, so no server opens them.
"""

import itertools
from collections.abc import Iterable

from initializer.core import paths
from initializer.fs.directory import Directory

_SUFFIX = ".kept"
# Leaves room for the prefix, the number and the suffix in a name of 255 bytes.
_MAX_PATH_BYTES = 200


def free_names(dest: Directory, files: Iterable[str]) -> dict[str, str]:
    """Return a name for each path that neither an earlier copy nor another of these has."""
    names, taken = {}, set[str]()
    for path in sorted(files):
        escaped = path.replace("%", "%25").replace("/", "%2F").encode(errors="replace")
        end = escaped[-_MAX_PATH_BYTES:].decode(errors="ignore")
        candidates = (f"{paths.KEPT}{number}-{end}{_SUFFIX}" for number in itertools.count(1))
        names[path] = next(n for n in candidates if n.casefold() not in taken and not dest.status(n))
        taken.add(names[path].casefold())
    return names
