"""OpenVINO's IR: a graph in XML, whose constants lie in the .bin file of the same name."""

import posixpath
import re
from collections.abc import Iterator

from initializer.formats.reading import FileReference, Reader, Unchecked, WrongFormat, cut_short

_MAX_XML_BYTES = 128 * 2**20
# The XML is searched and not parsed, because OpenVINO accepts much that a strict parser refuses.
_CONSTANT = re.compile(rb'\soffset="(\d{1,19})"\s+size="(\d{1,19})"')


def read(reader: Reader) -> Iterator[FileReference]:
    if not re.search(rb"<net[\s>]", reader.head, re.IGNORECASE):
        raise Unchecked("its root element is not near its start") if b"<!--" in reader.head else WrongFormat
    if reader.size > _MAX_XML_BYTES:
        raise Unchecked("it is too long")
    needed, closed = 0, False
    for window in reader.windows(reader.size):
        needed = max([needed, *(int(offset) + int(size) for offset, size in _CONSTANT.findall(window))])
        closed = closed or bool(re.search(rb"</[Nn]et\s*>", window))
    if needed:
        stem, _ = posixpath.splitext(posixpath.basename(reader.path))
        yield FileReference(f"{stem}.bin", min_size=needed)
    if not closed:
        raise cut_short("its XML has no end")
