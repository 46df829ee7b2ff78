"""The types of `.model-manifest`, including its description of the layout, and how it is read.

It is a stored format: add only fields with defaults, or else raise the version and migrate.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import BinaryIO, Literal

from initializer.core import documents, paths
from initializer.core.errors import BadDestination, Corrupt, NotFound


@dataclass(frozen=True, kw_only=True)
class DiscoveredSetting:
    """A setting that discovery filled in."""

    # A field of Settings, such as "model_name".
    name: str
    value: str
    # Where the value was read, such as "the argument --model_name".
    evidence: str


@dataclass(frozen=True, kw_only=True)
class Discovered:
    """What the pod showed of its server. It holds no argument or variable, as those may be secret."""

    # "variables" are those that the webhook sets. "pod" is the Kubernetes API.
    read_from: Literal["variables", "pod"]
    image: str
    role: str
    settings: tuple[DiscoveredSetting, ...] = ()
    # Why no server was chosen, when the model got a plain verified copy.
    plain_because: str | None = None
    # Why the path that the server opens is not certain, when the model was checked and not rearranged.
    uncertain_because: str | None = None
    # The server's arguments may turn off images and sound, so that it needs no processor.
    text_only: bool = False


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that a server's operator should know. An error stops the run."""

    severity: Literal["info", "warning", "error"]
    code: str
    message: str
    fix: str = ""
    path: str | None = None


@dataclass(frozen=True, kw_only=True)
class Change:
    """One step of arranging the files for a server."""

    action: Literal["move", "drop", "create", "edit", "mkdir"]
    path: str
    # For a move, the path that the source gave.
    moved_from: str | None = None
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Model:
    """One model in a repository of several, or of several versions."""

    name: str
    path: str
    # Triton's backend, or MLServer's runtime.
    backend: str | None = None
    versions_present: tuple[int, ...] = ()
    # None if the configuration that decides it could not be read.
    versions_served: tuple[int, ...] | None = ()
    # "all", "latest:N" or "1,3".
    version_policy: str | None = None


@dataclass(frozen=True, kw_only=True)
class Serialiser:
    """What wrote a pickle, as far as its bytes show. None means that they do not."""

    path: str
    compression: str | None = None
    pickle_protocol: int | None = None
    # The releases that write this form of array: ">=1.2", "<1.2", "<0.10", or scikit-learn's "bundled" copy.
    joblib: str | None = None
    scikit_learn: str | None = None
    # The generation, "1" or "2".
    numpy: str | None = None
    # The modules of well-known libraries that loading it imports, as far as it was read.
    modules: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the model is, and where its files are in DEST."""

    kind: Literal["file", "tree"]
    # The file or directory to load, relative to DEST; "." is DEST itself.
    path: str
    format: str = "unknown"
    # The server that the files were arranged for, and those that could load them.
    server: str | None = None
    servers: tuple[str, ...] = ()
    models: tuple[Model, ...] = ()
    serialisers: tuple[Serialiser, ...] = ()
    # What an MLflow model declares that it needs, such as "scikit-learn==1.5.2".
    requirements: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    changes: tuple[Change, ...] = ()


_MAX_RECORD_BYTES = 2**16


@dataclass(frozen=True, kw_only=True)
class SourceRecord:
    """One SRC, and the version of it that was fetched."""

    # Without credentials or query.
    uri: str
    # The commit or digest that was resolved, where the store has one.
    revision: str | None = None
    # Where it landed, relative to the manifest's directory.
    destination: str = "."
    origin: str = ""
    fingerprint: str | None = None
    # The registry name that SRC gave, and the version that it stood for. `uri` is then its location.
    name: str | None = None
    version: str | None = None
    # If SRC is a single file: the files that it refers to, which were fetched from beside it.
    companions: tuple[str, ...] = ()
    # Listed, and left out: by --only-needed, or as older weights that would hide newer ones.
    skipped: tuple[str, ...] = ()
    # The digest of its files after unpacking, and before decrypting or arranging. None in an older manifest.
    # Stored fingerprints hash this record's repr, which therefore leaves it out.
    source_digest: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class FileRecord:
    """One published file, and the object that it came from."""

    path: str
    size: int
    sha256: str
    verified_by: str
    source: int | None = None
    key: str | None = None
    version: str | None = None
    version_id: str | None = None
    member: str | None = None
    link: str | None = None
    modified: float | None = None


@dataclass(frozen=True, kw_only=True)
class Part:
    """What one run delivered, in a directory that several runs may fill."""

    # Indexes into the manifest's sources.
    sources: tuple[int, ...] = ()
    # The digest of its own files, including overridden ones. None if that is the manifest's digest.
    digest: str | None = None
    fingerprint: str | None = None
    # A hash of the allow and ignore patterns, if there were any.
    filters: str | None = None
    # The containers that have delivered it or found it up to date, each as POD/NAME.
    containers: tuple[str, ...] = ()
    # Its files that have no source, if there are other parts.
    generated: tuple[str, ...] = ()
    # Its paths that a later part, or a destination further in, has replaced.
    overridden: tuple[str, ...] = ()
    # It was checked against a signature.
    signed: bool = False
    # It was checked against a signature, a lock file or a digest.
    pinned: bool = False


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Describes the model in its directory. It exists only while every file that it names is complete."""

    schema_version: Literal[1]
    generator: str
    digest: str
    # That of the first source. If several runs fill the directory, of the first that brought weights.
    source_digest: str | None = None
    fingerprint: str | None = None
    # Whether MD5 was checked where a store offered nothing else. None if the writer did not say.
    md5: bool | None = None
    sources: tuple[SourceRecord, ...]
    # In the order of their runs. Empty if there is one part, which the other fields describe in full.
    parts: tuple[Part, ...] = ()
    # What was found out about the server from its pod.
    discovered: Discovered | None = None
    layout: Layout
    files: tuple[FileRecord, ...]

    @property
    def revision(self) -> str | None:
        """The first source's registry version, or else its commit or image digest."""
        return next((source.version or source.revision for source in self.sources), None)

    @property
    def all_parts(self) -> tuple[Part, ...]:
        """The parts, including the implied one of a manifest that lists none."""
        return self.parts or (Part(sources=tuple(range(len(self.sources))), fingerprint=self.fingerprint),)

    def is_of(self, part: Part, file: FileRecord) -> bool:
        """Return whether a file belongs to a part."""
        return len(self.parts) < 2 or file.source in part.sources or file.path in part.generated

    def digests_of(self, part: Part) -> tuple[str | None, ...]:
        """Return the digests that name a part. A source's own does only if the part has no other source."""
        sole = (source for index, source in enumerate(self.sources) if part.sources == (index,))
        return (part.digest, *(source.source_digest for source in sole))

    def has_digest(self, digest: str | None) -> bool:
        """Return whether `digest` is None, or names the whole model or one part."""
        return digest in (None, self.digest) or any(digest in self.digests_of(p) for p in self.all_parts)


def model_digest(sha256_by_path: Mapping[str, str]) -> str:
    """Return the SHA-256 of what `sha256sum --zero` prints for the files, in the byte order of the paths."""
    digest = hashlib.sha256()
    for path in sorted(sha256_by_path):
        digest.update(f"{sha256_by_path[path]}  {path}\0".encode())
    return f"sha256:{digest.hexdigest()}"


def read_manifest(dest: str | os.PathLike[str]) -> Manifest:
    """Read the manifest in `dest`. Raise NotFound if there is none, and Corrupt if it is damaged."""
    location = os.path.join(dest, paths.MANIFEST)
    try:
        with open(os.open(location, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise documents.Unreadable("it is not a file")
            manifest = _decode(file)
        _check(manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(
            f"{os.fspath(dest)} has no {paths.MANIFEST}, so no run has finished there",
            "check the directory, or fetch the model into it.",
        ) from None
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise Corrupt(f"{location} is damaged (it is a link)", "fetch the model again.") from None
        raise BadDestination(f"cannot read {location}: {error.strerror}", "check its permissions.") from None
    except documents.TooNew as error:
        raise BadDestination(f"cannot use {location}: {error}", "upgrade storage-initializer.") from None
    except ValueError as error:
        raise Corrupt(f"{location} is damaged ({error})", "fetch the model again.") from None
    return manifest


def salvage_files(file: BinaryIO) -> Iterator[FileRecord]:
    """Yield the file records that can still be read in a damaged manifest, without their sources."""
    checked = documents.adapter_for(FileRecord)
    while line := file.readline(_MAX_RECORD_BYTES):
        with contextlib.suppress(ValueError):
            if paths.is_plain((record := checked.validate_json(line.rstrip(b",\n"))).path):
                yield replace(record, source=None, key=None, member=None)


def _decode(file: BinaryIO) -> Manifest:
    """Parse a manifest line by line, which takes a third of the memory, or else as a whole.

    The first way works for a manifest as we write it: the files come last, one to a line.
    """
    head = b"".join(itertools.takewhile(b'  "files": [\n'.__ne__, file))
    try:
        manifest = documents.decode(Manifest, head + b'"files": []}', newest_version=1)
        lines, checked = itertools.takewhile(b"  ]\n".__ne__, file), documents.adapter_for(FileRecord)
        files = tuple(checked.validate_json(line.rstrip(b",\n")) for line in lines)
        if file.read(16) == b"}\n":
            return replace(manifest, files=files)
    except ValueError:
        pass
    file.seek(0)
    return documents.decode(Manifest, file.read(), newest_version=1)


def _check(manifest: Manifest) -> None:
    """Refuse a manifest that is inconsistent or names a path outside DEST.

    Its paths decide what a later run removes, and anybody on the volume may have written it.
    """
    for file in manifest.files:
        if not paths.is_plain(file.path) or not (file.member is None or paths.is_plain(file.member)):
            raise documents.Unreadable("a file's path is not a plain relative one")
        if file.source is not None and not 0 <= file.source < len(manifest.sources):
            raise documents.Unreadable("a file names a source that is not listed")
    named = [index for part in manifest.parts for index in part.sources]
    if manifest.parts and (
        named != [*range(len(manifest.sources))] or not all(p.sources for p in manifest.parts)
    ):
        raise documents.Unreadable("its parts are not made of its sources")
    if not all(paths.is_plain(path) for part in manifest.parts for path in part.overridden):
        raise documents.Unreadable("an overridden path is not a plain relative one")
    if model_digest({file.path: file.sha256 for file in manifest.files}) != manifest.digest:
        raise documents.Unreadable("its digest is not that of its files")
