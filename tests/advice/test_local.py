"""Advice about options, destinations, archives and locks works when it is followed."""

import hashlib
import os
import pickle
import tarfile
from pathlib import Path
from unittest.mock import ANY

import pytest

from tests.advice.scenes import MODEL, Row, Scene, local_scene, row
from tests.layout.samples import GGUF
from tests.pipeline.released import digest_of
from tests.support.command import Exit, manifest, write_tree
from tests.support.quick import quick
from tests.support.samples import tar_member, tar_of, zip_of
from tests.support.warm import forked

CONFIG, MISSING, UNSAFE, MISMATCH = Exit.BAD_CONFIG, Exit.NOT_FOUND, Exit.UNSAFE_CONTENT, Exit.MISMATCH
PACKED = {"FILES": {"m.tar": tar_of(MODEL)}}
PICKLED = MODEL | {"extra.pkl": pickle.dumps(os.path.join)}
CUT = zip_of(MODEL)[:-30]
WRONG = "0" * 64
BASE = {"README.md": b"base", "w.npy": b"weights"}
TOKENIZER = {"README.md": b"tokenizer", "vocab.txt": b"words"}
LLAMA = {"model.gguf": GGUF}
PYTHON = b'backend: "python"\n'
TRITON = {"echo/config.pbtxt": PYTHON} | {
    f"echo/{n}/model.py": b"class TritonPythonModel: ..." for n in (1, 3)
}
CLASHING = {
    "$tmp/other/sub": "a file",
    "$tmp/other/notes.txt": "text",
    "WORDS": "$tmp/model $tmp/dest $tmp/other $tmp/dest",
}
DEEP = {"/".join([f"{number:044}", *["d" * 44] * 62, "f"]): b"" for number in range(200)}
GARBLED = MODEL | {"extra.pkl": b"\x80\x04Nq\x05\x94."}
RESAVED = MODEL | {"extra.pkl": pickle.dumps(None)}


def sums(files: dict[str, bytes]) -> bytes:
    return "".join(f"{hashlib.sha256(data).hexdigest()}  {path}\n" for path, data in files.items()).encode()


def write_lock(scene: Scene, count: int = 1) -> None:
    forked("lock", *[scene.filled(scene.src)] * count, "--output", scene.tmp / "lock").ok()


def expect_real_digest(scene: Scene) -> None:
    forked(scene.filled(scene.src), scene.tmp / "trial").ok()
    scene.env["STORAGE_EXPECT_DIGEST"] = manifest(scene.tmp / "trial")["digest"]


def fetch_a_locked_base(scene: Scene) -> None:
    base = write_tree(scene.tmp / "base", BASE)
    quick(str(base), scene.tmp / "dest", {"STORAGE_EXPECT_DIGEST": digest_of(BASE)}).ok()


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
        Exit.BAD_DESTINATION,
        "mount a directory there",
        {"$tmp/volume": "a file", "DEST": "$tmp/volume/m"},
        {"DO": lambda s: ((s.tmp / "volume").unlink(), (s.tmp / "volume").mkdir())},
    ),
    row(
        CONFIG,
        "to one of",
        {"STORAGE_SERVER": "nginx"},
        {"STORAGE_SERVER": "mlflow", "STORAGE_ENFORCE": "false"},
    ),
    row(
        CONFIG,
        "a path relative to DEST, such as model.gguf",
        {"FILES": LLAMA, "STORAGE_SERVER": "llamacpp", "STORAGE_MODEL_FILE": "/mnt/models/model.gguf"},
        {"STORAGE_MODEL_FILE": "model.gguf"},
        LLAMA,
    ),
    *(
        row(
            CONFIG,
            advice,
            {"FILES": TRITON, "STORAGE_SERVER": "triton", "STORAGE_VERSION_POLICY": "newest"},
            {"STORAGE_VERSION_POLICY": policy},
            TRITON | {"echo/config.pbtxt": ANY},
        )
        for advice, policy in {"set it to all": "all", "latest:N": "latest:2", "such as 1,3": "1,3"}.items()
    ),
    row(
        Exit.BAD_LAYOUT,
        "remove the name field",
        {
            "FILES": TRITON,
            "STORAGE_SERVER": "triton",
            "$tmp/model/echo/config.pbtxt": b'name: "other"\n' + PYTHON,
        },
        {"$tmp/model/echo/config.pbtxt": PYTHON},
        TRITON,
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
    row(
        MISSING,
        "check that the upload has finished",
        {"FILES": {"DONE": b""}, "STORAGE_WAIT_MARKER": "DONE"},
        {"FILES": MODEL | {"DONE": b""}},
    ),
    row(UNSAFE, "remove one from the source", CLASHING, {"DO": lambda s: (s.tmp / "other/sub").unlink()}),
    row(UNSAFE, "leave it out with STORAGE_IGNORE_PATTERNS", CLASHING, {"STORAGE_IGNORE_PATTERNS": "sub"}),
]

ARCHIVES = [
    raised("MAX_UNPACKED_SIZE", 3, "1Mi", PACKED),
    repacked("pack it again with relative names", {"/etc/notes.txt": b"1"}),
    repacked("pack the files themselves", MODEL | {"link": tar_member(tarfile.SYMTYPE, "/etc/passwd")}),
    repacked("pack the archive again without it", {"sub": b"1", "sub/weights.bin": b"1"}),
    repacked("fewer levels or shorter names", DEEP),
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
VERIFIED = {"VERIFICATION_DIGEST": digest_of(MODEL)}
ON_A_LOCKED_BASE = {"FILES": TOKENIZER, "DO": fetch_a_locked_base}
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
    row(
        UNSAFE,
        "save it again with its own library",
        {"FILES": GARBLED, "STORAGE_PICKLES": "known"},
        {"FILES": RESAVED},
        RESAVED,
    ),
    row(
        UNSAFE,
        "or leave the file out with STORAGE_IGNORE_PATTERNS",
        {"FILES": GARBLED, "STORAGE_PICKLES": "known"},
        {"STORAGE_IGNORE_PATTERNS": "extra.pkl"},
    ),
    row(MISMATCH, "restore the model", VERIFIED | {"$tmp/model/notes.txt": "edit"}, {"FILES": MODEL}),
    row(MISMATCH, "update verification.digest", {"VERIFICATION_DIGEST": f"sha256:{WRONG}"}, VERIFIED),
    row(
        MISMATCH,
        "leave those files out with STORAGE_IGNORE_PATTERNS",
        ON_A_LOCKED_BASE,
        {"STORAGE_IGNORE_PATTERNS": "README.md"},
        TOKENIZER | BASE,
    ),
    row(
        MISMATCH,
        "hold this source to one too",
        ON_A_LOCKED_BASE,
        {"STORAGE_EXPECT_DIGEST": digest_of(TOKENIZER)},
        BASE | TOKENIZER,
    ),
    row(MISSING, "check the path and its mount", LOCKED, {"DO": write_lock}),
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
