"""Tells from the names in a repository whether it holds a model, and which submodules that model needs."""

import posixpath
import re
from collections.abc import Iterable, Mapping

from initializer.sources.git.tree import Node

_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt[h2]?|ckpt|gguf|onnx(_data)?|mar|pb|graphdef|h5|keras|tflite|msgpack|plan|engine"
    r"|bst|ubj|cbm|skops|xgb|lgb|pmml|pdiparams|nemo|rds|(joblib|pkl|pickle)(\.(z|gz|bz2|xz|lz4))?"
    r"|data-\d+-of-\d+)$|(^|/)model\.(json|txt|model|np[yz]|tar(\.gz)?|zip)$",
    re.I,
)
# These have the suffix of weights, and come with a model without being one.
_NOT_WEIGHTS = re.compile(r"(^|/)(training_args\.bin|(\w*tokenizer|vocab|rng_state|scheduler)[^/]*)$")
_CONFIG = re.compile(
    r"(^|/)(config\.(json|pbtxt)|model_index\.json|modules\.json|adapter_config\.json|model-settings\.json"
    r"|MLmodel|[^/]*\.index\.json|tokenizer(_config)?\.json|(tokenizer|spiece)\.model|preprocessor_config\.json)$"
)
# The files that say where a model's other parts are.
_REFERRING = re.compile(
    r"(^|/)(config\.pbtxt|model_index\.json|modules\.json|adapter_config\.json|model-settings\.json|MLmodel"
    r"|[^/]*\.index\.json)$"
)
# Text, code and pictures. A file of any other kind may be a model in a format that is not listed above.
_NO_MODEL = re.compile(
    r"\.(md|rst|txt|html|pdf|cff|jsonl?|ya?ml|toml|ini|cfg|lock|pbtxt|properties|dvc|jinja|tiktoken|[ct]sv"
    r"|py|ipynb|sh|bat|js|ts|go|rs|java|c|cc|cpp|cu|h|hpp|png|jpe?g|gif|svg|webp|wav|mp[34])$"
    r"|(^|/)(\.|[^/.]*$)",
    re.I,
)
_WEIGHTS_DIRECTORY = re.compile(r"(.*[-_.])?(weights?|models?|checkpoints?|ckpts?)", re.I)
_CODE_DIRECTORY = re.compile(
    r"(^|/)(docs?|vendor|third[-_]?party|extern(al)?|deps|libs?|tools|scripts|tests?|examples|ci|\.[^/]+)(/|$)",
    re.I,
)
_MAX_CONFIG_BYTES = 2**20


def is_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(path)) and not _NOT_WEIGHTS.search(path)


def may_hold_model(paths: Iterable[str]) -> bool:
    """Whether any file is weights, or of an unknown kind that could be a model."""
    return any(
        is_weights(p) or not (_NO_MODEL.search(p) or _NOT_WEIGHTS.search(p) or _CONFIG.search(p))
        for p in paths
    )


def is_code_model(paths: Iterable[str]) -> bool:
    """Whether these are a Python model for Triton, MLServer or MLflow, which may need no weights."""
    names = {posixpath.basename(path) for path in paths}
    has_code = any(name.endswith(".py") for name in names)
    return {"model.py", "config.pbtxt"} <= names or (
        has_code and bool(names & {"model-settings.json", "MLmodel"})
    )


def is_model_directory(paths: Iterable[str]) -> bool:
    """Whether a tree is itself a model or a part of one, unlike a library that has models among its tests."""
    inside = (re.sub(r"^\d+/", "", path) for path in paths)
    return any("/" not in path and (is_weights(path) or _CONFIG.search(path)) for path in inside)


def is_named_for_weights(path: str) -> bool:
    return bool(_WEIGHTS_DIRECTORY.fullmatch(posixpath.basename(path)))


def is_named_for_code(path: str) -> bool:
    return bool(_CODE_DIRECTORY.search(path))


class ConfigReferences:
    """The paths that a repository's own config files refer to."""

    def __init__(self, files: Mapping[str, Node]) -> None:
        self._configs = {path: node for path, node in files.items() if _REFERRING.search(path)}

    def reason_to_need(self, path: str, *, is_link: bool) -> str | None:
        """Return why the model needs the submodule that `path` leads to, or None."""
        if is_link and (is_weights(path) or _CONFIG.search(path)):
            return f"{path} links into it"
        if posixpath.basename(path).isdigit():
            return f"{path} is a version directory"
        for config, node in self._configs.items():
            directory = config[: config.rfind("/") + 1]
            if path.startswith(directory) and _names(config, node, path[len(directory) :]):
                return f"{config} names {path}"
        return None


def _names(config: str, node: Node, relative: str) -> bool:
    """Whether the config file holds the path `relative` as a value."""
    # Only diffusers uses directory names as keys. Elsewhere a key such as "parameters" is not a path.
    no_key = "" if config.endswith("model_index.json") else r"""(?!["']?\s*:)"""
    pattern = rf"""(["']|: +)(\./)?{re.escape(relative)}(/|{no_key}["'\r\n])"""
    return bool(re.search(pattern, node.content(_MAX_CONFIG_BYTES).decode(errors="replace")))
