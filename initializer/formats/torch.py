"""PyTorch's files: a zip around a pickle, or five pickles and raw storages from before release 1.6."""

import re
import zipfile

from initializer.formats.kinds import LEGACY_TORCH, has_tar_magic
from initializer.formats.pickles import refuse_script_imports
from initializer.formats.pickles.machine import PickleScan, walk
from initializer.formats.reading import Reader, Unchecked, WrongFormat
from initializer.formats.zip import ZipReader, open_model_zip

# The old form's pickles: the signature, the version, the byte order, the object, and its storages' keys.
_LEGACY_PICKLES = 5


def read(reader: Reader) -> None:
    scan = PickleScan()
    if re.match(LEGACY_TORCH, reader.head, re.DOTALL):
        for _ in range(_LEGACY_PICKLES):
            walk(reader.file, scan, reader.budget)
        # Each storage starts with its number of elements.
        reader.require_size(reader.file.tell() + sum(8 + size for size in scan.storages.values()))
    elif has_tar_magic(reader.head):
        raise Unchecked("it is in PyTorch's first format, a tar archive")
    else:
        archive = open_model_zip(reader)
        walk(archive.open(_member(archive, "data.pkl"), reader.budget), scan, reader.budget)
    # Only a warning, because the code that loads a whole module often defines its class first.
    refuse_script_imports(scan, "warning")


def read_torchscript(reader: Reader) -> None:
    if reader.head[4:8] == b"PTMF":
        raise Unchecked("it is in TorchScript's format for mobile devices")
    _member(open_model_zip(reader), "constants.pkl")


def _member(archive: ZipReader, name: str) -> zipfile.ZipInfo:
    """Return the member of this name in the directory of the first member, where PyTorch looks for it."""
    members = archive.infos
    wanted = members[0].filename.partition("/")[0] + "/" + name if members else None
    for member in members:
        if member.filename == wanted:
            return member
    raise WrongFormat
