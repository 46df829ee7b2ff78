"""Applies the allow and ignore patterns to paths."""

import fnmatch
import re
from collections.abc import Callable, Collection

from initializer.core import paths
from initializer.core.settings import Settings

FIX_FILTERS = "correct STORAGE_ALLOW_PATTERNS and STORAGE_IGNORE_PATTERNS."


def path_filter(settings: Settings) -> Callable[[str], bool]:
    """Return a test for whether a path, relative to its source, belongs to the model.

    Our own files and the upload's marker never do. A signature that is required always does.
    """
    allowed, ignored = _matcher(settings.allow_patterns), _matcher(settings.ignore_patterns)
    needs_signature = bool(settings.signature_key or settings.signature_ca)

    def passes(path: str) -> bool:
        if path == paths.SIGNATURE and needs_signature:
            return True
        if paths.is_reserved(path) or path == settings.wait_marker or (ignored and ignored(path)):
            return False
        return bool(not allowed or allowed(path))

    return passes


def unmatched_patterns(settings: Settings, listed: Collection[str]) -> list[str]:
    """Return the patterns that match none of the `listed` paths."""
    patterns = (*settings.allow_patterns, *settings.ignore_patterns)
    return [one for one in patterns if (matches := _matcher((one,))) and not any(map(matches, listed))]


def _matcher(patterns: tuple[str, ...]) -> Callable[[str], object] | None:
    # As on the Hugging Face Hub, "directory/" stands for everything in it.
    globs = (pattern + "*" if pattern.endswith("/") else pattern for pattern in patterns)
    return re.compile("|".join(map(fnmatch.translate, globs))).match if patterns else None
