"""Manifests store fingerprints, so the same run must keep giving the same ones.

The values are those that release 0.3.0 computes. They depend on the order of the fields of `Settings`.
"""

import io
import tarfile

import pytest

import initializer
from initializer import Settings

# Each option that affects the selection or the result has a value that no neighbour has.
EVERY_OPTION = {
    "allow_patterns": "*.joblib,*.txt",
    "ignore_patterns": "*.md",
    "unpack": False,
    "compat": "kfserving",
    "pvc_mount": "/claim",
    "server": "mlserver",
    "model_name": "iris",
    "model_class": "Net",
    "runtime": "joblib==1.4.2",
    "mlserver_runtime": "auto",
    "only_needed": True,
    "enforce": False,
    "allow_broken": True,
    "md5": False,
    "require_checksum": True,
    "pickles": "known",
    "pickle_imports": "a.b",
    "wait_marker": "DONE",
    "max_files": 7,
    "max_depth": 8,
    "max_unpacked_size": "9Mi",
}
MODEL = {"model.joblib": b"\x80\x04}\x94.", "labels.txt": b"0 1", "DONE": b""}


def archive():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as tar:
        tar.addfile(tarfile.TarInfo("empty"))
    return {"model.tar": packed.getvalue()}


RUNS = {
    "defaults": (MODEL, {}, {}),
    "every option": (MODEL, EVERY_OPTION, {}),
    "some switches": (MODEL, {"only_needed": True, "md5": False, "allow_broken": True}, {}),
    "other switches": (MODEL, {"only_needed": True, "enforce": False, "require_checksum": True}, {}),
    "archive": (archive(), {}, {}),
    "gate": (MODEL, {}, {"STORAGE_POLICY_PICKLES": "known", "STORAGE_POLICY_PICKLE_IMPORTS": "a.b"}),
    "discovery": (MODEL, {"server_image": "kserve/sklearnserver:v0.15.0"}, {}),
}
# Of the source, and of the model.
STORED = {
    "defaults": ("d103441d2e6901776567e9182e691140", "04c0fd28540f5c79d679b57dc35058c4"),
    "every option": ("57c44a3177a414926bff06bb26bd1c45", "4109d1c29dbf3d86f8525b5d0f3230d2"),
    "some switches": ("d103441d2e6901776567e9182e691140", "ebc7825a8e52ed887e184c5142a161a1"),
    "other switches": ("d103441d2e6901776567e9182e691140", "79933517e94266668e41fb0257a380de"),
    "archive": ("80dec6ce6442ff37c37ee08bf2f7bfb9", "2c75a67fab4a1886b14cde21d9d04cc0"),
    "gate": ("d103441d2e6901776567e9182e691140", "a70a2f6033bfcba16d9810695003e6a6"),
    "discovery": ("d103441d2e6901776567e9182e691140", "bfb05d77fc8631c610832acca9a0a73d"),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_fingerprint_is_the_one_that_earlier_releases_stored(store, dest, monkeypatch, name):
    monkeypatch.setattr("initializer.pipeline.fingerprints.__version__", "0.3.0")
    store.files, options, env = RUNS[name]

    manifest = initializer.download(store.uri, dest, Settings(**options), env)

    assert (manifest.sources[0].fingerprint, manifest.fingerprint) == STORED[name]
