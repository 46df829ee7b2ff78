"""Helpers for REST services: validating their JSON, and reading their errors, links and digests."""

import re
from typing import Annotated, Any, TypeVar, cast
from urllib.parse import urljoin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from initializer.core import documents
from initializer.core.errors import BadConfig, Denied, InitializerError
from initializer.core.log import redact
from initializer.core.types import Algorithm, Checksum
from initializer.core.urls import Url
from initializer.http.client import origin_of
from initializer.http.response import Response
from initializer.http.status import error_for_response

T = TypeVar("T")

ByteCount = Annotated[int, Field(ge=0, lt=2**63)]

_HEX_DIGITS = {"sha256": 64, "sha512": 128, "git-sha1": 40, "git-sha256": 64}
_MAX_EXCERPT_CHARACTERS = 300


class Document(BaseModel):
    """A JSON object from a service. A null counts as absent, because Go writes one for an empty list."""

    # With a limit on length, pydantic also refuses text that cannot be encoded.
    model_config = ConfigDict(defer_build=True, str_max_length=2**22)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def parsed(kind: type[T], document: object, subject: str, fix: str) -> T:
    """Check decoded JSON against `kind`, a TypedDict or a model, and raise BadConfig if it differs."""
    try:
        checked: T = documents.adapter_for(kind).validate_python(document)
    except ValidationError as error:
        raise BadConfig(
            f"{subject} is not in the expected form ({documents.first_error(error)})", fix
        ) from None
    return checked


def optional(kind: type[T], text: str | bytes) -> T | None:
    """Parse JSON, such as an error's body. Return None if it is not a `kind`."""
    try:
        return cast(T, documents.adapter_for(kind).validate_json(text))
    except ValidationError:
        return None


def excerpt(text: str) -> str:
    """Shorten a server's text for a message. Secrets are removed first, as half of one would be missed."""
    return redact(text)[:_MAX_EXCERPT_CHARACTERS]


def error_message(response: Response) -> str:
    """Return the message in an error response, or an empty string. Closes the response."""
    return response.explanation


def link_error(response: Response, subject: str) -> InitializerError:
    """Return the error for a response from a signed link, to which our credentials were not sent."""
    error = error_for_response(response, subject)
    if isinstance(error, Denied):
        host = origin_of(response.address).host
        outcome = ": ".join(filter(None, (f"HTTP {response.status}", response.explanation)))
        return Denied(
            f"access denied to {subject}: {host} refused the link that we were sent ({outcome})",
            f"let the pod reach {host} through any proxy or firewall.",
        )
    return error


def link(base: Url, reference: str) -> Url:
    """Resolve an address that a server sent, which may be relative, signed or malformed."""
    try:
        return Url(urljoin(base.reveal(), reference))
    except ValueError:
        raise BadConfig(f"{base} sent a malformed link", "check the server's external address.") from None


def hex_checksum(algorithm: Algorithm, text: str) -> Checksum | None:
    """Return the checksum that `text` spells, or None if it is not a whole digest of that algorithm."""
    if re.fullmatch(f"[0-9a-fA-F]{{{_HEX_DIGITS[algorithm]}}}", text):
        return Checksum(algorithm, bytes.fromhex(text))
    return None
