"""URIs that name one version of one object. If it cannot be read, the latest never stands in for it."""

import contextlib
import re
from abc import abstractmethod
from collections.abc import Iterable
from functools import partial

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound
from initializer.core.types import Entry, Snapshot
from initializer.sources.objectstore import ObjectStore

# The parameter as people spell it: versionId, VersionId, version-id or version_id.
VERSION_ID = "version[-_]?id"


def split_pin(text: str, name: str) -> tuple[str, str | None]:
    """Split `path?a=b&NAME=ID` into the path and the ID, still percent-encoded. `name` is a pattern.

    Text with no such parameter is returned whole, as a key may hold `?` and `#`.
    """
    parameter = re.compile(rf"[?#&;](?:{name})=([^?#&;]*)", re.IGNORECASE)
    pins = list(parameter.finditer(text, len(re.split("[?#]", text, maxsplit=1)[0])))
    if not pins:
        return text, None
    version = one_version(pin[1].strip("/ ") for pin in pins)
    return text[: max(text.rfind(mark, 0, pins[0].start() + 1) for mark in "?#")], version


def one_version(versions: Iterable[str]) -> str:
    """Return the version that all of `versions` name. Raise BadConfig if they differ or are empty."""
    first, *others = set(versions)
    if others or not first:
        raise BadConfig(
            "the URI names more than one version" if others else "the version in the URI is empty",
            "give one version, or leave the parameter out to read the latest.",
        )
    return first


class VersionedStore(ObjectStore):
    """A store that can keep an object's past versions."""

    # The version that the URI names, or "" for the latest.
    pinned = ""
    # A well-formed version that no object has.
    absent_version: str
    # Set once the store has shown that it does not ignore versions.
    pin_is_confirmed = False

    @abstractmethod
    def stat_version(self, key: str, version: str) -> Entry | None:
        """Return that version of the object with exactly this key, or its latest for ""."""

    def stat(self, key: str) -> Entry | None:
        return self.stat_version(key, "")

    def pinned_snapshot(self, spellings: Iterable[str]) -> Snapshot:
        """Return the pinned version of the first of these keys that has it."""
        keys = list(dict.fromkeys(spellings))
        for key in filter(None, keys):
            entry = self.context.retry(partial(self.stat_version, key, self.pinned))
            if entry and not entry.key.endswith("/"):
                self._confirm_pin(entry)
                return Snapshot((entry.at(key.rpartition("/")[2]),), single=True)
        if any(self._is_directory(key.rstrip("/")) for key in keys):
            raise BadConfig(
                f"{self.uri} is a directory, and a version belongs to one object",
                "name one object, or pin the whole directory with `storage-initializer lock`.",
            )
        raise NotFound(
            f"nothing matches {self.uri} at the version {self.pinned}", "check the key and its version."
        )

    def check_companion(self, entry: Entry, companion: Entry) -> None:
        """A companion is read at its latest version, which is safe if it is older or `entry` is current."""
        if not self.pinned or (entry.modified and companion.modified and companion.modified < entry.modified):
            return
        latest = self.stat(entry.key)
        if not latest or (latest.version, latest.modified) != (entry.version, entry.modified):
            raise BadConfig(
                f"{self.uri} is a past version, and its {companion.path} may be of a later one",
                "give each version its own path, or pin the files together with `storage-initializer lock` "
                "while they are the latest.",
            )

    def _confirm_pin(self, entry: Entry) -> None:
        """Raise BadConfig if the store also serves `entry` for a version that does not exist.

        A store with no versioning, or a cache that drops the query, sends the latest for any version.
        """
        if self.pin_is_confirmed:
            return
        other = None
        with contextlib.suppress(Denied, BadConfig):
            other = self.context.retry(partial(self.stat_version, entry.key, self.absent_version))
        if other and other.version == entry.version:
            raise BadConfig(
                f"the store ignores the version that is asked of {self.uri}, and would send the latest",
                "use a store with versioning, and check that no proxy or cache drops the query string.",
            )
        self.pin_is_confirmed = True

    def _is_directory(self, key: str) -> bool:
        try:
            return not key or any(self.children(f"{key}/"))
        except InitializerError:
            return False
