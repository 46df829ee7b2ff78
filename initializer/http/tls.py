"""Which certificates a connection trusts."""

import functools
import os
import re
import ssl
import threading
from dataclasses import dataclass

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.memory_file import memory_file

_CERTIFICATE = re.compile(rb"-----BEGIN [A-Z0-9 ]*CERTIFICATE-----[^-]+-----END [A-Z0-9 ]*CERTIFICATE-----")
_MAX_BUNDLE = 8 * 2**20
_BUILDING = threading.Lock()


class NotTls(BadConfig):
    """An https:// address answers in plain text."""


@dataclass(frozen=True)
class Tls:
    verify: bool = True
    # A file or directory of CAs to trust as well as the public roots. It must load.
    ca_file: str | None = None
    # More of them, which only cause a warning if they do not load.
    extra_ca_files: tuple[str, ...] = ()
    client_cert: str | None = None
    client_key: str | None = None

    @classmethod
    def from_environment(cls, env: Environment) -> "Tls":
        """The CAs that the standard variables name, and the cluster's bundles where they exist."""
        # KServe's initializer fails on these two and survives the others, so they alone must load.
        ca_file = env.first("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
        usual = (env.get("AWS_CA_BUNDLE"), mounted_bundle(env), *env.get("SSL_CERT_DIR", "").split(":"))
        others = (
            env.get("CURL_CA_BUNDLE"),
            env.get("SSL_CERT_FILE"),
            *filter(os.path.exists, filter(None, usual)),
        )
        return cls(
            ca_file=ca_file, extra_ca_files=tuple(p for p in dict.fromkeys(others) if p and p != ca_file)
        )

    def bundle(self) -> str:
        """The path of one PEM file that holds the public roots and these CAs, for libcurl and the SDKs."""
        state = tuple(map(_state, filter(None, (self.ca_file, *self.extra_ca_files))))
        with _BUILDING:
            return _bundle(self.ca_file, self.extra_ca_files, state)


def mounted_bundle(env: Environment) -> str | None:
    """Where KServe mounts the cluster's CA bundle, if it has one."""
    if "CA_BUNDLE_CONFIGMAP_NAME" not in env:
        return None
    return os.path.join(env.get("CA_BUNDLE_VOLUME_MOUNT_POINT", "/etc/ssl/custom-certs"), "cabundle.crt")


def _state(path: str) -> tuple[tuple[int, ...], ...]:
    """The state of a bundle's files, which changes with their content, so that `watch` reads them again."""
    try:
        return tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, _files(path)))
    except OSError:
        return ()


@functools.cache
def _bundle(required: str | None, optional: tuple[str, ...], _state: object) -> str:
    roots = _public_roots()
    public = dict.fromkeys(_certificates(roots))
    added: list[bytes] = []
    for path in filter(None, (required, *optional)):
        try:
            found = _certificates(path)
            if (new := [block for block in found if block not in public]) or not found:
                added += _checked(new)
        except OSError as error:
            reason = "it holds no valid certificate" if isinstance(error, ssl.SSLError) else error.strerror
            if path == required:
                raise BadConfig(
                    f"the CA bundle {path} cannot be loaded ({reason})",
                    "mount a PEM file there, or unset the variable that names it.",
                ) from None
            log.warning("going on without the CA bundle %s, which cannot be loaded (%s)", path, reason)
    return f"/proc/self/fd/{_shared((*public, *added))}" if added else roots


@functools.cache
def _shared(certificates: tuple[bytes, ...]) -> int:
    """One descriptor for each content, as a bundle that is in use is never closed."""
    return _in_memory(list(certificates))


def _public_roots() -> str:
    """The system's own file, which SSL_CERT_FILE does not replace."""
    if os.path.isfile(system := ssl.get_default_verify_paths().openssl_cafile):
        return system
    import certifi

    return certifi.where()


def _files(path: str) -> list[str]:
    return sorted(e.path for e in os.scandir(path) if e.is_file()) if os.path.isdir(path) else [path]


def _certificates(path: str) -> list[bytes]:
    """The PEM blocks in a file, or in the files of a directory."""
    found = []
    for name in _files(path):
        with open(name, "rb") as file:
            found += _CERTIFICATE.findall(file.read(_MAX_BUNDLE))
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
    return memory_file("ca-bundle", b"\n".join([*dict.fromkeys(certificates), b""]))
