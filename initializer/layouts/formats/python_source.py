"""A model's own Python code, which is parsed and never run."""

import ast
import re
import warnings

from initializer.layouts.formats.reading import Fault, Reader, Unchecked

_LONGEST = 256 * 1024


def read(reader: Reader) -> None:
    if reader.size > _LONGEST:
        raise Unchecked("it is too long to parse")
    source = reader.take(reader.size)
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except (RecursionError, MemoryError):
        raise Unchecked("it is nested too deeply") from None
    except (SyntaxError, ValueError) as error:
        last = len(source.rstrip().splitlines())
        line = getattr(error, "lineno", None) or last
        # The server's Python may know newer syntax than ours, but none takes a program that stops midway.
        is_sure = line >= last or re.search("never closed|triple-quoted", str(error))
        detail = f"is not valid Python at line {line}"
        raise Fault("syntax-error", detail, "correct it.", "error" if is_sure else "warning") from None
