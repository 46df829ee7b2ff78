"""What the initializer makes of the variables that describe its server."""

import logging
import tomllib
from dataclasses import replace

import pytest

from initializer.core import documents
from initializer.core.environment import Environment
from initializer.core.settings import Settings
from initializer.discovery import discover
from initializer.servers.check import check_settings
from tests.support.tools import ROOT

DIGEST = "sha256:" + "ab" * 32
KSERVE = ("--model_name=iris", "--model_dir=/mnt/models", "--http_port=8080")
TRITON = "nvcr.io/nvidia/tritonserver:23.05-py3"
VLLM = "vllm/vllm-openai:v0.23.0"


def found(image, *arguments, destinations=("/mnt/models",), **variables):
    passed = {"server_image": image, "server_args": "\n".join(arguments), **variables}
    env = Environment({f"STORAGE_{name.upper()}": value for name, value in passed.items()})
    return discover(Settings.from_environment(env), env, [("s3://b/m", dest) for dest in destinations])


@pytest.mark.parametrize(
    ("image", "server"),
    [
        ("kserve/sklearnserver:v0.15.2", "sklearnserver"),
        ("gcr.io/kfserving/sklearnserver:v0.4.0", "sklearnserver"),
        ("docker.io/seldonio/sklearnserver:1.18.2", "seldon-sklearn"),
        ("mirror.example:5000/docker.io/kserve/xgbserver", "xgbserver"),
        ("mirror.example/hub/kserve-lgbserver:v0.15.2", "lgbserver"),
        ("mirror.example/seldonio_mlserver:1.3.5-sklearn", "mlserver"),
        (f"index.docker.io/kserve/sklearnserver@{DIGEST}", "sklearnserver"),
        ("mirror.example/tritonserver:24.10-py3", "triton"),
        ("ghcr.io/llm-d/llm-d-cuda:v0.9.0", "vllm"),
        ("team.example/sklearnserver:1", None),
        ("team.example/our-mlserver:1", None),
        ("kserve/sklearnserver/ours:1", None),
        ("seldonio/rclone-storage-initializer:1.18.2", None),
        (":@/", None),
    ],
)
def test_the_image_names_the_server(image, server):
    settings, discovered = found(image)
    assert (settings.server, discovered.image) == (server, image)
    assert (discovered.plain_because is None) == bool(server)


@pytest.mark.parametrize(
    ("image", "pin"),
    [
        ("kserve/sklearnserver:v0.8.0", "joblib==1.1.0"),
        ("kserve/sklearnserver:v0.15.0", "numpy==1.26.4"),
        ("kserve/sklearnserver:v0.15.2", "numpy==2.0.2"),
        (f"mirror.example:5000/kserve/sklearnserver:v0.11.2@{DIGEST}", "scikit-learn==1.3.0"),
        ("seldonio/mlserver:1.7.1-sklearn", "scikit-learn==1.5.2"),
        ("kfserving/sklearnserver:v0.1.2", "scikit-learn==0.20.3"),
        ("kserve/sklearnserver:latest", None),
        ("kserve/sklearnserver:v0.16.0-rc0", None),
        ("kserve/sklearnserver:v0.99.0", None),
        (f"kserve/sklearnserver@{DIGEST}", None),
        ("team.example/mlserver:1.7.1", None),
    ],
)
def test_only_a_known_release_gives_library_versions(image, pin):
    runtime = found(image)[0].runtime
    assert pin in runtime.split(",") if pin else runtime is None


def test_every_entry_of_the_table_is_a_usable_setting():
    table = tomllib.loads((ROOT / "initializer/discovery/images.toml").read_text())
    for name, entry in table.items():
        arguments = ["-m", "/mnt/models/a.gguf"] if entry.get("server") == "llamacpp" else []
        assert found(name, *arguments)[0].server == entry.get("server")
        for tag, pins in entry.get("libraries", {}).items():
            assert found(f"{name}:{tag}")[0].runtime == pins


@pytest.mark.parametrize(
    ("arguments", "variables", "name"),
    [
        (KSERVE, {"server_service": "other"}, "iris"),
        (("--model_name", "iris"), {}, "iris"),
        ((*KSERVE, "--model_name=last"), {}, "last"),
        (("bash", "-c", 'exec server --model_name="iris" $EXTRA'), {}, "iris"),
        ((), {"server_env": "MLSERVER_MODEL_NAME=iris", "server_service": "other"}, "iris"),
        (("--model_name=$(NAME)",), {"server_service": "iris"}, "iris"),
        (("--model_name=org/model",), {"server_service": "iris"}, "iris"),
        (("--model_name",), {}, None),
    ],
)
def test_the_models_name(arguments, variables, name):
    assert found("kserve/sklearnserver", *arguments, **variables)[0].model_name == name


def test_the_class_and_mlservers_runtime():
    assert found("kfserving/pytorchserver:v0.6.1", *KSERVE, "--model_class_name=Net")[0].model_class == "Net"
    variables = "MLSERVER_MODEL_IMPLEMENTATION=team.Model\nMLSERVER_MODEL_URI=/mnt/models"
    assert found("seldonio/mlserver:1.7.1", server_env=variables)[0].mlserver_runtime == "team.Model"


@pytest.mark.parametrize(
    ("image", "arguments", "destinations"),
    [
        (TRITON, ["tritonserver", "--model-repository", "/mnt/models/"], ["/mnt/models"]),
        (TRITON, ["--model-repository=/mnt/a", "--model-repository=/mnt/b"], ["/mnt/a", "/mnt/b"]),
        (TRITON, ["--model-store=/mnt/models"], ["/mnt/models", "/mnt/models/second"]),
        (VLLM, ["bash", "-c", 'eval "exec vllm serve /mnt/models \\\n  $ARGS"'], ["/mnt/models"]),
        (VLLM, ["--model=/mnt/models", "--chat-template=/mnt/models/chat.jinja"], ["/mnt/models"]),
        (
            VLLM,
            ["/mnt/models", "--lora-modules", '{"name":"a","path":"/mnt/lora/a"}'],
            ["/mnt/models", "/mnt/lora/a"],
        ),
        ("kserve/huggingfaceserver", ["--model_name=chat"], ["/mnt/models"]),
        ("kserve/huggingfaceserver", ["--lora-modules=a=/mnt/lora/a"], ["/mnt/models", "/mnt/lora/a"]),
        ("pytorch/torchserve-kfs:0.9.0", ["--model-store=/mnt/models/model-store"], ["/mnt/models"]),
        ("kserve/sklearnserver", [], ["/home/me/model"]),
    ],
)
def test_a_server_that_loads_each_destination_is_chosen(image, arguments, destinations):
    assert found(image, *arguments, destinations=destinations)[0].server


@pytest.mark.parametrize(
    ("image", "arguments", "options", "reason"),
    [
        ("kserve/sklearnserver:v0.8.0", KSERVE, {"server_role": "transformer"}, "transformer"),
        ("seldonio/mlserver:1.7.1", [], {"server_role": "explainer"}, "explainer"),
        (VLLM, ["/mnt/models"], {"server_role": "tokenizer"}, "tokenizer"),
        ("kserve/sklearnserver:v0.8.0", [*KSERVE, "--model_dir=/mnt/models/v2"], {}, "a path inside"),
        (VLLM, ["--model=/mnt/models/q4.gguf"], {}, "a path inside"),
        ("mlserver", [], {"server_env": "MLSERVER_MODEL_URI=file:///mnt/models/a.joblib"}, "a path inside"),
        (VLLM, ["/mnt/models"], {"server_env": "VLLM_ADDITIONAL_ARGS=--load-format dummy"}, "--load-format"),
        (VLLM, ["/mnt/models"], {"server_env": "A=--x \\\n --model /mnt/models/q4.gguf"}, "a path inside"),
        (VLLM, ["org/base", "--lora-modules", "a=/x", "b=/mnt/models"], {}, "only adapters"),
        (VLLM, ["/mnt/models", "--lora-modules=a=/mnt/a"], {"destinations": ["/mnt/a"]}, "only adapters"),
        (VLLM, ["--model=org/mnt/models"], {}, "not told to load /mnt/models"),
        (TRITON, ["--model-repository=s3://mnt/models"], {}, "not told to load /mnt/models"),
        (TRITON, ["--model-store=/mnt/models"], {"destinations": ["/mnt/models/a"]}, "not told to load"),
        ("kserve/xgbserver", KSERVE, {"destinations": ["/mnt/models", "/mnt/data"]}, "load /mnt/data"),
        (TRITON, ["--model-store=/mnt/models", "--model-control-mode", "EXPLICIT"], {}, "=explicit"),
        ("tensorflow/serving", ["/mnt/models", "--model_config_file=/etc/m"], {}, "--model-config-file"),
        ("kserve/huggingfaceserver", ["--model_id=org/model"], {}, "--model-id"),
    ],
)
def test_a_plain_copy_changes_no_setting(image, arguments, options, reason):
    settings, discovered = found(image, *arguments, only_needed="true", **options)
    assert settings == Settings()
    assert reason in discovered.plain_because
    assert discovered.settings == ()


def test_a_users_own_setting_wins():
    own = {"server": "mlserver", "runtime": "joblib==1.4.2", "model_name": "mine", "compat": "kserve"}
    replaced = "seldonio/rclone-storage-initializer:1.18.2"
    settings, discovered = found("kserve/sklearnserver:v0.8.0", *KSERVE, server_initializer=replaced, **own)
    assert (settings, discovered.settings) == (Settings(**own), ())
    assert found("team/transformer", server_role="transformer", server="triton")[0].server == "triton"


def test_a_flag_wins_too():
    env, flags = Environment({"STORAGE_SERVER_IMAGE": "kserve/xgbserver"}), Settings(server="lgbserver")
    assert discover(flags, env, [("a", "/mnt/models")])[0] == flags
    assert discover(replace(flags, server="auto"), env, [("a", "/mnt/models")])[0].server == "xgbserver"


@pytest.mark.parametrize(
    ("replaced", "compat"),
    [
        ("mirror.example/seldonio/rclone-storage-initializer:1.18.2", "rclone"),
        ("gcr.io/kfserving/storage-initializer:v0.4.0", "kfserving"),
        ("kserve/storage-initializer:v0.20.0", "kserve"),
    ],
)
def test_the_layout_is_that_of_the_initializer_that_was_replaced(replaced, compat):
    assert found("team/server", server_initializer=replaced)[0].compat == compat


@pytest.mark.parametrize(
    "options",
    [
        {"version_policy": "all"},
        {"server_service": "../up"},
        {"server_env": "MLSERVER_MODEL_IMPLEMENTATION={{.Labels.modelClass}}\n\n=\nx"},
        {"image_table": '["kserve/sklearnserver"]\nserver = "nonesuch"'},
        {"image_table": '["kserve/sklearnserver".libraries]\n"*" = "joblib"'},
    ],
)
def test_no_discovered_value_is_a_bad_setting(options):
    settings, discovered = found("kserve/sklearnserver", **options)
    check_settings(settings)
    assert bool(settings.server) != bool(discovered.plain_because)


def test_a_server_that_is_dropped_takes_its_libraries_with_it():
    assert found("kserve/sklearnserver:v0.8.0", version_policy="all")[0] == Settings(version_policy="all")


def test_arguments_and_variables_are_neither_logged_nor_stored(caplog):
    caplog.set_level(logging.DEBUG, "initializer")
    for secret_path in ("/etc/hunter2", "/mnt/models/hunter2"):
        arguments = (*KSERVE, "--api-key", "hunter2", "--model_name=hunter2!", f"--key-file={secret_path}")
        _, discovered = found("kserve/sklearnserver:v0.8.0", *arguments, server_env="KEY=hunter2")
        assert "hunter2" not in caplog.text + documents.to_json(discovered)
    assert "using --server sklearnserver, from the image" in caplog.text


TABLE = f"""\
["team/ranker"]
server = "mlserver"
libraries."*" = "scikit-learn==1.6.1"
["kserve/sklearnserver".libraries]
"{DIGEST}" = "joblib==1.1.0"
["kserve/xgbserver"]
server = ""
"""


@pytest.mark.parametrize("form", ["text", "file", "windows file"])
def test_an_operator_extends_the_table(tmp_path, form):
    file = tmp_path / "images.toml"
    file.write_bytes(TABLE.encode() if form == "file" else TABLE.replace("\n", "\r\n").encode("utf-8-sig"))
    table = {"image_table": TABLE if form == "text" else str(file)}
    ranker, _ = found("mirror.example/team/ranker:7", **table)
    assert (ranker.server, ranker.runtime) == ("mlserver", "scikit-learn==1.6.1")
    assert found(f"kserve/sklearnserver@{DIGEST}", **table)[0].runtime == "joblib==1.1.0"
    assert "scikit-learn==1.3.0" in found("kserve/sklearnserver:v0.11.2", **table)[0].runtime
    assert found("kserve/xgbserver", **table)[0].server is None


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        ("/nonexistent/images.toml", "No such file"),
        ("[a]\nserver = ", "Invalid value"),
        ("[a]\nsevrer = 'triton'", "a.sevrer"),
        ("[a]\nlibraries = 'joblib==1'", "a.libraries"),
        ("[a.libraries]\n1.5 = 'joblib==1'", "a.libraries.1"),
        ("server = 'triton'", "server"),
    ],
)
def test_a_bad_table_is_a_warning(caplog, table, fault):
    assert found("kserve/xgbserver", image_table=table)[0].server == "xgbserver"
    assert "STORAGE_IMAGE_TABLE is ignored" in caplog.text
    assert fault in caplog.text


@pytest.mark.parametrize("token", [None, "", "a.b.c", "a.e30.c", "a.W10.c"])
def test_auto_with_no_usable_token_is_a_warning(caplog, tmp_path, token):
    if token is not None:
        (tmp_path / "token").write_text(token)
    env = Environment({"KUBERNETES_SERVICE_HOST": "127.0.0.1", "STORAGE_SERVER_ACCOUNT_DIR": str(tmp_path)})
    assert discover(Settings(server="auto"), env, [("a", "b")]) == (Settings(), None)
    assert "automountServiceAccountToken" in caplog.text


def test_auto_outside_a_cluster_is_a_warning(caplog):
    assert discover(Settings(server="auto"), Environment({}), [("a", "b")]) == (Settings(), None)
    assert "this is not a pod" in caplog.text
