"""Recognises a model, and arranges it for a server. Reads files and changes none."""

import importlib
from typing import TYPE_CHECKING

from initializer.layout.editor import Arrangement
from initializer.layout.view import Tree
from initializer.layout.weights import companions

__all__ = ["Arrangement", "Tree", "check_settings", "companions", "examine", "unneeded"]

# These names stay only until their users import them from their modules.
if TYPE_CHECKING:
    from initializer.servers.check import check_settings, examine
    from initializer.servers.fitting import unneeded
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(name)
        module = "fitting" if name == "unneeded" else "check"
        return getattr(importlib.import_module(f"initializer.servers.{module}"), name)
