"""Advice about options, destinations, archives, locks and signatures works when it is followed."""

import hashlib
import os
import pickle
import tarfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from tests.advice.scenes import MODEL, Row, Scene, local_scene, row
from tests.policy.signature.keys import key_usage, make_authority, make_identity
from tests.support.command import Exit, manifest
from tests.support.samples import tar_member, tar_of, zip_of
from tests.support.warm import forked

CONFIG, MISSING, UNSAFE, MISMATCH = Exit.BAD_CONFIG, Exit.NOT_FOUND, Exit.UNSAFE_CONTENT, Exit.MISMATCH
PACKED = {"FILES": {"m.tar": tar_of(MODEL)}}
PICKLED = MODEL | {"extra.pkl": pickle.dumps(os.path.join)}
CUT = zip_of(MODEL)[:-30]
WRONG = "0" * 64


def sums(files: dict[str, bytes]) -> bytes:
    return "".join(f"{hashlib.sha256(data).hexdigest()}  {path}\n" for path, data in files.items()).encode()


def write_lock(scene: Scene, count: int = 1) -> None:
    forked("lock", *[scene.filled(scene.src)] * count, "--output", scene.tmp / "lock").ok()


def expect_real_digest(scene: Scene) -> None:
    forked(scene.filled(scene.src), scene.tmp / "trial").ok()
    scene.env["STORAGE_EXPECT_DIGEST"] = manifest(scene.tmp / "trial")["digest"]


def set_to(name: str, wrong: str, advice: str, right: str):
    return row(CONFIG, advice, {f"STORAGE_{name}": wrong}, {f"STORAGE_{name}": right})


def raised(name: str, low: object, enough: object, files: dict | None = None):
    variable = f"STORAGE_{name}"
    return row(UNSAFE, f"raise {variable}", (files or {}) | {variable: low}, {variable: enough})


def repacked(advice: str, members: dict, code: Exit = UNSAFE):
    return row(code, advice, {"FILES": {"m.tar": tar_of(members)}}, PACKED)


OPTIONS = [
    set_to("CONNECT_TIMEOUT", "soon", "a duration such as 2m or 1h30m", "1h30m"),
    set_to("READ_TIMEOUT", "0", "more than 0 seconds", "2m"),
    set_to("CACHE_SIZE", "big", "a size such as 500Mi or 20Gi", "20Gi"),
    set_to("CONNECTIONS", "-1", "a whole number, 1 or more", "1"),
    set_to("MD5", "maybe", "true or false", "false"),
    set_to("COMPAT", "seldon", "one of kserve, kfserving, rclone", "rclone"),
    set_to("ALLOW_PATTERNS", '["*.txt", ', "items separated by commas", "*.txt, *.bin"),
    set_to("MODEL_NAME", "../m", "letters, digits", "m"),
    set_to(
        "RUNTIME", "joblib", "give each library one version", "scikit-learn==1.5.2,joblib==1.4.2,python==3.11"
    ),
    row(CONFIG, "remove one of the two", {"STORAGE_SERVER": "mlflow", "STORAGE_VERSION_POLICY": "all"}),
    row(CONFIG, "remove it, or use one of", {"STORAGE_POLICY_SOURCES": "/"}),
    row(CONFIG, "give a URI such as", {"SRC": ""}),
    row(CONFIG, "use a path or one of", {"SRC": "ftp://host/model"}),
    row(CONFIG, "remove it", {"SRC": "$tmp/model\0"}),
    row(CONFIG, "give a local directory", {"DEST": "s3:/bucket/m"}),
    row(CONFIG, "give a directory, such as /mnt/models", {"DEST": "/"}),
    row(CONFIG, "give a destination outside the source", {"DEST": "$tmp/model/out"}),
    row(
        CONFIG,
        "mount it somewhere else",
        {"STORAGE_CACHE": "$tmp/dest/cache"},
        {"STORAGE_CACHE": "$tmp/cache"},
    ),
    row(
        CONFIG,
        "write the path without `..`",
        {"SRC": "pvc://claim/../model", "STORAGE_PVC_MOUNT": "$tmp/claim"},
        {"SRC": "pvc://claim/model", "STORAGE_PVC_MOUNT": "$tmp"},
    ),
    row(MISSING, "check the path and its mount", {"SRC": "$tmp/modle"}),
    row(MISSING, "check the path and its mount", {"FILES": {}}),
    row(
        MISSING,
        "correct STORAGE_ALLOW_PATTERNS",
        {"STORAGE_ALLOW_PATTERNS": "*.pt"},
        {"STORAGE_ALLOW_PATTERNS": "*"},
    ),
    row(
        MISSING,
        "restore or mount what it points to",
        {"DO": lambda s: (s.tmp / "link").symlink_to(s.tmp / "later"), "SRC": "$tmp/link"},
        {"DO": lambda s: (s.tmp / "model").rename(s.tmp / "later")},
    ),
    row(
        MISSING,
        "upload it after the model's last file",
        {"STORAGE_WAIT_MARKER": "DONE"},
        {"$tmp/model/DONE": ""},
    ),
    row(
        Exit.BAD_DESTINATION,
        "use another destination",
        {"$tmp/dest/sub": "somebody's"},
        {"DEST": "$tmp/other"},
    ),
    row(
        Exit.BAD_DESTINATION,
        "move it away",
        {"$tmp/dest/sub": "somebody's"},
        {"DO": lambda s: (s.tmp / "dest/sub").rename(s.tmp / "away")},
    ),
    row(
        CONFIG,
        "to one of",
        {"STORAGE_SERVER": "nginx"},
        {"STORAGE_SERVER": "mlflow", "STORAGE_ENFORCE": "false"},
    ),
    raised("MAX_FILES", 1, 2),
    raised("MAX_DEPTH", 1, 2),
    row(
        UNSAFE,
        "narrow the URI",
        {"STORAGE_MAX_FILES": 1},
        {"SRC": "$tmp/model/sub"},
        {"weights.bin": b"weights"},
    ),
    row(UNSAFE, "rename it at the source", {"FILES": {"\udcff": b"1"}}),
]

ARCHIVES = [
    raised("MAX_UNPACKED_SIZE", 3, "1Mi", PACKED),
    repacked("pack it again with relative names", {"/etc/notes.txt": b"1"}),
    repacked("pack the files themselves", MODEL | {"link": tar_member(tarfile.SYMTYPE, "/etc/passwd")}),
    repacked("pack the archive again without it", {"sub": b"1", "sub/weights.bin": b"1"}),
    repacked("rename it at the source", {"../notes.txt": b"1"}),
    repacked("pack the model again with its files", {"empty": tar_member(tarfile.DIRTYPE)}, MISSING),
    row(
        Exit.CORRUPT, "upload a whole archive", {"FILES": {"m.zip": CUT}}, {"FILES": {"m.zip": zip_of(MODEL)}}
    ),
    row(
        Exit.CORRUPT,
        "keep it as it is with STORAGE_UNPACK=false",
        {"FILES": {"m.zip": CUT}},
        {"STORAGE_UNPACK": "false"},
        {"m.zip": CUT},
    ),
]

LOCKED = {"STORAGE_LOCK": "$tmp/lock"}
TRUST = [
    row(
        UNSAFE,
        "have its prefix added to STORAGE_ALLOW_SOURCES",
        {"STORAGE_ALLOW_SOURCES": "s3://models"},
        {"STORAGE_ALLOW_SOURCES": "s3://models,$tmp/model"},
    ),
    row(
        UNSAFE,
        "add the names that you trust to --pickle-imports",
        {"FILES": PICKLED, "STORAGE_PICKLES": "known"},
        {"STORAGE_PICKLE_IMPORTS": "posixpath.join"},
        PICKLED,
    ),
    row(
        UNSAFE,
        "STORAGE_IGNORE_PATTERNS",
        {"FILES": PICKLED, "STORAGE_PICKLES": "none"},
        {"STORAGE_IGNORE_PATTERNS": "extra.pkl"},
    ),
    row(MISMATCH, "update the digest", {"STORAGE_EXPECT_DIGEST": WRONG}, {"DO": expect_real_digest}),
    row(
        CONFIG,
        "write one with `storage-initializer lock SRC`",
        LOCKED | {"$tmp/lock": "{}"},
        {"DO": write_lock},
    ),
    row(CONFIG, "sha256sum", LOCKED | {"$tmp/lock": "d41d8cd9  notes.txt"}, {"$tmp/lock": sums(MODEL)}),
    row(CONFIG, "the same sources", LOCKED | {"DO": lambda s: write_lock(s, 2)}, {"DO": write_lock}),
    row(CONFIG, "name one file", {"STORAGE_LOCK": "$tmp/model", "$tmp/lock": sums(MODEL)}, LOCKED),
    row(MISMATCH, "write a new lock", LOCKED | {"$tmp/lock": f"{WRONG}  notes.txt"}, {"DO": write_lock}),
    row(
        MISMATCH,
        "restore those files",
        LOCKED | {"$tmp/lock": sums(MODEL), "$tmp/model/notes.txt": "edit"},
        {"FILES": MODEL},
    ),
    row(
        MISMATCH,
        "upload a new SHA256SUMS",
        {"$tmp/model/SHA256SUMS": f"{WRONG}  sub/weights.bin"},
        {"$tmp/model/SHA256SUMS": sums(MODEL)},
        MODEL | {"SHA256SUMS": sums(MODEL)},
    ),
    row(
        CONFIG,
        "STORAGE_ALLOW_BROKEN=true to decrypt it elsewhere",
        {"FILES": {"w.bin.jwe": b"sealed"}},
        {"STORAGE_ALLOW_BROKEN": "true"},
        {"w.bin.jwe": b"sealed"},
    ),
]


@pytest.mark.parametrize("case", [*OPTIONS, *ARCHIVES, *TRUST])
def test_advice_on_a_local_model(case: Row, tmp_path: Path) -> None:
    local_scene(tmp_path).follow(case)


def sign(scene: Scene, who: str = "author") -> None:
    scene.store.with_key(scene.tmp / "model", scene.names[who], signature=scene.tmp / "sig")


def certify(scene: Scene, who: str = "certified", *chain: str) -> None:
    issuers = (scene.names[name] for name in (*chain, "authority"))
    scene.store.with_certificate(scene.tmp / "model", scene.names[who], *issuers).rename(scene.tmp / "sig")


KEY, ROOT = {"STORAGE_SIGNATURE_KEY": "$public"}, {"STORAGE_SIGNATURE_CA": "$root"}
SIGNED = {"DO": sign}
ONLY_ROOT = {"STORAGE_SIGNATURE_KEY": None} | ROOT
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
