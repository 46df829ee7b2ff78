"""Model registries: turns a name such as `models:/churn@champion` into the place that holds its files."""

from typing import NamedTuple

from initializer.core.urls import Url
from initializer.sources.base import Context

SCHEMES = ("models", "runs", "mlflow", "model-registry")


class Resolved(NamedTuple):
    name: str
    # A version of a registered model, or the id of an MLflow run or logged model.
    version: str
    location: Url


def is_registry_name(url: Url) -> bool:
    return url.scheme in SCHEMES


def resolve(url: Url, context: Context) -> Resolved:
    """Ask the registry, with retries. The location is a remote store, and never another name."""
    from initializer.sources.registries.locations import follow

    return follow(url, context)
