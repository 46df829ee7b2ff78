"""Checks an OpenSSF Model Signing signature against a staged model."""

from initializer.core.errors import BadConfig, Mismatch
from initializer.core.log import log
from initializer.core.settings import Settings
from initializer.trust.signature.bundle import read_bundle
from initializer.trust.signature.coverage import SIGNATURE_FILE, check_files
from initializer.trust.signature.signers import TrustedSigners
from initializer.trust.signature.statement import Statement
from initializer.volume.staged import StagedTree

# A signature is read whole before it is trusted. An entry for one file or shard takes about 250 bytes.
_BASE_LIMIT = 8 * 2**20
_LIMIT_PER_FILE = 1024


def check_settings(settings: Settings) -> bytes:
    """Raise BadConfig for a key or roots that could verify nothing. The result changes whenever they do."""
    if not (settings.signature_key or settings.signature_ca):
        raise BadConfig(
            "STORAGE_SIGNATURE is set, but there is nothing to check it against",
            "set STORAGE_SIGNATURE_KEY or STORAGE_SIGNATURE_CA.",
        )
    return TrustedSigners.from_settings(settings).as_pem()


def verify_signature(tree: StagedTree, settings: Settings, bundle: bytes | None) -> None:
    """Raise Mismatch unless a trusted signer signed these files. With no `bundle`, use model.sig."""
    signers = TrustedSigners.from_settings(settings)
    envelope = read_bundle(_signature_bytes(tree, bundle))
    signer = signers.identify(envelope)
    statement = Statement.parse(envelope.payload)
    check_files(tree, statement, envelope.bundle_sha256, settings)
    log.info("signature verified: signed by %s", signer)


def _signature_bytes(tree: StagedTree, given: bytes | None) -> bytes:
    limit = _BASE_LIMIT + _LIMIT_PER_FILE * len(tree.files)
    if given is None:
        if SIGNATURE_FILE not in tree.files:
            raise Mismatch(
                f"a signature is required, but the model has no {SIGNATURE_FILE}",
                f"upload {SIGNATURE_FILE} into the model's folder, or name it with STORAGE_SIGNATURE.",
            )
        with tree.open(SIGNATURE_FILE) as file:
            given = file.read(min(tree.files[SIGNATURE_FILE].size, limit) + 1)
    if len(given) > limit:
        raise Mismatch(
            f"the signature is over {limit // 2**20} MiB, too large for a model of {len(tree.files)} files",
            "check that it belongs to this model; if it does, sign with larger shards.",
        )
    return given
