"""`verify`: compares the files in DEST with its manifest, and applies the trust options to them."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from initializer.core import paths
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, BadDestination, Mismatch
from initializer.core.log import abbreviate_list, log, parse_user_url
from initializer.core.manifest import FileRecord, Manifest, model_digest
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.fs.files import remove_tree, reporting_volume_errors, sha256_of
from initializer.fs.staging import StagedFile, StagedTree
from initializer.pipeline.leftovers import hiding_files
from initializer.pipeline.policy import Policy
from initializer.pipeline.setup import scratch_path
from initializer.pipeline.wait import Waiter
from initializer.policy.lockfile import Lockfile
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
        self._settings, self._policy = settings, Policy(settings, env)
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
        if self._settings.expect_digest not in (None, manifest.digest):
            raise Mismatch(
                f"the model's digest is {manifest.digest}, not {self._settings.expect_digest}",
                "fetch the expected model, or update the digest.",
            )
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


def _check_lock(lock: Lockfile, manifest: Manifest) -> None:
    """Compare the model with a lock file: by its digest or, if that differs, file by file.

    The digests are equal only if the lock file was written with the download's options.
    """
    if manifest.digest in (source.digest for source in lock.sources):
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
        "give the option to `inspect` with the model's URI, and its digest to `verify --expect-digest`.",
    )
