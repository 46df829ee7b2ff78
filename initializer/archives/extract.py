"""Writes one archive's members to the work area, under names of our own. No member's name is opened."""

import contextlib
import io
import os
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from initializer.archives import zip
from initializer.archives.compression import Damaged, Stream, WindowTooLarge, decompress, format_of
from initializer.archives.layers import is_about_the_model
from initializer.archives.limits import Tally
from initializer.archives.members import Extracted, Member
from initializer.archives.tar import holds_a_header, tar_members
from initializer.core import paths
from initializer.core.errors import Corrupt, UnsafeContent
from initializer.core.log import log
from initializer.core.paths import is_compressed_file, without_archive_suffix
from initializer.core.retry import Cancelled
from initializer.core.settings import Settings
from initializer.fs.files import CHUNK, read_file, remove_file
from initializer.fs.pagecache import PageFlusher, punch_hole
from initializer.fs.staging import GeneratedFiles, StagedFile
from initializer.sources.base import Item

# MERGED: Reads a staged archive from start to end, even while it is still being downloaded.

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_HOLE = 2**20


class Growth:
    """How much of a download may be read. The download's threads write it, and one reader waits on it."""

    def __init__(self, size: int, available: int) -> None:
        self.size = size
        self.available = available
        self.abandoned = False
        self.changed = threading.Condition()

    def reach(self, available: int) -> None:
        with self.changed:
            self.available = available
            self.changed.notify()

    def abandon(self) -> None:
        """Once this returns, the reader no longer changes the file."""
        with self.changed:
            self.abandoned = True
            self.changed.notify()

    def wait_for(self, end: int) -> int:
        """Return how much is available, once that is `end` bytes or the whole file."""
        with self.changed:
            self.changed.wait_for(lambda: self.abandoned or self.available >= min(end, self.size))
            if self.abandoned:
                raise Cancelled
            return self.available


class ArchiveFile(io.RawIOBase):
    """If `consume` is set, the file's disk space is freed as it is read."""

    def __init__(self, location: str, growth: Growth, *, consume: bool = False) -> None:
        self._descriptor = os.open(location, os.O_RDWR | os.O_NOFOLLOW if consume else os.O_RDONLY)
        self.location = location
        self._pages = PageFlusher(self._descriptor, writing=False)
        self._growth = growth
        self._consume = consume
        self._offset = self._freed = 0

    def readable(self) -> bool:
        return True

    def head(self, size: int) -> bytes:
        return os.pread(self._descriptor, min(size, self._growth.wait_for(size)), 0)

    def rewind(self) -> bool:
        """False if the start has been consumed."""
        if not self._freed:
            self._offset = 0
        return not self._freed

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        ready = self._growth.wait_for(self._offset + 1) - self._offset
        count = os.preadv(self._descriptor, [memoryview(buffer)[:ready]], self._offset)
        self._offset += count
        self._pages.done_up_to(self._offset)
        if self._consume and (end := self._offset - self._offset % _HOLE) > self._freed:
            with self._growth.changed:
                if not self._growth.abandoned:
                    punch_hole(self._descriptor, self._freed, end - self._freed)
            self._freed = end
        return count

    def close(self) -> None:
        if not self.closed and hasattr(self, "_descriptor"):
            os.close(self._descriptor)
        super().close()


TAR_HEADER = 512
_PICKLE = b"\x80"
_DRIVE = re.compile(r"^[A-Za-z]:(?=/)")


def extract(item: Item, raw: ArchiveFile, inside: str, made: GeneratedFiles, tally: Tally) -> list[Extracted]:
    """`inside` is the file's path if it proves to be no archive. A failure leaves nothing behind."""
    layer, found = item.entry.encoding == "layer", list[Extracted]()
    try:
        with _reporting_damage(item):
            for member in _members(item, raw, inside, tally):
                tally.add(1, 0)
                path = _clean(member.name, tally, layer=layer)
                wanted, file = path and (not layer or is_about_the_model(path)), None
                if wanted and member.kind == "file":
                    tally.admit(0, member.size)
                    file = made.write(tally.counted(member.chunks), executable=member.executable)
                else:
                    tally.skip(member.chunks)
                if wanted:
                    found.append(Extracted(path, member.kind, member.target, file, member.modified))
        members = found if layer else _mend_backslashes(found, tally)
        tally.admit_directories([member.path for member in members])
        return members
    except BaseException:
        discard(found)
        raise


def discard(members: Iterable[Extracted]) -> None:
    for member in members:
        if member.file:
            remove_file(member.file.location)


def inflate(item: Item, file: StagedFile, made: GeneratedFiles, settings: Settings) -> StagedFile:
    """Undo a Content-Encoding."""
    with _reporting_damage(item), ArchiveFile(file.location, Growth(file.size, file.size)) as raw:
        chunks = Tally(settings, item.entry.key, made.directory).counted(decompress(raw, "gzip"))
        written = made.write(chunks, executable=item.entry.executable)
    return replace(file, location=written.location, size=written.size, sha256=written.sha256)


def is_sequential(head: bytes) -> bool:
    """Whether `extract` reads the file once from start to end. A zip's directory lies at its end."""
    return format_of(head) != "zip" and not head.startswith(_PICKLE)


def _members(item: Item, raw: ArchiveFile, inside: str, tally: Tally) -> Iterator[Member]:
    head = raw.head(TAR_HEADER)
    kind, name = format_of(head), item.archive_name
    if name and kind == "zip":
        with zip.open_zip(raw.location, tally) as archive:
            if not zip.is_torch_model(archive):
                tally.admit(len(archive.filelist), sum(info.file_size for info in archive.filelist))
                yield from zip.zip_members(archive)
                return
    if name and (kind == "zip" or (head.startswith(_PICKLE) and name.lower().endswith(".tar"))):
        log.info("%s is a PyTorch file and no archive, so it stays whole", name)
        yield Member(inside, "file", chunks=map(bytes, read_file(raw.location)))
        return
    if name and kind == "plain" and head.lstrip()[:1] == b"<":
        raise Damaged("it is a web page")
    stream = Stream(decompress(raw, kind))
    if name and is_compressed_file(name):
        plain_name = without_archive_suffix(name)
        # model.nemo.gz holds a tar too, but that tar is the model.
        if "." in plain_name or stream.peek(TAR_HEADER)[257:262] != b"ustar":
            if kind == "plain":
                raise Damaged("it is not compressed")
            yield Member(paths.clean_path(plain_name, 1), "file", chunks=stream)
            return
    yield from tar_members(stream, end_optional=kind != "plain" or not name)
    # The compressor's own checksum comes after the tar's last member.
    for rest in tally.counted(iter(partial(stream.read, CHUNK), b"")):
        # A header that was overwritten with zeros looks like the end, and hides the members after it.
        if name and holds_a_header(rest):
            raise Damaged("members follow its end, so a header is damaged or two tars were joined")


def _clean(name: str, tally: Tally, *, layer: bool) -> str:
    if name.startswith("/") and not layer:
        raise UnsafeContent(
            f"{tally.subject} holds the absolute name {name[:200]}", "pack it again with relative names."
        )
    return paths.clean_path(name, tally.settings.max_depth)


def _mend_backslashes(members: list[Extracted], tally: Tally) -> list[Extracted]:
    """If no name has a slash, backslashes are a Windows tool's separators. Otherwise they may be meant."""
    if any("/" in member.path for member in members) or not any("\\" in member.path for member in members):
        return members
    log.info("taking the backslashes in the names in %s for directory separators", tally.subject)
    mended = []
    for member in members:
        is_directory = member.path.endswith("\\") and not (member.file and member.file.size)
        if path := _clean(_DRIVE.sub("", member.path.replace("\\", "/")), tally, layer=False):
            target = member.target.replace("\\", "/")
            mended.append(
                Extracted(path, "directory") if is_directory else member._replace(path=path, target=target)
            )
    return mended


@contextlib.contextmanager
def _reporting_damage(item: Item) -> Iterator[None]:
    try:
        yield
    except WindowTooLarge:
        raise UnsafeContent(
            f"{item.entry.key} was compressed with a window that needs too much memory",
            "compress it with a smaller one (xz -6, or zstd without --long). "
            "A window of up to 128 MiB works if the memory limit has room for it.",
        ) from None
    except Damaged as error:
        fix = "upload a whole archive" + (
            ", or keep it as it is with STORAGE_UNPACK=false." if item.archive_name else "."
        )
        raise Corrupt(f"cannot unpack {item.entry.key}: {error}", fix) from None
