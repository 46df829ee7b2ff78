"""Turns fetched objects into a checked, arranged model, and describes it in a manifest."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from initializer.core import paths
from initializer.core.errors import BadLayout, InitializerError, Mismatch, NotFound, UnsafeContent
from initializer.core.filters import FIX_FILTERS, path_filter
from initializer.core.layout import Layout
from initializer.core.manifest import FileRecord, Manifest, model_digest
from initializer.core.settings import Settings
from initializer.core.text import abbreviate_list
from initializer.core.version import GENERATOR
from initializer.fs.staging import GeneratedFiles, StagedFile, StagedTree
from initializer.layout import Arrangement, examine
from initializer.layout.names import WEIGHT_SUFFIXES
from initializer.pipeline import fingerprints, leftovers, mapping, nesting, views
from initializer.pipeline.fetch import Fetched
from initializer.pipeline.mapping import SourceMapping
from initializer.pipeline.setup import Run, Target
from initializer.pipeline.sharing import Sharing
from initializer.transfer.acceptance import Unverified

_ERRORS_SHOWN = 10


@dataclass(frozen=True)
class Outcome:
    arrangement: Arrangement
    # The manifest, without its files where `tree` has them. None if the model was refused, or only looked at.
    description: Manifest | None = None
    # What to publish. None also if the destination already holds it.
    tree: StagedTree | None = None
    # The objects as they were stored, by item name.
    objects: Mapping[str, StagedFile] | None = None
    # Other people's files in the destination that would hide the model.
    hiding: Collection[str] = ()

    @cached_property
    def manifest(self) -> Manifest | None:
        """Its records are made on first use, so that they can take the memory of the listing."""
        if not (self.description and self.tree):
            return self.description
        files = self.tree.files
        return replace(self.description, files=tuple(_record(path, files[path]) for path in sorted(files)))

    @property
    def refusal(self) -> BadLayout | None:
        return refusal_of(self.arrangement.layout)


def assemble(run: Run, root: Target, fetched: Fetched) -> Outcome:
    tree, made, requirements = StagedTree(), root.destination.made, run.requirements
    for selection in root.selections:
        if selection.pin:
            files = (fetched.objects.get(item.name) for item in selection.items)
            selection.pin.check([file.sha256 if file else None for file in files])
        _add_source(tree, selection, fetched, run.settings)
    for file in tree.files.values() if run.settings.require_checksum else ():
        if file.unchecked:
            raise Unverified(file.key or "a file")
    requirements.keep_signed(tree, {path for selection in root.selections for path in selection.skipped})
    if requirements.encrypted or any(path.lower().endswith(".jwe") for path in tree.files):
        from initializer.pipeline.decryption import decrypt

        decrypt(tree, made, run)
    sharing = Sharing(run, root, tree)
    refused: Outcome | InitializerError
    try:
        refused = outcome = _check_and_arrange(run, root, sharing)
        if not outcome.refusal:
            return replace(outcome, objects=fetched.objects)
    except (Mismatch, UnsafeContent) as error:
        refused = error
    # The fault may lie in a part that its own container is about to replace, which this one must let start.
    if sharing.drop_later():
        with contextlib.suppress(Mismatch, UnsafeContent):
            if not (outcome := _check_and_arrange(run, root, sharing)).refusal:
                return replace(outcome, objects=fetched.objects)
    if isinstance(refused, InitializerError):
        raise refused
    return refused


def _check_and_arrange(run: Run, root: Target, sharing: Sharing) -> Outcome:
    """Take the files that the other parts of the model leave in the destination together with this run's."""
    destination, tree = root.destination, sharing.union()
    arrangement, hiding = _examine(run, root, tree, sharing)
    if refusal_of(arrangement.layout):
        return Outcome(arrangement)
    views.log_saving(run, root, tree)
    _arrange(tree, arrangement, destination.made, run.settings)
    run.job.gate.check_pickles(tree)
    description = _describe(run, root, tree, arrangement.layout, _staying(root, tree.files, hiding))
    description = sharing.describe(description, tree, arrangement)
    if inner := nesting.inner_files(destination.workspace, tree.files):
        records = tuple(_record(path, file) for path, file in tree.files.items())
        description = replace(nesting.without(replace(description, files=records), inner), files=())
        tree.files = {path: file for path, file in tree.files.items() if path not in inner}
        destination.old.disown(inner)
    outcome = Outcome(arrangement, description, tree, hiding=hiding)
    own = description.all_parts[sharing.position]
    if run.settings.expect_digest not in (None, description.digest, own.digest) and outcome.manifest:
        run.requirements.check_digest(outcome.manifest, destination.old.manifest)
    return outcome


def _examine(run: Run, root: Target, tree: StagedTree, sharing: Sharing) -> tuple[Arrangement, set[str]]:
    """Also return the leftovers that would hide the model. The checks do not see those, as they will go."""
    view, dest = views.staged(run, root, tree), root.destination.workspace.dest
    view = replace(view, pairs=(*view.pairs, *sharing.directories))
    if run.settings.server and nesting.is_inner(root.mount) and sharing.delivery.role != "model":
        view = replace(view, auxiliary=True)

    def beside(foreign: Collection[str]) -> tuple[Arrangement, set[str]]:
        arrangement = examine(replace(view, foreign=foreign), run.settings)
        delivered: Collection[str] = tree.files
        if arrangement.moves or arrangement.drops or arrangement.writes:
            stay = tree.files.keys() - set(arrangement.drops)
            delivered = {*(arrangement.moves.get(path, path) for path in stay), *arrangement.writes}
        return arrangement, leftovers.find(dest, delivered, arrangement.layout)

    # A leftover could pass for the model, and so keep ours from being arranged.
    harmless = [name for name in view.foreign if not name.endswith((*WEIGHT_SUFFIXES, "model.json"))]
    arrangement, hiding = beside(harmless)
    staying = [name for name in _staying(root, (), hiding) if name in view.foreign]
    return (arrangement, hiding) if staying == harmless else beside(staying)


def _staying(root: Target, delivered: Iterable[str], hiding: Collection[str]) -> list[str]:
    """Return the names at the top of the destination that are still somebody else's after the update."""
    if not (foreign := root.destination.foreign):
        return []
    gone = {path.partition("/")[0] for path in itertools.chain(delivered, hiding)}
    return [name for name in foreign if name.rstrip("/") not in gone]


def refusal_of(layout: Layout) -> BadLayout | None:
    if not (errors := [finding for finding in layout.findings if finding.severity == "error"]):
        return None
    fixes = dict.fromkeys(finding.fix for finding in errors[:_ERRORS_SHOWN] if finding.fix)
    causes = (finding.message.rstrip(".") for finding in errors)
    return BadLayout(abbreviate_list(causes, _ERRORS_SHOWN, "; "), " ".join(fixes))


def _add_source(tree: StagedTree, selection: SourceMapping, fetched: Fetched, settings: Settings) -> None:
    objects, members = fetched.objects, fetched.members[selection.index]
    tree.directories.update(selection.directories())
    packed = [item for item in selection.items if item.packed]
    if packed and members is None:
        assert fetched.unpacker
        unpacked = fetched.unpacker.unpack_all([(i, objects[i.name]) for i in packed], selection.directory)
        tree.directories |= unpacked.directories
        members = unpacked.files
        if not packed[0].archive_name:
            # To a user, an image's files are the source's files. A sole archive is itself the file.
            passes, start = path_filter(settings), len(selection.directory)
            members = {path: file for path, file in members.items() if passes(path[start:].lstrip("/"))}
        if not members and len(packed) == len(selection.items):
            raise _no_members(selection, filtered=bool(unpacked.files))
    for file in (members or {}).values():
        file.source = selection.index
    _merge(tree, (members or {}).items())
    _merge(tree, ((item.path, objects[item.name]) for item in selection.needed if not item.packed))
    if len(tree.files) > settings.max_files:
        raise paths.too_many_files("the model", settings.max_files)
    paths.refuse_file_directory_clash(tree.files)


def _no_members(selection: SourceMapping, *, filtered: bool) -> NotFound:
    uri = selection.source.uri
    if filtered:
        return NotFound(f"the filters leave none of the files in {uri}", FIX_FILTERS)
    where = " under /models" if selection.items[0].entry.encoding == "layer" else ""
    return NotFound(f"{uri} holds no files{where}", "pack the model again with its files.")


def _merge(tree: StagedTree, files: Iterable[tuple[str, StagedFile]]) -> None:
    for path, file in files:
        other = tree.files.setdefault(path, file)
        if other.sha256 != file.sha256:
            raise mapping.clash(path, other.key, file.key)


def _arrange(tree: StagedTree, arrangement: Arrangement, made: GeneratedFiles, settings: Settings) -> None:
    """Afterwards `tree.directories` holds only the empty directories that the layout needs."""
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
    tree.directories = set(arrangement.directories)
    for path in (*arrangement.moves.values(), *arrangement.writes, *arrangement.directories):
        if not paths.is_plain(paths.clean_path(path, settings.max_depth)):
            raise BadLayout(f"the layout would put a file at {path}", "choose another model name.")
    paths.refuse_file_directory_clash(tree.files)


def _describe(run: Run, root: Target, tree: StagedTree, layout: Layout, foreign: list[str]) -> Manifest:
    sources = [fingerprints.source_record(run, selection) for selection in root.selections]
    return Manifest(
        schema_version=1,
        generator=GENERATOR,
        digest=model_digest(tree.hashes()),
        fingerprint=fingerprints.of_model(run, root, foreign),
        md5=run.settings.md5,
        sources=tuple(sources),
        discovered=run.job.discovered,
        layout=layout,
        files=(),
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
        modified=file.modified,
    )
