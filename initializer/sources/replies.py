"""What the sources that speak a hub's or a registry's JSON have in common."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from initializer.core import documents
from initializer.core.errors import BadConfig, Denied, InitializerError
from initializer.core.types import Algorithm, Checksum
from initializer.net.response import Response, failure
from initializer.net.transport import origin_of

T = TypeVar("T")

_NAME = r"(?!\.+(?:[/:]|$))[\w.-]+"
_REPOSITORY = re.compile(rf"\w+://({_NAME}/{_NAME})/?(?::(\S*))?")
_HEX_DIGITS = {"sha256": 64, "sha512": 128, "git-sha1": 40, "git-sha256": 64}


class Repository(NamedTuple):
    name: str
    revision: str | None


def parse_repository(uri: str) -> Repository:
    if not (match := _REPOSITORY.fullmatch(uri)):
        scheme = uri.partition(":")[0]
        raise BadConfig(
            f"{uri} does not name a repository",
            f"write it as {scheme}://owner/name[:revision], and choose files with STORAGE_ALLOW_PATTERNS.",
        )
    return Repository(match[1], unquote(match[2] or "").strip("/") or None)


def endpoint_url(text: str) -> str:
    url = (text if "://" in text else f"https://{text}").rstrip("/")
    origin_of(url)
    return url


def hex_checksum(algorithm: Algorithm, text: object) -> Checksum | None:
    if isinstance(text, str) and re.fullmatch(f"[0-9a-fA-F]{{{_HEX_DIGITS[algorithm]}}}", text):
        return Checksum(algorithm, bytes.fromhex(text))
    return None


def byte_count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("not a size")
    return value


def string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not a string")
    return value


@contextlib.contextmanager
def understood(subject: str, fix: str) -> Iterator[None]:
    """Turns a document of the wrong shape into one clear error."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        raise BadConfig(f"{subject} is not in the expected form", fix) from None


def link_failure(response: Response, subject: str) -> InitializerError:
    """A refusal by the host that a download was redirected to, where our credentials play no part."""
    error = failure(response, subject)
    if isinstance(error, Denied):
        host = origin_of(response.url).host
        return Denied(
            f"access denied to {subject}: {host} refused the link that we were sent (HTTP {response.status})",
            f"let the pod reach {host} through any proxy or firewall.",
        )
    return error


def parsed(kind: type[T], document: object, subject: str, fix: str) -> T:
    """Check decoded JSON against `kind`, a TypedDict or a model, and raise BadConfig if it differs."""
    from pydantic import ValidationError

    try:
        checked: T = documents.adapter_for(kind).validate_python(document)
    except ValidationError as error:
        raise BadConfig(
            f"{subject} is not in the expected form ({documents.first_fault(error)})", fix
        ) from None
    return checked
