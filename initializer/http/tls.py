"""Which certificate authorities a connection trusts, and which client certificate it presents.

`ssl` is imported on use, as a run that reads only local files loads this module too.
"""

import functools
import os
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.memory_file import memory_file

_CERTIFICATE = re.compile(rb"-----BEGIN [A-Z0-9 ]*CERTIFICATE-----[^-]+-----END [A-Z0-9 ]*CERTIFICATE-----")
# The names under which OpenSSL looks for a CA in a directory: a hash of its subject, and a number.
_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.\d+")
_MAX_BUNDLE_BYTES = 8 * 2**20
# The memory that a connection takes for each byte of PEM text that it is given.
_MEMORY_PER_PEM_BYTE = 9

_loading = threading.Lock()
# The size of each `TrustStore.pem` that this process has made.
_pem_sizes = {0}


class NotTls(BadConfig):
    """An https:// address responds in plain text."""


class TrustStore(NamedTuple):
    """The trusted CAs, divided as libcurl takes them.

    libcurl parses `pem` anew for each connection, which for the public roots takes about 2 MiB. From
    `directory` it reads only the CA that it needs, so `pem` holds only what the directory lacks.
    """

    directory: str | None
    pem: bytes


@dataclass(frozen=True)
class Tls:
    """A client's TLS settings."""

    verify: bool = True
    # A file or directory of CAs to trust as well as the public roots. It must load.
    ca_file: str | None = None
    # More of them, which only cause a warning if they do not load.
    extra_ca_files: tuple[str, ...] = ()
    client_cert: str | None = None
    client_key: str | None = None

    @classmethod
    def from_environment(cls, env: Environment) -> "Tls":
        """Trust the CAs that the standard variables name, and the cluster's bundles where they exist."""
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

    def trust_store(self) -> TrustStore:
        """The public roots and these CAs, as they are on disk now."""
        versions = tuple(map(_file_versions, filter(None, (self.ca_file, *self.extra_ca_files))))
        with _loading:
            return _trust_store(_load_added(self.ca_file, self.extra_ca_files, versions))


def mounted_bundle(env: Environment) -> str | None:
    """Where KServe mounts the cluster's CA bundle, if it has one."""
    if "CA_BUNDLE_CONFIGMAP_NAME" not in env:
        return None
    return os.path.join(env.get("CA_BUNDLE_VOLUME_MOUNT_POINT", "/etc/ssl/custom-certs"), "cabundle.crt")


def ca_memory_per_connection() -> int:
    """The bytes that a connection takes for its copy of the CAs, by the largest store in use so far."""
    with _loading:
        return max(_pem_sizes) * _MEMORY_PER_PEM_BYTE


def _file_versions(path: str) -> tuple[tuple[int, ...], ...]:
    """A value that changes with the content of a bundle's files, so that `watch` reads them again."""
    try:
        return tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, _files(path)))
    except OSError:
        return ()


@functools.cache
def _load_added(required: str | None, optional: tuple[str, ...], _versions: object) -> tuple[bytes, ...]:
    """The certificates in these bundles that are not public roots."""
    import ssl

    public = set(_public_roots())
    added: list[bytes] = []
    for path in filter(None, (required, *optional)):
        try:
            found = _certificates(_files(path))
            if (new := [block for block in found if block not in public]) or not found:
                _validate(new)
                added += new
        except OSError as error:
            reason = "it holds no valid certificate" if isinstance(error, ssl.SSLError) else error.strerror
            if path == required:
                raise BadConfig(
                    f"the CA bundle {path} cannot be loaded ({reason})",
                    "mount a PEM file there, or unset the variable that names it.",
                ) from None
            log.warning("going on without the CA bundle %s, which cannot be loaded (%s)", path, reason)
    return tuple(added)


@functools.cache
def _trust_store(added: tuple[bytes, ...]) -> TrustStore:
    trusted, directory = (*_public_roots(), *added), _public_roots_directory()
    try:
        names = filter(_HASHED_NAME.fullmatch, os.listdir(directory))
        hashed = set(_certificates(os.path.join(directory, name) for name in names))
    except OSError:
        hashed = set()
    # Someone who has mounted a shorter bundle over the system's does not trust the rest of the directory.
    if hashed and hashed.issubset(trusted):
        # Without any PEM text, libcurl would load its default bundle.
        store = TrustStore(directory, _joined([c for c in trusted if c not in hashed] or trusted[:1]))
    else:
        store = TrustStore(None, _joined(trusted))
    _pem_sizes.add(len(store.pem))
    return store


@functools.cache
def _public_roots() -> tuple[bytes, ...]:
    return tuple(_certificates([_public_roots_file()]))


def _public_roots_file() -> str:
    """The system's own bundle, which SSL_CERT_FILE does not replace, or else certifi's."""
    import ssl

    if os.path.isfile(system := ssl.get_default_verify_paths().openssl_cafile):
        return system
    import certifi

    return certifi.where()


def _public_roots_directory() -> str:
    import ssl

    return ssl.get_default_verify_paths().openssl_capath


def _files(path: str) -> list[str]:
    return sorted(e.path for e in os.scandir(path) if e.is_file()) if os.path.isdir(path) else [path]


def _certificates(files: Iterable[str]) -> list[bytes]:
    """The PEM blocks in these files, with Unix line ends so that equal certificates compare equal."""
    found = []
    for name in files:
        with open(name, "rb") as file:
            found += _CERTIFICATE.findall(b"\n".join(file.read(_MAX_BUNDLE_BYTES).splitlines()))
    return found


def _validate(certificates: list[bytes]) -> None:
    """Raise SSLError for a damaged block. It would make OpenSSL refuse the public roots beside it too."""
    import ssl

    descriptor = memory_file("ca-bundle", _joined(certificates))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _joined(certificates: Iterable[bytes]) -> bytes:
    return b"\n".join([*dict.fromkeys(certificates), b""])
