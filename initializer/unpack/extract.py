"""Unpacks verified objects: a sole archive, an artifact's tars, an image's layers."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from initializer.core import paths
from initializer.core.archive_names import is_compressed_file, without_archive_suffix
from initializer.core.errors import Corrupt
from initializer.core.log import log
from initializer.core.settings import Settings
from initializer.sources.base import Item
from initializer.unpack import members
from initializer.unpack.collector import Collector
from initializer.unpack.streams import ArchiveFile, Damaged, Decompressed, format_of
from initializer.volume.files import free_space, read_file
from initializer.volume.staged import MadeFiles, StagedFile, StagedTree

_TAR_HEADER = 512
_PICKLE = b"\x80"
# Archives are kept for a rerun unless the volume has less room than this many times their size.
_ROOM_TO_KEEP_ARCHIVES = 2


def unpack_all(
    packed: Sequence[tuple[Item, StagedFile]], folder: str, made: MadeFiles, settings: Settings
) -> StagedTree:
    """`folder` is the source's destination, relative to the root."""
    free = free_space(made.folder)
    tight = free is not None and free < _ROOM_TO_KEEP_ARCHIVES * sum(file.size for _, file in packed)
    collector = Collector(made, settings)
    for item, file in packed:
        inside = item.path.removeprefix(folder).lstrip("/")
        with _reporting_damage(item):
            _unpack(item, file, inside, collector, consume=tight and not file.link)
    return collector.finish(folder)


def inflate(item: Item, file: StagedFile, made: MadeFiles, settings: Settings) -> StagedFile:
    """Undo a Content-Encoding."""
    with _reporting_damage(item), ArchiveFile(file.location, consume=False) as raw:
        chunks = Collector(made, settings).counted(iter(Decompressed(raw, "gzip").read, b""), file.key)
        written = made.write(chunks, executable=item.entry.executable)
    return replace(file, location=written.location, size=written.size, sha256=written.sha256)


def _unpack(item: Item, file: StagedFile, inside: str, collector: Collector, *, consume: bool) -> None:
    with open(file.location, "rb") as opened:
        head = opened.read(_TAR_HEADER)
    kind, name = format_of(head), item.archive_name
    if name and kind == "zip":
        with members.open_zip(file.location) as archive:
            if not members.is_torch_model(archive):
                collector.admit(len(archive.filelist), sum(i.file_size for i in archive.filelist), file.key)
                collector.add_archive(members.zip_members(archive), file, "", layer=False)
                return
    if name and (kind == "zip" or (head.startswith(_PICKLE) and name.lower().endswith(".tar"))):
        log.info("%s is a PyTorch file and no archive, so it stays whole", name)
        collector.add_file(inside, map(bytes, read_file(file.location)), file)
        return
    if name and kind == "plain" and head.lstrip()[:1] == b"<":
        raise Damaged("it is a web page")
    collector.checks_space = not consume
    with ArchiveFile(file.location, consume=consume) as raw:
        stream = Decompressed(raw, kind)
        if name and is_compressed_file(name):
            plain_name = without_archive_suffix(name)
            # model.nemo.gz holds a tar too, but that tar is the model.
            if "." in plain_name or stream.peek(_TAR_HEADER)[257:262] != b"ustar":
                if kind == "plain":
                    raise Damaged("it is not compressed")
                collector.add_file(paths.clean_path(plain_name, 1), iter(stream.read, b""), file)
                return
        tar = members.tar_members(stream, end_optional=kind != "plain" or not name)
        collector.add_archive(tar, file, "" if name else inside, layer=item.entry.encoding == "layer")
        # The compressor's own checksum comes after the tar's last member.
        for _ in collector.counted(iter(stream.read, b""), file.key):
            pass


@contextlib.contextmanager
def _reporting_damage(item: Item) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        fix = "upload a whole archive" + (
            ", or keep it as it is with STORAGE_UNPACK=false." if item.archive_name else "."
        )
        raise Corrupt(f"cannot unpack {item.entry.key}: {error}", fix) from None
