"""The file in DEST that tells the next `watch` process what this one knew.

It is a stored format: add only fields with defaults, or raise the version and migrate.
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
from initializer.fs.staging import StagedFile, StagedTree
from initializer.fs.work_area import sync_all
from initializer.fs.workspace import Workspace
from initializer.pipeline import leftovers

RECORD = paths.WATCH

_MAX_SIZE = 16 * 2**20
_TEMPORARY = "watch"


@dataclass(frozen=True, kw_only=True)
class Version:
    """One upload of a model. The same bytes uploaded again have another fingerprint."""

    digest: str
    fingerprint: str | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> "Version":
        return cls(digest=manifest.digest, fingerprint=manifest.fingerprint)


@dataclass(frozen=True, kw_only=True)
class Record:
    schema_version: Literal[1] = 1
    # The digest of the last model that the server accepted.
    accepted: str | None = None
    # The newest version, if the server refused it.
    refused: Version | None = None
    # The names that the server may have loaded, so that one which has left DEST is still unloaded.
    models: tuple[str, ...] = ()
    # A hash of the trust options, and the digests of the models that have passed them.
    checks: str | None = None
    checked: tuple[str, ...] = ()


def read_record(dest: Directory) -> Record:
    """A record that cannot be read counts as empty, so that it never stops updates."""
    try:
        with open(dest.open_file(RECORD), "rb") as file:
            return documents.decode(Record, file.read(_MAX_SIZE), newest_version=1)
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        log.warning("ignoring %s, which cannot be read: %s", RECORD, error)
    return Record()


def write_record(workspace: Workspace, record: Record) -> None:
    if record == Record():
        workspace.dest.remove(RECORD)
    else:
        write_document(workspace, RECORD, record)


def write_document(workspace: Workspace, name: str, document: object) -> None:
    """Replace the file `name` in DEST in one step, and durably."""
    area, dest = workspace.area, workspace.dest
    area.write_text(_TEMPORARY, documents.encode(document))
    area.sync(_TEMPORARY)
    if dest.is_directory(name):
        dest.remove(name)
    area.rename(_TEMPORARY, dest, name)
    dest.sync()


# MERGED: Keeps the version that the server last accepted, until it accepts another.
#
# The backup is that version's manifest, and those of its files that have left DEST. They are hard links, or
# copies on a volume that has none. Each is a hidden file with no extension at the top of DEST, because
# servers take a directory, or a file with a known extension, for a model.

_PREFIX = f"{RECORD}-"
# Written first and removed last, so it exists whenever any part of a backup does.
_MANIFEST = f"{_PREFIX}manifest"


class Lost(Exception):
    """The accepted version cannot be put together again. The text says why."""


def exists(root: str) -> bool:
    return os.path.lexists(f"{root}/{_MANIFEST}")


def save(workspace: Workspace, accepted: str, current: Manifest, new: Manifest) -> None:
    """Keep the files of the `accepted` digest that publishing `new` over `current` would remove."""
    dest, area = workspace.dest, workspace.area
    if current.digest == accepted:
        write_document(workspace, _MANIFEST, current)
    try:
        manifest = current if current.digest == accepted else read_manifest(dest, accepted)
    except Lost:
        return
    leaving, kept = _contents(current) - _contents(new), []
    for file in manifest.files:
        if (file.path, file.sha256) in leaving and not file.link and _is_there(dest, file):
            second = area.name_of(workspace.generated_files.link_or_copy(dest, file.path))
            assert second
            dest.remove(name := _name_of(file))
            area.rename(second, dest, name)
            kept.append(name)
    sync_all(dest, [*kept, ""])


def restore(workspace: Workspace, current: PreviousModel, manifest: Manifest) -> publish.Update:
    """Prepare the update that puts the backup's `manifest` and its files back. It needs no network."""
    dest, tree, wanted = workspace.dest, StagedTree(), _contents(manifest)
    in_place = {
        file.path
        for file in current.files()
        if (file.path, file.sha256) in wanted and not file.link and current.intact(file)
    }
    for file in manifest.files:
        location = file.link or (file.path if file.path in in_place else _name_of(file))
        if (file.link or file.path not in in_place) and _sha256(dest, location, file) != file.sha256:
            raise Lost(f"its file {file.path} is missing or has changed")
        tree.files[file.path] = StagedFile(
            location, file.size, file.sha256, file.verified_by, link=file.link, holder=dest
        )
    tree.directories = set(_made_directories(manifest))
    hiding = leftovers.find(dest, tree.files, manifest.layout) - {file.path for file in current.files()}
    return publish.prepare(workspace, tree, manifest, current, hiding)


def remove(dest: Directory) -> None:
    names = [name for name, _ in dest.scan() if name.startswith(_PREFIX)]
    for name in sorted(names, key=_MANIFEST.__eq__):
        dest.remove(name)


def read_manifest(dest: Directory, digest: str) -> Manifest:
    """The backup's manifest. It is checked, as anybody on the volume may have written it."""
    try:
        with open(dest.open_file(_MANIFEST), "rb") as stream:
            manifest = documents.decode(Manifest, stream.read(), newest_version=1)
    except (OSError, ValueError):
        raise Lost("its backup is missing or cannot be read") from None
    hashes = {file.path: file.sha256 for file in manifest.files}
    is_plain = all(map(paths.is_plain, (*hashes, *_made_directories(manifest))))
    if not (is_plain and model_digest(hashes) == manifest.digest == digest):
        raise Lost("its backup is damaged, or is of another version")
    return manifest


def _made_directories(manifest: Manifest) -> list[str]:
    return [change.path for change in manifest.layout.changes if change.action == "mkdir"]


def _contents(manifest: Manifest) -> set[tuple[str, str]]:
    return {(file.path, file.sha256) for file in manifest.files}


def _name_of(file: FileRecord) -> str:
    return _PREFIX + hashlib.sha256(f"{file.sha256}  {file.path}".encode()).hexdigest()[:32]


def _is_there(dest: Directory, file: FileRecord) -> bool:
    status = dest.status(file.path)
    return status is not None and stat.S_ISREG(status.st_mode) and status.st_size == file.size


def _sha256(dest: Directory, location: str, file: FileRecord) -> str | None:
    try:
        return (
            sha256_of(location) if file.link else sha256_of_chunks(read_descriptor(dest.open_file(location)))
        )
    except OSError:
        return None
