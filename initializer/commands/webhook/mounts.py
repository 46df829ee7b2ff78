"""Loads the mounted settings and certificate, and loads them again when their files change."""

import asyncio
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from initializer import admission
from initializer.commands.webhook.certificate import KeyPair
from initializer.commands.webhook.state import WebhookState
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import log

_POLL_SECONDS = 0.25

# Differs whenever one of a set of files does.
_Version = list[tuple[object, ...]]


def read_key_pair(certificate: str, key: str) -> KeyPair:
    fix = "give --tls-cert a certificate and --tls-key its key, as PEM files."
    try:
        return KeyPair.load(Path(certificate).read_bytes(), Path(key).read_bytes())
    except OSError as error:
        raise BadConfig(f"cannot read {error.filename}: {error.strerror}", fix) from None
    except ValueError as error:
        raise BadConfig(f"cannot use {certificate} and {key}: {error}", fix) from None


async def follow_key_pair(state: WebhookState, certificate: str, key: str) -> None:
    """Serve what the files hold. While they cannot be used, the last certificate stays."""
    seen = None
    while True:
        seen = await _next_version(lambda: _version_of((certificate, key)), seen)
        try:
            state.serve_with(read_key_pair(certificate, key))
            state.succeeded("certificate")
        except BadConfig as error:
            state.failed("certificate", error)


class MountedSettings:
    """The directory in --settings."""

    def __init__(self, state: WebhookState, directory: str) -> None:
        self._state = state
        self._directory = directory
        self._seen: _Version | None = None

    def load(self) -> None:
        """Put the settings in force, or raise BadConfig and leave the last good ones."""
        while True:
            self._seen = self._version()
            settings = admission.load_settings(self._directory)
            # Files that were swapped meanwhile may have been read as missing, and the gate as unset.
            if self._version() == self._seen:
                break
        self._state.settings = settings
        self._state.succeeded("settings")
        log.info("loaded the settings in %s", self._directory)

    def report(self, error: InitializerError) -> None:
        outcome = "the last good ones stay in force" if self._state.settings else "every pod is refused"
        cause = f"the webhook's settings have a mistake, so {outcome}: {error.cause}"
        self._state.failed("settings", BadConfig(cause, error.fix))

    async def follow(self) -> None:
        while True:
            await _next_version(self._version, self._seen)
            try:
                self.load()
            except InitializerError as error:
                self.report(error)
            except Exception as error:
                self.report(InitializerError(f"internal error: {type(error).__name__}", "please report it."))

    def _version(self) -> _Version:
        try:
            names = sorted(os.listdir(self._directory))
        except OSError:
            names = []
        return _version_of(os.path.join(self._directory, name) for name in names)


async def _next_version(look: Callable[[], _Version], seen: _Version | None) -> _Version:
    """Wait until the files have changed and then stayed the same for one poll, as a writer may be midway."""
    last = seen
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        before, last = last, look()
        if last == before != seen:
            return last


def _version_of(paths: Iterable[str]) -> _Version:
    version: _Version = []
    for path in paths:
        try:
            status = os.stat(path)
            version.append((path, status.st_ino, status.st_ctime_ns, status.st_size))
        except OSError:
            version.append((path,))
    return version
