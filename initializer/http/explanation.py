"""Finds what a server says in the body of an error response, and makes it safe to show."""

import html
import json
import re
from urllib.parse import unquote

from initializer.core.log import redact
from initializer.core.urls import Url

_MAX_CHARACTERS = 300
# The fields that hold a JSON error's text, the most telling first. Others may repeat the request.
_JSON_FIELDS = ("message", "Message", "error_description", "detail", "errors", "error", "title", "code")
# S3's and Azure's other elements quote what was signed.
_XML_ELEMENTS = ("Code", "Message")
_HTML_ELEMENTS = ("title", "h1")
_QUERY = re.compile(r"\?[\w%.-]+=\S*")
# A shorter value in a query is a setting, and would blank out ordinary words.
_MIN_SECRET_CHARACTERS = 8


def explanation_in(body: str, address: Url) -> str:
    """Return the message in JSON, XML, HTML or plain text, on one line, or "" if there is none.

    `address` is what was asked for. It may be a signed link, whose secrets only this response knows.
    """
    text = _message_in(body.removeprefix("\ufeff").strip())
    pieces = (piece for secret in address.secrets for piece in (secret, *re.split("[&=:]", secret)))
    spellings = {spelling for piece in pieces for spelling in (piece, unquote(piece))}
    text = _QUERY.sub("", text)
    for secret in sorted(spellings, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_CHARACTERS:
            text = text.replace(secret, "***")
    # Secrets are removed before the text is shortened, as half of one would be missed.
    line = " ".join(" ".join(map(redact, re.split(r"[\r\n\t]+", text))).split())
    return line if len(line) <= _MAX_CHARACTERS else f"{line[: _MAX_CHARACTERS - 3]}..."


def _message_in(body: str) -> str:
    if body.startswith(("{", "[")):
        try:
            return _in_json(json.loads(body))
        except (ValueError, RecursionError):
            return ""
    if body.startswith("<"):
        # Azure ends its message with lines that give the request's ID and time.
        in_xml = (_element(body, name).partition("\nRequestId:")[0] for name in _XML_ELEMENTS)
        in_html = (_element(body, name) for name in _HTML_ELEMENTS)
        return ": ".join(filter(None, in_xml)) or next(filter(None, in_html), "")
    return "" if re.search("[\0\ufffd]", body) else html.unescape(body)


def _in_json(value: object) -> str:
    if isinstance(value, list):
        return _in_json(value[0]) if value else ""
    if isinstance(value, dict):
        return next(filter(None, (_in_json(value.get(name)) for name in _JSON_FIELDS)), "")
    return value if isinstance(value, str) else ""


def _element(document: str, name: str) -> str:
    match = re.search(rf"<{name}(?:\s[^<>]*)?>([^<]*)</", document, re.I if name.islower() else re.NOFLAG)
    return html.unescape(match[1]).strip() if match else ""
