"""MLflow's flavors, skops among them, and CatBoost."""

from collections.abc import Iterator
from pathlib import Path

from tests.mutation.families import Family
from tests.mutation.loaders import Forking, made
from tests.mutation.mutants import Files, Mutant
from tests.servers.environments import mlflow_flavors, transformers

SAME_IN_EVERY_FLAVOR = ("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt")


def pytorch_libraries() -> Path:
    return transformers() / "lib/python3.11/site-packages"


def model(name: str) -> Path:
    return made(mlflow_flavors, "make_flavors.py", pytorch_libraries()) / name


def as_windows_writes_it(files: Files, older: Files) -> Iterator[Mutant]:
    for path in ("MLmodel", "requirements.txt"):
        yield Mutant("utf-16", path, {**files, path: files[path].decode().encode("utf-16")})
    if (edited := files["MLmodel"].replace(b"artifacts/", b"artifacts\\")) != files["MLmodel"]:
        yield Mutant("windows-path", "MLmodel", {**files, "MLmodel": edited})


def flavor(name: str, *, every_file: bool = False) -> Family:
    return Family(
        f"mlflow-{name}",
        "mlflow",
        lambda: model(name),
        Forking(
            mlflow_flavors, "load_flavors.py", "mlflow", (pytorch_libraries,) if name == "pytorch" else ()
        ),
        is_target=lambda path: every_file or path not in SAME_IN_EVERY_FLAVOR,
        special=as_windows_writes_it,
    )


FAMILIES = [
    flavor("skops", every_file=True),
    *map(flavor, ("cloudpickle", "xgboost", "lightgbm", "catboost", "statsmodels", "onnx", "pytorch")),
    *map(flavor, ("artifacts", "from-code")),
    Family(
        "mlserver-catboost",
        "mlserver",
        lambda: model("bare-catboost"),
        Forking(mlflow_flavors, "load_flavors.py", "catboost_runtime"),
    ),
]
