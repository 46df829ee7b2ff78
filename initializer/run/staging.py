"""Brings one consistent version of a root's sources into its workspace, ready to publish."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from initializer import layouts
from initializer.core.errors import BadLayout, Corrupt, Mismatch, SourceChanged
from initializer.core.log import log
from initializer.core.manifest import Manifest, SourceRecord
from initializer.core.version import __version__
from initializer.run import assembly, placement
from initializer.run.requirements import Requirements
from initializer.run.selection import Selection
from initializer.run.waiting import Waiter
from initializer.sources.base import Item
from initializer.transfer.engine import Engine
from initializer.transfer.ledger import Ledger
from initializer.volume import publish
from initializer.volume.files import remove_file
from initializer.volume.published import Published
from initializer.volume.staged import MadeFiles, StagedFile, StagedTree
from initializer.volume.workspace import Workspace

if TYPE_CHECKING:
    from initializer.transfer.cache.node_cache import NodeCache

_MOST_CHANGES = 4
_PAUSE_AFTER_CHANGE = 0.2


@dataclass(frozen=True)
class Staged:
    manifest: Manifest
    # None if the destination already holds this model.
    tree: StagedTree | None


class Staging:
    def __init__(
        self, workspace: Workspace, selections: list[Selection], requirements: Requirements, waiter: Waiter
    ) -> None:
        self.workspace = workspace
        self.selections = selections
        self.made = MadeFiles(workspace.made)
        self.old = Published(workspace.root)
        # By item name: fetched now, or published by an earlier run.
        self.objects: dict[str, StagedFile] = {}
        self._requirements = requirements
        self._waiter = waiter
        self._context = requirements.context
        self._settings = requirements.context.settings
        self._foreign = publish.foreign_names(workspace.root, self.old)
        self._confidential = bool(self._context.env.flag("CONFIDENTIAL_ENABLED"))

    def run(self, cache: "NodeCache | None") -> Staged:
        for selection in self.selections:
            known = self.old.entries_from(selection.source.uri, selection.source.origin)
            selection.list_first(self._waiter, known)
        if self.old.manifest and self.old.is_current(self._fingerprint(self._records())):
            self._requirements.check_digest(self.old.manifest, None)
            return Staged(self.old.manifest, None)
        with self._engine(cache) as engine:
            while True:
                try:
                    members = self._fetch_until_steady(engine)
                    return self._assemble(members)
                except (BadLayout, Mismatch, SourceChanged, Corrupt) as error:
                    self._distrust_unchecked(cache)
                    if isinstance(error, Corrupt):
                        raise
                    # A missing shard or a wrong digest is also what an unfinished upload looks like.
                    self._waiter.wait_out(error)
                    while not self._list_again(self.selections):
                        self._waiter.wait_out(error)
                    self.objects.clear()
                    self.workspace.clear_made()

    def _distrust_unchecked(self, cache: "NodeCache | None") -> None:
        """With no checksum, the fault may lie in our copy, and keeping it would fail every rerun too."""
        for item in (item for selection in self.selections for item in selection.items):
            if (file := self.objects.get(item.name)) and file.unchecked:
                remove_file(f"{self.workspace.objects}/{item.name}")
                if cache:
                    cache.forget(item)

    @contextlib.contextmanager
    def _engine(self, cache: "NodeCache | None") -> Iterator[Engine]:
        with (
            contextlib.closing(Ledger(self.workspace.work)) as ledger,
            contextlib.closing(
                Engine(self._settings, self._context.retry, self.workspace.objects, ledger, cache)
            ) as engine,
        ):
            try:
                yield engine
            except BaseException:
                self._context.retry.cancel()
                raise

    def _fetch_until_steady(self, engine: Engine) -> list[dict[str, StagedFile] | None]:
        """Return, for each source, the members of its archives if they are already published."""
        changes = 0
        while True:
            members = [self._published_members(selection) for selection in self.selections]
            try:
                engine.fetch(self._missing(members), self._arrived)
                if not self._list_again(
                    [selection for selection in self.selections if not selection.is_fixed]
                ):
                    return members
                change = SourceChanged("the listing changed during the download")
            except SourceChanged as error:
                change = error
                self._context.retry.pause(_PAUSE_AFTER_CHANGE * changes)
                self._list_again(self.selections)
            changes += 1
            if changes > _MOST_CHANGES:
                if pin := self.selections[0].pin:
                    raise pin.mismatch([change.cause])
                raise SourceChanged(
                    f"{self.selections[0].source.uri} did not hold still for {changes} tries: {change.cause}",
                    "let the upload finish, or upload each version to a path of its own.",
                )
            log.warning("%s; fetching what differs", change.cause)

    def _list_again(self, selections: list[Selection]) -> bool:
        changed = [selection.list_again(self._waiter) for selection in selections]
        return any(changed)

    def _published_members(self, selection: Selection) -> dict[str, StagedFile] | None:
        if self._confidential or not self.old.manifest or not any(item.packed for item in selection.items):
            return None
        return self.old.members_of(self._record(selection).fingerprint)

    def _missing(self, members: list[dict[str, StagedFile] | None]) -> list[Item]:
        items = [
            i for s in self.selections for i in s.items if not (i.packed and members[s.index] is not None)
        ]
        placement.refuse_clashes(items)
        self.workspace.keep_only({item.name for item in items})
        missing = []
        for item in items:
            if item.name in self.objects and item.entry.version is not None:
                continue
            if not item.packed and (file := self.old.copy_of(item.source.origin, item.entry)):
                file.source = item.index
                self.objects[item.name] = file
            else:
                missing.append(item)
        self.objects = {item.name: self.objects[item.name] for item in items if item.name in self.objects}
        return missing

    def _arrived(self, item: Item, file: StagedFile) -> None:
        if item.entry.encoding == "gzip":
            from initializer.unpack.extract import inflate

            self.objects[item.name] = file  # So that it is distrusted if it does not inflate.
            file = inflate(item, file, self.made, self._settings)
        self.objects[item.name] = file

    def _assemble(self, members: list[dict[str, StagedFile] | None]) -> Staged:
        tree = StagedTree()
        for selection in self.selections:
            if selection.pin:
                files = (self.objects.get(item.name) for item in selection.items)
                selection.pin.check([file.sha256 if file else None for file in files])
            unpacked = members[selection.index]
            assembly.add_source(tree, selection, self.objects, unpacked, self.made, self._settings)
        self._requirements.check_signature(tree)
        if self._confidential:
            from initializer.trust.encryption.decryption import decrypt

            decrypt(tree, self.made, self._context)
        elif any(path.lower().endswith(".jwe") for path in tree.files):
            from initializer.trust.encryption.decryption import refuse_ciphertext

            refuse_ciphertext(tree, self._settings)
        arrangement = layouts.examine(assembly.view(tree, self.selections, self._foreign), self._settings)
        assembly.refuse_errors(arrangement.layout)
        assembly.arrange(tree, arrangement, self.made, self._settings)
        records = self._records()
        manifest = assembly.describe(tree, records, arrangement.layout, self._fingerprint(records))
        self._requirements.check_digest(manifest, self.old.manifest)
        return Staged(manifest, tree)

    def _record(self, selection: Selection) -> SourceRecord:
        resource = self._confidential and self._context.env.get("CONFIDENTIAL_RESOURCE_ID", True)
        chosen = self._settings
        filters = (chosen.allow_patterns, chosen.ignore_patterns, chosen.wait_marker)
        return selection.record(salt=(self._requirements.fingerprint, resource, filters))

    def _records(self) -> list[SourceRecord]:
        return [self._record(selection) for selection in self.selections]

    def _fingerprint(self, records: list[SourceRecord]) -> str | None:
        """Covers all that decides the outcome, so that a rerun with the same one has nothing to do."""
        if not all(record.fingerprint for record in records):
            return None
        chosen = self._settings
        layout = (
            chosen.server,
            chosen.model_name,
            chosen.model_class,
            chosen.version_policy,
            chosen.runtime,
            chosen.allow_broken,
        )
        return placement.fingerprint((__version__, layout, self._foreign if chosen.server else (), *records))
