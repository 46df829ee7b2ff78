"""A model's own Python code, which is parsed and never run."""

import ast
import re
import warnings
from collections import deque
from collections.abc import Iterator
from itertools import islice

from initializer.formats.reading import FormatError, Reader, Unchecked

_MAX_SOURCE_BYTES = 256 * 1024
# The parser takes up to 1.4 KiB for each token. Words in comments and strings are counted too.
_MAX_TOKENS = 32_000
_TOKEN = re.compile(rb"\w+|[^\w \t]")


def is_too_long(source: bytes) -> bool:
    """Whether parsing `source` could take too much memory."""
    return any(islice(_TOKEN.finditer(source), _MAX_TOKENS, None))


def top_level(source: bytes) -> Iterator[ast.AST]:
    """Yield every node outside the bodies of classes and functions. Raise SyntaxError if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: deque[ast.AST] = deque([ast.parse(source)])
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from None
    while pending:
        yield (node := pending.popleft())
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            pending += ast.iter_child_nodes(node)


def read(reader: Reader) -> None:
    if reader.size > _MAX_SOURCE_BYTES or is_too_long(source := reader.take(reader.size)):
        raise Unchecked("it is too long to parse")
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except (RecursionError, MemoryError):
        raise Unchecked("it is nested too deeply") from None
    except (SyntaxError, ValueError) as error:
        last = len(source.rstrip().splitlines())
        line = getattr(error, "lineno", None) or last
        # The server's Python may know newer syntax than ours, but none accepts a program that is cut short.
        is_certain = line >= last or re.search("never closed|triple-quoted", str(error))
        detail = f"is not valid Python at line {line}"
        raise FormatError(
            "syntax-error", detail, "correct it.", "error" if is_certain else "warning"
        ) from None
