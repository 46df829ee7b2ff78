"""Turns a registry's name for a model into its location, once for each run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from initializer.core.log import parse_user_url, printable
from initializer.core.urls import Url
from initializer.pipeline.gate import Gate
from initializer.pipeline.mapping import Located
from initializer.pipeline.wait import Waiter
from initializer.sources import is_model_name, registries
from initializer.sources.base import Context

if TYPE_CHECKING:
    from initializer.policy.lockfile import LockedSource


def locate(url: Url, locked: "LockedSource | None", context: Context, waiter: Waiter) -> Located:
    """A lock for the same name decides, so that it outlives a moved alias and needs no registry.

    `context` is this source's own, and is set up here for opening the location.
    """
    context.admit = Gate(context.settings, context.env).check_source
    if not is_model_name(url, context):
        return Located(url)
    name = printable(str(url))
    if locked and locked.name == name and locked.location:
        by_mlflow = url.scheme != "model-registry"
        resolved = registries.Resolved(name, "", parse_user_url(locked.location), by_mlflow=by_mlflow)
        version = locked.version
    else:
        resolved = waiter.until_found(lambda: registries.resolve(url, context))
        version = resolved.version
    allowed = _host_is_allowed(resolved.location, context.settings.allow_sources)
    location, confined = registries.confine(resolved, context, host_allowed=allowed)
    context.env, context.from_registry = confined.env, confined.from_registry
    return Located(location, name, version)


def _host_is_allowed(location: Url, prefixes: Sequence[str]) -> bool:
    """Whether --allow-sources names the location's host. A bare scheme names none."""
    if not prefixes:
        return False
    from initializer.policy.allowlist import is_under

    named = [Url.typed(prefix) for prefix in prefixes if not prefix.rstrip("/ ").endswith(":")]
    # An `@` after a password can be read in two ways, and so can name two hosts.
    return any(is_under(location, prefix) and is_under(Url(str(location)), prefix) for prefix in named)
