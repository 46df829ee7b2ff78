"""Groups destinations into roots, each of which is published as one model."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from initializer.core import paths
from initializer.core.errors import BadConfig
from initializer.fs.file_systems import mount_table


class Pair(NamedTuple):
    # Among the run's pairs.
    position: int
    uri: str
    # Relative to the root; "" is the root itself.
    folder: str


def mount_points() -> set[str]:
    """From the kernel's table, as a bind mount has its parent's device number and still refuses renames."""
    return {
        re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), line.split(" ")[4]) for line in mount_table()
    }


def roots_of(pairs: Sequence[tuple[str, str]]) -> dict[str, list[Pair]]:
    """A destination inside another, on the same mount, belongs to it. Sorted, against deadlocks."""
    if not all(dest.strip() for _, dest in pairs):
        raise BadConfig("a destination is empty", "give a folder, such as /mnt/models.")
    resolved = [(uri, os.path.realpath(dest.strip())) for uri, dest in pairs]
    destinations = {dest for _, dest in resolved}
    if "/" in destinations:
        raise BadConfig("the destination is /", "give a folder, such as /mnt/models.")
    mounts = mount_points() if len(destinations) > 1 else set()
    roots: dict[str, list[Pair]] = {}
    for position, (uri, dest) in enumerate(resolved):
        root = dest
        for folder in (dest, *paths.parents(dest)):
            root = folder if folder in destinations else root
            if folder in mounts:
                break
        if paths.is_reserved(inside := dest[len(root) + 1 :]):
            raise BadConfig(f"{dest} has a name that is reserved", "choose another destination.")
        roots.setdefault(root, []).append(Pair(position, uri, inside))
    return dict(sorted(roots.items()))
