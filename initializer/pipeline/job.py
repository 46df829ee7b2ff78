"""What a command was asked for, parsed and checked before anything is opened."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from initializer import layout
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.layout import Discovered
from initializer.core.log import log, parse_user_url
from initializer.core.settings import Settings
from initializer.core.urls import Url
from initializer.fs.files import RoomFreed
from initializer.pipeline.policy import Gate

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    sources: tuple[Url, ...]
    destinations: tuple[str, ...]
    # With whatever discovery has filled in.
    settings: Settings
    env: Environment
    gate: Gate
    discovered: Discovered | None
    # False for a caller that polls, which gets UploadInProgress at once.
    waits_for_uploads: bool = True

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]], settings: Settings, env: Environment) -> "Job":
        given, discovered = list(pairs), None
        for source, dest in given:
            if (url := parse_user_url(dest)).scheme:
                raise BadConfig(
                    f"the destination {url} is a URI", "give a local directory, such as /mnt/models."
                )
            if "\0" in source + dest:
                raise BadConfig("a source or a destination holds a NUL", "remove it.")
        if settings.server_image:
            env = Environment({**env, "STORAGE_SERVER_IMAGE": settings.server_image})
        if settings.server == "auto" or "STORAGE_SERVER_IMAGE" in env:
            from initializer.discovery import discover

            settings, discovered = discover(settings, env, given)
        layout.check_settings(settings)
        if settings.only_needed and not settings.server:
            log.warning("--only-needed has no --server (STORAGE_SERVER) to go by, so nothing is skipped")
        sources, destinations = zip(*given, strict=True)
        return cls(
            tuple(map(parse_user_url, sources)), destinations, settings, env, Gate(settings, env), discovered
        )

    def carry_out(self, attempt: Callable[["Job"], T]) -> T:
        """If the volume fills and the cache gives up its room, try once more without the cache."""
        try:
            return attempt(self)
        except RoomFreed as error:
            log.warning("%s; trying again without the cache", error.cause)
            return attempt(replace(self, settings=replace(self.settings, cache=None)))
