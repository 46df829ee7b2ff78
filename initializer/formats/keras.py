"""Formats whose header states their length: HDF5 and CatBoost."""

from initializer.formats.reading import OtherKind, Reader, Unchecked

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# By the superblock's version: where it gives the width of an address, and where its addresses start.
_SUPERBLOCKS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}


def read_hdf5(reader: Reader) -> None:
    # A block of the user's own may come first, with a size that is a power of two.
    start = 0
    while reader.take(min(8, reader.size - start)) != _HDF5_SIGNATURE:
        if (start := max(512, 2 * start)) >= reader.size:
            raise OtherKind
        reader.seek(start)
    if not (superblock := _SUPERBLOCKS.get(reader.number(1))):
        raise Unchecked("its HDF5 superblock is of a newer version")
    reader.seek(start + superblock[0])
    width = reader.number(1)
    # The third address is the end of the file.
    reader.seek(start + superblock[1] + 2 * width)
    reader.need(reader.number(min(width, 8)))


def read_catboost(reader: Reader) -> None:
    """The length covers the trees. Tables for categorical features follow them, and state none."""
    if not reader.head.startswith(b"CBM1"):
        raise OtherKind
    reader.skip(4)
    length = reader.number(4)
    reader.skip(reader.number(8) if length == 0xFFFFFFFF else length)
