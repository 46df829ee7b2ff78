"""One module for each model server. To add one, write its module and list its name here."""

import importlib
from typing import Protocol, cast

from initializer.layouts.draft import Draft
from initializer.layouts.verdict import Verdict

NAMES = (
    *("mlserver", "seldon-sklearn", "seldon-xgboost", "sklearnserver", "xgbserver", "lgbserver"),
    *("pytorchserver", "torchserve", "triton", "tfserving", "mlflow", "huggingface"),
)
# It becomes a folder and a part of the model's URL.
MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}"
_ALIASES = {"vllm": "huggingface"}


class Server(Protocol):
    def arrange(self, draft: Draft) -> None:
        """Make the changes that are unambiguous, or raise CannotArrange. What is missing is for `check`."""

    def check(self, draft: Draft, verdict: Verdict) -> None:
        """Say what the server would make of the files as they lie. Bytes that cannot be read are no fault."""


def canonical(name: str) -> str:
    return _ALIASES.get(name, name)


def load(name: str) -> Server:
    return cast(Server, importlib.import_module(f"{__name__}.{name.replace('-', '_')}"))
