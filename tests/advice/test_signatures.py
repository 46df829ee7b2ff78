"""Advice about signatures works when it is followed."""

import base64
import json
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.advice.scenes import MODEL, Row, Scene, local_scene, row
from tests.policy.signature.keys import key_usage, make_authority, make_identity
from tests.support.command import Exit, write_tree
from tests.support.samples import MIB, tar_of

CONFIG, MISMATCH = Exit.BAD_CONFIG, Exit.MISMATCH
TAR = {"m.tar": tar_of(MODEL)}
BASE, TOKENIZER = {"w.npy": b"base"}, {"vocab.txt": b"words"}
# A signature repeats a file's path for each shard, so with a long one few shards make it too large.
LARGE = MODEL | {"/".join(["d" * 200] * 13): bytes(2600)}


def sign(scene: Scene, who: str = "author") -> None:
    scene.store.with_key(scene.tmp / "model", scene.names[who], signature=scene.tmp / "sig")


def certify(scene: Scene, who: str = "certified", *chain: str) -> None:
    issuers = (scene.names[name] for name in (*chain, "authority"))
    scene.store.with_certificate(scene.tmp / "model", scene.names[who], *issuers).rename(scene.tmp / "sig")


def sign_archive(scene: Scene) -> None:
    scene.put(TAR)
    scene.store.with_key(scene.tmp / "model/m.tar", scene.names["author"], signature=scene.tmp / "sig")


def sign_unpacked(scene: Scene) -> None:
    unpacked = write_tree(scene.tmp / "unpacked", MODEL)
    scene.store.with_key(unpacked, scene.names["author"], signature=scene.tmp / "sig")


def in_shards(size: int) -> dict:
    def sign_shards(scene: Scene) -> None:
        model, author = scene.tmp / "model", scene.names["author"]
        scene.store.with_hashing(model, author, "shard", shard_size=size).rename(scene.tmp / "sig")

    return {"DO": sign_shards}


def edited(edit) -> dict:
    """A certified signature, in a form that the pinned model-signing cannot write offline."""

    def sign_and_edit(scene: Scene) -> None:
        certify(scene)
        bundle = json.loads((scene.tmp / "sig").read_bytes())
        edit(bundle, scene)
        (scene.tmp / "sig").write_text(json.dumps(bundle))

    return ONLY_ROOT | {"DO": sign_and_edit}


def keyless(bundle: dict, _: Scene) -> None:
    leaf = bundle["verificationMaterial"]["x509CertificateChain"]["certificates"][0]
    bundle["verificationMaterial"] = {"certificate": leaf}


def altered(bundle: dict, _: Scene) -> None:
    envelope = bundle["dsseEnvelope"]
    envelope["payload"] = base64.b64encode(base64.b64decode(envelope["payload"]) + b"\n").decode()


def provenance(bundle: dict, scene: Scene) -> None:
    """The right signer's statement about something else."""
    envelope = bundle["dsseEnvelope"]
    statement = json.loads(base64.b64decode(envelope["payload"]))
    payload = json.dumps(statement | {"predicateType": "https://slsa.dev/provenance/v1"}).encode()
    kind = envelope["payloadType"].encode()
    key = serialization.load_pem_private_key(scene.names["certified"].private.read_bytes(), None)
    signed = b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
    envelope["payload"] = base64.b64encode(payload).decode()
    envelope["signatures"][0]["sig"] = base64.b64encode(key.sign(signed, ec.ECDSA(hashes.SHA256()))).decode()


def signed_inside(scene: Scene) -> None:
    scene.store.with_key(scene.tmp / "model", scene.names["author"])
    scene.model = MODEL | {"model.sig": (scene.tmp / "model/model.sig").read_bytes()}


def after_an_unsigned_base(scene: Scene) -> None:
    write_tree(scene.tmp / "base", BASE)
    Scene(scene.tmp, "$tmp/base", {}, scene.put).run().ok()
    sign(scene)


def fetch_the_base_signed(scene: Scene) -> None:
    scene.store.with_key(scene.tmp / "base", scene.names["author"], signature=scene.tmp / "base.sig")
    env = scene.env | {"STORAGE_SIGNATURE": "$tmp/base.sig"}
    Scene(scene.tmp, "$tmp/base", env, scene.put, scene.names).run().ok()


KEY, ROOT = {"STORAGE_SIGNATURE_KEY": "$public"}, {"STORAGE_SIGNATURE_CA": "$root"}
SIGNED = {"DO": sign}
ONLY_ROOT = {"STORAGE_SIGNATURE_KEY": None} | ROOT
ON_A_BASE = {"FILES": TOKENIZER, "DO": after_an_unsigned_base}
SIGNATURES = [
    row(CONFIG, "set STORAGE_SIGNATURE_KEY", SIGNED | {"STORAGE_SIGNATURE_KEY": None}, KEY),
    row(CONFIG, "mount a PEM file there", SIGNED | {"STORAGE_SIGNATURE_KEY": "$tmp/none"}, KEY),
    row(CONFIG, "only the public half", SIGNED | {"STORAGE_SIGNATURE_KEY": "$private"}, KEY),
    row(CONFIG, "a bare public key goes in", SIGNED | ONLY_ROOT | {"STORAGE_SIGNATURE_CA": "$public"}),
    row(CONFIG, "a certificate goes in", {"DO": certify, "STORAGE_SIGNATURE_KEY": "$root"}, ONLY_ROOT),
    row(
        MISMATCH,
        "name it with STORAGE_SIGNATURE",
        SIGNED | {"STORAGE_SIGNATURE": None},
        {"STORAGE_SIGNATURE": "$tmp/sig"},
    ),
    row(MISMATCH, "use the file that `model_signing sign` wrote", {"$tmp/sig": "{}"}, SIGNED),
    row(MISMATCH, "sign the model with that key", {"DO": lambda s: sign(s, "certified")}, SIGNED),
    row(CONFIG, "an elliptic-curve key on P-256", SIGNED | {"STORAGE_SIGNATURE_KEY": "$koblitz"}, KEY),
    row(MISMATCH, "digitalSignature", ONLY_ROOT | {"DO": lambda s: certify(s, "unfit")}, {"DO": certify}),
    row(MISMATCH, "restore the signed files", SIGNED | {"$tmp/model/notes.txt": "edit"}, {"FILES": MODEL}),
    row(MISMATCH, "sign the model again", SIGNED | {"$tmp/model/new": "1"}, SIGNED, MODEL | {"new": b"1"}),
    row(MISMATCH, "sign with `model_signing sign certificate`", SIGNED | ONLY_ROOT, {"DO": certify}),
    row(
        MISMATCH,
        "sign with every intermediate",
        ONLY_ROOT | {"DO": lambda s: certify(s, "distant")},
        {"DO": lambda s: certify(s, "distant", "middle")},
    ),
    row(MISMATCH, "or `model_signing sign certificate`", edited(keyless), {"DO": certify}),
    row(MISMATCH, "sign the model again, with model-signing 1.0", edited(altered), {"DO": certify}),
    row(MISMATCH, "sign the model with model-signing 1.x", edited(provenance), {"DO": certify}),
    row(MISMATCH, "check the path and its mount", {}, SIGNED),
    row(Exit.UNSAFE_CONTENT, "check that it is the right file", {"$tmp/sig": bytes(33 * MIB)}, SIGNED),
    row(MISMATCH, "check that it belongs to this model", {"$tmp/sig": bytes(9 * MIB)}, SIGNED),
    row(MISMATCH, "sign with larger shards", {"FILES": LARGE} | in_shards(1), in_shards(1000), LARGE),
    row(MISMATCH, "sign its unpacked content", {"DO": sign_archive}, {"DO": sign_unpacked}),
    row(MISMATCH, "set STORAGE_UNPACK=false", {"DO": sign_archive}, {"STORAGE_UNPACK": "false"}, TAR),
    row(
        MISMATCH,
        "widen the allow and ignore patterns",
        {"DO": signed_inside, "STORAGE_SIGNATURE": None, "STORAGE_ALLOW_PATTERNS": "*.pt"},
        {"STORAGE_ALLOW_PATTERNS": "*.txt,*.bin"},
    ),
    row(MISMATCH, "use an empty destination", ON_A_BASE, {"DEST": "$tmp/empty"}, TOKENIZER),
    row(
        MISMATCH,
        "fetch that model with its signature too",
        ON_A_BASE,
        {"DO": fetch_the_base_signed},
        BASE | TOKENIZER,
    ),
]


@pytest.mark.parametrize("case", SIGNATURES)
def test_advice_on_a_signature(case: Row, model_signer, tmp_path: Path) -> None:
    scene, author, root = local_scene(tmp_path), make_identity(tmp_path), make_authority(tmp_path)
    middle = make_authority(tmp_path, "middle", issuer=root)
    scene.store, scene.env = model_signer, KEY | {"STORAGE_SIGNATURE": "$tmp/sig"}
    scene.names = {"author": author, "public": author.public, "private": author.private, "middle": middle}
    scene.names |= {
        "authority": root,
        "root": root.certificate,
        "certified": make_identity(tmp_path, issuer=root),
    }
    scene.names["distant"] = make_identity(tmp_path, issuer=middle)
    scene.names["unfit"] = make_identity(tmp_path, issuer=root, extensions=(key_usage(),))
    scene.names["koblitz"] = make_identity(tmp_path, key=ec.generate_private_key(ec.SECP256K1())).public

    scene.follow(case)
