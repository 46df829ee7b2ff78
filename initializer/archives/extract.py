"""Extracts one archive's members into the work area, even while the archive is still being downloaded.

Each file gets a generated name, so no name from an archive is ever opened.
"""

import contextlib
import io
import os
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

from initializer.archives.layers import affects_model
from initializer.archives.limits import UnpackCounter, max_window
from initializer.core import paths
from initializer.core.errors import Corrupt, UnsafeContent
from initializer.core.log import log
from initializer.core.paths import is_compressed_file, without_archive_suffix
from initializer.core.retry import Cancelled
from initializer.core.settings import Settings
from initializer.formats.compression import (
    CHUNK_BYTES,
    ChunkStream,
    WindowTooLarge,
    compression_of,
    decompress,
)
from initializer.formats.kinds import has_tar_magic
from initializer.formats.reading import HEAD_BYTES, ArchiveMember, FormatError, MemberKind, damaged
from initializer.formats.tar import holds_header, tar_members
from initializer.formats.zip import ZipReader
from initializer.fs.files import read_file, remove_file
from initializer.fs.pagecache import PageFlusher, punch_hole
from initializer.fs.staging import GeneratedFiles, StagedFile
from initializer.sources.base import Item

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_COMPRESSIONS = ("zstd", "gzip", "bz2", "xz")
_PICKLE_START = b"\x80"
_WINDOWS_DRIVE = re.compile(r"^[A-Za-z]:(?=/)")
# An archive's disk space is freed in steps of this size.
_HOLE_BYTES = 2**20


class ExtractedMember(NamedTuple):
    """A member whose content is in the work area, and that has no place in a tree yet."""

    # Checked, and relative to the top of the archive.
    path: str
    kind: MemberKind
    target: str = ""
    file: StagedFile | None = None
    modified: float = 0


class ArchiveProgress:
    """How much of an archive has been downloaded. The download sets it, and one reader waits on it."""

    def __init__(self, size: int, available: int) -> None:
        self.size = size
        self.available = available
        self.abandoned = False
        self.changed = threading.Condition()

    def advance_to(self, available: int) -> None:
        with self.changed:
            self.available = available
            self.changed.notify()

    def abandon(self) -> None:
        """Stop the reader. Once this returns, the reader no longer changes the file."""
        with self.changed:
            self.abandoned = True
            self.changed.notify()

    def wait_for(self, end: int) -> int:
        """Wait until `end` bytes or the whole file are available, and return how many are."""
        with self.changed:
            self.changed.wait_for(lambda: self.abandoned or self.available >= min(end, self.size))
            if self.abandoned:
                raise Cancelled
            return self.available


class ArchiveFile(io.RawIOBase):
    """Reads a staged archive from start to end, and waits for bytes that have not arrived yet.

    With `consume`, the file's disk space is freed as it is read.
    """

    def __init__(self, location: str, progress: ArchiveProgress, *, consume: bool = False) -> None:
        self._descriptor = os.open(location, os.O_RDWR | os.O_NOFOLLOW if consume else os.O_RDONLY)
        self.location = location
        self._pages = PageFlusher(self._descriptor, writing=False)
        self._progress = progress
        self._consume = consume
        self._offset = self._freed = 0

    def readable(self) -> bool:
        return True

    def head(self) -> bytes:
        return os.pread(self._descriptor, min(HEAD_BYTES, self._progress.wait_for(HEAD_BYTES)), 0)

    def is_sequential(self) -> bool:
        """Whether `extract` reads this file once from start to end. A zip's directory lies at its end."""
        head = self.head()
        return _outer_format(head) != "zip" and not head.startswith(_PICKLE_START)

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        ready = self._progress.wait_for(self._offset + 1) - self._offset
        count = os.preadv(self._descriptor, [memoryview(buffer)[:ready]], self._offset)
        self._offset += count
        self._pages.done_up_to(self._offset)
        if self._consume and (end := self._offset - self._offset % _HOLE_BYTES) > self._freed:
            with self._progress.changed:
                if not self._progress.abandoned:
                    punch_hole(self._descriptor, self._freed, end - self._freed)
            self._freed = end
        return count

    def close(self) -> None:
        if not self.closed and hasattr(self, "_descriptor"):
            os.close(self._descriptor)
        super().close()


def extract(
    item: Item, archive: ArchiveFile, own_path: str, generated: GeneratedFiles, counter: UnpackCounter
) -> list[ExtractedMember]:
    """Write the archive's files to the work area, and return its members. A failure leaves nothing behind.

    A file that proves to be a model and no archive becomes one member, named `own_path`.
    """
    layer, found = item.entry.encoding == "layer", list[ExtractedMember]()
    try:
        with _translate_errors(item):
            for member in _read_members(item, archive, own_path, counter):
                counter.add(members=1)
                path = _checked_path(member.name, counter, layer=layer)
                wanted, file = path and (not layer or affects_model(path)), None
                if wanted and member.kind == "file":
                    counter.check(size=member.size)
                    file = generated.write(counter.counted(member.chunks), executable=member.executable)
                else:
                    counter.skip(member.chunks)
                if wanted:
                    found.append(ExtractedMember(path, member.kind, member.target, file, member.modified))
        members = found if layer else _repair_backslashes(found, counter)
        counter.check_directories([member.path for member in members])
        return members
    except BaseException:
        discard(found)
        raise


def discard(members: Iterable[ExtractedMember]) -> None:
    for member in members:
        if member.file:
            remove_file(member.file.location)


def inflate(item: Item, file: StagedFile, generated: GeneratedFiles, settings: Settings) -> StagedFile:
    """Return a decompressed copy of a file that was downloaded with `Content-Encoding: gzip`."""
    counter = UnpackCounter(settings, item.entry.key, generated.directory)
    with _translate_errors(item), ArchiveFile(file.location, ArchiveProgress(file.size, file.size)) as stored:
        # A server may give an empty body this encoding too.
        chunks = _content(stored, "gzip" if file.size else "plain")
        written = generated.write(counter.counted(chunks), executable=item.entry.executable)
    return replace(file, location=written.location, size=written.size, sha256=written.sha256)


def _outer_format(head: bytes) -> str:
    """Return "zip", the name of a compression, or "plain". The bytes decide, whatever the name says."""
    if has_tar_magic(head):
        return "plain"
    return compression_of(head, _COMPRESSIONS) or ("zip" if head.startswith(b"PK") else "plain")


def _content(archive: ArchiveFile, outer: str) -> ChunkStream:
    chunks = iter(partial(archive.read, CHUNK_BYTES), b"")
    if outer not in _COMPRESSIONS:
        return ChunkStream(chunks)
    # Python's own bz2 and lzma modules ignore other bytes after the last stream, so such files are in use.
    may_follow: Literal["anything", "streams"] = "anything" if outer in ("bz2", "xz") else "streams"
    return ChunkStream(decompress(chunks, outer, max_window=max_window(), may_follow=may_follow))


def _read_members(
    item: Item, archive: ArchiveFile, own_path: str, counter: UnpackCounter
) -> Iterator[ArchiveMember]:
    # A layer has no name, and is always a tar.
    head, name = archive.head(), item.archive_name
    outer = _outer_format(head)
    if name and outer == "zip":
        with open(archive.location, "rb", buffering=0) as file:
            zipped = ZipReader(file, partial(counter.check_zip_list, file))
            if not _is_torch_model(zipped):
                counter.check(len(zipped.infos), sum(info.file_size for info in zipped.infos))
                yield from zipped.members(max_window())
                return
    if name and (outer == "zip" or (head.startswith(_PICKLE_START) and name.lower().endswith(".tar"))):
        log.info("%s is a PyTorch file and no archive, so it stays whole", name)
        yield ArchiveMember(own_path, "file", chunks=map(bytes, read_file(archive.location)))
        return
    if name and outer == "plain" and head.lstrip()[:1] == b"<":
        raise FormatError("error-page", "is a web page")
    stream = _content(archive, outer)
    if name and is_compressed_file(name):
        plain_name = without_archive_suffix(name)
        # model.nemo.gz holds a tar too, but that tar is the model.
        if "." in plain_name or not has_tar_magic(stream.peek(HEAD_BYTES)):
            if outer == "plain":
                raise FormatError("wrong-format", "is not compressed")
            yield ArchiveMember(paths.clean_path(plain_name, 1), "file", chunks=stream)
            return
    yield from tar_members(stream, end_optional=outer != "plain" or not name)
    # Read on to the end, because the compressor's own checksum comes after the tar's last member.
    for rest in counter.counted(iter(partial(stream.read, CHUNK_BYTES), b"")):
        # A header that was overwritten with zeros looks like the end, and hides the members after it.
        if name and holds_header(rest):
            raise damaged("members follow its end, so a header was overwritten or two tars were joined")


def _is_torch_model(archive: ZipReader) -> bool:
    """Whether torch.save wrote this zip. It writes one whatever the name, and `checkpoint.tar` is common."""
    names = {name.partition("/")[2] for name in archive.names}
    return "data.pkl" in names and not names.isdisjoint(("version", ".data/version"))


def _checked_path(name: str, counter: UnpackCounter, *, layer: bool) -> str:
    if name.startswith("/") and not layer:
        raise UnsafeContent(
            f"{counter.subject} holds the absolute name {name[:200]}", "pack it again with relative names."
        )
    return paths.clean_path(name, counter.settings.max_depth)


def _repair_backslashes(members: list[ExtractedMember], counter: UnpackCounter) -> list[ExtractedMember]:
    """Turn backslashes into slashes if no name has a slash, as a Windows tool then wrote the archive."""
    if any("/" in member.path for member in members) or not any("\\" in member.path for member in members):
        return members
    log.info("taking the backslashes in the names in %s for directory separators", counter.subject)
    repaired = []
    for member in members:
        name = _WINDOWS_DRIVE.sub("", member.path.replace("\\", "/"))
        if not (path := _checked_path(name, counter, layer=False)):
            continue
        if member.path.endswith("\\") and not (member.file and member.file.size):
            repaired.append(ExtractedMember(path, "directory"))
        else:
            repaired.append(member._replace(path=path, target=member.target.replace("\\", "/")))
    return repaired


@contextlib.contextmanager
def _translate_errors(item: Item) -> Iterator[None]:
    try:
        yield
    except WindowTooLarge:
        raise UnsafeContent(
            f"{item.entry.key} was compressed with a window that needs too much memory",
            "compress it with a smaller one (xz -6, or zstd without --long). "
            "A window of up to 128 MiB works if the memory limit allows it.",
        ) from None
    except FormatError as error:
        fix = "upload a whole archive" + (
            ", or keep it as it is with STORAGE_UNPACK=false." if item.archive_name else "."
        )
        raise Corrupt(f"cannot unpack {item.entry.key}: it {error.detail}", fix) from None
