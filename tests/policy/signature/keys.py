"""Keys and certificates for signing, written as PEM files."""

import datetime
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat


def key_usage(*, digital_signature: bool = False, key_cert_sign: bool = False) -> x509.KeyUsage:
    return x509.KeyUsage(digital_signature, False, False, False, True, key_cert_sign, False, False, False)


AUTHORITY = (x509.BasicConstraints(ca=True, path_length=None), key_usage(key_cert_sign=True))
SIGNING = (key_usage(digital_signature=True),)


@dataclass(frozen=True)
class Identity:
    key: Any
    name: x509.Name
    private: Path
    public: Path
    certificate: Path


def make_identity(
    directory: Path,
    name: str = "signer",
    *,
    key: Any = None,
    issuer: Identity | None = None,
    extensions: Sequence[x509.ExtensionType] = SIGNING,
    valid_days: tuple[int, int] = (-1, 30),
) -> Identity:
    """Self-signed unless there is an `issuer`. `valid_days` count from now."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    start, end = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(days) for days in valid_days)
    builder = x509.CertificateBuilder(
        issuer.name if issuer else subject, subject, key.public_key(), x509.random_serial_number(), start, end
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    certificate = builder.sign(issuer.key if issuer else key, hashes.SHA256())

    stem = directory / f"{name}-{secrets.token_hex(4)}"
    made = Identity(key, subject, *(stem.with_suffix(suffix) for suffix in (".key", ".pub", ".crt")))
    made.private.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    made.public.write_bytes(key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    made.certificate.write_bytes(certificate.public_bytes(Encoding.PEM))
    return made


def make_authority(directory: Path, name: str = "root", **options: Any) -> Identity:
    return make_identity(directory, name, **{"extensions": AUTHORITY, "valid_days": (-900, 900)} | options)
