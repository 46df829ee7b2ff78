"""Reads the Sigstore bundle that carries a model signature, and checks who signed it.

A signer is trusted if its key is configured, or if configured roots certify it.
"""

import binascii
import datetime
import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.x509 import verification
from cryptography.x509.oid import ExtendedKeyUsageOID

from initializer.core.errors import BadConfig, Mismatch
from initializer.core.log import log
from initializer.core.mistakes import explained

_MEDIA_TYPE = "application/vnd.dev.sigstore.bundle"
_PAYLOAD_TYPE = "application/vnd.in-toto+json"
# A real bundle is a few dozen values around one long string. Millions of `[]` would exhaust memory.
_MAX_JSON_VALUES = 2000
_MAX_SIGNATURES = 16
_MAX_CERTIFICATES = 16

_HASH_FOR_CURVE = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}
_PUBLIC_KEY_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----")
# cryptography parses a certificate's parts on first use, and its errors share no base class.
_CERTIFICATE_ERRORS = (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension)


@dataclass(frozen=True)
class SignedPayload:
    """The content of a bundle. Nothing in it is trusted until `TrustedSigners.identify` has passed."""

    payload: bytes
    signatures: tuple[bytes, ...]
    # DER, the signer's own first. Empty if a bare key signed.
    certificates: tuple[bytes, ...]
    bundle_sha256: str

    def signed_digest(self, algorithm: str) -> bytes:
        """Return the hash of DSSE's pre-authentication encoding, which is what a key signs."""
        header = f"DSSEv1 {len(_PAYLOAD_TYPE)} {_PAYLOAD_TYPE} {len(self.payload)} "
        digest = hashlib.new(algorithm, header.encode())
        digest.update(self.payload)
        return digest.digest()


def read_bundle(data: bytes) -> SignedPayload:
    """Parse a signature file, or raise Mismatch."""
    if sum(data.count(mark) for mark in b",[{") > _MAX_JSON_VALUES:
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


@dataclass(frozen=True)
class TrustedSigners:
    """The public keys and root certificates that may sign a model."""

    keys: tuple[ec.EllipticCurvePublicKey, ...]
    roots: tuple[x509.Certificate, ...]
    # What the names of the variables that gave them start with.
    prefix: str

    @classmethod
    def from_pem(cls, keys: bytes | None, roots: bytes | None, prefix: str = "STORAGE_") -> "TrustedSigners":
        """Load the keys and roots. Raise BadConfig for any that could verify nothing."""
        for variable, pem in ((f"{prefix}SIGNATURE_KEY", keys), (f"{prefix}SIGNATURE_CA", roots)):
            if b"PRIVATE KEY-----" in (pem or b""):
                raise BadConfig(
                    f"{variable} holds a private key",
                    "give pods only the public half (`openssl pkey -pubout`) or the root certificate.",
                )
        return cls(
            () if keys is None else _load_keys(keys, prefix),
            () if roots is None else _load_roots(roots, prefix),
            prefix,
        )

    def as_pem(self) -> bytes:
        roots = (root.public_bytes(serialization.Encoding.PEM) for root in self.roots)
        return b"".join((*map(_key_pem, self.keys), *roots))

    def identify(self, signed: SignedPayload) -> str:
        """Return the signer's name, or raise Mismatch. With both keys and roots, both must accept it."""
        if not self.roots:
            return _listed_signer(signed, self.keys, self.prefix)
        if self.keys:
            _listed_signer(signed, self.keys, self.prefix)
        try:
            return _certified_signer(signed, self.roots, self.prefix)
        except _CERTIFICATE_ERRORS:
            raise Mismatch("the signature's certificate cannot be read", "sign the model again.") from None


def _load_keys(pem: bytes, prefix: str) -> tuple[ec.EllipticCurvePublicKey, ...]:
    blocks = _PUBLIC_KEY_BLOCK.findall(pem)
    try:
        loaded = [serialization.load_pem_public_key(block) for block in blocks]
    except (ValueError, UnsupportedAlgorithm):
        loaded = []
    if not loaded:
        error = BadConfig(
            f"{prefix}SIGNATURE_KEY holds no readable public key",
            f"give the PEM that `openssl pkey -pubout` writes; a certificate goes in {prefix}SIGNATURE_CA.",
        )
        raise explained(error, {"it": pem})
    keys = tuple(key for key in map(_as_signing_key, loaded) if key)
    if len(keys) < len(loaded):
        raise BadConfig(
            f"{prefix}SIGNATURE_KEY holds a kind of key that model signatures do not use",
            "give an elliptic-curve key on P-256, P-384 or P-521.",
        )
    return keys


def _load_roots(pem: bytes, prefix: str) -> tuple[x509.Certificate, ...]:
    try:
        return tuple(x509.load_pem_x509_certificates(pem))
    except _CERTIFICATE_ERRORS:
        error = BadConfig(
            f"{prefix}SIGNATURE_CA holds no readable certificate",
            f"give the root certificates as PEM; a bare public key goes in {prefix}SIGNATURE_KEY.",
        )
        raise explained(error, {"it": pem}) from None


def _as_signing_key(key: object) -> ec.EllipticCurvePublicKey | None:
    return key if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _HASH_FOR_CURVE else None


def _key_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def _signed_by(signed: SignedPayload, key: ec.EllipticCurvePublicKey) -> bool:
    algorithm = _HASH_FOR_CURVE[key.curve.name]
    digest = signed.signed_digest(algorithm.name)
    for signature in signed.signatures:
        try:
            key.verify(signature, digest, ec.ECDSA(utils.Prehashed(algorithm)))
        except InvalidSignature:
            continue
        return True
    return False


def _listed_signer(signed: SignedPayload, keys: tuple[ec.EllipticCurvePublicKey, ...], prefix: str) -> str:
    for key in keys:
        if _signed_by(signed, key):
            return f"the key sha256:{hashlib.sha256(_key_pem(key)).hexdigest()}"
    raise Mismatch(
        f"the signature was not made by the key in {prefix}SIGNATURE_KEY, or was altered since",
        "sign the model with that key and model-signing 1.0 or later, or configure the signer's key.",
    )


def _certified_signer(signed: SignedPayload, roots: tuple[x509.Certificate, ...], prefix: str) -> str:
    if not signed.certificates:
        raise Mismatch(
            f"the signature has no certificate to check against {prefix}SIGNATURE_CA",
            f"sign with `model_signing sign certificate`, or use {prefix}SIGNATURE_KEY instead.",
        )
    leaf, *intermediates = map(x509.load_der_x509_certificate, signed.certificates)
    name = leaf.subject.rfc4514_string()[:200] or "an unnamed signer"
    _check_chain(name, leaf, intermediates, roots, prefix)
    if not _may_sign(leaf):
        raise Mismatch(
            f"the certificate of {name} is not for signing",
            "issue it with the digitalSignature or codeSigning usage.",
        )
    key = _as_signing_key(leaf.public_key())
    if key is None or not _signed_by(signed, key):
        raise Mismatch(
            f"the signature was not made by the key of {name}, or was altered since",
            "sign the model again, with model-signing 1.0 or later.",
        )
    if leaf.not_valid_after_utc < datetime.datetime.now(datetime.UTC):
        log.warning("the certificate of %s expired on %s", name, leaf.not_valid_after_utc.date())
    return name


def _check_chain(
    name: str,
    leaf: x509.Certificate,
    intermediates: list[x509.Certificate],
    roots: tuple[x509.Certificate, ...],
    prefix: str,
) -> None:
    # The library's default policies are the web's, which demand host names and TLS usages.
    anything = verification.ExtensionPolicy.permit_all()
    either = verification.Criticality.AGNOSTIC
    issuers = anything.require_present(x509.BasicConstraints, either, _require_ca)
    issuers = issuers.may_be_present(x509.KeyUsage, either, _require_certificate_signing)
    verifier = (
        verification.PolicyBuilder()
        .store(verification.Store(list(roots)))
        # A bundle has no trusted time of signing. As in model-signing, expiry does not void a signature.
        .time(leaf.not_valid_before_utc)
        .extension_policies(ca_policy=issuers, ee_policy=anything)
        .build_client_verifier()
    )
    try:
        verifier.verify(leaf, intermediates)
    except verification.VerificationError as error:
        log.debug("certificate chain refused: %s", error)
        raise Mismatch(
            f"the certificate of {name} has no valid chain to a root in {prefix}SIGNATURE_CA",
            "configure the signer's root, and sign with every intermediate in --certificate_chain.",
        ) from None


def _require_ca(_policy: object, _issuer: x509.Certificate, constraints: x509.BasicConstraints) -> None:
    if not constraints.ca:
        raise ValueError("the issuer is not a CA")


def _require_certificate_signing(
    _policy: object, _issuer: x509.Certificate, usage: x509.KeyUsage | None
) -> None:
    if usage is not None and not usage.key_cert_sign:
        raise ValueError("the issuer may not sign certificates")


def _may_sign(leaf: x509.Certificate) -> bool:
    for extension in leaf.extensions:
        usage = extension.value
        if isinstance(usage, x509.KeyUsage) and usage.digital_signature:
            return True
        if isinstance(usage, x509.ExtendedKeyUsage) and ExtendedKeyUsageOID.CODE_SIGNING in usage:
            return True
    return False
