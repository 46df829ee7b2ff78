"""`--allow-sources`: whether an address lies under one of a list of prefixes."""

import os
import re
from collections.abc import Sequence
from urllib.parse import unquote

from initializer.core.errors import UnsafeContent
from initializer.core.log import abbreviate_list
from initializer.core.urls import Url

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_SYNONYMS = {"oci+fetch": "oci", "webhdfs": "hdfs"}
# By scheme, the characters besides `/` at which a prefix may end. Each starts a revision, tag or alias.
_BOUNDARIES = {
    "hf": ":",
    "modelscope": ":",
    "oci": ":@",
    "http": "#",
    "https": "#",
    "models": "@",
    "mlflow": "@",
}
_RCLONE_REMOTE = re.compile(r"[^/]*[:,]")


def require_allowed(url: Url, prefixes: Sequence[str], variable: str) -> None:
    """Raise UnsafeContent unless `url` is under a prefix. An empty list allows everything."""
    if prefixes and not any(is_under(url, Url.typed(prefix)) for prefix in prefixes):
        raise UnsafeContent(
            f"{url} is not among the allowed sources ({abbreviate_list(map(Url.typed, prefixes))})",
            f"publish the model under one of those, or have its prefix added to {variable}.",
        )


def is_under(url: Url, prefix: Url) -> bool:
    """Whether `url` is `prefix` or lies below it. A prefix matches only whole names."""
    (scheme, rest), (allowed_scheme, start) = _normalised(url), _normalised(prefix)
    if scheme != allowed_scheme or rest is None or start is None:
        return False
    # A store may or may not decode and resolve `..`, so an address that holds one could mean either place.
    if ".." in re.split(r"[/\\;:?#]", unquote(unquote(rest))):
        return False
    if not start or rest == start:
        return True
    # After a bare host, a colon would start a port, which is another server.
    is_name = "/" in start or scheme in ("models", "mlflow")
    return rest.startswith(start) and rest[len(start)] in "/" + _BOUNDARIES.get(scheme, "") * is_name


def _normalised(url: Url) -> tuple[str, str | None]:
    """Return the scheme, and the host and path with no user, query or doubled slash.

    The second is None for an address that must match no prefix.
    """
    text, scheme = url.reveal(), _SYNONYMS.get(url.scheme, url.scheme)
    if not scheme and _RCLONE_REMOTE.match(text) and not os.path.exists(text):
        remote, _, path = text.partition(":")
        # Options in an rclone connection string can name any endpoint.
        return f"{remote}:", None if "," in remote or not remote else _clean_path(path)
    if scheme in ("", "file"):
        path = re.sub(r"^file:(//(localhost(?=/))?)?", "", text, flags=re.I)
        return "file", _clean_path(os.path.realpath(path if os.path.lexists(path) else unquote(path)))
    rest = text.partition(":")[2].lstrip("/")
    if scheme not in _DEFAULT_PORTS:
        # Here `?`, `@` and `%` may be part of a key, and only a registry's first part is a host.
        first, slash, path = rest.partition("/")
        return scheme, _clean_path((first.lower() if scheme == "oci" else first) + slash + path)
    authority, mark, path = (*re.split(r"([/#\\])", rest.partition("?")[0], maxsplit=1), "", "")[:3]
    host = authority.rpartition("@")[2].lower().removesuffix(_DEFAULT_PORTS[scheme])
    return scheme, _clean_path(host + mark + unquote(path))


def _clean_path(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("", "."))
