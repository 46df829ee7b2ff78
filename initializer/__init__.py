"""Puts one verified, loadable version of a model on disk.

The names in `__all__` are the public interface; every submodule may change.
"""

import importlib
from typing import TYPE_CHECKING

from initializer.core.errors import (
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
from initializer.core.version import __version__

if TYPE_CHECKING:
    from initializer.api import download, verify
    from initializer.commands.verify import Verification
    from initializer.core.manifest import Manifest, read_manifest
    from initializer.core.settings import Settings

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

# These are imported on first use, so that the command can handle SIGTERM before it has imported the rest.
_MODULES = {
    "download": "api",
    "Manifest": "core.manifest",
    "read_manifest": "core.manifest",
    "Settings": "core.settings",
    "Verification": "commands.verify",
    "verify": "api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
