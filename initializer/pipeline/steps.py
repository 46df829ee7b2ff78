"""The steps that turn a source into a model that can be published, in their order.

`build_model` is the download from top to bottom. `prepare` wraps it in the check for "up to date", and
`build_when_complete` in the loop that waits for an upload. None of them changes what a server sees.
"""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from initializer.core import paths
from initializer.core.errors import (
    BadLayout,
    Corrupt,
    InitializerError,
    Mismatch,
    NotFound,
    SourceChanged,
    UnsafeContent,
    UploadInProgress,
)
from initializer.core.log import abbreviate_list
from initializer.core.manifest import Layout, Manifest, model_digest
from initializer.core.paths import FIX_FILTERS, path_filter
from initializer.core.settings import Settings
from initializer.core.version import GENERATOR
from initializer.fs.staging import GeneratedFiles, StagedFile, StagedTree
from initializer.layout.editor import Arrangement
from initializer.layout.names import WEIGHT_SUFFIXES
from initializer.pipeline import digests, fingerprints, leftovers, publishing, views
from initializer.pipeline.fetch import ConsistentFetcher, Fetched, open_fetcher
from initializer.pipeline.mapping import SourceMapping, clash_error
from initializer.pipeline.policy import check_checksum_lists
from initializer.pipeline.publishing import BuiltModel, file_record
from initializer.pipeline.setup import Run, Target
from initializer.pipeline.sharing import SharedDestination
from initializer.pipeline.wait import wait_until_settled
from initializer.servers.check import examine

_MAX_ERRORS_SHOWN = 10


def build_model(run: Run, target: Target, fetcher: ConsistentFetcher) -> BuiltModel:
    """Fetch, check and arrange one target's model in the work area."""
    fetched = fetcher.fetch_consistent()  # List, download, verify, and list again.
    check_checksum_lists(target.items, fetched.objects)
    check_lock(target, fetched)
    tree = unpack(run, target, fetched)
    source_tree = StagedTree(dict(tree.files), set(tree.directories)) if run.job.wants_source_files else None
    run.policy.check_required_checksums((file.key or "a file", file) for file in tree.files.values())
    run.policy.verify_signature(tree, target.skipped)
    decrypt(run, target, tree)

    # Other runs may have filled the same DEST, and the remaining steps judge all files together.
    shared, first_error = SharedDestination(run, target, tree), None
    while True:
        try:
            arranged = arrange(run, target, shared)
            check_pickles(run, arranged)
            model = describe(run, target, shared, arranged, fetched)
            check_digest(run, target, shared, model)
            return replace(model, source_tree=source_tree)
        except (Unloadable, Mismatch, UnsafeContent) as error:
            # The cause may be in files that a later init container will replace, once this one has ended.
            first_error = first_error or error
            if not shared.drop_later_parts():
                raise first_error from None


def prepare(run: Run, target: Target) -> BuiltModel:
    """Return the published model if it is up to date, and otherwise build a new one."""
    for mapping in target.mappings:
        mapping.list_first(run.waiter, target.destination.old)
    if manifest := fingerprints.current_manifest(run, target):
        return BuiltModel(manifest)
    settle(run, target)
    return build_when_complete(run, target)


def settle(run: Run, target: Target) -> None:
    """Wait for the uploads that the first listings show, and then warn of patterns that match no file."""
    for mapping in target.mappings:
        wait_until_settled(run, mapping)
        mapping.warn_of_unmatched_patterns()


def build_when_complete(run: Run, target: Target, *, waits_if_unloadable: bool = True) -> BuiltModel:
    """Call `build_model`, and call it again if it fails and the source then changes.

    An unfinished upload looks like a broken model: a shard is missing, or the digest is wrong.
    Without `waits_if_unloadable`, a failed layout check is raised at once, as Unloadable.
    """
    with open_fetcher(run, target) as fetcher:
        while True:
            quiet_seconds = run.settings.settle / 10
            failure: InitializerError
            try:
                return build_model(run, target, fetcher)
            except UploadInProgress:
                raise
            except Unloadable as unloadable:
                if not waits_if_unloadable:
                    raise
                failure, findings = unloadable.error, unloadable.arrangement.layout.findings
                if any(finding.code == "missing-shard" for finding in findings):
                    quiet_seconds = run.settings.settle
            except (BadLayout, Mismatch, SourceChanged, Corrupt, UnsafeContent) as error:
                failure = error
            fetcher.wait_for_change(failure, quiet_seconds)


class Unloadable(Exception):
    """The layout check found errors. It carries the check's whole result, which `inspect` prints."""

    def __init__(self, error: BadLayout, arrangement: Arrangement) -> None:
        self.error, self.arrangement = error, arrangement


class Arranged(NamedTuple):
    """A model whose files have the paths at which its server will look for them."""

    tree: StagedTree
    arrangement: Arrangement
    # Foreign files in DEST that a loader would open in place of the model's.
    hiding: set[str]


def check_lock(target: Target, fetched: Fetched) -> None:
    """Raise Mismatch unless each object has the SHA-256 that the lock file gives it."""
    for mapping in target.mappings:
        if mapping.pin:
            files = (fetched.objects.get(item.name) for item in mapping.items)
            mapping.pin.check([file.sha256 if file else None for file in files])


def unpack(run: Run, target: Target, fetched: Fetched) -> StagedTree:
    """Return the files of all mappings by their paths, with each archive replaced by its members.

    This also gives each mapping its source digest, and checks its VERIFICATION_DIGEST.
    """
    tree = StagedTree()
    for mapping in target.mappings:
        tree.directories.update(mapping.directories())
        if published := fetched.published_members[mapping.index]:
            members, recorded = published
            mapping.source_digest = recorded or digests.source_digest(mapping, fetched.objects, members)
        else:
            members = _unpack_archives(mapping, fetched, tree.directories)
            mapping.source_digest = digests.source_digest(mapping, fetched.objects, members)
            digests.check_verification_digest(mapping, fetched.objects, members)
            members = _filter_members(mapping, members, run.settings)
        for file in members.values():
            file.source = mapping.index
        _add_files(tree, members.items())
        _add_files(tree, ((i.path, fetched.objects[i.name]) for i in mapping.needed if not i.packed))
        if len(tree.files) > run.settings.max_files:
            raise paths.too_many_files("the model", run.settings.max_files)
        paths.refuse_file_directory_clash(tree.files)
    return tree


def _unpack_archives(
    mapping: SourceMapping, fetched: Fetched, directories: set[str]
) -> dict[str, StagedFile]:
    """Return the files in the mapping's archives, and add the archives' directories to `directories`."""
    if not (packed := [item for item in mapping.items if item.packed]):
        return {}
    assert fetched.unpacker
    unpacked = fetched.unpacker.unpack_all([(i, fetched.objects[i.name]) for i in packed], mapping.directory)
    directories |= unpacked.directories
    if unpacked.files or len(packed) < len(mapping.items):
        return unpacked.files
    where = " under /models" if packed[0].entry.encoding == "layer" else ""
    raise NotFound(f"{mapping.source.uri} holds no files{where}", "pack the model again with its files.")


def _filter_members(
    mapping: SourceMapping, members: dict[str, StagedFile], settings: Settings
) -> dict[str, StagedFile]:
    """Apply the patterns to the files in an image's layers. They do not apply inside a sole archive."""
    if not members or mapping.items[0].archive_name:
        return members
    passes, start = path_filter(settings), len(mapping.directory)
    members = {path: file for path, file in members.items() if passes(path[start:].lstrip("/"))}
    if members or not all(item.packed for item in mapping.items):
        return members
    raise NotFound(f"the filters leave none of the files in {mapping.source.uri}", FIX_FILTERS)


def _add_files(tree: StagedTree, files: Iterable[tuple[str, StagedFile]]) -> None:
    for path, file in files:
        other = tree.files.setdefault(path, file)
        if other.sha256 != file.sha256:
            raise clash_error(path, other.key, file.key)


def decrypt(run: Run, target: Target, tree: StagedTree) -> None:
    """Decrypt the tree's encrypted files, or refuse them if decryption is off."""
    if run.policy.decrypts:
        from initializer.pipeline.decryption import decrypt_files

        decrypt_files(run, tree, target.destination.workspace.generated_files)
    else:
        run.policy.refuse_ciphertext(tree.files)


def arrange(run: Run, target: Target, shared: SharedDestination) -> Arranged:
    """Check the layout of this run's files together with the other runs', and make the changes it needs."""
    tree = shared.union()
    arrangement, hiding = _check_layout(run, target, shared, tree)
    if error := layout_error(arrangement.layout):
        raise Unloadable(error, arrangement)
    views.log_unneeded(run, target, tree)
    _apply(arrangement, tree, target.destination.workspace.generated_files, run.settings)
    return Arranged(tree, arrangement, hiding)


def layout_error(layout: Layout) -> BadLayout | None:
    """Return one error for all findings that are errors, or None if there are none."""
    if not (errors := [finding for finding in layout.findings if finding.severity == "error"]):
        return None
    fixes = dict.fromkeys(finding.fix for finding in errors[:_MAX_ERRORS_SHOWN] if finding.fix)
    causes = (finding.message.rstrip(".") for finding in errors)
    return BadLayout(abbreviate_list(causes, _MAX_ERRORS_SHOWN, "; "), " ".join(fixes))


def _check_layout(
    run: Run, target: Target, shared: SharedDestination, tree: StagedTree
) -> tuple[Arrangement, set[str]]:
    """Return the arrangement, and the foreign files that would hide the model.

    Publishing moves those files aside, so the check must see DEST without them.
    """
    view, dest = views.staged(run, target, tree), target.destination.workspace.dest
    view = replace(view, pairs=(*view.pairs, *shared.directories))
    if run.settings.server and publishing.is_nested(target.path) and shared.delivery.role != "model":
        view = replace(view, auxiliary=True)

    def check_beside(foreign: Collection[str]) -> tuple[Arrangement, set[str]]:
        arrangement = examine(replace(view, foreign=foreign), run.settings)
        delivered: Collection[str] = tree.files
        if arrangement.moves or arrangement.drops or arrangement.writes:
            kept = tree.files.keys() - set(arrangement.drops)
            delivered = {*(arrangement.moves.get(path, path) for path in kept), *arrangement.writes}
        return arrangement, leftovers.find(dest, delivered, arrangement.layout)

    # Check without foreign weights first: they could pass for the model, and ours would not be arranged.
    harmless = [name for name in view.foreign if not name.endswith((*WEIGHT_SUFFIXES, "model.json"))]
    arrangement, hiding = check_beside(harmless)
    remaining = [name for name in _remaining_foreign(target, (), hiding) if name in view.foreign]
    return (arrangement, hiding) if remaining == harmless else check_beside(remaining)


def _remaining_foreign(target: Target, delivered: Iterable[str], hiding: Collection[str]) -> list[str]:
    """Return the names at the top of DEST that will still be foreign after publishing."""
    if not (foreign := target.destination.foreign):
        return []
    gone = {path.partition("/")[0] for path in itertools.chain(delivered, hiding)}
    return [name for name in foreign if name.rstrip("/") not in gone]


def _apply(arrangement: Arrangement, tree: StagedTree, generated: GeneratedFiles, settings: Settings) -> None:
    """Change `tree` as the arrangement says. Its `directories` become the empty ones to create."""
    if arrangement.moves or arrangement.drops:
        before, tree.files, drops = tree.files, {}, set(arrangement.drops)
        _add_files(
            tree, ((arrangement.moves.get(p, p), file) for p, file in before.items() if p not in drops)
        )
    for path, content in arrangement.writes.items():
        written = generated.write([content])
        # An edited file keeps its key but loses its version, as it no longer has that object's bytes.
        if original := tree.files.get(path):
            written = replace(written, source=original.source, key=original.key)
        tree.files[path] = written
    tree.directories = set(arrangement.directories)
    for path in (*arrangement.moves.values(), *arrangement.writes, *arrangement.directories):
        if not paths.is_plain(paths.clean_path(path, settings.max_depth)):
            raise BadLayout(f"the layout would put a file at {path}", "choose another model name.")
    paths.refuse_file_directory_clash(tree.files)


def check_pickles(run: Run, arranged: Arranged) -> None:
    """Raise UnsafeContent for a pickle that the rules do not admit, under the name that its source gave."""
    tree, moves = arranged.tree, arranged.arrangement.moves
    try:
        # A name can make a file count as a pickle, so the names that the server will see decide.
        run.policy.check_pickles(tree.sizes(), tree.open)
    except UnsafeContent:
        if sizes := {old: tree.files[new].size for old, new in moves.items() if new in tree.files}:
            run.policy.check_pickles(sizes, lambda path: tree.open(moves[path]))
        raise


def describe(
    run: Run, target: Target, shared: SharedDestination, arranged: Arranged, fetched: Fetched
) -> BuiltModel:
    """Write the model's manifest, and leave out the files that a nested destination has taken over."""
    tree, arrangement, hiding = arranged
    header = Manifest(
        schema_version=1,
        generator=GENERATOR,
        digest=model_digest(tree.hashes()),
        source_digest=target.mappings[0].source_digest,
        fingerprint=fingerprints.of_model(run, target, _remaining_foreign(target, tree.files, hiding)),
        md5=run.settings.md5,
        sources=tuple(fingerprints.source_record(run, mapping) for mapping in target.mappings),
        discovered=run.job.discovered,
        layout=arrangement.layout,
        files=(),
    )
    header = shared.add_other_parts(header, tree, arrangement)
    if nested := publishing.nested_files(target.destination.workspace, tree.files):
        whole = replace(header, files=tuple(file_record(path, file) for path, file in tree.files.items()))
        header = replace(publishing.mark_overridden(whole, nested), files=())
        tree.files = {path: file for path, file in tree.files.items() if path not in nested}
        target.destination.old.disown(nested)
    return BuiltModel(header, tree, arrangement, fetched.objects, hiding)


def check_digest(run: Run, target: Target, shared: SharedDestination, model: BuiltModel) -> None:
    """Raise Mismatch unless --expect-digest names the whole model, or this run's part of it."""
    if not digests.is_expected(run, model.header, model.header.all_parts[shared.position]):
        error = run.policy.digest_error(model.manifest, target.destination.old.manifest)
        if any(mapping.release for mapping in target.mappings):
            error.restate(error.cause, "update the digest. To stay on one release, give its URI or --lock.")
        raise error
