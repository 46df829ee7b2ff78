"""`--notify`: tracks what the server has loaded, and makes the calls that bring it to what DEST holds."""

import hashlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from initializer.commands.watch.backoff import Backoff
from initializer.commands.watch.endpoint import Answer, Endpoint
from initializer.core import paths
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.pipeline.job import Job
from initializer.servers import registry
from initializer.servers.base import ReloadRequest

# What a server answers when it has tried to load a model and failed. Any other failure is about the
# connection, the credentials or the server's own state, and says nothing about the model.
_REFUSALS = (400, 422, 500)
# To a load, a server's own API answers this for a model whose settings or files it cannot use.
_NOT_FOUND = 404
# A load must be refused this many times in a row.
_TRIES = 3
_FIRST_PAUSE = 0.25
_MAX_PAUSE = 15.0
_MAX_PAUSE_AFTER_REFUSAL = 600.0


class _ModelVersion(NamedTuple):
    """The files that a server loads under one name."""

    # Relative to DEST. "" is DEST itself.
    directory: str
    # Changes when any of the files does.
    digest: str


class Notifier:
    def __init__(self, job: Job) -> None:
        self._settings = settings = job.settings
        self._dest = os.path.abspath(job.destinations[0].strip())
        self._endpoint = Endpoint(job, settings.notify) if settings.notify else None
        uses_api = self._endpoint and self._endpoint.is_bare
        # None for a plain URL, which is told of all of DEST under the name "".
        self._requests = registry.load(settings.server).reload_requests if uses_api else None
        self._manifest: Manifest | None = None
        self._previous_digest: str | None = None
        # By name: the models in DEST, and those that the server has. None means that it may have any version.
        self._wanted: dict[str, _ModelVersion] = {}
        self._loaded: dict[str, _ModelVersion | None] = {}
        self._backoff = Backoff()
        self._reported: object = None
        # The server's last answer about what DEST holds, if that was a refusal.
        self.refusal: Answer | None = None

    def resume(self, models: Iterable[str], accepted: str | None) -> None:
        """Take over from an earlier process, which may have died at any point."""
        self._loaded, self._previous_digest = dict.fromkeys(models if self._requests else ()), accepted

    def expect(self, manifest: Manifest) -> None:
        """DEST now holds this."""
        earlier, self._manifest = self._manifest, manifest
        if not self._endpoint or (earlier and earlier.digest == manifest.digest):
            return
        previous = earlier.digest if earlier else self._previous_digest
        self._previous_digest = previous if previous != manifest.digest else None
        if self._requests:
            default_name = self._settings.model_name or os.path.basename(self._dest)
            self._wanted = _models_in(manifest, self._requests.model_directories(manifest, default_name))
        else:
            self._wanted = {"": _ModelVersion("", manifest.digest)}
        # From now on the server may load these by itself, as it does when it restarts.
        self._forget(name for name, model in self._wanted.items() if self._loaded.get(name) != model)
        self._backoff, self._reported, self.refusal = Backoff(), None, None
        if self._requests and self._requests.unchanged_warning and not self.waiting():
            log.warning("%s", self._requests.unchanged_warning)

    def find_lost_adapters(self) -> None:
        """Schedule a new load of each model that the server has lost, as it may when it restarts."""
        if self._endpoint and self._requests and any(self._loaded.values()):
            loaded = self._requests.loaded_models(self._endpoint.get_json)
            if loaded is not None:
                self._forget(name for name in self._wanted if name not in loaded)

    def _forget(self, names: Iterable[str]) -> None:
        self._loaded = self._loaded | dict.fromkeys(names)

    @property
    def models(self) -> tuple[str, ...]:
        """The names that the server may have loaded."""
        return tuple(sorted(self._loaded)) if self._requests else ()

    @property
    def is_answering(self) -> bool:
        return bool(self.refusal) or not self.waiting()

    def waiting(self) -> int:
        return len(self._pending())

    def _pending(self) -> list[str]:
        """Unloads come first, as they may free the memory that the loads need."""
        wanted, loaded = self._wanted, self._loaded.copy()  # The listener's thread calls this too.
        changed = [name for name, model in wanted.items() if loaded.get(name) != model]
        return [*sorted(loaded.keys() - wanted.keys()), *changed]

    def seconds_until_due(self) -> float:
        return self._backoff.seconds_left if self.waiting() else math.inf

    def send(self) -> Answer | None:
        """Make the calls that are waiting. If the server refuses a load, return its answer."""
        if not self.waiting() or (self.refusal and self._backoff.seconds_left):
            return None
        refusal = self._send_once()
        for attempt in range(1, 1 if self.refusal else _TRIES):
            if refusal and not refusal.crashed:
                time.sleep(min(attempt * _FIRST_PAUSE, self._settings.interval))
                refusal = self._send_once()
        if bool(refusal) != bool(self.refusal) or not self.waiting():
            self._backoff = Backoff()
        self.refusal = refusal
        if refusal:
            self._backoff.add_failure(self._settings.interval, _MAX_PAUSE_AFTER_REFUSAL)
        elif self.waiting():
            self._backoff.add_failure(_FIRST_PAUSE, _MAX_PAUSE)
        return refusal

    def _send_once(self) -> Answer | None:
        """Return the first refusal."""
        assert self._endpoint
        refusal = None
        for name in self._pending():
            model = self._wanted.get(name)
            answer = self._endpoint.post(self._request_for(name, model))
            # A server answers an unload with an error if it never had the model, which is just as good.
            if 200 <= (answer.status or 0) < 300 or (not model and answer.status in (400, _NOT_FOUND)):
                self._note_done(name, model)
            elif model and answer.crashed:
                return answer
            elif model and (answer.status in _REFUSALS or (self._requests and answer.status == _NOT_FOUND)):
                refusal = refusal or answer
            else:
                self._report(answer)
                if answer.status is None:
                    break
        return refusal

    def _request_for(self, name: str, model: _ModelVersion | None) -> ReloadRequest:
        if self._requests and model:
            return self._requests.load(name, paths.join(self._dest, model.directory))
        if self._requests:
            return self._requests.unload(name)
        assert self._manifest
        source = self._manifest.sources[0]
        body: dict[str, object] = {
            "digest": self._manifest.digest,
            "previous_digest": self._previous_digest,
            "revision": self._manifest.revision,
            "source": source.name or source.uri,
            "destination": self._dest,
        }
        return ReloadRequest("", body)

    def _note_done(self, name: str, model: _ModelVersion | None) -> None:
        assert self._endpoint
        if model:
            self._loaded[name] = model
        else:
            del self._loaded[name]
        if not self.waiting():
            self._reported = None
        action = f" to {'load' if model else 'unload'} {name}" if self._requests else ""
        log.info("notified %s%s", self._endpoint.origin, action)

    def _report(self, answer: Answer) -> None:
        """Log each kind of failure once for as long as it lasts."""
        if self._reported != (answer.status,):
            self._reported = (answer.status,)
            log.warning("%s; trying again until it is accepted", answer.text, extra={"passing": True})


def _models_in(manifest: Manifest, directories: dict[str, str]) -> dict[str, _ModelVersion]:
    """Compute a digest for the directory of each named model, so that only changed models are reloaded."""
    wanted, digests = set(directories.values()), defaultdict[str, "hashlib._Hash"](hashlib.sha256)
    for file in manifest.files:
        for directory in wanted.intersection((file.path, *paths.parents(file.path), "")):
            digests[directory].update(f"{file.sha256}  {file.path}\0".encode())
    return {name: _ModelVersion(path, digests[path].hexdigest()) for name, path in directories.items()}
