"""--server moves what is unambiguous, and refuses what the server could not load."""

import json

import pytest

import initializer
from tests.layout import samples as s
from tests.layout.examining import without
from tests.layout.samples import Delivery, deliver, under
from tests.support.command import Exit, manifest, manifest_files, run, write_tree
from tests.support.samples import noise, zip_of

SETTINGS = "model-settings.json"
CLUTTER = {
    "__MACOSX/export/._digits.joblib": s.APPLE_DOUBLE,
    "export/._digits.joblib": s.APPLE_DOUBLE,
    "export/.ipynb_checkpoints/old.joblib": s.PICKLE,
    ".DS_Store": b"\0\0\0\1Bud1",
}
SHARD = "variables/variables.data-00000-of-00001"
MLFLOW = {"MLmodel": s.MLMODEL, "model.pkl": s.PICKLE}
TORCH = {"model.pt": s.STATE_DICT, "net.py": s.NET}
SNAPSHOT = b'model_snapshot={"models":{"m":{"1.0":\\\n  {"marName":"m.mar"}}}}\r\n'


def settings(runtime="mlserver_sklearn.SKLearnModel", **parameters):
    return json.dumps({"name": "m", "implementation": runtime, "parameters": parameters}).encode()


ARRANGED = [
    ("sklearnserver", {"a.pkl": s.PICKLE, "old/b.pkl": s.PICKLE}, None),
    (
        "huggingface",
        under("final", s.TRANSFORMER) | {"params.json": b"{}"},
        s.TRANSFORMER | {"params.json": b"{}"},
    ),
    (
        "mlserver",
        under("export", {"settings.json": b"{}", SETTINGS: settings(), "a.pkl": s.PICKLE}),
        {"settings.json": b"{}", SETTINGS: settings(), "model.joblib": s.PICKLE},
    ),
    ("seldon-sklearn", {"export/digits.joblib": s.PICKLE} | CLUTTER, {"model.joblib": s.PICKLE}),
    ("seldon-sklearn", {"model.joblib": s.PICKLE, "scaler.pkl": s.PICKLE}, None),
    ("sklearnserver", {"model": s.PICKLE}, {"model.joblib": s.PICKLE}),
    ("sklearnserver", {"v2/iris.pkl": s.PICKLE}, {"model.pkl": s.PICKLE}),
    ("sklearnserver", {"a/x.joblib": s.PICKLE, "b/y.pkl": s.PICKLE}, None),
    ("seldon-xgboost", {"xgboost-model": s.XGBOOST_JSON}, {"model.json": s.XGBOOST_JSON}),
    ("seldon-xgboost", {"iris.ubj": s.XGBOOST_BINARY}, {"model.bst": s.XGBOOST_BINARY}),
    ("xgbserver", {"iris.json": s.XGBOOST_JSON}, None),
    ("lgbserver", {"model.txt": s.LIGHTGBM}, {"model.bst": s.LIGHTGBM}),
    ("mlserver", {SETTINGS: settings(uri="./digits.joblib"), "digits.joblib": s.PICKLE}, None),
    ("mlserver", {SETTINGS: settings("custom.Runtime"), "custom.py": b""}, None),
    (
        "mlserver",
        under("m", {SETTINGS: settings(uri="."), "digits.joblib": s.PICKLE}),
        under("m", {SETTINGS: settings(uri="."), "model.joblib": s.PICKLE}),
    ),
    ("tfserving", s.SAVED_MODEL, under("1", s.SAVED_MODEL)),
    ("tfserving", under("export/1700000000", s.SAVED_MODEL), under("1700000000", s.SAVED_MODEL)),
    ("mlflow", under("artifacts/model", MLFLOW), MLFLOW),
    ("huggingface", under("snapshots/0a1b", s.TRANSFORMER), s.TRANSFORMER),
    (
        "transformers",
        {
            "config.json": s.TRANSFORMER["config.json"],
            "tuned.safetensors": s.safetensors(),
            "vocab.txt": b"a",
        },
        s.TRANSFORMER,
    ),
    ("pytorchserver", {"cifar.pth": s.STATE_DICT, ".net.py": s.NET, "._net.py": s.APPLE_DOUBLE}, TORCH),
    (
        "pytorchserver",
        {"model.pt": s.STATE_DICT, "a.v2-b.py": s.NET},
        {"model.pt": s.STATE_DICT, "a_v2_b.py": s.NET},
    ),
    (
        "torchserve",
        {"m.mar": s.ARCHIVE, "config.properties": SNAPSHOT},
        {"model-store/m.mar": s.ARCHIVE, "config/config.properties": SNAPSHOT},
    ),
]

REFUSED = [
    ("seldon-sklearn", {"scaler.pkl": s.PICKLE, "m/model.joblib": s.PICKLE}, "m/model.joblib, scaler.pkl"),
    ("seldon-sklearn", {"a.joblib": s.PICKLE, "b.pkl": s.PICKLE}, "a.joblib, b.pkl"),
    ("seldon-sklearn", {"a/model.joblib": s.PICKLE, "b/model.joblib": s.PICKLE}, "a/model.joblib, b/model"),
    ("seldon-sklearn", {"model.joblib": b""}, "model.joblib is empty"),
    ("seldon-sklearn", {"model.joblib": noise(99)}, "no format that we know"),
    ("seldon-sklearn", {"notes.md": b"#"} | CLUTTER, "it holds notes.md"),
    ("seldon-sklearn", {"a.pkl": s.PICKLE, "model.joblib/notes.md": b"#"}, "in the way"),
    ("sklearnserver", {"model.joblib": s.PICKLE, "scaler.pkl": s.PICKLE}, "model.joblib, scaler.pkl"),
    ("sklearnserver", {"a/x.pkl": s.PICKLE, "b/x.pkl": s.PICKLE, "docs/a.md": b"#"}, "docs/ has no file"),
    ("xgbserver", {"model.bst": s.XGBOOST_BINARY, "old.json": s.XGBOOST_JSON}, "model.bst, old.json"),
    ("xgbserver", {"model.bst": s.PICKLE}, "is in the pickle format"),
    ("lgbserver", {"model.bst": s.XGBOOST_BINARY}, "is in the xgboost format"),
    ("mlserver", {"a.joblib": s.PICKLE, "b.bst": s.XGBOOST_BINARY}, "a.joblib, b.bst"),
    ("mlserver", {SETTINGS: settings(uri="/mnt/models/gone.pkl"), "a.pkl": s.PICKLE}, "points at gone.pkl"),
    ("mlserver", {SETTINGS: b"[]", "a.pkl": s.PICKLE}, "holds no object"),
    ("tfserving", under("a", s.SAVED_MODEL) | under("b/1", s.SAVED_MODEL), "a, b"),
    ("tfserving", under("1", s.SAVED_MODEL) | {"2/assets/a": b""}, "2/ has no saved_model.pb"),
    ("tfserving", without(s.SAVED_MODEL, SHARD), f"missing: 1/{SHARD}"),
    ("mlflow", {"MLmodel": s.MLMODEL}, "names model.pkl"),
    ("mlflow", {"MLmodel": b"flavors:\n  sklearn: {}\n"}, "no python_function"),
    ("mlflow", {"MLmodel": b"flavors: [\n"}, "not valid YAML"),
    ("huggingface", {"config.json": b'{"model_type": "bert"}'}, "no model.safetensors"),
    ("huggingface", s.TRANSFORMER | {"config.json": b"{}"}, "no model_type"),
    (
        "huggingface",
        under("checkpoint-1", s.TRANSFORMER) | under("checkpoint-2", s.TRANSFORMER),
        "checkpoint-2",
    ),
    ("huggingface", {"config.json": b"{}", "m-00001-of-00002.safetensors": s.safetensors()}, "1 of 2 shards"),
    ("pytorchserver", {"model.pt": s.STATE_DICT}, "no .py file"),
    ("pytorchserver", TORCH | {"__init__.py": b""}, "__init__.py, net.py"),
    ("pytorchserver", TORCH | {"net.py": b"def f():\n    class Net: pass\n"}, "defines no class"),
    ("pytorchserver", TORCH | {"net.py": b"\nclass Net(:\n"}, "not valid Python (line 2)"),
    ("pytorchserver", TORCH | {"model.pt": s.TORCHSCRIPT}, "is in the torchscript format"),
    ("torchserve", {"model.pt": s.STATE_DICT}, "torch-model-archiver"),
    ("torchserve", {"other.mar": s.ARCHIVE, "config.properties": SNAPSHOT}, "names m.mar"),
]


@pytest.mark.parametrize(("server", "files", "expected"), ARRANGED)
def test_arranges(tmp_path, server, files, expected):
    delivery = deliver(tmp_path, files, "--server", server)
    assert delivery.files == (expected or files)
    assert delivery.layout["server"] in delivery.layout["servers"]
    # The recorded changes alone lead from the source's paths to the published ones.
    changes = delivery.layout["changes"]
    gone = {change["moved_from"] or change["path"] for change in changes}
    added = {change["path"] for change in changes if change["action"] == "move"}
    assert (files.keys() - gone) | added == delivery.files.keys()


@pytest.mark.parametrize(("server", "files", "phrase"), REFUSED)
def test_refuses(tmp_path, server, files, phrase):
    deliver(tmp_path, files, "--server", server).refused(phrase)


@pytest.mark.parametrize(
    ("files", "runtime", "uri"),
    [
        ({"digits.joblib": s.PICKLE}, "mlserver_sklearn.SKLearnModel", "./model.joblib"),
        (
            {"iris.json": s.XGBOOST_JSON, "metrics.json": b"{}"},
            "mlserver_xgboost.XGBoostModel",
            "./model.json",
        ),
        ({"model.bst": s.LIGHTGBM}, "mlserver_lightgbm.LightGBMModel", "./model.bst"),
        (under("model", MLFLOW), "mlserver_mlflow.MLflowRuntime", "."),
    ],
)
def test_mlserver_gets_settings_when_asked(tmp_path, files, runtime, uri):
    delivery = deliver(
        tmp_path, files, "--server", "mlserver", "--model-name", "iris", "--mlserver-runtime=auto"
    )
    expected = {"name": "iris", "implementation": runtime, "parameters": {"uri": uri}}
    assert json.loads(delivery.files[SETTINGS]) == expected
    assert (delivery.dest / uri).exists()
    assert manifest_files(delivery.dest)[SETTINGS]["verified_by"] == "generated"
    assert ("create", SETTINGS) in [
        (change["action"], change["path"]) for change in delivery.layout["changes"]
    ]


def test_the_class_is_checked_by_name_and_its_file_is_never_run(tmp_path):
    files = TORCH | {"net.py": f"open({str(tmp_path / 'ran')!r}, 'w')\n".encode() + s.NET}
    server = ("--server", "pytorchserver")
    deliver(tmp_path, files, *server, "--model-class", "Cifar").refused("defines Net", "needs Cifar")
    assert deliver(tmp_path, files, *server, "--model-class", "Net").codes() == []
    assert deliver(tmp_path, files, *server, dest="unnamed").codes() == ["class-name"]
    assert not (tmp_path / "ran").exists()


def test_a_zip_from_a_mac_loses_its_wrapper_and_its_clutter(bucket, dest):
    bucket.put({"digits.zip": zip_of({"export/digits.joblib": s.PICKLE} | CLUTTER)})
    result = run(bucket.uri("digits.zip"), dest, env=bucket.env() | {"STORAGE_SERVER": "sklearnserver"})
    assert Delivery(result, dest).files == {"model.joblib": s.PICKLE}


def test_a_restart_keeps_the_arrangement_and_another_server_replaces_it(tmp_path):
    files = {"digits.pkl": s.PICKLE}
    first = deliver(tmp_path, files, "--server", "mlserver").layout
    run(tmp_path / "source", tmp_path / "dest", "--server", "mlserver").ok()
    assert manifest(tmp_path / "dest")["layout"] == first
    run("verify", tmp_path / "dest").ok()
    assert deliver(tmp_path, files, "--server", "sklearnserver").files == files


def test_a_file_already_in_the_destination_counts_as_the_server_would_count_it(tmp_path):
    write_tree(tmp_path / "dest", {"old.pkl": s.PICKLE})
    delivery = deliver(tmp_path, {"model.joblib": s.PICKLE}, "--server", "sklearnserver")
    delivery.result.ok("moved old.pkl", "it would hide the model")
    assert [name for name in delivery.files if name.endswith((".pkl", ".joblib"))] == ["model.joblib"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--server", "tritn"], "triton, tfserving"),
        (["--model-name", "../m"], "cannot be a model's name"),
        (["--version-policy", "latest:0"], "latest:N"),
        (["--version-policy", "all", "--server", "mlserver"], "is for Triton"),
        (["--runtime", "scikit-learn>=1"], "one version"),
        (["--runtime", "numpy==1.26,numpy==2.0"], "one version"),
    ],
)
def test_a_bad_option_fails_before_the_source_is_asked(tmp_path, options, phrase):
    run(tmp_path / "absent", tmp_path / "dest", *options).fails(Exit.BAD_CONFIG, phrase)


@pytest.mark.parametrize(("image", "name"), [("v0.8.0", "model.ubj"), ("v0.15.2", "churn.ubj")])
def test_a_lone_file_is_renamed_only_for_a_release_that_needs_it(tmp_path, dest, image, name):
    source = write_tree(tmp_path / "m", {"churn.ubj": s.XGBOOST_BINARY})
    env = {"STORAGE_SERVER_IMAGE": f"kserve/xgbserver:{image}", "STORAGE_SERVER_ARGS": f"--model_dir={dest}"}

    layout = initializer.download(source, dest, env=env).layout

    assert (layout.server, layout.path) == ("xgbserver", name)
    assert [finding for finding in layout.findings if finding.severity != "info"] == []
