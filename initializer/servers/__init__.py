"""The model servers: which files each one's loader opens, and how to arrange a model that it cannot load.

registry.py lists them, and base.py is their interface. check.py and fitting.py apply their rules to a model.
No code outside this package compares or lists a server's name.
"""

# These two stay only until their users have switched to the registry.
from initializer.servers.registry import NAMES, find

__all__ = ["NAMES", "canonical"]


def canonical(name: str) -> str:
    return spec.name if (spec := find(name)) else name
