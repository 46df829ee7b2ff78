"""Checks an OpenSSF Model Signing signature against a staged model."""

from collections.abc import Callable

from initializer.core.errors import Mismatch
from initializer.core.log import log
from initializer.core.paths import SIGNATURE
from initializer.policy.signature.bundle import read_bundle
from initializer.policy.signature.coverage import Files, check_files
from initializer.policy.signature.signers import TrustedSigners
from initializer.policy.signature.statement import Statement

# A signature is read whole before it is trusted. An entry for one file or shard takes about 250 bytes.
_BASE_LIMIT = 8 * 2**20
_LIMIT_PER_FILE = 1024


def verify_signature(
    tree: Files, signers: TrustedSigners, bundle: bytes | None, wanted: Callable[[str], bool]
) -> set[str]:
    """Raise Mismatch unless a trusted signer signed these files. With no `bundle`, use model.sig.

    A signed file may be absent only if it was not `wanted`. Return the files that the signer
    left out on purpose, which nothing vouches for.
    """
    signed = read_bundle(_signature_bytes(tree, bundle))
    signer = signers.identify(signed)
    uncovered = check_files(tree, Statement.parse(signed.payload), signed.bundle_sha256, wanted)
    log.info("signature verified: signed by %s", signer)
    return uncovered


def _signature_bytes(tree: Files, given: bytes | None) -> bytes:
    limit = _BASE_LIMIT + _LIMIT_PER_FILE * len(tree.files)
    if given is None:
        if SIGNATURE not in tree.files:
            raise Mismatch(
                f"a signature is required, but the model has no {SIGNATURE}",
                f"upload {SIGNATURE} into the model's directory, or name it with STORAGE_SIGNATURE.",
            )
        with tree.open(SIGNATURE) as file:
            given = file.read(min(tree.files[SIGNATURE].size, limit) + 1)
    if len(given) > limit:
        raise Mismatch(
            f"the signature is over {limit // 2**20} MiB, too large for a model of {len(tree.files)} files",
            "check that it belongs to this model; if it does, sign with larger shards.",
        )
    return given
