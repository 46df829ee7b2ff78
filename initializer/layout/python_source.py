"""Finds the names in a model's Python files, which are never run."""

import ast
import warnings
from collections import deque
from collections.abc import Iterator


def top_level(source: bytes) -> Iterator[ast.AST]:
    """Every node outside the bodies of classes and functions. Raises SyntaxError if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: deque[ast.AST] = deque([ast.parse(source)])
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from None
    while pending:
        yield (node := pending.popleft())
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            pending += ast.iter_child_nodes(node)
