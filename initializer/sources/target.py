"""The interface of a target of `push`, and the checked model that it is handed."""

import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from initializer.core.errors import BadDestination, SourceChanged
from initializer.core.urls import Url

# Counts more bytes of the model as done. Any thread may call it, and with a negative count for a new start.
Advance = Callable[[int], None]


@dataclass(frozen=True, slots=True)
class ModelFile:
    """One file of a model that has passed its checks."""

    # In the model.
    path: str
    # On this machine. It may be the user's own file, which can change at any time, so read it with `open`.
    location: str
    size: int
    sha256: str
    executable: bool = False

    def open(self) -> "CheckedReader":
        return CheckedReader(self)


class CheckedReader(io.RawIOBase):
    """Reads a file once from its start, and raises SourceChanged in place of giving out a wrong last byte.

    No store completes an object without its last byte, so a file that changes cannot spoil a release.
    """

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._sha256 = hashlib.sha256()
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        """Return exactly `size` bytes, or all that are left."""
        file, left = self._file, self._file.size - self._position
        wanted = left if size is None or size < 0 else min(size, left)
        if not wanted:
            return b""
        try:
            with open(file.location, "rb") as stream:
                stream.seek(self._position)
                data = stream.read(wanted)
        except OSError as error:
            raise self._changed(f"can no longer be read ({error.strerror})") from None
        self._sha256.update(data)
        self._position += len(data)
        if len(data) < wanted or (wanted == left and self._sha256.hexdigest() != file.sha256):
            raise self._changed("has changed since it was checked")
        return data

    def _changed(self, how: str) -> SourceChanged:
        return SourceChanged(f"{self._file.path} {how}", "let whatever writes the model end, and push again.")


class Model(NamedTuple):
    """A model as it is released: unpacked, and neither decrypted nor arranged for a server."""

    # `model_digest` of the files.
    source_digest: str
    # In the order of their paths.
    files: Sequence[ModelFile]
    # The empty ones, which a server's layout may need.
    directories: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Release:
    """One whole release, with the fields that `releases --json` prints."""

    uri: str
    source_digest: str
    # When it was first pushed, in ISO 8601 and UTC. None if the target does not say.
    date: str | None
    # Of all its files.
    size: int
    current: bool


class PushTarget(ABC):
    """A name that has releases, of which one is current. Its methods do their own retrying."""

    # The name as pods give it, without credentials.
    uri: str

    @abstractmethod
    def begin(self, source: Url) -> str | None:
        """Note which release is current, and raise if the name cannot take a push from `source`.

        It comes before the slow checks. If `source` is one of this name's own releases, return its source
        digest: `roll_back` is then called in place of `release`, unless an option may change the files.
        """

    @abstractmethod
    def release(self, model: Model, advance: Advance) -> str:
        """Store the model, make it the current release, and return the release's own URI.

        Raise `lost_race` if the current release is no longer the one that `begin` saw.
        """

    @abstractmethod
    def roll_back(self, source_digest: str) -> str:
        """Like `release`, for the release that `begin` found. It sends no file."""

    @abstractmethod
    def releases(self) -> list[Release]:
        """Return the whole releases, the oldest first. Raise NotFound if there are none."""


def lost_race(name: str, winner: str, own_uri: str) -> BadDestination:
    """Return the error for a push that another has overtaken. `winner` is what the name stands for now."""
    return BadDestination(
        f"another push made {winner} the current release of {name} while this one ran, so that was kept",
        f"this release is whole; to make it the current one all the same, push {own_uri} to {name}.",
    )
