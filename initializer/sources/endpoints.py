"""Checks an endpoint that a setting gives, so that a malformed one fails at once and names the setting."""

import contextlib
import re

from initializer.core.errors import BadConfig
from initializer.core.urls import Url, unquoted
from initializer.http.client import origin_of

# Stricter than urlsplit, which reads https://s3://models as the host s3.
_ENDPOINT = re.compile(r"https?://([^/?#\s]*@)?(\[\S+\]|[\w-]+(\.[\w-]+)*\.?)(:\d+)?([/?]\S*)?")


def checked_endpoint(text: str, setting: str, default_scheme: str = "https") -> Url:
    """Return the address with a scheme and no trailing slash. `setting` is where it came from."""
    scheme, mark, rest = Url.typed(unquoted(text)).reveal().partition("://")
    address = f"{scheme.lower()}://{rest}" if mark else f"{default_scheme}://{scheme}"
    with contextlib.suppress(BadConfig):
        if _ENDPOINT.fullmatch(address) and origin_of(address):
            return Url(address if "?" in address else address.rstrip("/"))
    # The value is not quoted, because a secret cannot be told from the rest of a malformed address.
    raise BadConfig(f"{setting} is not a valid HTTP address", "write it as https://host[:port][/path].")
