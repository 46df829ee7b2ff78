"""KServe's encrypted models: JWE files, decrypted in staging with a key from the Confidential Data Hub."""

import functools
import os
from collections.abc import Iterable
from dataclasses import replace

from initializer.core.errors import BadConfig, Corrupt
from initializer.core.log import log
from initializer.core.paths import refuse_file_directory_clash
from initializer.core.settings import Settings
from initializer.fs.staging import GeneratedFiles, StagedFile, StagedTree
from initializer.pipeline.setup import Run
from initializer.policy.encryption.envelope import looks_encrypted, read_envelope

_SUFFIX = ".jwe"


def decrypt(tree: StagedTree, made: GeneratedFiles, run: Run) -> None:
    """Replace each encrypted file with its plaintext, under the same name less any `.jwe`."""
    if not run.requirements.encrypted:
        refuse_ciphertext(tree.files, run.settings)
        return
    from initializer.pipeline import key_service
    from initializer.policy.encryption import cipher

    address = key_service.key_address(run.env)
    keys = functools.cache(lambda: key_service.fetch_keys(address, run))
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
