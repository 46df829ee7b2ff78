"""Keras's models: a .keras zip, or an HDF5 file."""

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
    """Check that the file is as long as its superblock says."""
    # A user block may come before the superblock. Its size is a power of two, from 512 bytes.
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
