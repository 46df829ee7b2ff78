"""Decrypts KServe's encrypted models, which are JWE files, in the work area.

The key comes from the Confidential Data Hub, which releases it once it has attested the pod.
"""

import base64
import contextlib
import functools
import ipaddress
import os
import re
from dataclasses import replace

from jwcrypto.common import JWException
from jwcrypto.jwk import JWK

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Corrupt, NotFound, Unavailable
from initializer.core.log import log
from initializer.core.paths import refuse_file_directory_clash
from initializer.fs.staging import GeneratedFiles, StagedFile, StagedTree
from initializer.http.client import HttpClient, origin_of
from initializer.http.status import error_for_response
from initializer.http.tls import Tls
from initializer.pipeline.policy import JWE_SUFFIX, has_jwe_suffix
from initializer.pipeline.setup import Run
from initializer.policy import jwe_cipher
from initializer.policy.jwe import decode, looks_encrypted, read_envelope

_SEGMENT = r"(?!\.+(?:/|$))[\w.-]+"
_RESOURCE = re.compile(rf"kbs:///({_SEGMENT}/{_SEGMENT}/{_SEGMENT})", re.ASCII)
_MAX_KEY_BYTES = 2**16


def decrypt_files(run: Run, tree: StagedTree, generated: GeneratedFiles) -> None:
    """Replace each encrypted file with its plaintext, under the same name without any `.jwe`."""
    address = _key_address(run.env)
    keys = functools.cache(lambda: _fetch_keys(address, run))
    encrypted = {
        path: file
        for path, file in tree.files.items()
        if has_jwe_suffix(path) or _holds_jwe(file, in_doubt=True)
    }
    if not encrypted and not any(file.member for file in tree.files.values()):
        log.warning("CONFIDENTIAL_ENABLED is true, but no file of the model is encrypted")
    for path, file in sorted(encrypted.items()):
        with file.open() as stream:
            envelope = read_envelope(stream, path)
            blocks = jwe_cipher.plaintext(envelope, keys(), run.settings.max_unpacked_size)
            plain = generated.write(blocks, executable=bool(os.fstat(stream.fileno()).st_mode & 0o100))
        plain_path = path[: -len(JWE_SUFFIX)] if has_jwe_suffix(path) else path
        if has_jwe_suffix(plain_path) or _holds_jwe(plain, in_doubt=False):
            raise Corrupt(f"{path} is still encrypted after decryption", "encrypt the model only once.")
        del tree.files[path]
        if plain_path in tree.files:
            log.warning("%s replaces %s", path, plain_path)
        tree.files[plain_path] = replace(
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


def _holds_jwe(file: StagedFile, *, in_doubt: bool) -> bool:
    with file.open() as stream:
        return looks_encrypted(stream, in_doubt=in_doubt)


def _key_address(env: Environment) -> str:
    if not (match := _RESOURCE.fullmatch(env.get("CONFIDENTIAL_RESOURCE_ID", ""))):
        raise BadConfig(
            "CONFIDENTIAL_ENABLED is true, but CONFIDENTIAL_RESOURCE_ID is missing or malformed",
            "set it to kbs:///REPOSITORY/TYPE/TAG.",
        )
    hub = env.get("CDH_ADDR", "http://127.0.0.1:8006").rstrip("/")
    return f"{hub if '://' in hub else f'http://{hub}'}/cdh/resource/{match[1]}"


def _fetch_keys(address: str, run: Run) -> list[JWK]:
    """Fetch the secret from the hub, and return each key that it may stand for."""
    # The key must not leave the enclave, whatever HTTP_PROXY says.
    proxies = Environment({}) if _is_loopback(origin_of(address).host) else run.env
    subject = f"the key {run.env['CONFIDENTIAL_RESOURCE_ID']}"

    def attempt() -> bytes:
        response = client.request("GET", address, follow_redirects=False)
        if response.status == 200:
            return response.read(_MAX_KEY_BYTES)
        denied_fix = "let the key broker's policy release it to this pod."
        error = error_for_response(response, subject, denied_fix=denied_fix)
        if isinstance(error, NotFound):
            # NotFound would say that the model is absent, and --wait would wait for it.
            raise BadConfig(f"the key service does not have {subject}", "check CONFIDENTIAL_RESOURCE_ID.")
        raise error

    with contextlib.closing(HttpClient(proxies, run.settings, Tls.from_environment(run.env))) as client:
        try:
            return _parse_keys(run.retry(attempt))
        except Unavailable as error:
            raise Unavailable(
                f"the key service failed: {error.cause}",
                "check CDH_ADDR, that the pod has a confidential runtime class, and that attestation passes.",
            ) from None


def _parse_keys(secret: bytes) -> list[JWK]:
    """Read the secret as a JWK or else, since its form is not stated, as both base64 text and raw bytes."""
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
