"""The file in DEST that tells the next `watch` process what this one knew.

It is a stored format: add only fields with defaults, or raise the version and migrate.
"""

from dataclasses import dataclass
from typing import Literal

from initializer.core import documents, paths
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.fs.directory import Directory
from initializer.fs.workspace import Workspace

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
