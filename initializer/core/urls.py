"""`Url`, an address that cannot print its secrets.

The few rules for particular schemes are here and not with their sources, as the command must hide the
secrets in its arguments before it has loaded any source.
"""

import re
from typing import NamedTuple

# Straight quotes, and the curly ones that a word processor or a chat puts in their place.
QUOTES = "'\"`\u2018\u2019\u201c\u201d\u201e\xab\xbb"
# These come along unseen when text is copied: the byte order mark, joiners and marks of direction.
INVISIBLE = (
    "\xad\u200b\u200c\u200d\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\u2066\u2067\u2068\u2069\ufeff"
)

_ENCLOSED = re.compile(rf"[{INVISIBLE}]*([{QUOTES}<])(.*)[{QUOTES}>][{INVISIBLE}]*", re.DOTALL)
_SCHEME = re.compile(r"([A-Za-z][\w+.-]*):/+")
# A web address that has lost its scheme, and kept a password or a query.
_WITHOUT_SCHEME = re.compile(r"[^/\s:]+:[^/\s]*@[\w-]+\.[\w.:-]+/|[\w-]+\.[\w.:-]+/[^?]*\?.*=")
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")
# rclone's `remote,option=value:path`, where a value may be quoted.
_CONNECTION_STRING = re.compile(r"""(:?[\w.+@ -]+),(?:"[^"]*"|'[^']*'|[^:"'])*(:.*)?""", re.DOTALL)
# These parameters say which model is meant, so messages, manifests and locks must keep them.
_PUBLIC_PARAMETERS = {
    "s3": re.compile(r"versionId=[\w.%+-]+", re.I),
    "model-registry": re.compile(r"namespace=[\w-]+"),
}
# In these, `?` is an ordinary character of a name.
_WITHOUT_QUERY = ("file", "pvc")
# In these, `@` starts an alias, or ends a container's name.
_WITHOUT_USER = re.compile(r"(models|runs|mlflow):/|mlflow-artifacts:/(?!/)|(wasb|abfs)s?://[\w$-]+@", re.I)


def unquoted(text: str) -> str:
    """Return a value without the spaces around it, and the quotes that an env file keeps.

    `"a", "b"` has no quotes around it, but `"["a", "b"]"` has.
    """
    while match := _ENCLOSED.fullmatch(text := text.strip()):
        if match[1] == "<" or (match[1] in match[2] and not match[2].startswith(("[", "{"))):
            break
        text = match[2]
    return text


class _Redacted(NamedTuple):
    shown: str
    secrets: tuple[str, ...]


class Url:
    """A URL, a path or an rclone remote. Printing it leaves out the user, password, query and options.

    Only `reveal` gives the whole text. Call it where the address is sent or taken apart, and never
    for a message or a stored document.
    """

    __slots__ = ("_text",)

    def __init__(self, text: "str | Url") -> None:
        self._text: str = text._text if isinstance(text, Url) else text

    @classmethod
    def typed(cls, text: str) -> "Url":
        """Read an address as a person gave it, with stray spaces or quotes around it.

        Only what cannot be part of a name is dropped, so a path stays as it is, and so does a key's end.
        """
        bare = text = text.strip()
        while match := _ENCLOSED.fullmatch(bare):
            bare = match[2].strip()
        bare = bare.lstrip(f"{INVISIBLE} ")
        return cls(bare if _SCHEME.match(bare) else text)

    def reveal(self) -> str:
        """Return the whole text, with its secrets."""
        return self._text

    @property
    def scheme(self) -> str:
        """The scheme in lower case. It is empty for a path."""
        match = _SCHEME.match(self._text)
        return match[1].lower() if match else ""

    @property
    def secrets(self) -> tuple[str, ...]:
        """The pieces that printing leaves out."""
        return _redact(self._text).secrets

    def __str__(self) -> str:
        return _redact(self._text).shown

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and other._text == self._text

    def __hash__(self) -> int:
        return hash(self._text)


def _redact(text: str) -> _Redacted:
    """Split an address into the text that may be shown and the pieces that may not."""
    if remote := _CONNECTION_STRING.match(text):
        options = text[remote.end(1) : remote.start(2) if remote[2] else None]
        if "=" in options:
            # An unquoted value may itself hold a colon, so what follows it may be part of a secret.
            path = "" if not remote[2] or re.search(r"[=?@]", remote[2]) else remote[2]
            return _Redacted(remote[1] + (path or ":"), (options,))
    start = text.find("://") + 3
    if start < 3:
        if not (match := _SCHEME.match(text)):
            if not _WITHOUT_SCHEME.match(text):
                return _Redacted(text, ())
            whole = _redact(f"https://{text}")
            return _Redacted(whole.shown.removeprefix("https://"), whole.secrets)
        start = match.end()
    head, rest = text[:start], text[start:]
    if head.partition(":")[0].lower() in _WITHOUT_QUERY:
        return _Redacted(text, ())
    if rest.lower().startswith(("http://", "https://")):  # Triton's s3://https://host/bucket
        inner = _redact(rest)
        return _Redacted(head + inner.shown, inner.secrets)
    userinfo = "" if _WITHOUT_USER.match(text) else _userinfo(rest)
    address, mark, query = rest[len(userinfo) :].partition("?")
    if "?" in userinfo:
        # Either the password holds the `?`, or the query holds the `@`. Both readings are hidden.
        return _Redacted(f"{head}***", (userinfo[:-1], address + mark + query))
    if query and (public := _PUBLIC_PARAMETERS.get(head.partition(":")[0].lower())):
        pairs = query.split("&")
        if shown := "&".join(filter(public.fullmatch, pairs)):
            address, query = f"{address}?{shown}", "&".join(p for p in pairs if not public.fullmatch(p))
    return _Redacted(head + address, tuple(filter(None, (userinfo[:-1], query))))


def _userinfo(rest: str) -> str:
    """Return the user, password and `@` that `rest` begins with. People leave `/` in passwords unescaped."""
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    user, at, host = authority.rpartition("@")
    if not _HOST_AND_PORT.fullmatch(host) or host.endswith(":") or ":" in user:
        return rest[: rest.rfind("@") + 1]
    return user + at
