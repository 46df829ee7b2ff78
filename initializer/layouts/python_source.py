"""Parses the Python files that a server imports from a model. They are never run."""

import ast
import warnings

from initializer.layouts.verdict import Verdict

# No newer Python accepts these either. Any other syntax error may be only syntax that is newer than ours.
_CERTAIN_ERRORS = ("never closed", "non-printable", "null bytes", "an indented block", "unterminated triple")


def parse(verdict: Verdict, path: str, source: bytes, *, may_be_newer: bool = True) -> ast.Module | None:
    """Open and parse a file, or report why it cannot be. `may_be_newer` is about the server's Python."""
    if source:
        verdict.opens(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        is_certain = not may_be_newer or any(text in str(error) for text in _CERTAIN_ERRORS)
        line = f" (line {error.lineno})" if isinstance(error, SyntaxError) and error.lineno else ""
        report = verdict.error if is_certain else verdict.warn
        report(
            "invalid-class-file", f"{path} is not valid Python{line}", "correct it, or upload it again.", path
        )
    except (RecursionError, MemoryError):
        verdict.unchecked(path, "it is nested too deeply to parse")
    return None
