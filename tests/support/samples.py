"""Repeatable content for tests."""

import hashlib
import io
import random
import tarfile
import zipfile
from collections.abc import Mapping

KIB = 2**10
MIB = 2**20


def noise(size: int, seed: object = 0) -> bytes:
    """Bytes that do not compress, so that an offset in a file is about the same offset on the wire."""
    return random.Random(str(seed)).randbytes(size)


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    """Compare these for large files, whose bytes would make an unreadable failure."""
    return {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}


def tar_of(files: Mapping[str, bytes | tarfile.TarInfo], compression: str = "") -> bytes:
    """A TarInfo stands for a member with no content, such as a link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            if isinstance(content, tarfile.TarInfo):
                content.name = name
                archive.addfile(content)
            else:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def tar_member(kind: bytes, target: str = "") -> tarfile.TarInfo:
    member = tarfile.TarInfo()
    member.type, member.linkname = kind, target
    return member


def zip_of(files: Mapping[str, bytes], compression: int = zipfile.ZIP_DEFLATED) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return buffer.getvalue()


def windows_zip_of(files: Mapping[str, bytes]) -> bytes:
    """As PowerShell's Compress-Archive writes one: made on DOS, with backslashes between folders."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            member = zipfile.ZipInfo(name.replace("/", "\\"))
            member.create_system = 0
            archive.writestr(member, content)
    return buffer.getvalue()
