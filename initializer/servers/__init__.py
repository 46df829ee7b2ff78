"""The model servers. Each states which files its loader opens, and how to arrange a model that it cannot."""

import pkgutil
from typing import Protocol, cast, runtime_checkable

from initializer.layout.editor import LayoutEditor
from initializer.layout.report import LoadReport

# Each server's module in this package, or its object in one. They are imported on use.
_SERVERS = {
    "mlserver": "mlserver",
    "seldon-sklearn": "seldon:SKLEARN",
    "seldon-xgboost": "seldon:XGBOOST",
    "sklearnserver": "kserve:SKLEARN",
    "xgbserver": "kserve:XGBOOST",
    "lgbserver": "kserve:LIGHTGBM",
    "pytorchserver": "pytorchserver",
    "torchserve": "torchserve",
    "triton": "triton",
    "tfserving": "tfserving",
    "mlflow": "mlflow",
    "huggingface": "huggingface",
    "transformers": "huggingface.transformers",
    "vllm": "huggingface.vllm",
}
NAMES = tuple(_SERVERS)
# The names of KServe's runtimes, which may also start with "kserve-".
_ALIASES = {
    "tritonserver": "triton",
    "huggingfaceserver": "huggingface",
    "huggingfaceserver-multinode": "huggingface",
    "tensorflow-serving": "tfserving",
    "vllmserver": "vllm",
}
# It becomes a directory and a part of the model's URL.
MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}"


class Server(Protocol):
    def check(self, editor: LayoutEditor, report: LoadReport) -> None:
        """Follow the loader over the files as they lie, and record what it opens or fails to find.

        The caller checks the bytes of what is opened. Bytes that cannot be read are no fault.
        """

    def arrange(self, editor: LayoutEditor) -> None:
        """Make the unambiguous changes to a model that does not load, or raise CannotArrange."""


@runtime_checkable
class Completing(Protocol):
    def complete(self, editor: LayoutEditor) -> None:
        """Add what the settings ask for or a store cannot hold, even to a model that loads."""


def canonical(name: str) -> str:
    """Our name for a server. One that we do not know is returned as it is."""
    short = name.removeprefix("kserve-")
    return short if short in _SERVERS else _ALIASES.get(short, name)


def load(name: str) -> Server:
    module, _, attribute = _SERVERS[name].partition(":")
    return cast(Server, pkgutil.resolve_name(f"{__name__}.{module}:{attribute}"))
