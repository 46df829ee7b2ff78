"""A finding that says which files are missing, so that they can be compared with the user's patterns."""

from dataclasses import dataclass

from initializer.core.layout import Finding


@dataclass(frozen=True, kw_only=True)
class Missing(Finding):
    # Relative to the directory of `path`, the file that names them, so they hold wherever it is moved.
    names: tuple[str, ...]
