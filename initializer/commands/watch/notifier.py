"""Implements --notify: tracks what the server has loaded, and sends the requests that bring it up to date."""

import hashlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from initializer.commands.watch.endpoint import Endpoint, NotifyResult
from initializer.core import paths
from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.pipeline.setup import Job
from initializer.servers import registry
from initializer.servers.base import ReloadRequest

# A server responds with these when it has tried to load a model and failed. Any other status is about the
# connection, the credentials or the server's own state.
_REFUSAL_STATUSES = (400, 422, 500)
# A server's own API also responds with this to the load of a model whose settings or files it cannot use.
_NOT_FOUND = 404
# A refusal counts only when it has come this many times in a row.
_MAX_LOAD_ATTEMPTS = 3
_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 15.0
_MAX_PAUSE_AFTER_REFUSAL_SECONDS = 600.0
# Enough to take any usable first pause past any maximum.
_MAX_DOUBLINGS = 40


class Backoff:
    """A pause that doubles with each failure."""

    def __init__(self) -> None:
        self._failures = 0
        self._due = 0.0

    def add_failure(self, first_pause: float, max_pause: float) -> None:
        pause = min(first_pause * 2 ** min(self._failures, _MAX_DOUBLINGS), max_pause)
        self._failures, self._due = self._failures + 1, time.monotonic() + pause

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._due - time.monotonic())


class _ModelFiles(NamedTuple):
    """The files that a server loads under one name."""

    # Relative to DEST. "" is DEST itself.
    directory: str
    # Changes when any of the files does.
    digest: str


class Notifier:
    """Compares the models in DEST with those that the server has confirmed, and loads or unloads the rest.

    A refusal means that the server tried to load a model and failed, which makes `watch` roll back. Any other
    failure says nothing about the model, and is retried until it ends.
    """

    def __init__(self, job: Job) -> None:
        self._settings = settings = job.settings
        if settings.notify_server and not registry.load(settings.notify_server).reload_requests:
            names = ", ".join(spec.name for spec in registry.SERVERS if spec.launch.port)
            raise BadConfig(
                f"{settings.notify_server!r} is not a server that can reload a model",
                f"set --notify-server (STORAGE_NOTIFY_SERVER) to one of {names}.",
            )
        server = registry.load(settings.notify_server or settings.server)
        self._dest = os.path.abspath(job.destinations[0].strip())
        self._endpoint = Endpoint(job, settings.notify) if settings.notify else None
        uses_api = self._endpoint and self._endpoint.is_base_url
        # None for a plain notification, which covers all of DEST as one model with the name "".
        self._requests = server.reload_requests if uses_api else None
        self._manifest: Manifest | None = None
        self._previous_digest: str | None = None
        # The models in DEST, and those that the server has loaded. None means that it may have any version.
        self._wanted: dict[str, _ModelFiles] = {}
        self._loaded: dict[str, _ModelFiles | None] = {}
        self._backoff = Backoff()
        self._logged_failure: object = None
        # The result of the last request about what DEST holds, if that was a refusal.
        self.refusal: NotifyResult | None = None

    def resume(self, models: Iterable[str], accepted: str | None) -> None:
        """Take over from an earlier process, which may have died at any point."""
        self._loaded, self._previous_digest = dict.fromkeys(models if self._requests else ()), accepted

    def expect(self, manifest: Manifest) -> None:
        """Record that DEST now holds this model, which the server should load."""
        earlier, self._manifest = self._manifest, manifest
        if not self._endpoint or (earlier and earlier.digest == manifest.digest):
            return
        previous = earlier.digest if earlier else self._previous_digest
        self._previous_digest = previous if previous != manifest.digest else None
        if self._requests:
            default_name = (
                self._settings.notify_model or self._settings.model_name or os.path.basename(self._dest)
            )
            self._wanted = _models_in(manifest, self._requests.model_directories(manifest, default_name))
        else:
            self._wanted = {"": _ModelFiles("", manifest.digest)}
        # From now on the server may load these by itself, as it does when it restarts.
        self._mark_unknown(name for name, model in self._wanted.items() if self._loaded.get(name) != model)
        self._backoff, self._logged_failure, self.refusal = Backoff(), None, None
        if self._requests and self._requests.unchanged_warning and not self.waiting():
            log.warning("%s", self._requests.unchanged_warning)

    def find_lost_models(self) -> None:
        """Schedule a new load of each model that the server has lost, as it may when it restarts."""
        if self._endpoint and self._requests and any(self._loaded.values()):
            loaded = self._requests.loaded_models(self._endpoint.get_json)
            if loaded is not None:
                self._mark_unknown(name for name in self._wanted if name not in loaded)

    def _mark_unknown(self, names: Iterable[str]) -> None:
        self._loaded = self._loaded | dict.fromkeys(names)

    @property
    def models(self) -> tuple[str, ...]:
        """The names that the server may have loaded."""
        return tuple(sorted(self._loaded)) if self._requests else ()

    @property
    def is_answering(self) -> bool:
        """Whether the server has accepted or refused what DEST holds."""
        return bool(self.refusal) or not self.waiting()

    def waiting(self) -> int:
        """Return the number of requests that are still to be sent or accepted."""
        return len(self._pending())

    def _pending(self) -> list[str]:
        """Return the names to unload, then those to load. Unloading may free memory for a load."""
        wanted, loaded = self._wanted, self._loaded.copy()  # The listener's thread calls this too.
        changed = [name for name, model in wanted.items() if loaded.get(name) != model]
        return [*sorted(loaded.keys() - wanted.keys()), *changed]

    def seconds_until_due(self) -> float:
        return self._backoff.seconds_left if self.waiting() else math.inf

    def send(self) -> NotifyResult | None:
        """Send the pending requests. Return the result of a load that the server refused, if there is one."""
        if not self.waiting() or (self.refusal and self._backoff.seconds_left):
            return None
        refusal = self._send_once()
        for attempt in range(1, 1 if self.refusal else _MAX_LOAD_ATTEMPTS):
            if refusal and not refusal.crashed:
                time.sleep(min(attempt * _FIRST_PAUSE_SECONDS, self._settings.interval))
                refusal = self._send_once()
        if bool(refusal) != bool(self.refusal) or not self.waiting():
            self._backoff = Backoff()
        self.refusal = refusal
        if refusal:
            self._backoff.add_failure(self._settings.interval, _MAX_PAUSE_AFTER_REFUSAL_SECONDS)
        elif self.waiting():
            self._backoff.add_failure(_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS)
        return refusal

    def _send_once(self) -> NotifyResult | None:
        """Send each pending request once, and return the first refusal."""
        assert self._endpoint
        refusal = None
        for name in self._pending():
            model = self._wanted.get(name)
            for request in self._requests_for(name, model):
                result = self._endpoint.post(request)
                if not (is_done := 200 <= (result.status or 0) < 300):
                    break
            # A server responds to an unload with an error if it never had the model, which is just as good.
            if is_done or (not model and result.status in (400, _NOT_FOUND)):
                self._record_done(name, model)
            elif model and result.crashed:
                return result
            elif model and (
                result.status in _REFUSAL_STATUSES or (self._requests and result.status == _NOT_FOUND)
            ):
                refusal = refusal or result
            else:
                self._log_failure(result)
                if result.status is None:
                    break
        return refusal

    def _requests_for(self, name: str, model: _ModelFiles | None) -> Sequence[ReloadRequest]:
        assert self._endpoint
        if self._requests and model:
            directory = paths.join(self._dest, model.directory)
            return self._requests.load_steps(name, directory, self._endpoint.get_json)
        if self._requests:
            return [self._requests.unload(name)]
        assert self._manifest
        source = self._manifest.sources[0]
        body: dict[str, object] = {
            "digest": self._manifest.digest,
            "previous_digest": self._previous_digest,
            "revision": self._manifest.revision,
            "source": source.name or source.uri,
            "destination": self._dest,
        }
        return [ReloadRequest("", body)]

    def _record_done(self, name: str, model: _ModelFiles | None) -> None:
        assert self._endpoint
        if model:
            self._loaded[name] = model
        else:
            del self._loaded[name]
        if not self.waiting():
            self._logged_failure = None
        action = f" to {'load' if model else 'unload'} {name}" if self._requests else ""
        log.info("notified %s%s", self._endpoint.origin, action)

    def _log_failure(self, result: NotifyResult) -> None:
        """Log each kind of failure once for as long as it lasts."""
        if self._logged_failure != (result.status,):
            self._logged_failure = (result.status,)
            log.warning("%s; trying again until it is accepted", result.text, extra={"passing": True})


def _models_in(manifest: Manifest, directories: dict[str, str]) -> dict[str, _ModelFiles]:
    """Compute a digest for the directory of each named model, so that only changed models are reloaded."""
    wanted, digests = set(directories.values()), defaultdict[str, "hashlib._Hash"](hashlib.sha256)
    for file in manifest.files:
        for directory in wanted.intersection((file.path, *paths.parents(file.path), "")):
            digests[directory].update(f"{file.sha256}  {file.path}\0".encode())
    return {name: _ModelFiles(path, digests[path].hexdigest()) for name, path in directories.items()}
