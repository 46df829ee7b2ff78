"""Nothing is moved, written or refused unless the path that the server opens is certain."""

import json

import pytest

from tests.discovery.test_discovery import KSERVE, TRITON, VLLM, found
from tests.layout import samples as s
from tests.layout.samples import under
from tests.support.command import Exit, manifest, tree, write_tree
from tests.support.warm import forked

TF, MLSERVER, TORCHSERVE = "tensorflow/serving:2.19.0", "seldonio/mlserver:1.7.1", "pytorch/torchserve-kfs"
SKLEARN, HUGGING_FACE = "kserve/sklearnserver", "kserve/huggingfaceserver"
URI = "STORAGE_URI=/mnt/models"
IMPLEMENTATION = "MLSERVER_MODEL_IMPLEMENTATION=mlserver_sklearn.SKLearnModel"
LLM_SCRIPT = (
    'V=$(vllm --version)\nA="--x"\neval "exec vllm serve /mnt/models \\\n ${A} ${VLLM_ADDITIONAL_ARGS} $@"'
)


def outcome(image, arguments, variables="", withheld=""):
    """Naming the initializer says that the arguments are known, even if there are none."""
    facts = {"server_env": variables, "server_withheld_env": withheld, "server_initializer": "stock"}
    settings, discovered = found(image, *arguments, only_needed="true", **facts)
    verdict = "plain" if not settings.server else "uncertain" if discovered.uncertain_because else "certain"
    assert settings.only_needed == (verdict == "certain")
    return verdict


@pytest.mark.parametrize(
    "container",
    [
        (VLLM, ["--model=$(STORAGE_URI)"], URI),
        (VLLM, ["--model", "$(DIR)/"], f"{URI}\nDIR=$(STORAGE_URI)"),
        (VLLM, ["/mnt/models", "--api-key", "$(KEY)", "--port=$(PORT)"], "", "KEY PORT *"),
        (VLLM, ["python", "-m", "vllm.entrypoints.openai.api_server", "--model=/mnt/models"]),
        (VLLM, ["sh", "-c", 'exec vllm serve "${STORAGE_URI}" --port $PORT'], URI, "PORT"),
        (VLLM, ["/bin/bash", "-c", LLM_SCRIPT, "--", "--max-model-len=9"], "", "HOME HF_HUB_CACHE"),
        (TF, ["/usr/bin/tensorflow_model_server", "--model_base_path=/mnt/models"], "MODEL_NAME=a", "*"),
        (TF, [], "MODEL_BASE_PATH=/mnt\nMODEL_NAME=models"),
        (TRITON, ["tritonserver", "--model-store=/mnt/models", "--model-repository=/opt/more"]),
        (MLSERVER, [], f"{IMPLEMENTATION}\nMLSERVER_MODEL_URI=/mnt/models", "MLSERVER_HTTP_PORT"),
        (MLSERVER, ["mlserver", "start", "/mnt/models"]),
        (SKLEARN, ["python", "-m", "sklearnserver", *KSERVE]),
        (HUGGING_FACE, ["--model_name=chat"], "", "HF_TOKEN *"),
        (TORCHSERVE, ["torchserve", "--start", "--ts-config=/mnt/models/config/config.properties"]),
    ],
    ids=str,
)
def test_the_path_is_certain(container):
    assert outcome(*container) == "certain"


@pytest.mark.parametrize(
    "container",
    [
        (VLLM, ["--model=$(STORAGE_URI)/awq"], URI),
        (VLLM, ["sh", "-c", 'vllm serve "$STORAGE_URI"/awq'], URI),
        (VLLM, ["sh", "-c", "vllm serve '/mnt/models'/awq"]),
        (VLLM, ["sh", "-c", "cd /mnt/models && vllm serve awq"]),
        (VLLM, ["sh", "-c", "DIR=$DIR/awq; vllm serve /tmp/copy"], "DIR=/mnt/models"),
        (VLLM, ["--model=org/chat"], "HF_HOME=/mnt/models"),
        (VLLM, ["--model=/mnt/models", "--model=org/chat"]),
        (VLLM, ["/mnt/models", "--config", "/etc/vllm.yaml"]),
        (VLLM, [], URI),
        (TF, [], "MODEL_BASE_PATH=/mnt/models\nMODEL_NAME=ranker"),
        (TF, ["--enable_batching"], "MODEL_BASE_PATH=/mnt/models", "MODEL_NAME"),
        (TF, [], URI),
        (TRITON, ["tritonserver", "--model-repository=$(STORAGE_URI)/repository"], URI),
        (TRITON, ["tritonserver", "--model-repository=/mnt"], URI),
        (TRITON, ["tritonserver", "--model-store=/mnt/models", "--model-control-mode=$(MODE)"]),
        (MLSERVER, [], f"{URI}\nMLSERVER_MODEL_URI=$(STORAGE_URI)/iris.joblib"),
        (MLSERVER, ["mlserver", "start", "/opt/models"]),
        (SKLEARN, [*KSERVE, "--model_dir=/opt/model"]),
        (TORCHSERVE, ["torchserve", "--start", "--model-store=/mnt/models"]),
        (TORCHSERVE, ["torchserve", "--start", "--ts-config=/etc/torchserve.properties"]),
    ],
    ids=str,
)
def test_the_server_opens_another_path(container):
    assert outcome(*container) == "plain"


@pytest.mark.parametrize(
    "container",
    [
        (VLLM, ["--model=$(MODEL)"], URI, "MODEL"),
        (VLLM, ["--model=/mnt/models", "$(EXTRA)"]),
        (VLLM, ["--model=/mnt/models", "--chat-template=$(DIR)/chat.jinja"]),
        (VLLM, ["sh", "-c", "DIR=$(cat /etc/dir); vllm serve $DIR"], "DIR=/mnt/models"),
        (VLLM, ["sh", "-c", "vllm serve ${DIR:-/opt}/awq"], URI),
        (VLLM, ["sh", "-c", "vllm serve /mnt/models $(cat /etc/flags)"]),
        (VLLM, ["sh", "-c", "cd /mnt/models && mv awq/* . && vllm serve /mnt/models"]),
        (VLLM, ["/bin/bash", "-c", LLM_SCRIPT], "", "VLLM_ADDITIONAL_ARGS"),
        (VLLM, ["/bin/bash", "-c", LLM_SCRIPT], "", "*"),
        (VLLM, ["python", "/app/serve.py", "--model=/mnt/models"]),
        (VLLM, ["--model=/mnt/models", "x" * 30_000]),
        (TF, [], "MODEL_BASE_PATH=$(BASE)\nMODEL_NAME=models"),
        (TRITON, ["sh", "/scripts/start.sh"], URI),
        (TRITON, ["tritonserver", "--model-repository=."], URI),
        (MLSERVER, [], IMPLEMENTATION, "MLSERVER_MODEL_URI"),
        (MLSERVER, [], "MLSERVER_MODEL_URI=/mnt/models", "MLSERVER_MODEL_IMPLEMENTATION"),
        (MLSERVER, ["sh", "-c", "export MLSERVER_MODEL_URI=$(find-model); mlserver start /mnt/models"]),
        (SKLEARN, ["python", "/app/serve.py", *KSERVE]),
        (HUGGING_FACE, ["--model_dir=$(DIR)"]),
        ("seldonio/sklearnserver:1.18.2", [], "", "PREDICTIVE_UNIT_PARAMETERS"),
    ],
    ids=lambda container: str(container)[:120],
)
def test_the_path_is_uncertain(container):
    assert outcome(*container) == "uncertain"


def test_the_destination_that_is_arranged_must_be_the_servers_model():
    arguments, destinations = ["/mnt/base", "--lora-modules=a=/mnt/models"], ["/mnt/base", "/mnt/models"]
    assert found(VLLM, *arguments, destinations=destinations)[0].server is None


def test_variables_that_multiply_each_other_are_bounded():
    variables = "\n".join(["V0=/mnt/x", *(f"V{n + 1}={f'$(V{n})' * 10}" for n in range(30))])
    assert outcome(VLLM, ["--model=/mnt/models", "$(V30)"], variables) == "uncertain"


@pytest.fixture
def deliver(tmp_path, dest):
    def run_with(files, image, *options, **facts):
        env = {f"STORAGE_SERVER_{name.upper()}": value for name, value in {"image": image, **facts}.items()}
        return forked(write_tree(tmp_path / "source", files), dest, *options, env=env)

    return run_with


@pytest.mark.parametrize(
    ("files", "image", "arguments", "variables"),
    [
        (under("awq", s.TRANSFORMER), VLLM, "--model=$(STORAGE_URI)/awq", "STORAGE_URI={}"),
        (under("awq", s.TRANSFORMER), VLLM, "--model=$(FROM_A_SECRET)", "STORAGE_URI={}"),
        (under("ranker/1", s.SAVED_MODEL), TF, "", "MODEL_BASE_PATH={}\nMODEL_NAME=ranker"),
        ({"model.joblib": s.PICKLE}, MLSERVER, "", "MLSERVER_MODEL_NAME=churn\nMLSERVER_MODEL_URI={}"),
    ],
)
def test_a_model_that_loads_is_left_as_it_is(deliver, dest, files, image, arguments, variables):
    deliver(files, image, args=arguments, env=variables.format(dest), service="churn-v2").ok()
    assert tree(dest) == files


@pytest.mark.parametrize("options", [(), ("--no-enforce",), ("--server", "mlserver")], ids=str)
def test_a_services_name_is_not_written_into_its_model(deliver, dest, options):
    files, digests = {"model.joblib": s.PICKLE}, set()
    for service in ("churn-v2", "churn-v3"):
        deliver(files, "seldonio/mlserver", *options, service=service, role="predictor").ok()
        assert tree(dest) == files
        digests.add(manifest(dest)["digest"])
    assert len(digests) == 1


@pytest.mark.parametrize(("facts", "name"), [({"initializer": "stock"}, "churn"), ({}, None)])
def test_a_settings_file_that_was_asked_for_gets_a_name_only_if_the_server_has_none(
    deliver, dest, facts, name
):
    deliver({"model.joblib": s.PICKLE}, MLSERVER, "--mlserver-runtime", "auto", service="churn", **facts).ok()
    assert json.loads(tree(dest)["model-settings.json"]).get("name") == name


@pytest.mark.parametrize(
    ("files", "image", "server", "arranged"),
    [
        (under("awq", s.TRANSFORMER), "vllm/vllm-openai", "vllm", s.TRANSFORMER),
        ({"iris.joblib": s.PICKLE}, "seldonio/mlserver", "mlserver", {"model.joblib": s.PICKLE}),
    ],
)
def test_without_the_arguments_a_model_is_arranged_only_on_request(
    deliver, dest, files, image, server, arranged
):
    deliver(files, image, service="a").ok("arguments and variables are not known", f"--server {server}")
    assert (tree(dest), manifest(dest)["layout"]["server"]) == (files, server)
    deliver(files, image, "--server", server, service="a").ok()
    assert tree(dest) == arranged


def test_without_the_arguments_damage_and_a_library_that_cannot_load_the_model_are_refused(deliver):
    deliver({"model.joblib": s.PICKLE[:-3]}, SKLEARN, service="a").fails(Exit.BAD_LAYOUT, "model.joblib")
    files = {"model.joblib": s.dumped(s.fitted_tree())}
    deliver(files, f"{SKLEARN}:v0.8.0", service="a").fails(Exit.BAD_LAYOUT, "joblib 1.1.0")


@pytest.mark.parametrize("options", [(), ("--server", "vllm")], ids=str)
def test_a_server_for_text_alone_needs_no_processor(deliver, dest, options):
    files = s.TRANSFORMER | {"config.json": b'{"model_type": "gemma3", "vision_config": {"a": 1}}'}
    deliver(files, VLLM, *options, args=dest).fails(Exit.BAD_LAYOUT, "preprocessor_config.json")
    deliver(files, VLLM, *options, args=f"{dest}\n--language-model-only").ok()
    assert (tree(dest), manifest(dest)["layout"]["server"]) == (files, "vllm")
