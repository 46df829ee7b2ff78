"""A family is one real model, the server that is named for it, and that server's real loader.

Each module here has a list FAMILIES.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.mutation.loaders import Outcome
from tests.mutation.mutants import Files, Mutant


@dataclass(frozen=True)
class Family:
    name: str
    server: str
    # Gives the model's directory.
    model: Callable[[], Path]
    load: Callable[[Path], Outcome]
    # Gives the same model with other weights, for stale siblings.
    older: Callable[[], Path] | None = None
    # Further fields of Settings.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # Which files are mutated.
    is_target: Callable[[str], bool] = lambda path: True
    # Mutants of this family's own, from its files and the older model's.
    special: Callable[[Files, Files], Iterable[Mutant]] = lambda files, older: ()
    # It has only its own mutants.
    is_special_only: bool = False
    # Its libraries are small and quick, so the default suite samples it.
    is_light: bool = False


def every_family() -> list[Family]:
    modules = (
        importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)
    )
    return [family for module in modules for family in module.FAMILIES]
