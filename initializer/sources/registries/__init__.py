"""Model registries: turns a name such as `models:/churn@champion` into the place that holds its files."""

from typing import NamedTuple

from initializer.core.urls import Url
from initializer.sources.base import Context
from initializer.sources.registry import resolver_for


class Resolved(NamedTuple):
    name: str
    # A version of a registered model, or the id of an MLflow run or logged model.
    version: str
    location: Url
    # The location is final, although it is a name: a path that a run and its logged model both fill.
    merged: bool = False
    # MLflow gave the location, so the variables of MLflow's client apply to it.
    by_mlflow: bool = False


def is_mlflow_name(url: Url) -> bool:
    return resolver_for(url) == f"{__name__}.mlflow"


def from_lock_file(url: Url, name: str, location: Url) -> Resolved:
    """Return what `resolve` gave for `url` when a lock file recorded this name and location."""
    return Resolved(name, "", location, by_mlflow=is_mlflow_name(url))


def resolve(url: Url, context: Context) -> Resolved:
    """Ask the registry, with retries. The location is a remote store, or a run's merged path."""
    from initializer.sources.registries.locations import follow

    return follow(url, context)


def confine(resolved: Resolved, context: Context, *, host_allowed: bool) -> tuple[Url, Context]:
    """The address and the context to open a location with, so that no credential goes to a host it chose.

    `host_allowed` says that the pod's owner has named the location's host as a source.
    """
    from initializer.sources.registries import confinement

    return confinement.confine(resolved, context, host_allowed=host_allowed)
