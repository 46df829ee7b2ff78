"""scikit-learn, XGBoost and LightGBM, on MLServer and on KServe's and Seldon's small servers."""

from collections.abc import Iterator
from typing import Any

from tests.mutation.families import Family
from tests.mutation.loaders import Forking, made
from tests.mutation.mutants import Files, Mutant
from tests.servers.environments import mlserver

SKLEARN = "mlserver_sklearn.SKLearnModel"


def family(name: str, server: str, model: str, function: str, *arguments: str, **fields: Any) -> Family:
    return Family(
        name,
        server,
        model=lambda: made(mlserver, "make_classic.py") / "new" / model,
        older=lambda: made(mlserver, "make_classic.py") / "old" / model,
        load=Forking(mlserver, "load_classic.py", function, arguments),
        is_light=True,
        **fields,
    )


def on_mlserver(name: str, model: str, runtime: str, models: str = "1", **fields: Any) -> Family:
    """As KServe and Seldon start it. Unless `settings` says otherwise, we are told the runtime."""
    fields.setdefault("settings", {"mlserver_runtime": runtime})
    return family(f"mlserver-{name}", "mlserver", model, "mlserver", runtime, models, **fields)


def settings_as_people_write_them(files: Files, older: Files) -> Iterator[Mutant]:
    for path in (path for path in files if path.endswith("model-settings.json")):
        for kind, old, new in (
            ("unquoted-version", b'"1"', b"1"),
            ("no-uri", b'"uri"', b'"unused"'),
            ("windows-path", b'"./', b'".\\\\'),
        ):
            if old in files[path]:
                yield Mutant(kind, path, {**files, path: files[path].replace(old, new)})


FAMILIES = [
    on_mlserver("sklearn", "joblib", SKLEARN),
    on_mlserver("sklearn-untold", "compressed", SKLEARN, settings={}),
    on_mlserver("xgboost", "xgboost-json", "mlserver_xgboost.XGBoostModel"),
    on_mlserver("lightgbm", "lightgbm", "mlserver_lightgbm.LightGBMModel", settings={}),
    on_mlserver(
        "subclass", "subclass", "team.Doubling", settings={}, is_target=lambda path: path != "team.py"
    ),
    on_mlserver("settings", "settings", SKLEARN, special=settings_as_people_write_them),
    on_mlserver("repository", "repository", SKLEARN, "2", special=settings_as_people_write_them),
    family("sklearnserver", "sklearnserver", "joblib", "sklearnserver"),
    family("xgbserver-json", "xgbserver", "xgboost-json", "xgbserver"),
    family("xgbserver-ubj", "xgbserver", "xgboost-ubj", "xgbserver"),
    family("lgbserver", "lgbserver", "lightgbm", "lgbserver"),
    family("seldon-sklearn", "seldon-sklearn", "compressed", "seldon_sklearn"),
]
