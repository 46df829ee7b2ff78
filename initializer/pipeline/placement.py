"""Decides where each listed object lands. Does no I/O."""

import hashlib
from collections.abc import Iterable

from initializer.core import paths
from initializer.core.compat import PROFILES
from initializer.core.errors import NotFound, UnsafeContent
from initializer.core.filters import FIX_FILTERS, path_filter, unmatched_patterns
from initializer.core.log import log
from initializer.core.paths import is_archive
from initializer.core.settings import Settings
from initializer.core.types import Entry, Snapshot
from initializer.sources.base import Item, Source


def select(snapshot: Snapshot, source: Source, settings: Settings) -> list[Entry]:
    """The entries that belong to the model: not filtered out, and not anybody's bookkeeping."""
    if snapshot.single:
        return list(snapshot.entries)
    passes = path_filter(settings)

    def wanted(entry: Entry) -> bool:
        path = entry.path.lstrip("/")
        return entry.encoding in ("tar", "layer") or passes(path)

    if entries := [entry for entry in snapshot.entries if wanted(entry)]:
        return entries
    examples = ", ".join(entry.path for entry in snapshot.entries[:5])
    if settings.allow_patterns or settings.ignore_patterns:
        raise NotFound(
            f"the filters leave none of the files in {source.uri}, such as {examples}",
            FIX_FILTERS,
        )
    raise NotFound(f"{source.uri} holds no model, only {examples}", "check that the upload has finished.")


def name_unmatched_patterns(snapshot: Snapshot, source: Source, settings: Settings) -> None:
    """Warn of each pattern that selects nothing. An archive's or an image's files are not known yet."""
    if not (settings.allow_patterns or settings.ignore_patterns) or snapshot.single:
        return
    if all(entry.encoding in ("plain", "gzip") for entry in snapshot.entries):
        for pattern in unmatched_patterns(settings, [entry.path.lstrip("/") for entry in snapshot.entries]):
            hint = f"; {pattern[3:]} also matches at the top" if pattern.startswith("**/") else ""
            log.warning("the pattern %s matches no file in %s%s", pattern, source.uri, hint)


def place(
    index: int, source: Source, snapshot: Snapshot, entries: list[Entry], directory: str, settings: Settings
) -> list[Item]:
    if len(entries) > settings.max_files:
        raise paths.too_many_files(source.uri, settings.max_files)
    profile = PROFILES[source.compat if source.compat and settings.compat == "kserve" else settings.compat]
    unpack = source.kind in profile.unpacks if settings.unpack is None else settings.unpack
    items = []
    for entry in entries:
        name = entry.key if snapshot.single and source.kind in profile.keeps_whole_key else entry.path
        path = paths.clean_path(name, settings.max_depth)
        is_file = entry.encoding in ("plain", "gzip")
        archive_name = snapshot.archive_name or path.rpartition("/")[2]
        unpacked = unpack and is_file and len(entries) == 1 and is_archive(archive_name)
        if is_file and (not path or paths.is_reserved(path)):
            raise UnsafeContent(f"a model's file cannot be named {name!r}", "rename it at the source.")
        items.append(
            Item(
                index,
                source,
                entry,
                paths.join(directory, path),
                name_of(index, source, entry, entry.modified),
                archive_name if unpacked else None,
            )
        )
    return items


def name_of(index: int, source: Source, entry: Entry, modified: float | None) -> str:
    """Name an object's staged file, so that another version never reuses its bytes."""
    identity = f"{index}\0{source.origin}\0{entry.key}\0{entry.version}\0{entry.size}\0{entry.path}"
    identity += "" if modified is None else f"\0{modified}"
    return hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:32]


def refuse_clashes(items: Iterable[Item]) -> None:
    """Those that the listing already shows. Equal sizes are settled once the hashes are known."""
    files: dict[str, Item] = {}
    for item in items:
        if not item.packed:
            other = files.setdefault(item.path, item)
            if other.entry.size != item.entry.size and other.entry.encoding == item.entry.encoding:
                raise clash(item.path, other.entry.key, item.entry.key)
    paths.refuse_file_directory_clash(files)


def clash(path: str, one: str | None, other: str | None) -> UnsafeContent:
    return UnsafeContent(
        f"{one} and {other} differ, and both would land at {path}",
        "remove or rename one, or give the sources different destinations.",
    )
