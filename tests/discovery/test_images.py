"""Pods as each server's own manuals write them."""

import pytest

from tests.discovery.test_certainty import outcome
from tests.discovery.test_discovery import DIGEST, KSERVE, found

LLAMA, SGLANG = "ghcr.io/ggml-org/llama.cpp:server-cuda", "lmsysorg/sglang:v0.5.20"
TEI, OVMS = "ghcr.io/huggingface/text-embeddings-inference:cpu-1.8", "openvino/model_server:2026.2"
RED_HAT = f"registry.redhat.io/rhoai/odh-vllm-cuda-rhel9@{DIGEST}"
VLLM = ["python", "-m", "vllm.entrypoints.openai.api_server", "--port=8080", "--model=/mnt/models"]
OVMS_ARGUMENTS = ["--model_name=a", "--model_path=/mnt/models", "--port=9000", "--rest_port=8080"]
GGUF = "/mnt/models/q4/chat.gguf"


@pytest.mark.parametrize(
    ("server", "container"),
    [
        ("llamacpp", (LLAMA, ["-m", GGUF, "--mmproj", "/mnt/models/mmproj-F16.gguf"])),
        ("llamacpp", (LLAMA, ["/app/llama-server", "--model", GGUF])),
        ("llamacpp", (LLAMA, [], f"LLAMA_ARG_MODEL={GGUF}")),
        ("sglang", (SGLANG, ["python3", "-m", "sglang.launch_server", "--model-path", "/mnt/models"])),
        ("sglang", (SGLANG, ["sglang", "serve", "/mnt/models", "--tp=2"])),
        ("tei", (TEI, ["--model-id", "/mnt/models", "--pooling=mean"])),
        ("tei", (TEI, [], "MODEL_ID=/mnt/models")),
        ("ovms", (OVMS, OVMS_ARGUMENTS)),
        ("ovms", (f"quay.io/modh/openvino_model_server@{DIGEST}", OVMS_ARGUMENTS)),
        ("ovms", ("registry.redhat.io/rhoai/odh-openvino-model-server-rhel9", OVMS_ARGUMENTS)),
        ("predictiveserver", ("kserve/predictiveserver:v0.20.0", [*KSERVE, "--framework=xgboost"])),
        ("vllm", (RED_HAT, VLLM)),
        ("vllm", ("quay.io/modh/vllm:rhoai-2.20-cuda", VLLM)),
        ("vllm", ("registry.redhat.io/rhaiis/vllm-rocm-rhel9:3.2.5", ["--model", "/mnt/models"])),
        ("vllm", ("ghcr.io/llm-d/llm-d-cpu:v0.9.0", ["vllm", "serve", "/mnt/models"])),
    ],
    ids=str,
)
def test_the_server_and_its_path_are_found(server, container):
    image, arguments, *variables = container
    settings, _ = found(image, *arguments, server_env="".join(variables), server_initializer="stock")
    assert (settings.server, settings.model_file) == (server, "q4/chat.gguf" if image == LLAMA else None)
    assert outcome(*container) == "certain"


@pytest.mark.parametrize(
    "container",
    [
        (LLAMA, ["--models-dir", "/mnt/models"]),
        (LLAMA, ["-m", GGUF, "-md", "draft.gguf"]),
        (LLAMA, ["-m", GGUF, "--lora", "/mnt/models/adapter.gguf"]),
        (LLAMA, ["-m", GGUF, "--model-url", "https://example.com/chat.gguf"]),
        (LLAMA, ["-m", GGUF], "", "LLAMA_ARG_HF_REPO"),
        (LLAMA, ["-m", "/opt/base.gguf", "--lora", GGUF]),
        (LLAMA, ["-hf", "org/chat"], "LLAMA_CACHE=/mnt/models"),
        (LLAMA, ["sh", "-c", f"cat /mnt/parts/* > {GGUF} && /app/llama-server -m {GGUF}"]),
        (LLAMA, ["sh", "-c", "/app/llama-server -m /mnt/models/*.gguf"]),
        (LLAMA, ["sh", "-c", "/app/llama-server -m $(ls /mnt/models/*.gguf)"]),
        (SGLANG, ["sglang", "serve", "--model-path", "/mnt/models/chat.gguf"]),
        (SGLANG, ["sglang", "serve", "/mnt/models", "--tokenizer-path", "org/chat"]),
        (SGLANG, ["sglang", "serve", "/mnt/models", "--model-type", "diffusion"]),
        (SGLANG, ["python3", "-m", "sglang_router.launch_router", "--model-path", "/mnt/models"]),
        (TEI, ["--model-id", "org/encoder"], "HUGGINGFACE_HUB_CACHE=/mnt/models"),
        (TEI, ["--model-id", "/mnt/models/encoder"]),
        (OVMS, ["--config_path", "/mnt/models/config.json"]),
        (OVMS, ["--model_name=a", "--model_path=/mnt/models/model.onnx"]),
        (OVMS, [*OVMS_ARGUMENTS, "--task", "text_generation"]),
        (OVMS, [*OVMS_ARGUMENTS, "--model_version_policy", '{"all": {}}']),
        (RED_HAT, [*VLLM, "--hf-overrides", '{"model_type": "llama"}']),
        (RED_HAT, ["python3", "-m", "vllm_tgis_adapter", "--model=/mnt/models"]),
        ("registry.redhat.io/rhaiis/vllm-spyre-rhel9:3.2.5", ["--model=/mnt/models"]),
    ],
    ids=str,
)
def test_a_pod_that_loads_its_model_in_another_way_is_left_alone(container):
    assert outcome(*container) != "certain"


def test_an_operator_changes_one_name_of_an_entry_and_not_the_others():
    table = 'llm-d-cpu = { server = "" }\nours = { aliases = ["also-ours"], server = "tei" }'
    servers = [
        found(image, image_table=table)[0].server for image in ("llm-d-cpu", "llm-d-rocm", "also-ours")
    ]
    assert servers == [None, "vllm", "tei"]
