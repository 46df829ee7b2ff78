"""Which certificates a connection trusts."""

import functools
import os
import re
import ssl
from dataclasses import dataclass

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log

_CERTIFICATE = re.compile(rb"-----BEGIN [A-Z0-9 ]*CERTIFICATE-----[^-]+-----END [A-Z0-9 ]*CERTIFICATE-----")
_LARGEST_BUNDLE = 8 * 2**20


class NotTls(BadConfig):
    """An https:// address answers in plain text."""


@dataclass(frozen=True)
class Tls:
    verify: bool = True
    # Replaces the system's roots.
    ca_file: str | None = None
    # Trusted as well as the roots.
    extra_ca_files: tuple[str, ...] = ()
    client_cert: str | None = None
    client_key: str | None = None

    @classmethod
    def from_environment(cls, env: Environment) -> "Tls":
        """The standard variables replace the roots; the cluster's bundles, where they exist, add to them."""
        bundles = (env.get("AWS_CA_BUNDLE"), mounted_bundle(env))
        ca_file = env.first("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE")
        extra = tuple(path for path in bundles if path and path != ca_file and os.path.exists(path))
        return cls(ca_file=ca_file, extra_ca_files=extra)

    def bundle(self) -> str:
        """The path of one PEM file that holds the public roots and these CAs, for libcurl and the SDKs."""
        return _bundle(self.ca_file, self.extra_ca_files)

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not self.verify:
            log.warning("TLS certificates are not being verified")
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        else:
            if self.ca_file is None:
                _trust_system_roots(context)
            for path in filter(None, (self.ca_file, *self.extra_ca_files)):
                _trust(context, path)
        if self.client_cert:
            try:
                context.load_cert_chain(self.client_cert, self.client_key, password="")
            except OSError as error:
                raise BadConfig(
                    f"the client certificate cannot be loaded ({error.strerror})",
                    "give a PEM certificate and its unencrypted key.",
                ) from None
        return context


def mounted_bundle(env: Environment) -> str | None:
    """Where KServe mounts the cluster's CA bundle, if it has one."""
    if "CA_BUNDLE_CONFIGMAP_NAME" not in env:
        return None
    return os.path.join(env.get("CA_BUNDLE_VOLUME_MOUNT_POINT", "/etc/ssl/custom-certs"), "cabundle.crt")


@functools.cache
def _bundle(required: str | None, optional: tuple[str, ...]) -> str:
    added: list[bytes] = []
    for path in filter(None, (required, *optional)):
        try:
            added += _checked(_certificates(path))
        except OSError as error:
            reason = "it holds no valid certificate" if isinstance(error, ssl.SSLError) else error.strerror
            if path == required:
                raise BadConfig(
                    f"the CA bundle {path} cannot be loaded ({reason})",
                    "mount a PEM file there, or unset the variable that names it.",
                ) from None
            log.warning("going on without the CA bundle %s, which cannot be loaded (%s)", path, reason)
    roots = _public_roots()
    return f"/proc/self/fd/{_in_memory(_certificates(roots) + added)}" if added else roots


def _public_roots() -> str:
    """The system's own file, which SSL_CERT_FILE does not replace."""
    if os.path.isfile(system := ssl.get_default_verify_paths().openssl_cafile):
        return system
    import certifi

    return certifi.where()


def _certificates(path: str) -> list[bytes]:
    """The PEM blocks in a file, or in the files of a directory."""
    files = [entry.path for entry in os.scandir(path) if entry.is_file()] if os.path.isdir(path) else [path]
    found = []
    for name in files:
        with open(name, "rb") as file:
            found += _CERTIFICATE.findall(file.read(_LARGEST_BUNDLE))
    return found


def _checked(certificates: list[bytes]) -> list[bytes]:
    """One damaged block would make OpenSSL refuse the whole bundle, public roots included."""
    descriptor = _in_memory(certificates)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
    return certificates


def _in_memory(certificates: list[bytes]) -> int:
    """Libraries take a bundle as a path, and the container's root may be read-only."""
    descriptor = os.memfd_create("ca-bundle")
    os.write(descriptor, b"\n".join([*dict.fromkeys(certificates), b""]))
    return descriptor


def _trust_system_roots(context: ssl.SSLContext) -> None:
    if ssl.get_default_verify_paths().cafile:
        context.load_default_certs()
    else:
        import certifi

        context.load_verify_locations(certifi.where())


def _trust(context: ssl.SSLContext, path: str) -> None:
    try:
        if os.path.isdir(path):
            context.load_verify_locations(capath=path)
        else:
            context.load_verify_locations(path)
    except OSError as error:
        raise BadConfig(
            f"the CA bundle {path} cannot be loaded ({error.strerror})",
            "mount a PEM file there, or unset the variable that names it.",
        ) from None
