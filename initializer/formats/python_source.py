"""A model's own Python code, which is parsed and never run."""

import ast
import re
import warnings
from itertools import islice

from initializer.formats.reading import FormatError, Reader, Unchecked

_LONGEST = 256 * 1024
# The parser takes up to 1.4 KiB for each token. Words in comments and strings are counted too.
_MAX_TOKENS = 32_000
_TOKEN = re.compile(rb"\w+|[^\w \t]")


def is_too_long(source: bytes) -> bool:
    """Whether parsing it could take more memory than a run may."""
    return any(islice(_TOKEN.finditer(source), _MAX_TOKENS, None))


def read(reader: Reader) -> None:
    if reader.size > _LONGEST or is_too_long(source := reader.take(reader.size)):
        raise Unchecked("it is too long to parse")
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
        raise FormatError("syntax-error", detail, "correct it.", "error" if is_sure else "warning") from None
