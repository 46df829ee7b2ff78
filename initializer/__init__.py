"""Puts one verified, loadable version of a model on disk.

The names in `__all__` are the public interface; every submodule may change.
"""

import importlib
from typing import TYPE_CHECKING

from initializer.errors import (
    BadConfig,
    BadDestination,
    BadLayout,
    Corrupt,
    Denied,
    InitializerError,
    Mismatch,
    NoSpace,
    NotFound,
    SourceChanged,
    Unavailable,
    UnsafeContent,
)
from initializer.version import __version__

if TYPE_CHECKING:
    from initializer.api import download
    from initializer.manifest import Manifest, read_manifest
    from initializer.settings import Settings
    from initializer.verification import Verification, verify

__all__ = [
    "BadConfig",
    "BadDestination",
    "BadLayout",
    "Corrupt",
    "Denied",
    "InitializerError",
    "Manifest",
    "Mismatch",
    "NoSpace",
    "NotFound",
    "Settings",
    "SourceChanged",
    "Unavailable",
    "UnsafeContent",
    "Verification",
    "__version__",
    "download",
    "read_manifest",
    "verify",
]

# Loaded on first use, so that the command can answer SIGTERM before it has imported the rest.
_HOMES = {
    "download": "api",
    "Manifest": "manifest",
    "read_manifest": "manifest",
    "Settings": "settings",
    "Verification": "verification",
    "verify": "verification",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
