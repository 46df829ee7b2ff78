"""Triton repositories: arranging one, its versions, and its config.pbtxt."""

import pytest

from tests.layout import samples as s
from tests.layout.samples import Delivery, deliver, under
from tests.support.command import Exit, run, tree
from tests.support.samples import tar_of

TRITON = ("--server", "triton")
CONFIG = b"""\
# version_policy: { all { } } would serve them all. Caf\xe9.
name: "resnet"  platform: 'onnxruntime' "_onnx"
input [ { name: "x" data_type: TYPE_FP32 dims: [ 2, 2 ] reshape { shape: [ 1, 4 ] } } ]
instance_group [ { name: "version_policy" count: 1, kind: KIND_CPU } ];
parameters { key: "note" value: { string_value: "version_policy { all {} } # }" } }
"""
PROGRAM = b"class TritonPythonModel:\n    pass\n"
RESNET = {"config.pbtxt": CONFIG} | {f"{n}/model.onnx": s.ONNX for n in (1, 2, 10)}
ENSEMBLE = b"""platform: "ensemble"
input { name: "x" data_type: TYPE_FP32 dims: [ 2, 2 ] } output { name: "y" data_type: TYPE_FP32 dims: 1 }
ensemble_scheduling { step [ { model_name: "resnet" model_version: %d
  input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } ] }"""


def model(config: bytes) -> dict[str, bytes]:
    return under("resnet", RESNET | {"config.pbtxt": config})


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({"net.onnx": s.ONNX, "net.data": b"w"}, [], {"net/1/model.onnx": s.ONNX, "net/1/net.data": b"w"}),
        ({"model.onnx": s.ONNX}, [], {"source/1/model.onnx": s.ONNX}),
        ({"traced.pt": s.TORCHSCRIPT}, ["--model-name", "m"], {"m/1/model.pt": s.TORCHSCRIPT}),
        (s.SAVED_MODEL, ["--model-name", "m"], under("m/1/model.savedmodel", s.SAVED_MODEL)),
        (under("m/4", s.SAVED_MODEL), [], under("m/4/model.savedmodel", s.SAVED_MODEL)),
        (
            {"m/1/a.onnx": s.ONNX, "m/2/b.onnx": s.ONNX},
            [],
            {"m/1/model.onnx": s.ONNX, "m/2/model.onnx": s.ONNX},
        ),
        (RESNET, [], under("resnet", RESNET)),
        ({"3/model.py": PROGRAM}, ["--model-name", "m"], {"m/3/model.py": PROGRAM}),
        (under("repo/resnet", RESNET) | {"repo/.ipynb_checkpoints/a": b""}, [], under("resnet", RESNET)),
        (
            {"config.pbtxt": CONFIG, "net.onnx": s.ONNX, "labels.txt": b"cat"},
            [],
            under("resnet", {"config.pbtxt": CONFIG, "1/model.onnx": s.ONNX, "labels.txt": b"cat"}),
        ),
        (
            under("resnet", {"config.pbtxt": CONFIG, "1/net.onnx": s.ONNX}),
            [],
            under("resnet", {"config.pbtxt": CONFIG, "1/model.onnx": s.ONNX}),
        ),
        (
            {"m/config.pbtxt": b'backend: "onnxruntime" default_model_filename: "a"', "m/1/a": s.ONNX},
            [],
            None,
        ),
        ({"m/config.pbtxt": b'backend: "vllm"', "m/1/model.json": b"{}"}, [], None),
    ],
)
def test_arranges(tmp_path, files, options, expected):
    assert deliver(tmp_path, files, *TRITON, *options).files == (expected or files)


@pytest.mark.parametrize(
    ("files", "options", "phrases"),
    [
        ({"a.onnx": s.ONNX, "b.onnx": s.ONNX}, [], ["a.onnx, b.onnx"]),
        (under("a/resnet", RESNET) | under("b/resnet", RESNET), [], ["2 model repositories", "a, b"]),
        (under("other", RESNET), [], ["names the model resnet, and its directory is other"]),
        (
            {"a/config.pbtxt": b"", "b/config.pbtxt": b'backend: "python"', "b/1/notes.md": b"#"},
            [],
            ["the model a has no version directory", "b/1/ has no model.py for the python backend"],
        ),
        ({"m/config.pbtxt": b"", "m/01/model.onnx": s.ONNX}, [], ["no leading zero"]),
        (model(CONFIG) | {"docs/a.md": b"#"}, [], ["docs/ has no config.pbtxt"]),
        ({"m/1/model.pt": s.STATE_DICT}, [], ["torch.jit.save"]),
        (model(b'name: "resnet"\ninput [ { dims: }\n'), [], ["line 2"]),
        (model(b'input [ { name: "a" }'), [], ["not valid protobuf text"]),
        (model(CONFIG), ["--version-policy", "7"], ["serves none"]),
        (model(CONFIG) | {"e/config.pbtxt": ENSEMBLE % 1}, [], ["needs version 1 of resnet"]),
    ],
)
def test_refuses(tmp_path, files, options, phrases):
    deliver(tmp_path, files, *TRITON, *options).refused(*phrases)


@pytest.mark.parametrize(
    ("policy", "served", "warnings"),
    [
        (b"", [10], ["unserved-versions"]),
        (b"version_policy: { all: {} }", [1, 2, 10], []),
        (b"version_policy < latest < num_versions: 2 > >", [2, 10], ["unserved-versions"]),
        (
            b"version_policy { specific { versions: 1 versions: [2, 0xa, 11] } }",
            [1, 2, 10],
            ["absent-versions"],
        ),
        (b"version_pinning { all {} }", [10], ["unknown-field", "unserved-versions"]),
    ],
)
def test_records_the_versions_present_and_served(tmp_path, policy, served, warnings):
    delivery = deliver(tmp_path, model(CONFIG + policy))
    (resnet,) = delivery.layout["models"]
    assert (resnet["name"], resnet["backend"]) == ("resnet", "onnxruntime")
    assert (resnet["versions_present"], resnet["versions_served"]) == ([1, 2, 10], served)
    assert delivery.codes() == warnings


@pytest.mark.parametrize(
    ("before", "policy", "after"),
    [
        (CONFIG, "all", CONFIG + b"version_policy: { all: {} }\n"),
        (b"# a\r\n# b", "latest:2", b"# a\r\n# b\r\nversion_policy: { latest: { num_versions: 2 } }\r\n"),
        (
            b"max_batch_size: 8 version_policy {\n latest { # }\n num_versions: 1 } }, # kept\n" + CONFIG,
            "10, 1",
            b"max_batch_size: 8 version_policy: { specific: { versions: [1, 10] } }, # kept\n" + CONFIG,
        ),
        (b"version_policy{all{}}", "all", b"version_policy{all{}}"),
    ],
)
def test_a_policy_changes_its_own_field_and_no_other_byte(tmp_path, before, policy, after):
    delivery = deliver(tmp_path, model(before), "--version-policy", policy)
    assert delivery.files == model(after)
    assert [change["action"] for change in delivery.layout["changes"]] == ["edit"] * (before != after)
    assert (tmp_path / "source/resnet/config.pbtxt").read_bytes() == before


def test_a_policy_never_reaches_the_shared_volume_that_files_link_to(tmp_path):
    options = ("--pvc-mount", str(tmp_path / "source"), "--version-policy", "all")
    delivery = deliver(tmp_path, RESNET, *TRITON, *options)
    assert delivery.files == model(CONFIG + b"version_policy: { all: {} }\n")
    assert (delivery.dest / "resnet/1/model.onnx").is_symlink()
    assert tree(tmp_path / "source") == RESNET


def test_the_name_in_the_config_wins_over_the_one_asked_for(tmp_path):
    delivery = deliver(tmp_path, RESNET, *TRITON, "--model-name", "other", "--version-policy", "all")
    assert (set(delivery.files), delivery.codes()) == (set(model(CONFIG)), ["name-mismatch"])


def test_a_byte_order_mark_is_removed(tmp_path):
    config = b'name: "resnet"\r\n'
    assert deliver(tmp_path, model(b"\xef\xbb\xbf" + config), *TRITON).files == model(config)


def test_a_policy_needs_a_repository(tmp_path):
    deliver(tmp_path, {"model.joblib": s.PICKLE}, "--version-policy", "all").refused(
        "not a Triton repository"
    )


def test_a_config_error_does_not_quote_the_line(tmp_path):
    delivery = deliver(
        tmp_path, model(b'parameters { key: "token" value { string_value "CANARY" } }'), *TRITON
    )
    delivery.refused("line 1")
    assert "CANARY" not in delivery.result.output


def test_an_ensemble_keeps_the_empty_version_directory_that_the_bucket_declares(bucket, dest):
    bucket.put(model(CONFIG) | {"e/config.pbtxt": ENSEMBLE % -1, "e/3/": b""})
    assert Delivery(run(bucket.uri(), dest, env=bucket.env()), dest).layout["servers"] == ["triton"]
    assert (dest / "e/3").is_dir()


def test_an_archives_top_directory_takes_the_models_name(bucket, dest):
    bucket.put({"export.tar.gz": tar_of(under("export", RESNET), "gz")})
    result = run(bucket.uri("export.tar.gz"), dest, *TRITON, env=bucket.env())
    assert Delivery(result, dest).files == under("resnet", RESNET)


def test_lost_and_found_would_stop_triton(tmp_path):
    (tmp_path / "dest/lost+found").mkdir(parents=True)
    deliver(tmp_path, model(CONFIG), *TRITON).result.fails(Exit.BAD_LAYOUT, "lost+found", "subPath")
