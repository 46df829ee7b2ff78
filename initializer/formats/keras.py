"""Formats whose header states their length: HDF5 and CatBoost."""

from initializer.formats.reading import Reader, Unchecked, WrongFormat
from initializer.formats.zip import open_model_zip

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# By the superblock's version: where it gives the width of an address, and where its addresses start.
_SUPERBLOCKS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}


def read_keras(reader: Reader) -> None:
    names = open_model_zip(reader).names
    if "config.json" not in names or not any(name.startswith("model.weights.") for name in names):
        raise WrongFormat


def read_hdf5(reader: Reader) -> None:
    # A block of the user's own may come first, with a size that is a power of two.
    start = 0
    while reader.take(min(8, reader.size - start)) != _HDF5_SIGNATURE:
        if (start := max(512, 2 * start)) >= reader.size:
            raise WrongFormat
        reader.seek(start)
    if not (superblock := _SUPERBLOCKS.get(reader.number(1))):
        raise Unchecked("its HDF5 superblock is of a newer version")
    reader.seek(start + superblock[0])
    width = reader.number(1)
    # The third address is the end of the file.
    reader.seek(start + superblock[1] + 2 * width)
    reader.require_size(reader.number(min(width, 8)))
