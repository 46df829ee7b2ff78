"""Turns fetched objects into a model's tree, and the tree into its manifest."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from initializer.core import paths
from initializer.core.archive_names import without_archive_suffix
from initializer.core.errors import BadLayout, NotFound
from initializer.core.layout import Layout
from initializer.core.log import log
from initializer.core.manifest import FileRecord, Manifest, SourceRecord, model_digest
from initializer.core.settings import Settings
from initializer.core.version import GENERATOR
from initializer.layouts.api import Arrangement, Tree
from initializer.run import placement
from initializer.run.selection import Selection
from initializer.volume.staged import MadeFiles, StagedFile, StagedTree

_ERRORS_SHOWN = 10
_LINES_LOGGED = 50


class Refused(BadLayout):
    """Carries the whole diagnosis, of which the message has only the errors."""

    layout: Layout


def add_source(
    tree: StagedTree,
    selection: Selection,
    objects: Mapping[str, StagedFile],
    members: dict[str, StagedFile] | None,
    made: MadeFiles,
    settings: Settings,
) -> None:
    """`members` is what its archives hold, if an earlier run has unpacked them."""
    tree.folders.update(selection.folders())
    packed = [item for item in selection.items if item.packed]
    if packed and members is None:
        from initializer.unpack.extract import unpack_all

        unpacked = unpack_all(
            [(item, objects[item.name]) for item in packed], selection.folder, made, settings
        )
        tree.folders |= unpacked.folders
        members = unpacked.files
        if not packed[0].archive_name:
            # To a user, an image's files are the source's files. A sole archive is itself the file.
            passes, start = placement.path_filter(settings), len(selection.folder)
            members = {path: file for path, file in members.items() if passes(path[start:].lstrip("/"))}
        if not members and len(packed) == len(selection.items):
            raise _no_members(selection, filtered=bool(unpacked.files))
    _merge(tree, (members or {}).items())
    _merge(tree, ((item.path, objects[item.name]) for item in selection.items if not item.packed))
    if len(tree.files) > settings.max_files:
        raise paths.too_many_files("the model", settings.max_files)
    paths.refuse_file_folder_clash(tree.files)


def _no_members(selection: Selection, *, filtered: bool) -> NotFound:
    uri = selection.source.uri
    if filtered:
        return NotFound(f"the filters leave none of the files in {uri}", placement.FIX_FILTERS)
    where = " under /models" if selection.items[0].entry.encoding == "layer" else ""
    return NotFound(f"{uri} holds no files{where}", "pack the model again with its files.")


def _merge(tree: StagedTree, files: Iterable[tuple[str, StagedFile]]) -> None:
    for path, file in files:
        other = tree.files.setdefault(path, file)
        if other.sha256 != file.sha256:
            raise placement.clash(path, other.key, file.key)


def name_hint(selection: Selection) -> str:
    name = selection.source.uri.partition("?")[0].rstrip("/").rpartition("/")[2]
    return without_archive_suffix(name)


def view(tree: StagedTree, selections: list[Selection], foreign: Collection[str]) -> Tree:
    replaced = {path.partition("/")[0] for path in tree.files}
    return Tree(
        files=tree.sizes(),
        open=tree.open,
        folders=tree.folders,
        foreign=[name for name in foreign if name.rstrip("/") not in replaced],
        name_hint=name_hint(selections[0]),
        unpacked=any(item.packed for selection in selections for item in selection.items),
    )


def arrange(tree: StagedTree, arrangement: Arrangement, made: MadeFiles, settings: Settings) -> None:
    """Afterwards `tree.folders` holds only the empty folders that the layout needs."""
    if arrangement.moves or arrangement.drops:
        kept, tree.files, drops = tree.files, {}, set(arrangement.drops)
        moved = (
            (arrangement.moves.get(path, path), file) for path, file in kept.items() if path not in drops
        )
        _merge(tree, moved)
    for path, content in arrangement.writes.items():
        written = made.write([content])
        # An edited file keeps its key, but no version: it is no longer that object's bytes.
        if original := tree.files.get(path):
            written = replace(written, source=original.source, key=original.key)
        tree.files[path] = written
    tree.folders = set(arrangement.folders)
    for path in (*arrangement.moves.values(), *arrangement.writes, *arrangement.folders):
        if not paths.is_plain(paths.clean_path(path, settings.max_depth)):
            raise BadLayout(f"the layout would put a file at {path}", "choose another model name.")
    paths.refuse_file_folder_clash(tree.files)


def refuse_errors(layout: Layout) -> None:
    errors = [finding for finding in layout.findings if finding.severity == "error"]
    if errors:
        shown, hidden = errors[:_ERRORS_SHOWN], len(errors) - _ERRORS_SHOWN
        cause = "; ".join(finding.message.rstrip(".") for finding in shown)
        fixes = dict.fromkeys(finding.fix for finding in shown if finding.fix)
        refusal = Refused(cause + (f"; and {hidden} more" if hidden > 0 else ""), " ".join(fixes))
        refusal.layout = layout
        raise refusal


def log_layout(layout: Layout, *, with_changes: bool) -> None:
    for change in layout.changes[:_LINES_LOGGED] if with_changes else ():
        origin = f"{change.moved_from} to " if change.moved_from else ""
        log.info("%s %s%s: %s", change.action, origin, change.path, change.reason)
    if max(len(layout.changes), len(layout.findings)) > _LINES_LOGGED:
        log.info("the manifest has the rest of the layout's changes and findings")
    for finding in layout.findings[:_LINES_LOGGED]:
        if finding.severity != "error":
            level = logging.WARNING if finding.severity == "warning" else logging.INFO
            fix = f". Fix: {finding.fix}" if finding.fix else ""
            log.log(level, "%s%s", finding.message.rstrip("."), fix, extra={"code": finding.code})


def describe(
    tree: StagedTree, sources: Iterable[SourceRecord], layout: Layout, fingerprint: str | None
) -> Manifest:
    return Manifest(
        schema_version=1,
        generator=GENERATOR,
        digest=model_digest({path: file.sha256 for path, file in tree.files.items()}),
        fingerprint=fingerprint,
        sources=tuple(sources),
        layout=layout,
        files=tuple(_record(path, tree.files[path]) for path in sorted(tree.files)),
    )


def _record(path: str, file: StagedFile) -> FileRecord:
    return FileRecord(
        path=path,
        size=file.size,
        sha256=file.sha256,
        verified_by=file.verified_by,
        source=file.source,
        key=file.key,
        version=file.version,
        version_id=file.version_id,
        member=file.member,
        link=file.link,
    )
