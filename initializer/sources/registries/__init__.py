"""Model registries: turns a name such as `models:/churn@champion` into the place that holds its files."""

import importlib
import re
from typing import NamedTuple

from initializer.core.errors import BadConfig, UnsafeContent
from initializer.core.urls import Url
from initializer.sources.base import Context
from initializer.sources.registry import remote_schemes, resolver_for

_MAX_CHAINED_NAMES = 4
_LOCAL = re.compile(r"(file|pvc):|[a-z]:[\\/]|[^:]*(/|$)", re.I)


class Resolved(NamedTuple):
    """What a model registry says that a name stands for."""

    name: str
    # A version of a registered model, or the id of an MLflow run or logged model.
    version: str
    location: Url
    # The location is a `runs:/` path where both a run and its logged model have files. It is not resolved
    # further, as mlflow_run reads the two as one.
    merged: bool = False
    # MLflow gave the location, so the variables of MLflow's client apply to it.
    by_mlflow: bool = False


def is_mlflow_name(url: Url) -> bool:
    return resolver_for(url) == f"{__name__}.mlflow"


def from_lock_file(url: Url, name: str, location: Url) -> Resolved:
    """Return what `resolve` gave for `url` when a lock file recorded this name and location."""
    return Resolved(name, "", location, by_mlflow=is_mlflow_name(url))


def confine(resolved: Resolved, context: Context, *, host_allowed: bool) -> tuple[Url, Context]:
    """Return the URL and the context to open a location with, so that it cannot capture a credential.

    `host_allowed` says that the pod's owner has named the location's host as a source.
    """
    from initializer.sources.registries import confinement

    return confinement.confine(resolved, context, host_allowed=host_allowed)


def resolve(url: Url, context: Context) -> Resolved:
    """Ask the registries where a name's files are, with retries.

    An entry may point at another name. The first one's name and version are the ones recorded.
    """
    steps: list[Resolved] = []
    target = url
    while resolver := resolver_for(target):
        if len(steps) == _MAX_CHAINED_NAMES:
            raise BadConfig(f"{url} only leads to other registry names", "register the files' own location.")
        by_mlflow = is_mlflow_name(target)
        steps.append(importlib.import_module(resolver).resolve(target, context))
        target = steps[-1].location
        if steps[-1].merged:
            break
    last = steps[-1]
    location = target if last.merged else checked_location(target, url)
    return steps[0]._replace(location=location, merged=last.merged, by_mlflow=by_mlflow)


def checked_location(location: Url, name: Url) -> Url:
    """Return a registry's location as our sources spell it, or raise unless it is a remote store.

    A local path or an rclone remote could expose the pod's secrets.
    """
    from initializer.sources.hadoop import from_hadoop

    location = from_hadoop(location) or location
    text = location.reveal()
    if text.lower().startswith((*(f"{scheme}://" for scheme in remote_schemes()), "mlflow-artifacts:/")):
        return location
    if _LOCAL.match(text):
        raise UnsafeContent(
            f"the registry puts {name} at the local path {location}, which a registry may not name",
            "keep the model in object storage, or start MLflow with --serve-artifacts and log it again.",
        )
    # The rest is not shown: in an unknown form, any part of it may be a secret.
    kind = re.split("[:,]", text.lstrip(":"), maxsplit=1)[0][:40]
    raise UnsafeContent(
        f"the registry puts {name} in a store of the kind {kind}, which a registry may not name",
        f"register a location with one of the schemes {', '.join(remote_schemes())}.",
    )
