"""Damaged and forged signatures. These call the verifier directly, as there are hundreds."""

import base64
import copy
import hashlib
import json
import random

import pytest

from initializer.core.errors import Mismatch
from initializer.fs.staging import StagedFile, StagedTree
from initializer.policy.signature import verify_signature
from initializer.policy.signers import TrustedSigners
from tests.policy.signature.keys import make_authority, make_identity
from tests.support.command import tree


def staged(directory):
    return StagedTree(
        {
            path: StagedFile(str(directory / path), len(data), hashlib.sha256(data).hexdigest(), "none")
            for path, data in tree(directory).items()
        }
    )


@pytest.fixture
def root(tmp_path):
    return make_authority(tmp_path)


@pytest.fixture
def bundle(model_signer, model, root, tmp_path):
    signature = model_signer.with_certificate(model, make_identity(tmp_path, issuer=root), root)
    content = json.loads(signature.read_bytes())
    signature.unlink()
    return content


@pytest.fixture
def verify(model, root, bundle):
    def check(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        verify_signature(
            staged(model), [TrustedSigners.from_pem(None, root.certificate.read_bytes())], data, bool
        )

    check(bundle)
    return check


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00", b"[]", b"{}", b"null", b"[" * 1500, b"[" + b"[]," * 10**6, b" " * 9 * 2**20],
    ids=["empty", "binary", "list", "object", "null", "deep", "wide", "huge"],
)
def test_other_content_is_refused(verify, content):
    with pytest.raises(Mismatch, match=r"not an OpenSSF|too large"):
        verify(content)


def test_a_rewritten_file_list_is_refused(verify, bundle, model):
    old = hashlib.sha256((model / "config.txt").read_bytes()).hexdigest()
    (model / "config.txt").write_bytes(b"new")
    payload = base64.b64decode(bundle["dsseEnvelope"]["payload"]).decode()
    payload = payload.replace(old, hashlib.sha256(b"new").hexdigest())
    bundle["dsseEnvelope"]["payload"] = base64.b64encode(payload.encode()).decode()
    with pytest.raises(Mismatch, match="altered since"):
        verify(bundle)


def test_a_trusted_certificate_on_anothers_signature_is_refused(verify, bundle, model_signer, model, author):
    forged = json.loads(model_signer.with_key(model, author).read_bytes())
    with pytest.raises(Mismatch, match="not made by the key of CN=signer"):
        verify(forged | {"verificationMaterial": bundle["verificationMaterial"]})


def test_a_keyless_signature_is_refused_by_name(verify, bundle):
    leaf = bundle["verificationMaterial"]["x509CertificateChain"]["certificates"][0]
    with pytest.raises(Mismatch, match="keyless"):
        verify(bundle | {"verificationMaterial": {"certificate": leaf}})


NEEDED = [
    ("dsseEnvelope", "payload"),
    ("dsseEnvelope", "signatures", 0, "sig"),
    ("verificationMaterial", "x509CertificateChain", "certificates", 0, "rawBytes"),
]


def edited(bundle, path, edit):
    parent = result = copy.deepcopy(bundle)
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1]] = edit(parent[path[-1]])
    return result


def test_a_value_of_any_wrong_type_is_refused(verify, bundle):
    paths = {path[:length] for path in NEEDED for length in range(1, len(path) + 1)}
    for path in (*paths, ("mediaType",), ("dsseEnvelope", "payloadType")):
        for value in (None, 1, "", "é", [], {}, [None]):
            with pytest.raises(Mismatch):
                verify(edited(bundle, path, lambda _, value=value: value))


@pytest.mark.parametrize("path", NEEDED, ids=lambda path: path[-1])
def test_any_changed_byte_is_refused(verify, bundle, path):
    chance = random.Random(0)

    def flip(text):
        data = bytearray(base64.b64decode(text))
        data[chance.randrange(len(data))] ^= chance.randrange(1, 256)
        return base64.b64encode(data).decode()

    for _ in range(200):
        with pytest.raises(Mismatch):
            verify(edited(bundle, path, flip))
