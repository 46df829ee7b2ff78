"""Decrypts a JWE's content block by block. jwcrypto unwraps the key, but would hold the content whole."""

import hmac
from collections.abc import Iterator, Sequence
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import padding
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from jwcrypto.jwa import JWA
from jwcrypto.jwe import default_allowed_algs
from jwcrypto.jwk import JWK

from initializer.core.errors import BadConfig, Corrupt, Denied, UnsafeContent
from initializer.formats.compression import decompress
from initializer.formats.reading import FormatError
from initializer.policy.jwe import Envelope, malformed

_KEY_BITS = {
    "A128GCM": 128,
    "A192GCM": 192,
    "A256GCM": 256,
    "A128CBC-HS256": 256,
    "A192CBC-HS384": 384,
    "A256CBC-HS512": 512,
}
_MAX_RECIPIENTS = 10


def plaintext(envelope: Envelope, keys: Sequence[JWK], max_size: int) -> Iterator[bytes]:
    """Yield the decrypted content. It is authentic only once the iterator has ended without an error."""
    header, key = _content_key(envelope, keys)
    blocks = _gcm(envelope, key) if header["enc"].endswith("GCM") else _cbc(envelope, key)
    try:
        yield from _inflated(blocks, envelope.path, max_size) if "zip" in header else blocks
    except (InvalidTag, FormatError) as error:
        # Content is inflated before its tag is checked, so a change to it may show as damaged deflate data.
        if isinstance(error, FormatError) and error.code == "truncated":
            raise malformed(envelope.path) from None
        raise Corrupt(
            f"{envelope.path} fails authentication: it was altered, or encrypted with another key",
            "check CONFIDENTIAL_RESOURCE_ID, or encrypt and upload it again.",
        ) from None
    except ValueError:
        raise malformed(envelope.path) from None


def _content_key(envelope: Envelope, keys: Sequence[JWK]) -> tuple[dict[str, Any], bytes]:
    """Return the header and the content key of the first recipient that one of `keys` opens."""
    recipients = [pair for pair in envelope.recipients[:_MAX_RECIPIENTS] if _is_supported(pair[0])]
    if not recipients:
        header = envelope.recipients[0][0] if envelope.recipients else {}
        uses = ", ".join(f"{name}={header[name]}" for name in ("alg", "enc", "zip", "crit") if name in header)
        raise BadConfig(
            f"{envelope.path} is encrypted in a way that is not supported ({uses[:200]})",
            "encrypt it with alg=A256KW and enc=A256GCM.",
        )
    for header, wrapped in recipients:
        bits = _KEY_BITS[header["enc"]]
        for key in keys:
            try:
                # jwcrypto's manual leaves JWA out. Its documented JWE class unwraps a key only while it
                # decrypts the whole content in memory, and the other way is to write each algorithm here.
                content_key: bytes = JWA.keymgmt_alg(header["alg"]).unwrap(key, bits, wrapped, header)
            except Exception:  # Each algorithm refuses a wrong key with errors of its own.
                continue
            if len(content_key) * 8 == bits:
                return header, content_key
    raise Denied(
        f"the key from the key service does not open {envelope.path}",
        "set CONFIDENTIAL_RESOURCE_ID to the key that it was encrypted with.",
    )


def _is_supported(header: dict[str, Any]) -> bool:
    return (
        header.get("alg") in default_allowed_algs
        and str(header.get("enc")) in _KEY_BITS
        and header.get("zip", "DEF") == "DEF"
        and "crit" not in header
    )


def _gcm(envelope: Envelope, key: bytes) -> Iterator[bytes]:
    decryptor = Cipher(algorithms.AES(key), modes.GCM(envelope.iv, envelope.tag)).decryptor()
    decryptor.authenticate_additional_data(envelope.associated_data)
    yield from map(decryptor.update, envelope.ciphertext())
    yield decryptor.finalize()


def _cbc(envelope: Envelope, key: bytes) -> Iterator[bytes]:
    """Decrypt as RFC 7518, section 5.2 says. The tag is checked first, so the padding reveals nothing."""
    half = len(key) // 2
    mac = hmac.new(key[:half], envelope.associated_data + envelope.iv, f"sha{len(key) * 8}")
    decryptor = Cipher(algorithms.AES(key[half:]), modes.CBC(envelope.iv)).decryptor()
    unpadder = padding.PKCS7(algorithms.AES.block_size).unpadder()
    for block in envelope.ciphertext():
        mac.update(block)
        yield unpadder.update(decryptor.update(block))
    mac.update((len(envelope.associated_data) * 8).to_bytes(8))
    if not hmac.compare_digest(mac.digest()[:half], envelope.tag):
        raise InvalidTag
    yield unpadder.update(decryptor.finalize()) + unpadder.finalize()


def _inflated(blocks: Iterator[bytes], path: str, max_size: int) -> Iterator[bytes]:
    size = 0
    for chunk in decompress(blocks, "deflate", may_follow="anything"):
        if (size := size + len(chunk)) > max_size:
            raise UnsafeContent(
                f"{path} inflates to over {max_size} bytes", "raise STORAGE_MAX_UNPACKED_SIZE."
            )
        yield chunk
    # The tag is checked only after the last block, which may lie past the end of the deflate stream.
    for _ in blocks:
        pass
