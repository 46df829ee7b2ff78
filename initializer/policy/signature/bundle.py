"""Reads the Sigstore bundle that carries a model signature. Nothing here is trusted yet."""

import binascii
import hashlib
import json
from dataclasses import dataclass
from typing import Any

from initializer.core.errors import Mismatch

_MEDIA_TYPE = "application/vnd.dev.sigstore.bundle"
_PAYLOAD_TYPE = "application/vnd.in-toto+json"
# A real bundle is a few dozen values around one long string. Millions of `[]` would exhaust memory.
_MAX_VALUES = 2000
_MAX_SIGNATURES = 16
_MAX_CERTIFICATES = 16


@dataclass(frozen=True)
class SignedPayload:
    payload: bytes
    signatures: tuple[bytes, ...]
    # DER, the signer's own first. Empty if a bare key signed.
    certificates: tuple[bytes, ...]
    bundle_sha256: str

    def signed_digest(self, algorithm: str) -> bytes:
        """The hash of DSSE's pre-authentication encoding, which is what a key signs."""
        header = f"DSSEv1 {len(_PAYLOAD_TYPE)} {_PAYLOAD_TYPE} {len(self.payload)} "
        digest = hashlib.new(algorithm, header.encode())
        digest.update(self.payload)
        return digest.digest()


def read_bundle(data: bytes) -> SignedPayload:
    if sum(data.count(mark) for mark in b",[{") > _MAX_VALUES:
        raise _not_a_bundle()
    try:
        return _signed_payload(json.loads(data), hashlib.sha256(data).hexdigest())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _not_a_bundle() from None


def _signed_payload(bundle: Any, bundle_sha256: str) -> SignedPayload:
    envelope, material = bundle["dsseEnvelope"], bundle["verificationMaterial"]
    if not bundle["mediaType"].startswith(_MEDIA_TYPE) or envelope["payloadType"] != _PAYLOAD_TYPE:
        raise _not_a_bundle()
    if "certificate" in material:
        # Sigstore certifies anyone with an account, so its root alone would prove nothing.
        raise Mismatch(
            "the signature is a keyless Sigstore one, which is not supported",
            "sign with `model_signing sign key` or `model_signing sign certificate`.",
        )
    chain = material.get("x509CertificateChain", {}).get("certificates", [])
    return SignedPayload(
        payload=binascii.a2b_base64(envelope["payload"]),
        signatures=tuple(
            binascii.a2b_base64(item["sig"]) for item in envelope["signatures"][:_MAX_SIGNATURES]
        ),
        certificates=tuple(binascii.a2b_base64(item["rawBytes"]) for item in chain[:_MAX_CERTIFICATES]),
        bundle_sha256=bundle_sha256,
    )


def _not_a_bundle() -> Mismatch:
    return Mismatch(
        "the signature is not an OpenSSF Model Signing bundle",
        "use the file that `model_signing sign` wrote, unchanged.",
    )
