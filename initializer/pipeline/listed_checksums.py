"""Holds a model to the lists of SHA-256s that were uploaded with it."""

import contextlib
import posixpath
from collections.abc import Iterable, Mapping

from initializer.core.errors import Mismatch
from initializer.core.log import log
from initializer.core.text import abbreviate_list
from initializer.fs.staging import StagedFile
from initializer.pipeline.uploads import is_weights
from initializer.policy.lockfile import is_checksum_list, parse_checksum_list
from initializer.sources.base import Item

_MAX_LIST_BYTES = 16 * 2**20
# Files of one upload are dated up to this far apart, in either order.
_SAME_MOMENT_SECONDS = 1.0


def lists_among(items: Iterable[Item]) -> list[Item]:
    small = (item for item in items if (item.entry.size or 0) <= _MAX_LIST_BYTES and not item.packed)
    return [item for item in small if is_checksum_list(item.path)]


def check(items: list[Item], objects: Mapping[str, StagedFile]) -> None:
    """Raise Mismatch for weights that differ from a list and are no newer than it.

    People edit a configuration or replace weights without renewing the list, so that is no sign of damage.
    """
    lists = lists_among(items)
    by_path = {item.path: item for item in items if lists and item.name in objects}
    for listing in lists:
        named = _read(objects[listing.name], posixpath.basename(listing.path))
        paths = {posixpath.join(posixpath.dirname(listing.path), path): sha for path, sha in named.items()}
        differing = [
            item
            for path, sha256 in paths.items()
            if (item := by_path.get(path)) and item is not listing and objects[item.name].sha256 != sha256
        ]
        if damaged := [item.path for item in differing if is_weights(item.path) and _no_newer(item, listing)]:
            raise Mismatch(
                f"the model differs from {listing.path}, which was written with it: {abbreviate_list(damaged)}",
                f"upload those files again or, if they are right, upload a new {listing.path}.",
            )
        if differing:
            log.warning(
                "%s is out of date for %s", listing.path, abbreviate_list(item.path for item in differing)
            )


def _read(file: StagedFile, name: str) -> dict[str, str]:
    with file.open() as stream, contextlib.suppress(ValueError):
        data = stream.read(_MAX_LIST_BYTES)
        if len(data.split()) == 1:  # NAME.sha256 often holds the bare checksum of NAME.
            data = data.strip() + b"  " + posixpath.splitext(name)[0].encode()
        return parse_checksum_list(data)
    return {}


def _no_newer(item: Item, listing: Item) -> bool:
    written, listed = (one.source.written_at(one.entry) for one in (item, listing))
    return written is not None and listed is not None and written < listed + _SAME_MOMENT_SECONDS
