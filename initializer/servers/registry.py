"""The table of model servers. To add a server, write a subclass of Server and add one row to SERVERS.

A row holds what must be known without importing the server's module, which is imported only on use.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from initializer.core.settings import Settings
from initializer.servers.base import Server


@dataclass(frozen=True)
class LaunchSpec:
    """How a server's container starts it. Discovery reads a pod's arguments and variables by this."""

    # A regular expression for the words that start the server. The default matches nothing.
    program: str = "(?!)"
    # The flags and variables that hold a path, each with the path inside DEST that our rules expect there.
    path_flags: Mapping[str, str] = field(default_factory=dict)
    path_variables: Mapping[str, str] = field(default_factory=dict)
    # Variables that the entrypoint joins into a path unless a flag gives one, each with the image's default.
    path_parts: Mapping[str, str] = field(default_factory=dict)
    # The word after the program is a path, unless it is a flag.
    has_positional_path: bool = False
    # The image's entrypoint takes a path too, so a first word that is not a shell or a script is that path.
    entrypoint_takes_path: bool = False
    # The path names one file inside DEST, which discovery passes on as --model-file.
    opens_file: bool = False
    # Each path adds a repository, and does not replace the one before it.
    takes_several_paths: bool = False
    # Other variables that decide what is loaded.
    other_variables: tuple[str, ...] = ()
    # The variable from which the server takes its model's name.
    name_variable: str = ""
    # The flag or variable from which each of our options is discovered, by the option's field in Settings.
    option_flags: Mapping[str, str] = field(default_factory=dict)
    option_variables: Mapping[str, str] = field(default_factory=dict)
    # Flags that can turn off image and audio input, so that the model needs no processor.
    text_only_flags: tuple[str, ...] = ()
    # For a server that can reload: its default HTTP port, and the flag and variable that set another.
    port: int | None = None
    port_flag: str = ""
    port_variable: str = ""
    # The flag and variable that make it require an API key.
    key_flag: str = ""
    key_variable: str = ""
    # The flag and the variables without which it refuses requests to reload.
    reload_flag: str = ""
    reload_variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerSpec:
    """One row of the table."""

    # The value for --server.
    name: str
    # The subclass of Server, as "module:Class" inside this package.
    rules: str
    # A model in one of these formats is checked against this server, even if none is named. A server that
    # only repeats another's verdict, or that suits few models in its format, has none.
    formats: tuple[str, ...]
    # Other values for --server. Any name may also start with "kserve-", as KServe's runtimes do.
    aliases: tuple[str, ...] = ()
    # The fields of Settings that only this server reads.
    options: tuple[str, ...] = ()
    # The name of a configuration file that only this server reads.
    config_file: str = ""
    launch: LaunchSpec = field(default_factory=LaunchSpec)

    def load(self) -> Server:
        server: Server = pkgutil.resolve_name(f"{__package__}.{self.rules}")()
        return server

    def has_options_in(self, settings: Settings) -> bool:
        return any(getattr(settings, option) is not None for option in self.options)


_KSERVE = LaunchSpec(r"(?:sklearn|xgb|lgb|pytorch)server", {"--model-dir": ""})
_SELDON = LaunchSpec("seldon-core-microservice", other_variables=("PREDICTIVE_UNIT_PARAMETERS",))

# Servers are tried and listed in this order.
SERVERS = (
    ServerSpec("mlflow", "mlflow:MLflow", ("mlflow",), launch=_SELDON),
    ServerSpec(
        "mlserver",
        "mlserver:MLServer",
        ("pickle", "xgboost", "lightgbm", "catboost", "mlflow"),
        options=("mlserver_runtime",),
        config_file="model-settings.json",
        launch=LaunchSpec(
            "mlserver start",
            path_variables={"MLSERVER_MODEL_URI": "", "MLSERVER_MODELS_DIR": ""},
            has_positional_path=True,
            name_variable="MLSERVER_MODEL_NAME",
            option_variables={"mlserver_runtime": "MLSERVER_MODEL_IMPLEMENTATION"},
            port=8080,
            port_variable="MLSERVER_HTTP_PORT",
        ),
    ),
    ServerSpec("seldon-sklearn", "seldon:SeldonSklearn", ("pickle",), launch=_SELDON),
    ServerSpec("seldon-xgboost", "seldon:SeldonXGBoost", ("xgboost",), launch=_SELDON),
    ServerSpec("sklearnserver", "kserve:SklearnServer", ("pickle",), launch=_KSERVE),
    ServerSpec("xgbserver", "kserve:XGBoostServer", ("xgboost",), launch=_KSERVE),
    ServerSpec("lgbserver", "kserve:LightGBMServer", ("lightgbm",), launch=_KSERVE),
    ServerSpec(
        "predictiveserver",
        "predictiveserver:PredictiveServer",
        (),
        launch=replace(_KSERVE, program="predictiveserver"),
    ),
    ServerSpec(
        "pytorchserver",
        "pytorchserver:PyTorchServer",
        ("pytorch",),
        options=("model_class",),
        launch=replace(_KSERVE, option_flags={"model_class": "--model_class_name"}),
    ),
    ServerSpec(
        "torchserve",
        "torchserve:TorchServe",
        ("torchserve",),
        launch=LaunchSpec(
            "torchserve",
            {"--model-store": "model-store", "--ts-config": "config/config.properties"},
            path_variables={
                "TS_MODEL_STORE": "model-store",
                "TS_CONFIG_FILE": "config/config.properties",
                "CONFIG_PATH": "config/config.properties",
            },
        ),
    ),
    ServerSpec(
        "triton",
        "triton:Triton",
        ("triton", "onnx", "tensorrt", "torchscript"),
        aliases=("tritonserver",),
        options=("version_policy",),
        config_file="config.pbtxt",
        launch=LaunchSpec(
            "tritonserver",
            {"--model-repository": "", "--model-store": ""},
            takes_several_paths=True,
            port=8000,
            port_flag="--http-port",
            reload_flag="--model-control-mode=explicit",
        ),
    ),
    ServerSpec(
        "tfserving",
        "tfserving:TensorFlowServing",
        ("savedmodel", "tflite"),
        aliases=("tensorflow-serving",),
        launch=LaunchSpec(
            r"tensorflow_model_server|tf_serving_entrypoint\.sh",
            {"--model-base-path": ""},
            path_parts={"MODEL_BASE_PATH": "/models", "MODEL_NAME": "model"},
        ),
    ),
    ServerSpec(
        "huggingface",
        "huggingface:HuggingFaceServer",
        ("huggingface",),
        aliases=("huggingfaceserver", "huggingfaceserver-multinode"),
        launch=LaunchSpec("huggingfaceserver", {"--model-dir": "", "--model": ""}),
    ),
    ServerSpec("transformers", "huggingface.transformers:Transformers", ("huggingface",)),
    ServerSpec(
        "vllm",
        "huggingface.vllm:Vllm",
        ("huggingface",),
        aliases=("vllmserver",),
        launch=LaunchSpec(
            r"vllm serve|vllm\.entrypoints\.[\w.]+",
            {"--model": ""},
            has_positional_path=True,
            entrypoint_takes_path=True,
            text_only_flags=("--language-model-only", "--limit-mm-per-prompt"),
            port=8000,
            port_flag="--port",
            key_flag="--api-key",
            key_variable="VLLM_API_KEY",
            reload_flag="--enable-lora",
            reload_variables={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"},
        ),
    ),
    ServerSpec(
        "sglang",
        "huggingface.sglang:SGLang",
        (),
        launch=LaunchSpec(
            r"sglang serve|sglang\.launch_server",
            {"--model-path": "", "--model": ""},
            has_positional_path=True,
        ),
    ),
    ServerSpec(
        "tei",
        "huggingface.tei:TextEmbeddingsInference",
        (),
        aliases=("text-embeddings-inference",),
        launch=LaunchSpec("text-embeddings-router", {"--model-id": ""}, path_variables={"MODEL_ID": ""}),
    ),
    ServerSpec(
        "llamacpp",
        "llamacpp:LlamaCpp",
        ("gguf",),
        aliases=("llama.cpp", "llama-cpp", "llama-server"),
        options=("model_file",),
        launch=LaunchSpec(
            "llama-server",
            {"-m": "", "--model": ""},
            path_variables={"LLAMA_ARG_MODEL": ""},
            opens_file=True,
            other_variables=("LLAMA_ARG_MODEL_URL", "LLAMA_ARG_HF_REPO", "LLAMA_ARG_DOCKER_REPO"),
        ),
    ),
    ServerSpec(
        "ovms",
        "ovms:OpenVinoModelServer",
        ("openvino",),
        aliases=("openvino", "openvino-model-server"),
        launch=LaunchSpec("ovms", {"--model-path": ""}),
    ),
)
NAMES = tuple(spec.name for spec in SERVERS)


def find(name: str | None) -> ServerSpec | None:
    """Return the row for a server's name or alias, or None if there is none."""
    short = (name or "").removeprefix("kserve-")
    return next((spec for spec in SERVERS if short in (spec.name, *spec.aliases)), None)


def load(name: str | None) -> Server:
    """Return a server's rules. For no name or an unknown one, return the base class, which has none."""
    return spec.load() if (spec := find(name)) else Server()
