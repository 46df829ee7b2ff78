"""KServe's encrypted models: JWE files, decrypted in staging with a key from the Confidential Data Hub."""

import base64
import contextlib
import functools
import ipaddress
import os
import re
from collections.abc import Iterable
from dataclasses import replace

from jwcrypto.common import JWException
from jwcrypto.jwk import JWK

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Corrupt, NotFound, Unavailable
from initializer.core.log import log
from initializer.core.paths import refuse_file_directory_clash
from initializer.core.settings import Settings
from initializer.fs.staging import GeneratedFiles, StagedFile, StagedTree
from initializer.http.client import HttpClient, origin_of
from initializer.http.response import failure
from initializer.http.tls import Tls
from initializer.pipeline.setup import Run
from initializer.policy.encryption.envelope import decode, looks_encrypted, read_envelope

# MERGED: Asks the Confidential Data Hub, which attests the pod, for a model's key.

_PART = r"(?!\.+(?:/|$))[\w.-]+"
_RESOURCE = re.compile(rf"kbs:///({_PART}/{_PART}/{_PART})", re.ASCII)
_MAX_KEY = 2**16


def key_address(env: Environment) -> str:
    if not (match := _RESOURCE.fullmatch(env.get("CONFIDENTIAL_RESOURCE_ID", ""))):
        raise BadConfig(
            "CONFIDENTIAL_ENABLED is true, but CONFIDENTIAL_RESOURCE_ID is missing or malformed",
            "set it to kbs:///REPOSITORY/TYPE/TAG.",
        )
    hub = env.get("CDH_ADDR", "http://127.0.0.1:8006").rstrip("/")
    return f"{hub if '://' in hub else f'http://{hub}'}/cdh/resource/{match[1]}"


def fetch_keys(address: str, run: Run) -> list[JWK]:
    """Each key that the secret can be read as: a JWK, base64 text, or raw bytes."""
    # The key must not leave the enclave, whatever HTTP_PROXY says.
    proxies = Environment({}) if _is_loopback(origin_of(address).host) else run.env
    subject = f"the key {run.env['CONFIDENTIAL_RESOURCE_ID']}"

    def attempt() -> bytes:
        response = transport.request("GET", address, follow_redirects=False)
        if response.status == 200:
            return response.read(_MAX_KEY)
        error = failure(response, subject, denied_fix="let the key broker's policy release it to this pod.")
        if isinstance(error, NotFound):
            # Not NotFound, which says that the model is absent and may be waited for.
            raise BadConfig(f"the key service does not have {subject}", "check CONFIDENTIAL_RESOURCE_ID.")
        raise error

    with contextlib.closing(HttpClient(proxies, run.settings, Tls.from_environment(run.env))) as transport:
        try:
            return _readings(run.retry(attempt))
        except Unavailable as error:
            raise Unavailable(
                f"the key service failed: {error.cause}",
                "check CDH_ADDR, that the pod has a confidential runtime class, and that attestation passes.",
            ) from None


def _readings(secret: bytes) -> list[JWK]:
    with contextlib.suppress(ValueError, TypeError, JWException):
        return [JWK.from_json(secret.decode("utf-8-sig"))]
    values = [secret]
    with contextlib.suppress(ValueError):
        values.insert(0, decode(secret.strip()))
    return [
        JWK(kty="oct", k=base64.urlsafe_b64encode(value).decode().rstrip("=")) for value in values if value
    ]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


_SUFFIX = ".jwe"


def decrypt(tree: StagedTree, made: GeneratedFiles, run: Run) -> None:
    """Replace each encrypted file with its plaintext, under the same name less any `.jwe`."""
    if not run.requirements.encrypted:
        refuse_ciphertext(tree.files, run.settings)
        return

    from initializer.policy.encryption import cipher

    address = key_address(run.env)
    keys = functools.cache(lambda: fetch_keys(address, run))
    encrypted = {
        path: file
        for path, file in tree.files.items()
        if _has_suffix(path) or _holds_jwe(file, in_doubt=True)
    }
    if not encrypted and not any(file.member for file in tree.files.values()):
        log.warning("CONFIDENTIAL_ENABLED is true, but no file of the model is encrypted")
    for path, file in sorted(encrypted.items()):
        with file.open() as stream:
            envelope = read_envelope(stream, path)
            blocks = cipher.plaintext(envelope, keys(), run.settings.max_unpacked_size)
            plain = made.write(blocks, executable=bool(os.fstat(stream.fileno()).st_mode & 0o100))
        target = path[: -len(_SUFFIX)] if _has_suffix(path) else path
        if _has_suffix(target) or _holds_jwe(plain, in_doubt=False):
            raise Corrupt(f"{path} is still encrypted after decryption", "encrypt the model only once.")
        del tree.files[path]
        if target in tree.files:
            log.warning("%s replaces %s", path, target)
        tree.files[target] = replace(
            file,
            location=plain.location,
            size=plain.size,
            sha256=plain.sha256,
            member=file.member or path,
            link=None,
        )
    if encrypted:
        refuse_file_directory_clash(tree.files)
        log.info("decrypted %d of %d files", len(encrypted), len(tree.files))


def refuse_ciphertext(paths: Iterable[str], settings: Settings) -> None:
    """For a run that does not decrypt. Only names are looked at, as this is on every run's path."""
    path = next(filter(_has_suffix, paths), None)
    if path and not settings.allow_broken:
        raise BadConfig(
            f"{path} is encrypted, and CONFIDENTIAL_ENABLED is not true",
            "set it and CONFIDENTIAL_RESOURCE_ID, or STORAGE_ALLOW_BROKEN=true to decrypt it elsewhere.",
        )


def _has_suffix(path: str) -> bool:
    return path[-len(_SUFFIX) :].lower() == _SUFFIX and len(path.rpartition("/")[2]) > len(_SUFFIX)


def _holds_jwe(file: StagedFile, *, in_doubt: bool) -> bool:
    with file.open() as stream:
        return looks_encrypted(stream, in_doubt=in_doubt)
