"""The JWE reader, on files that jwcrypto wrote and on damaged copies of them."""

import contextlib
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jwcrypto import jwe, jwk

from initializer import InitializerError
from initializer.policy.jwe import looks_encrypted, read_envelope
from initializer.policy.jwe_cipher import plaintext

KEY = jwk.JWK(kty="oct", k="A" * 43)
SEEDED = settings(max_examples=150, derandomize=True, database=None, deadline=None)
ciphers = st.sampled_from(["A256GCM", "A128CBC-HS256"])


def encrypted(content, cipher, compact):
    token = jwe.JWE(content, protected={"alg": "A256KW", "enc": cipher})
    token.add_recipient(KEY)
    return token.serialize(compact=compact).encode()


def decrypted(data):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        looks_encrypted(file, in_doubt=False)
        file.seek(0)
        return b"".join(plaintext(read_envelope(file, "m.jwe"), [KEY], 2**20))


@SEEDED
@given(st.binary(min_size=1), ciphers, st.booleans())
def test_what_jwcrypto_encrypts_is_read_back(content, cipher, compact):
    assert decrypted(encrypted(content, cipher, compact)) == content


@SEEDED
@given(ciphers, st.booleans(), st.integers(0, 300), st.integers(0, 20), st.binary(max_size=4))
def test_a_damaged_file_gives_its_content_or_one_of_our_errors(cipher, compact, start, length, filler):
    data = encrypted(b"weights", cipher, compact)

    with contextlib.suppress(InitializerError):
        assert decrypted(data[:start] + filler + data[start + length :]) == b"weights"


@pytest.mark.parametrize("cipher", ["A256GCM", "A128CBC-HS256"])
def test_deflated_content_is_authenticated_after_its_stream_has_ended(cipher):
    token = jwe.JWE(bytes(range(256)) * 4000, protected={"alg": "A256KW", "enc": cipher, "zip": "DEF"})
    token.add_recipient(KEY)
    start, _, tag = token.serialize(compact=True).rpartition(".")

    assert decrypted(f"{start}.{tag}".encode()) == bytes(range(256)) * 4000
    with pytest.raises(InitializerError, match="fails authentication"):
        decrypted(f"{start}.{'A' * len(tag)}".encode())
