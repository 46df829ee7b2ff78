"""The files that `watch` keeps in DEST, so that it can carry on after a restart: a record and a backup.

The record says what the server has accepted and refused. The backup is the last accepted version's manifest,
and those of its files that have left DEST, as hard links or else as copies. All are hidden files with no
extension, because servers take a directory, or a file with a known extension, for a model.
"""

import hashlib
import os
import stat
from dataclasses import dataclass
from typing import Literal

from initializer.core import documents, paths
from initializer.core.log import log
from initializer.core.manifest import FileRecord, Manifest, model_digest
from initializer.fs import publish
from initializer.fs.directory import Directory
from initializer.fs.files import read_descriptor, sha256_of, sha256_of_chunks
from initializer.fs.previous import PreviousModel
from initializer.fs.staging import StagedFile, StagedTree, sync_all
from initializer.fs.workspace import Workspace
from initializer.pipeline import leftovers

RECORD = paths.WATCH

_BACKUP_PREFIX = f"{RECORD}-"
# Written first and removed last, so it exists whenever any part of a backup does.
_BACKUP_MANIFEST = f"{_BACKUP_PREFIX}manifest"
_MAX_RECORD_BYTES = 16 * 2**20
# A name in the work area.
_TEMPORARY = "watch"


@dataclass(frozen=True, kw_only=True)
class ModelVersion:
    """One upload of a model. The same bytes uploaded again have another fingerprint."""

    digest: str
    fingerprint: str | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> "ModelVersion":
        return cls(digest=manifest.digest, fingerprint=manifest.fingerprint)


@dataclass(frozen=True, kw_only=True)
class WatchRecord:
    """The record file, a stored format: add only fields with defaults, or raise the version and migrate."""

    schema_version: Literal[1] = 1
    # The digest of the last model that the server accepted.
    accepted: str | None = None
    # The newest version, if the server refused it.
    refused: ModelVersion | None = None
    # The names that the server may have loaded, so that one which has left DEST is still unloaded.
    models: tuple[str, ...] = ()
    # A hash of the trust options, and the digests of the models that have passed them.
    checks: str | None = None
    checked: tuple[str, ...] = ()


def read_record(dest: Directory) -> WatchRecord:
    """Read the record. One that is missing or damaged counts as empty, so that it never stops updates."""
    try:
        with open(dest.open_file(RECORD), "rb") as file:
            return documents.decode(WatchRecord, file.read(_MAX_RECORD_BYTES), newest_version=1)
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        log.warning("ignoring %s, which cannot be read: %s", RECORD, error)
    return WatchRecord()


def write_record(workspace: Workspace, record: WatchRecord) -> None:
    """Write the record, or delete the file if there is nothing to record."""
    if record == WatchRecord():
        workspace.dest.remove(RECORD)
    else:
        _write_document(workspace, RECORD, record)


def _write_document(workspace: Workspace, name: str, document: object) -> None:
    """Replace the file `name` in DEST atomically and durably."""
    area, dest = workspace.area, workspace.dest
    area.write_text(_TEMPORARY, documents.encode(document))
    area.sync(_TEMPORARY)
    if dest.is_directory(name):
        dest.remove(name)
    area.rename(_TEMPORARY, dest, name)
    dest.sync()


class BackupLost(Exception):
    """The accepted version cannot be restored from its backup. The message says why."""


def has_backup(dest_path: str) -> bool:
    return os.path.lexists(f"{dest_path}/{_BACKUP_MANIFEST}")


def save_backup(workspace: Workspace, accepted: str, current: Manifest, new: Manifest) -> None:
    """Back up the files of the `accepted` digest that publishing `new` over `current` would remove."""
    dest, area = workspace.dest, workspace.area
    if current.digest == accepted:
        _write_document(workspace, _BACKUP_MANIFEST, current)
    try:
        manifest = current if current.digest == accepted else read_backup_manifest(dest, accepted)
    except BackupLost:
        return
    leaving, kept = _contents(current) - _contents(new), []
    for file in manifest.files:
        if (file.path, file.sha256) in leaving and not file.link and _is_present(dest, file):
            temporary = area.name_of(workspace.generated_files.link_or_copy(dest, file.path))
            assert temporary
            dest.remove(name := _backup_name(file))
            area.rename(temporary, dest, name)
            kept.append(name)
    sync_all(dest, [*kept, ""])


def prepare_rollback(workspace: Workspace, current: PreviousModel, manifest: Manifest) -> publish.Update:
    """Prepare the update that rolls DEST back to the backup's `manifest`. It needs no network."""
    dest, tree, wanted = workspace.dest, StagedTree(), _contents(manifest)
    in_place = {
        file.path
        for file in current.files()
        if (file.path, file.sha256) in wanted and not file.link and current.is_intact(file)
    }
    for file in manifest.files:
        location = file.link or (file.path if file.path in in_place else _backup_name(file))
        if (file.link or file.path not in in_place) and _sha256(dest, location, file) != file.sha256:
            raise BackupLost(f"its file {file.path} is missing or has changed")
        tree.files[file.path] = StagedFile(
            location, file.size, file.sha256, file.verified_by, link=file.link, holder=dest
        )
    tree.directories = set(_created_directories(manifest))
    hiding = leftovers.find(dest, tree.files, manifest.layout) - {file.path for file in current.files()}
    return publish.prepare(workspace, tree, manifest, current, hiding)


def remove_backup(dest: Directory) -> None:
    names = [name for name, _ in dest.scan() if name.startswith(_BACKUP_PREFIX)]
    for name in sorted(names, key=_BACKUP_MANIFEST.__eq__):
        dest.remove(name)


def read_backup_manifest(dest: Directory, digest: str) -> Manifest:
    """Read the backup's manifest and validate it, as anybody on the volume may have written it."""
    try:
        with open(dest.open_file(_BACKUP_MANIFEST), "rb") as stream:
            manifest = documents.decode(Manifest, stream.read(), newest_version=1)
    except (OSError, ValueError):
        raise BackupLost("its backup is missing or cannot be read") from None
    hashes = {file.path: file.sha256 for file in manifest.files}
    is_plain = all(map(paths.is_plain, (*hashes, *_created_directories(manifest))))
    if not (is_plain and model_digest(hashes) == manifest.digest == digest):
        raise BackupLost("its backup is damaged, or is of another version")
    return manifest


def _created_directories(manifest: Manifest) -> list[str]:
    return [change.path for change in manifest.layout.changes if change.action == "mkdir"]


def _contents(manifest: Manifest) -> set[tuple[str, str]]:
    return {(file.path, file.sha256) for file in manifest.files}


def _backup_name(file: FileRecord) -> str:
    return _BACKUP_PREFIX + hashlib.sha256(f"{file.sha256}  {file.path}".encode()).hexdigest()[:32]


def _is_present(dest: Directory, file: FileRecord) -> bool:
    status = dest.status(file.path)
    return status is not None and stat.S_ISREG(status.st_mode) and status.st_size == file.size


def _sha256(dest: Directory, location: str, file: FileRecord) -> str | None:
    try:
        return (
            sha256_of(location) if file.link else sha256_of_chunks(read_descriptor(dest.open_file(location)))
        )
    except OSError:
        return None
