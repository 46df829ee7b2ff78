"""`inspect` and `plan` give a run's diagnosis and change nothing."""

import pytest

from tests.layout import samples as s
from tests.layout.samples import deliver, dumped, fitted_tree
from tests.support.command import Exit, run, tree, write_tree
from tests.support.minio import is_download
from tests.support.samples import MIB

REPOSITORY = {"m/config.pbtxt": b'backend: "onnxruntime"', "m/1/model.onnx": s.ONNX, "m/2/model.onnx": s.ONNX}


def test_a_directory_a_uri_and_a_run_agree(tmp_path, bucket):
    files = {"digits.joblib": dumped(fitted_tree(), compress=3)}
    bucket.put(files, "source")
    options = ("--server", "mlserver")
    layout = deliver(tmp_path, files, *options).layout
    assert run("inspect", tmp_path / "source", "--json", *options).ok().json() == layout
    assert run("inspect", bucket.uri("source"), "--json", *options, env=bucket.env()).ok().json() == layout
    assert tree(tmp_path / "source") == files


def test_the_text_gives_versions_findings_and_fixes(tmp_path):
    text = run("inspect", write_tree(tmp_path, REPOSITORY)).ok().stdout
    assert "format    triton\n" in text
    assert "m (onnxruntime): versions 1, 2; serves 2\n" in text
    assert "[unserved-versions]\n          Fix: " in text


def test_a_name_cannot_drive_the_terminal(tmp_path):
    result = run("inspect", write_tree(tmp_path, {"a\x1b[2J.pt": s.LFS_POINTER})).fails(
        Exit.BAD_LAYOUT, "LFS"
    )
    assert "\x1b" not in result.output


def test_a_uri_is_inspected_by_its_headers(bucket, proxy):
    header = b'{"w":{"dtype":"U8","shape":[99000000],"data_offsets":[0,99000000]}}'
    weights = len(header).to_bytes(8, "little") + header + bytes(20 * MIB)
    bucket.put(s.TRANSFORMER | {"model.safetensors": weights})
    run("inspect", bucket.uri(), env=bucket.env(proxy.url)).fails(Exit.BAD_LAYOUT, "needs at least 99000")
    assert proxy.sent(is_download) < 2 * MIB


def test_plan_shows_the_moves_and_reads_no_weights(bucket, proxy, dest):
    bucket.put({"digits.joblib": s.PICKLE})
    result = run("plan", bucket.uri("digits.joblib"), dest, "--server", "mlserver", env=bucket.env(proxy.url))
    result.ok("digits.joblib -> model.joblib")
    assert (proxy.sent(is_download), tree(dest)) == (0, {})


@pytest.mark.parametrize(
    ("server", "name", "content", "path"),
    [
        ("sklearnserver", "model", s.PICKLE, "model.joblib"),
        ("lgbserver", "iris.txt", s.LIGHTGBM, "model.bst"),
        ("triton", "net.pt", s.TORCHSCRIPT, "net/1/model.pt"),
    ],
)
def test_plan_foresees_a_move_that_a_name_leaves_open(tmp_path, server, name, content, path):
    assert deliver(tmp_path, {name: content}, "--server", server).files == {path: content}
    planned = run("plan", tmp_path / "source", "--server", server, "--json").ok().json()
    assert [file["path"] for file in planned["files"]] == [path]


def test_plan_shows_a_policy_edit(bucket):
    bucket.put(REPOSITORY)
    layout = (
        run("plan", bucket.uri(), "--version-policy", "all", "--json", env=bucket.env()).ok().json()["layout"]
    )
    assert [(change["action"], change["path"]) for change in layout["changes"]] == [
        ("edit", "m/config.pbtxt")
    ]
    assert layout["models"][0]["versions_served"] == [1, 2]
