"""Turns a registry's name for a model into its location, once for each run."""

from typing import TYPE_CHECKING

from initializer.core.redaction import entered, printable
from initializer.core.urls import Url
from initializer.run.selection import Located
from initializer.run.waiting import Waiter
from initializer.sources import is_model_name, registries
from initializer.sources.base import Context

if TYPE_CHECKING:
    from initializer.trust.lockfile import LockedSource


def locate(url: Url, locked: "LockedSource | None", context: Context, waiter: Waiter) -> Located:
    """A lock for the same name decides, so that it outlives a moved alias and needs no registry."""
    if not is_model_name(url, context):
        return Located(url)
    name = printable(str(url))
    if locked and locked.name == name and locked.location:
        return Located(entered(locked.location), name, locked.version)
    resolved = waiter.until_found(lambda: registries.resolve(url, context))
    return Located(resolved.location, name, resolved.version)
