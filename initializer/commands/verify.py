"""`verify`: compares the files in DEST with its manifest, and applies the trust options to them.

With --in-place it applies them to files that somebody else has put there, and uses no manifest.
"""

import contextlib
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from initializer.core import paths
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, BadDestination, Denied, Mismatch
from initializer.core.log import abbreviate_list, log, parse_user_url
from initializer.core.manifest import FileRecord, Layout, Manifest, SourceRecord, model_digest
from initializer.core.retry import Retry
from initializer.core.settings import Settings, parse_option
from initializer.core.threads import map_in_parallel
from initializer.core.urls import Url
from initializer.core.version import GENERATOR
from initializer.fs.files import remove_tree, reporting_volume_errors, sha256_of
from initializer.fs.limits import cpu_limit
from initializer.fs.staging import StagedFile, StagedTree
from initializer.pipeline.leftovers import hiding_files
from initializer.pipeline.policy import Policy
from initializer.pipeline.setup import scratch_path
from initializer.pipeline.wait import Waiter
from initializer.policy.lockfile import Lockfile
from initializer.sources import open_source
from initializer.sources.base import Context

# The files that a layout can create. The manifest is not signed, so it may call no other file generated.
_GENERATED_NAMES = ("model-settings.json", "config.properties", "model.safetensors.index.json")


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` found. Files that the manifest does not name are `extra`."""

    ok: bool
    digest: str
    files: int
    missing: tuple[str, ...]
    changed: tuple[str, ...]
    extra: tuple[str, ...] = ()
    # Those of them that a server would open in place of the model.
    hiding: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class InPlaceVerification:
    """What `verify --in-place` found in a directory that has passed."""

    ok: bool = True
    # None if no rule needed the files to be hashed, or to be listed.
    digest: str | None = None
    files: int | None = None
    source: str | None = None


def compare(dest: str | os.PathLike[str], manifest: Manifest) -> Verification:
    """Hash every file that `manifest` names, and look for foreign files that hide the model."""
    present = set(_paths_in(os.fspath(dest)))
    missing, changed = [], []
    for file in manifest.files:
        location = os.path.join(dest, file.path)
        try:
            if not _is_unchanged(location, file, found_without_links=file.path in present):
                changed.append(file.path)
        except (FileNotFoundError, NotADirectoryError):
            missing.append(file.path)
        except OSError as error:
            raise BadDestination(
                f"cannot read {location}: {error.strerror}", "check its permissions."
            ) from None
    with reporting_volume_errors(os.fspath(dest)):
        hiding = hiding_files(dest, manifest)
    return Verification(
        ok=not (missing or changed or hiding),
        hiding=tuple(hiding),
        digest=manifest.digest,
        files=len(manifest.files),
        missing=tuple(missing),
        changed=tuple(changed),
        extra=tuple(sorted(present - {file.path for file in manifest.files})),
    )


def _is_unchanged(location: str, file: FileRecord, *, found_without_links: bool) -> bool:
    """Compare a file with its record. If only an unrecorded link leads to it, it counts as changed."""
    status = os.stat(location) if file.link else os.lstat(location)
    if not found_without_links or (
        file.link and not (os.path.islink(location) and os.readlink(location) == file.link)
    ):
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size == file.size and sha256_of(location) == file.sha256


def _paths_in(dest: str) -> Iterator[str]:
    """Yield every path in `dest` but directories and our own files. No link is followed."""
    directories = [""]
    while directories:
        directory = directories.pop()
        # A directory that cannot be read is reported with the first of the manifest's files in it.
        with contextlib.suppress(OSError), os.scandir(os.path.join(dest, directory)) as found:
            for item in found:
                if paths.is_reserved(path := paths.join(directory, item.name)):
                    continue
                if item.is_dir(follow_symlinks=False):
                    directories.append(path)
                else:
                    yield path


class PolicyAudit:
    """Applies the policy to a model that is already in DEST, as its download would have.

    The constructor reads the lock file, the keys and the signature, so a bad option fails before any hashing.
    """

    def __init__(self, settings: Settings, env: Environment) -> None:
        self._settings, self._env, self._policy = settings, env, Policy(settings, env)
        context = Context(env, settings, Retry(settings), scratch_path(env))
        try:
            self._policy.load(context, Waiter(context))
        finally:
            context.retry.cancel()
            remove_tree(context.scratch)

    def check(self, dest: str, manifest: Manifest) -> None:
        """Raise if the model breaks a rule. Call `compare` first, as this trusts the manifest's hashes."""
        for source in manifest.sources:
            for address in filter(None, (source.name, source.uri)):
                self._policy.check_source(parse_user_url(address))
        published = StagedTree({file.path: _staged(dest, file) for file in manifest.files})
        self._policy.check_required_checksums(published.files.items())
        self._check_whole_or_part(dest, manifest)
        self._policy.check_pickles(published.sizes(), published.open)

    def check_in_place(self, dest: str) -> InPlaceVerification:
        """Raise if the files that a server would find in `dest` break a rule. Nothing is written.

        A manifest there is ignored, as whoever put the files there could have written it.
        """
        policy, settings = self._policy, self._settings
        source = parse_user_url(settings.source) if settings.source else None
        if limits_sources := any(rules.allow_sources for rules in policy.rules):
            if not source:
                raise BadConfig(
                    "the allowed sources cannot be checked, as the source is unknown", "set --source."
                )
            policy.check_source(source)
        name = str(source) if source else None
        kserves = parse_option("expect_digest", self._env.get("VERIFICATION_DIGEST"), "VERIFICATION_DIGEST")
        needs_hashes = policy.needs_hashes or bool(kserves)
        if limits_sources and not (needs_hashes or policy.checks_pickles):
            return InPlaceVerification(source=name)
        # Hashing a large model delays its server, so pickles are checked without it.
        needs_hashes |= not policy.checks_pickles
        try:
            tree = self._read_in_place(dest, name, with_hashes=needs_hashes)
            digest = self._check_pins_in_place(tree, name or dest, kserves) if needs_hashes else None
            policy.check_pickles(tree.sizes(), tree.open)
        except OSError as error:
            kind = Denied if isinstance(error, PermissionError) else BadDestination
            fix = f"check the volume, and that UID {os.getuid()} may read it."
            raise kind(f"cannot read {error.filename or dest}: {error.strerror}", fix) from None
        return InPlaceVerification(digest=digest, files=len(tree.files), source=name)

    def _read_in_place(self, dest: str, source: str | None, *, with_hashes: bool) -> StagedTree:
        """List a directory as a download from it would, but with no filter, since the server sees it all."""
        context = Context(self._env, Settings(max_files=self._settings.max_files), Retry(self._settings), "")
        with contextlib.closing(open_source(Url(os.path.abspath(dest)), context)) as local:
            snapshot = context.retry(local.snapshot)
        locations = [entry.key for entry in snapshot.entries]
        hashes = (
            map_in_parallel(sha256_of, locations, cpu_limit()) if with_hashes else ("" for _ in locations)
        )
        tree = StagedTree()
        for entry, sha256 in zip(snapshot.entries, hashes, strict=True):
            # A mount of one file has the name of its mount point.
            path = posixpath.basename(source) if snapshot.single and source else entry.path
            tree.files[path] = StagedFile(entry.key, entry.size or 0, sha256, "none")
        return tree

    def _check_pins_in_place(self, tree: StagedTree, source: str, verification_digest: str | None) -> str:
        """Check the digests, the lock file and the signature, and return the files' digest."""
        policy, expected = self._policy, self._settings.expect_digest
        files = tuple(
            FileRecord(path=path, size=file.size, sha256=file.sha256, verified_by=file.verified_by)
            for path, file in tree.files.items()
        )
        found = Manifest(
            schema_version=1,
            generator=GENERATOR,
            digest=model_digest(tree.hashes()),
            sources=(SourceRecord(uri=source),),
            layout=Layout(kind="tree", path="."),
            files=files,
        )
        if expected not in (None, found.digest):
            raise policy.digest_error(found, None)
        sole = f"sha256:{files[0].sha256}" if len(files) == 1 else None
        if verification_digest not in (None, found.digest, sole):
            raise Mismatch(
                f"the digest is {sole or found.digest}, and VERIFICATION_DIGEST is {verification_digest}",
                "restore the model, or update verification.digest in the service.",
            )
        if policy.lock:
            _check_lock(policy.lock, found)
        # A download leaves out what the signer ignored. Here it stays, so only git's own files may.
        if unsigned := sorted(p for p in policy.check_signature(tree, ()) if not _is_harmless(p, tree)):
            raise Mismatch(
                f"the signature does not vouch for {abbreviate_list(unsigned)}",
                "remove those files, or sign the model again without ignoring them.",
            )
        if not (expected or verification_digest or policy.lock or policy.signers):
            policy.check_required_checksums(tree.files.items())
        return found.digest

    def _check_whole_or_part(self, dest: str, manifest: Manifest) -> None:
        """Check the whole model, or else each part, as one run's pins cover only its own files."""
        try:
            self._check_pins(dest, manifest)
        except Mismatch:
            for part in _parts_of(manifest):
                with contextlib.suppress(Mismatch):
                    self._check_pins(dest, part)
                    if not hiding_files(dest, part):
                        log.info(
                            "the check covers the files from %s", abbreviate_list(s.uri for s in part.sources)
                        )
                        return
            raise

    def _check_pins(self, dest: str, manifest: Manifest) -> None:
        """Check the digest, the lock file and the signature."""
        if (expected := self._settings.expect_digest) not in (None, manifest.digest):
            _check_source_digest(manifest, expected)
        if lock := self._policy.lock:
            _check_lock(lock, manifest)
        if self._policy.signers:
            self._check_signature(dest, manifest)

    def _check_signature(self, dest: str, manifest: Manifest) -> None:
        if self._policy.decrypts:
            raise _cannot_check("the signature", ["the decrypted files"])
        originals = _before_arranging(manifest, "the signature")
        tree = StagedTree({path: _staged(dest, file) for path, file in originals.items()})
        self._policy.verify_signature(tree, _left_out(manifest))
        if unsigned := originals.keys() - tree.files.keys():
            cause = f"the signature does not vouch for {abbreviate_list(sorted(unsigned))}"
            raise Mismatch(cause, "fetch the model again with the same key, which leaves them out.")


def _parts_of(manifest: Manifest) -> Iterator[Manifest]:
    """Yield a manifest for each of several parts. Digests are computed, as a stated one could be forged."""
    for part in manifest.parts if len(manifest.parts) > 1 else ():
        files = tuple(file for file in manifest.files if manifest.is_of(part, file))
        digest = model_digest({file.path: file.sha256 for file in files})
        sources = tuple(manifest.sources[index] for index in part.sources)
        yield replace(manifest, digest=digest, sources=sources, parts=(), files=files)


def _check_source_digest(manifest: Manifest, expected: str | None) -> None:
    """Raise unless the files had this digest before they were arranged. The stated one could be forged."""
    if [source.source_digest for source in manifest.sources] == [expected]:
        originals = _before_arranging(manifest, "the source digest")
        hashes = {path: file.sha256 for path, file in originals.items()}
        # --compat kfserving keeps a single object's whole key.
        by_name = {posixpath.basename(path): hashes[path] for path in hashes} if len(hashes) == 1 else hashes
        if expected in (model_digest(hashes), model_digest(by_name)):
            return
        if left_out := _left_out(manifest):
            raise BadConfig(
                f"the source digest cannot be checked here without {abbreviate_list(sorted(left_out))}",
                f"if the download was held to it, give its own digest, {manifest.digest}.",
            )
    raise Mismatch(
        f"the model's digest is {manifest.digest}, not {expected}",
        "fetch the expected model, or update the digest.",
    )


def _is_harmless(path: str, tree: StagedTree) -> bool:
    """Whether a file is empty, or is one of those that git keeps and that no server opens."""
    from initializer.policy.signature import GIT_PATHS

    return path.partition("/")[0] in GIT_PATHS or not tree.files[path].size


def _check_lock(lock: Lockfile, manifest: Manifest) -> None:
    """Compare the model with a lock file: by its digest or, if that differs, file by file.

    The digests are equal only if the lock file was written with the download's options.
    """
    if any(manifest.digest in (source.digest, source.source_digest) for source in lock.sources):
        return
    fix = "fetch the model again with this lock."
    if unpacked := [file.path for file in manifest.files if file.member]:
        # A lock holds an archive's own SHA-256, which nothing in DEST has.
        if not any(source.digest for source in lock.sources) or len(manifest.sources) > 1:
            raise _cannot_check("the lock", unpacked)
        cause = f"the model's digest is {manifest.digest}, and the lock's is {lock.sources[0].digest}"
        raise Mismatch(cause, f"{fix} If they differ only in options such as --server, lock it with those.")
    found = {path: file.sha256 for path, file in _before_arranging(manifest, "the lock").items()}
    left_out, differences = _left_out(manifest), []
    for file in lock.files:
        # A lock for several destinations also names the files of the others.
        for destination in _destinations_of(lock, file.source, manifest):
            path = paths.join(destination, file.path)
            if path not in found and file.key in found:
                path = file.key  # --compat kfserving keeps a single object's whole key.
            if (sha256 := found.pop(path, None)) != file.sha256 and (sha256 or path not in left_out):
                differences.append(f"{path} ({'changed' if sha256 else 'missing'})")
    if differences := differences + [f"{path} (not in the lock)" for path in found]:
        raise Mismatch(f"the model differs from the lock: {abbreviate_list(differences)}", fix)


def _destinations_of(lock: Lockfile, position: int, manifest: Manifest) -> list[str]:
    """Return the directories in which the lock file's source at `position` has landed."""
    if len(lock.sources) == len(manifest.sources):
        sources = [manifest.sources[position]]
    else:
        sources = [source for source in manifest.sources if source.uri == lock.sources[position].uri]
    return ["" if source.destination == "." else source.destination for source in sources]


def _before_arranging(manifest: Manifest, subject: str) -> dict[str, FileRecord]:
    """Return the files by their paths in the source, which are those that were signed or locked."""
    changes = manifest.layout.changes
    if edited := [change.path for change in changes if change.action == "edit"]:
        raise _cannot_check(subject, edited)
    created = {
        c.path for c in changes if c.action == "create" and os.path.basename(c.path) in _GENERATED_NAMES
    }
    origins = {change.path: change.moved_from for change in changes if change.moved_from}
    files = [file for file in manifest.files if file.path not in created]
    originals = {origins.get(file.path, file.path): file for file in files}
    if len(originals) < len(files):
        raise Mismatch("the manifest gives two files the same origin", "fetch the model again.")
    return originals


def _left_out(manifest: Manifest) -> set[str]:
    """Return the source's paths that the download skipped or dropped on purpose."""
    dropped = {change.path for change in manifest.layout.changes if change.action == "drop"}
    return dropped.union(*(source.skipped for source in manifest.sources))


def _staged(dest: str, file: FileRecord) -> StagedFile:
    location = os.path.join(os.path.abspath(dest), file.path)
    return StagedFile(location, file.size, file.sha256, file.verified_by)


def _cannot_check(subject: str, files: Iterable[str]) -> BadConfig:
    return BadConfig(
        f"{subject} cannot be checked here, "
        f"as it covers what the download made {abbreviate_list(files)} from",
        "run the download with this option, and give the digest that it logs to `verify --expect-digest`.",
    )
