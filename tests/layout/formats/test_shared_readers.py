"""The decompressor and the tar and zip readers, which both unpacking and checking use."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import zlib

import lz4.frame
import pytest
import zstandard

from initializer.formats.compression import ChunkStream, decompress
from initializer.formats.reading import FormatError, ReadBudget
from initializer.formats.tar import tar_files, tar_members
from initializer.formats.zip import ZipReader
from tests.archives.test_bounds import header, pax
from tests.support.samples import noise, tar_of, zip_of

COMPRESSORS = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "lz4": lz4.frame.compress,
    "zstd": zstandard.compress,
}
CONTENT = noise(5000) + bytes(50_000)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.mark.parametrize("size", [1, 777, 2**20])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_streams_and_padding_are_read_in_bounded_chunks_however_the_input_is_split(compression, size):
    data = (COMPRESSORS[compression](CONTENT) + bytes(8)) * 2

    chunks = list(decompress(pieces(data, size), compression, chunk_size=1000))

    assert b"".join(chunks) == CONTENT * 2
    assert max(map(len, chunks)) <= 1000


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_the_caller_says_what_may_follow_a_stream(compression):
    def outcome(data, may_follow):
        try:
            return b"".join(decompress([data], compression, may_follow=may_follow))
        except FormatError as error:
            return error.code

    whole, more = COMPRESSORS[compression](CONTENT), b"other bytes, and no stream at all"
    assert outcome(whole + more, "nothing") == "too-long"
    assert outcome(whole + more, "streams") == "damaged"
    assert outcome(whole + more, "anything") == CONTENT
    assert outcome(whole[:-1], "anything") == "truncated"


def unpacked(data):
    return {m.name: b"".join(m.chunks) for m in tar_members(ChunkStream([data]), end_optional=False)}


def checked(data):
    return {name: file.read() for name, file in tar_files(io.BytesIO(data), ReadBudget())}


COMMENT = header(tarfile.XGLTYPE, pax(b"comment", b"a commit"))
TAR = tar_of({"a": b"1", "b": b"2"})
BAD_HEADERS = {
    "a global size": header(tarfile.XGLTYPE, pax(b"size", b"0")),
    "a global header inside a member": header(tarfile.XHDTYPE, pax(b"comment", b"x")) + COMMENT,
    "overlapping records": COMMENT + header(tarfile.XHDTYPE, b"2 " * 400 + b"=\n"),
}


@pytest.mark.parametrize("read", [unpacked, checked])
def test_global_comments_are_skipped(read):
    assert read(COMMENT + TAR[:1024] + COMMENT + TAR[1024:]) == {"a": b"1", "b": b"2"}


@pytest.mark.parametrize("name", BAD_HEADERS)
@pytest.mark.parametrize("read", [unpacked, checked])
def test_headers_that_readers_could_disagree_on_are_refused(read, name):
    with pytest.raises(FormatError):
        read(BAD_HEADERS[name] + TAR)


@pytest.mark.parametrize(("method", "compression"), [(12, "bz2"), (93, "zstd"), (95, "xz")])
def test_a_zip_member_that_zipfile_does_not_decode_is_held_to_its_crc_and_name(method, compression):
    def zipped(crc):
        data = bytearray(zip_of({"name": COMPRESSORS[compression](CONTENT)}, 0))
        entry = data.rindex(b"PK\x01\x02")
        struct.pack_into("<H4xI", data, entry + 10, method, crc)
        struct.pack_into("<I", data, entry + 24, len(CONTENT))
        return bytes(data)

    def read(data):
        return [b"".join(member.chunks) for member in ZipReader(io.BytesIO(data)).members(2**23)]

    whole = zipped(zlib.crc32(CONTENT))
    assert read(whole) == [CONTENT]
    for damaged in (zipped(0), whole.replace(b"name", b"lame", 1)):
        with pytest.raises(FormatError):
            read(damaged)
