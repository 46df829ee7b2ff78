"""`runs:/ID/path` where the run's own artifacts and its logged model both have files at that path.

MLflow's client downloads the first and then the second over them, and this source lists the same result.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from initializer.core.errors import BadConfig, Denied, NotFound, UnsafeContent
from initializer.core.log import log
from initializer.core.types import Checksum, Entry, Snapshot
from initializer.core.urls import Url
from initializer.sources import open_source
from initializer.sources.base import Body, Context, Source
from initializer.sources.registries import Resolved, checked_location, client, confine, mlflow


def create(url: Url, context: Context) -> Source:
    name, server = mlflow.parse_name(url), client.connect_to_mlflow(context)
    with contextlib.closing(server.http):
        artifacts, model = mlflow.find_in_run(server, name.subject, name.path)
    places = {"run": artifacts} | ({"model": model} if model else {})
    return MergedSource(url, {label: _open(place, context) for label, place in places.items()})


def holds_files(place: Resolved, context: Context) -> bool:
    """Whether the store has files there. As for MLflow's client, a place that we may not read has none."""
    try:
        with contextlib.closing(_open(place, context)) as source:
            context.retry(source.snapshot)
    except (NotFound, Denied, BadConfig, UnsafeContent) as error:
        log.debug("the run has no files of its own there: %s", error.cause)
        return False
    return True


def _open(place: Resolved, context: Context) -> Source:
    checked = checked_location(place.location, Url(place.name))
    location, confined = confine(
        place._replace(location=checked, by_mlflow=True), context, host_allowed=False
    )
    context.admit(location)
    return open_source(location, confined)


class MergedSource(Source):
    """Several sources as one. The later wins a path that both have, and a key is `LABEL/KEY`."""

    def __init__(self, url: Url, parts: dict[str, Source]) -> None:
        self.uri = str(url)
        self.origin = " ".join(dict.fromkeys(part.origin for part in parts.values()))
        self._parts = parts

    def snapshot(self) -> Snapshot:
        found: dict[str, Snapshot] = {}
        for label, part in self._parts.items():
            try:
                found[label] = part.snapshot()
            except NotFound:
                # If the whole logged model is missing, the run's own few files must not pass for it.
                if label == "model" and not (found and mlflow.parse_name(Url(self.uri)).path.count("/")):
                    raise
        if not found:
            raise NotFound(f"nothing found at {self.uri}", "check the path.")
        last = [*found.values()][-1]
        merged = {label: snapshot for label, snapshot in found.items() if snapshot.single == last.single}
        entries = {
            entry.path: replace(entry, key=f"{label}/{entry.key}")
            for label, snapshot in merged.items()
            for entry in snapshot.entries
        }
        directories = {directory for snapshot in merged.values() for directory in snapshot.directories}
        listed = tuple(entries[path] for path in sorted(entries))
        return replace(last, entries=listed, revision=None, directories=tuple(sorted(directories)))

    def _in_part(self, entry: Entry) -> tuple[Source, Entry]:
        label, _, key = entry.key.partition("/")
        if label not in self._parts:
            raise NotFound(f"{self.uri} no longer holds {entry.path}", "write the lock file again.")
        return self._parts[label], replace(entry, key=key)

    def open(self, entry: Entry, start: int, end: int | None) -> Body:
        part, own = self._in_part(entry)
        return part.open(own, start, end)

    def checksum(self, entry: Entry) -> Checksum | None:
        part, own = self._in_part(entry)
        return part.checksum(own)

    def other_checksums(self, entry: Entry, failed: Checksum) -> Iterable[Checksum]:
        part, own = self._in_part(entry)
        return part.other_checksums(own, failed)

    def probe(self, entry: Entry) -> None:
        part, own = self._in_part(entry)
        part.probe(own)

    def written_at(self, entry: Entry) -> float | None:
        part, own = self._in_part(entry)
        return part.written_at(own)

    def now(self) -> float | None:
        return next(filter(None, (part.now() for part in self._parts.values())), None)

    def unfinished_uploads(self, keys: Sequence[str] = ()) -> list[tuple[str, float]]:
        uploads = []
        for label, part in self._parts.items():
            own = [key.partition("/")[2] for key in keys if key.startswith(f"{label}/")]
            uploads += part.unfinished_uploads(own)
        return uploads

    def forget_listing(self) -> None:
        for part in self._parts.values():
            part.forget_listing()

    def close(self) -> None:
        for part in self._parts.values():
            part.close()
