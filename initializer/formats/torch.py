"""PyTorch's files: a zip around a pickle, or five pickles and raw storages from before release 1.6."""

import re
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from initializer.formats.kinds import LEGACY_TORCH, has_tar_magic
from initializer.formats.pickles import refuse_script_imports
from initializer.formats.pickles.machine import PickleScan, walk
from initializer.formats.pickles.opcodes import Opcodes
from initializer.formats.reading import ReadBudget, Reader, Tensor, Unchecked, WrongFormat
from initializer.formats.zip import ZipReader, open_model_zip

# The old form's pickles: the signature, the version, the byte order, the object, and its storages' keys.
_LEGACY_PICKLES = 5
# All that a plain state dict imports. Quantised weights have narrower integers, and buffers these two kinds.
_STATE_DICT_IMPORT = re.compile(
    rb"OrderedDict|_rebuild_(?:tensor_v2|parameter)|(?:Float|Half|BFloat16|Double|Long|Bool)Storage"
)
_ALIAS = (["BINUNICODE", "BINGET"], ["BINUNICODE", "LONG_BINGET"])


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


def tensors(reader: Reader) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor of a plain state dict with its name. Raise Unchecked for any other content."""
    if re.match(LEGACY_TORCH, reader.head, re.DOTALL):
        for _ in range(3):
            walk(reader.file, PickleScan(), reader.budget)
        return _state_dict(reader.file, reader.budget)
    archive = open_model_zip(reader)
    return _state_dict(archive.open(_member(archive, "data.pkl"), reader.budget), reader.budget)


def _state_dict(pickle: BinaryIO, budget: ReadBudget) -> Iterator[tuple[str, Tensor]]:
    """Follow the opcodes of `name: _rebuild_tensor_v2(storage, offset, shape, ...)`.

    The name is the last string before the storage's tuple, and the shape is the first tuple after it.
    """
    opcodes = Opcodes(pickle, budget)
    text = name = outer = b""
    count = 0
    numbers: list[int] | None = None
    recent = ["", ""]
    for opcode, argument in opcodes:
        if opcode.name == "STOP":
            return
        if opcode.name.endswith("PUT"):
            continue
        if opcode.name.endswith("GLOBAL") and not _STATE_DICT_IMPORT.fullmatch(opcodes.second_line):
            raise Unchecked("it is not a plain state dict")
        # A name whose tensor comes from the memo: one tensor under two names.
        if recent in _ALIAS and opcode.name.startswith(("BINUNICODE", "SETITEM")):
            raise Unchecked("it holds a tensor under two names")
        # A training checkpoint has the state dict under a key, such as "state_dict".
        if not count and text and opcode.name in ("EMPTY_DICT", "REDUCE"):
            outer = text + b"."
        recent = [recent[1], opcode.name]
        if opcode.name == "BINUNICODE":
            text = argument
        elif opcode.name == "BINPERSID":
            numbers = []
        elif numbers is None:
            name = text if opcode.name == "MARK" else name
        elif opcode.name.startswith("BININT"):
            numbers.append(int.from_bytes(argument, "little"))
        elif "TUPLE" in opcode.name:
            yield (outer + name).decode(errors="replace"), Tensor(tuple(numbers[1:]), is_float=True)
            numbers, count = None, count + 1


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
