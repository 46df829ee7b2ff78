"""The webhook's own certificates. Each signs itself and nothing else, so there is no CA key to guard."""

import contextlib
import ipaddress
import secrets
import ssl
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from initializer.commands.cluster.tls import load_key_pair

_LIFETIME = timedelta(days=365)
_RENEW_BEFORE = timedelta(days=120)
_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class KeyPair:
    """A certificate and its key as PEM text, with the context that serves them."""

    certificate: bytes
    key: bytes = field(repr=False)
    context: ssl.SSLContext = field(compare=False)
    leaf: x509.Certificate = field(compare=False)

    @classmethod
    def load(cls, certificate: bytes, key: bytes) -> "KeyPair":
        """Raise ValueError unless these are a certificate and its own unencrypted key."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            load_key_pair(context, certificate, key)
            return cls(certificate, key, context, x509.load_pem_x509_certificate(certificate))
        except (ssl.SSLError, ValueError):
            raise ValueError("they are not a certificate and its unencrypted key, in PEM") from None

    @classmethod
    def generate(cls, hosts: Collection[str]) -> "KeyPair":
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        # OpenSSL looks in a bundle by name, so two certificates in one must not share theirs.
        label = f"storage-initializer-{secrets.token_hex(4)}"
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, label)])
        certificate = (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + _LIFETIME)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, sorted(hosts))), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return cls.load(certificate.public_bytes(pem), private)

    @property
    def expires(self) -> datetime:
        return self.leaf.not_valid_after_utc

    def needs_renewal(self, hosts: Collection[str]) -> bool:
        """Return whether it expires soon, or lacks one of these names."""
        try:
            names = self.leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except x509.ExtensionNotFound:
            return True
        covers = all(_general_name(host) in list(names) for host in hosts)
        return not covers or self.expires - datetime.now(UTC) < _RENEW_BEFORE


def _general_name(host: str) -> x509.GeneralName:
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(host))
    return x509.DNSName(host)


def split_bundle(bundle: bytes) -> set[x509.Certificate]:
    """Return the certificates in a CA bundle. A placeholder or a damaged bundle holds none."""
    try:
        return set(x509.load_pem_x509_certificates(bundle))
    except ValueError:
        return set()


def join_bundle(certificates: Collection[x509.Certificate]) -> bytes:
    return b"".join(sorted(one.public_bytes(serialization.Encoding.PEM) for one in certificates))
