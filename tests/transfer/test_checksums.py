"""Checksums give their published values, however the bytes are cut into reads and parts."""

import hashlib
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from initializer.core.types import Checksum
from initializer.transfer.checksums import Digests


def matches(checksum, data, step=4):
    digests = Digests(checksum, len(data))
    for start in range(0, len(data), step):
        digests.update(memoryview(data)[start : start + step])
    return digests.match()


@pytest.mark.parametrize(
    ("algorithm", "value"),
    [
        ("crc32", "cbf43926"),
        ("crc32c", "e3069283"),
        ("crc64nvme", "ae8b14860a799888"),
        ("md5", "25f9e794323b453885f5181f1b624d0b"),
        ("git-sha1", hashlib.sha1(b"blob 9\x00123456789").hexdigest()),
        ("sha256", hashlib.sha256(b"123456789").hexdigest()),
    ],
)
def test_the_standard_check_values(algorithm, value):
    checksum = Checksum(algorithm, bytes.fromhex(value))

    assert matches(checksum, b"123456789")
    assert not matches(checksum, b"123456788")


WHOLE = {"md5": lambda data: hashlib.md5(data).digest(), "crc32": lambda data: zlib.crc32(data).to_bytes(4)}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.sampled_from(sorted(WHOLE)),
    st.lists(st.binary(max_size=20), min_size=1, max_size=5),
    st.integers(1, 30),
)
def test_a_composite_is_the_checksum_of_its_parts_checksums(algorithm, parts, step):
    of = WHOLE[algorithm]
    checksum = Checksum(algorithm, of(b"".join(map(of, parts))), tuple(map(len, parts)))

    assert matches(checksum, b"".join(parts), step)
    assert not matches(checksum, b"".join(parts) + b"x", step)
