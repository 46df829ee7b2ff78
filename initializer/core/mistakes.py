"""Finds the marks that an env file, an editor or a second encoding leaves on a secret.

A password may hold any of them on purpose, so a secret is sent as it is, and examined only after it has
been refused. Nothing that is returned quotes it.
"""

import base64
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from initializer.core.errors import InitializerError
from initializer.core.urls import INVISIBLE, QUOTES

E = TypeVar("E", bound=InitializerError)


class Mistake(NamedTuple):
    # Follows the value's name, as in "the password has quotes around it".
    what: str
    fix: str


_ENCODED_TWICE = Mistake(
    "looks base64-encoded", "decode it once. A Secret's data takes base64, and its stringData plain text."
)
# Each pattern must match the whole value.
_MISTAKES = {
    rf"(?s)[{QUOTES}].*[{QUOTES}]": Mistake(
        "has quotes around it", "remove the quotes, which an env file keeps as part of the value."
    ),
    r"\$\(\w+\)|\$\{\w+\}|\$[A-Z]+(_[A-Z]+)+": Mistake(
        "is a reference to a variable that was not expanded",
        "define that variable first, or give the value itself.",
    ),
    r"(export )?[A-Z]+(_[A-Z0-9]+)+=.+": Mistake(
        "starts with a variable's name", "keep only what follows the equals sign."
    ),
    r"\S+[ \t]+[#;].*": Mistake("ends in a comment", "move the comment to a line of its own."),
    r".+\\[rn]": Mistake("ends in an escaped line break", "remove the backslash and the letter after it."),
    r"[!-~]+(\r?\n[!-~]+)+": Mistake("holds a line break", "write it on one line."),
    r"[!-~]+\r?\n": Mistake("ends in a line break", "remove it; `echo -n` writes none."),
    rf"[ -~]*[{INVISIBLE}\xa0][ -~{INVISIBLE}\xa0]*": Mistake(
        "holds an invisible character", "type it again, or save it as UTF-8 with no byte order mark."
    ),
}
# Random bytes almost never look like this: one word, a connection string, JSON or PEM.
_PLAIN_TEXT = re.compile(rb'[!-~]{4,}\s*|(\xef\xbb\xbf)?\s*(\{\s*"|-----BEGIN )[\s!-~]+')


def mistake_in(value: str | bytes) -> Mistake | None:
    """Return what seems to have happened to a secret, or to a file of keys, on its way here."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if _is_encoded_text(text):
        return _ENCODED_TWICE
    return next((mistake for pattern, mistake in _MISTAKES.items() if re.fullmatch(pattern, text)), None)


def explained(error: E, values: Mapping[str, str | bytes | None]) -> E:
    """Add to `error` the first mistake in these values, whose keys are their names in a sentence."""
    for name, value in values.items():
        if value and (mistake := mistake_in(value)):
            otherwise = f" If it is meant to be so, {error.fix}" if error.fix else ""
            error.restate(f"{error.cause}; {name} {mistake.what}", mistake.fix + otherwise)
            break
    return error


def _is_encoded_text(text: str) -> bool:
    try:
        return bool(_PLAIN_TEXT.fullmatch(base64.b64decode("".join(text.split()), validate=True)))
    except ValueError:
        return False
