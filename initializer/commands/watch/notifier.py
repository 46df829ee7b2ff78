"""`--notify`: tracks what the server has loaded, and makes the calls that bring it to what DEST holds."""

import math
import os
import time
from collections.abc import Iterable

from initializer.commands.watch import calls
from initializer.commands.watch.backoff import Backoff
from initializer.commands.watch.calls import Call, Model
from initializer.commands.watch.endpoint import Answer, Endpoint
from initializer.core import paths
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.pipeline.job import Job
from initializer.servers import canonical

_RELOADING_SERVERS = ("mlserver", "triton", "vllm")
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


class Notifier:
    def __init__(self, job: Job) -> None:
        self._settings = settings = job.settings
        self._dest = os.path.abspath(job.destinations[0].strip())
        self._endpoint = Endpoint(job, settings.notify) if settings.notify else None
        server = canonical(settings.server or "")
        has_api = self._endpoint and self._endpoint.is_bare and server in _RELOADING_SERVERS
        # None for a plain URL, which is told of all of DEST under the name "".
        self._server = server if has_api else None
        self._manifest: Manifest | None = None
        self._previous_digest: str | None = None
        # By name: the models in DEST, and those that the server has. None means that it may have any version.
        self._wanted: dict[str, Model] = {}
        self._loaded: dict[str, Model | None] = {}
        self._backoff = Backoff()
        self._reported: object = None
        # The server's last answer about what DEST holds, if that was a refusal.
        self.refusal: Answer | None = None

    def resume(self, models: Iterable[str], accepted: str | None) -> None:
        """Take over from an earlier process, which may have died at any point."""
        self._loaded, self._previous_digest = dict.fromkeys(models if self._server else ()), accepted

    def expect(self, manifest: Manifest) -> None:
        """DEST now holds this."""
        earlier, self._manifest = self._manifest, manifest
        if not self._endpoint or (earlier and earlier.digest == manifest.digest):
            return
        previous = earlier.digest if earlier else self._previous_digest
        self._previous_digest = previous if previous != manifest.digest else None
        if self._server:
            default_name = self._settings.model_name or os.path.basename(self._dest)
            self._wanted = calls.models_in(self._server, manifest, default_name)
        else:
            self._wanted = {"": Model("", manifest.digest)}
        # From now on the server may load these by itself, as it does when it restarts.
        self._forget(name for name, model in self._wanted.items() if self._loaded.get(name) != model)
        self._backoff, self._reported, self.refusal = Backoff(), None, None
        if self._server == "vllm" and not self.waiting():
            log.warning("no adapter has changed, and vLLM reloads nothing else without a restart")

    def find_lost_adapters(self) -> None:
        """A vLLM that has restarted has none of its adapters. The other servers read DEST when they start."""
        if self._endpoint and self._server == "vllm" and any(self._loaded.values()):
            match self._endpoint.get_json("/v1/models"):
                case {"data": list(cards)}:
                    served = [card.get("id") for card in cards if isinstance(card, dict)]
                    self._forget(name for name in self._wanted if name not in served)

    def _forget(self, names: Iterable[str]) -> None:
        self._loaded = self._loaded | dict.fromkeys(names)

    @property
    def models(self) -> tuple[str, ...]:
        """The names that the server may have loaded."""
        return tuple(sorted(self._loaded)) if self._server else ()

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
            answer = self._endpoint.post(self._call_for(name, model))
            # A server answers an unload with an error if it never had the model, which is just as good.
            if 200 <= (answer.status or 0) < 300 or (not model and answer.status in (400, _NOT_FOUND)):
                self._note_done(name, model)
            elif model and answer.crashed:
                return answer
            elif model and (answer.status in _REFUSALS or (self._server and answer.status == _NOT_FOUND)):
                refusal = refusal or answer
            else:
                self._report(answer)
                if answer.status is None:
                    break
        return refusal

    def _call_for(self, name: str, model: Model | None) -> Call:
        assert self._manifest
        if not self._server:
            return calls.plain_call(self._manifest, self._previous_digest, self._dest)
        if not model:
            return calls.unload_call(self._server, name)
        return calls.load_call(self._server, name, paths.join(self._dest, model.directory))

    def _note_done(self, name: str, model: Model | None) -> None:
        assert self._endpoint
        if model:
            self._loaded[name] = model
        else:
            del self._loaded[name]
        if not self.waiting():
            self._reported = None
        action = f" to {'load' if model else 'unload'} {name}" if self._server else ""
        log.info("notified %s%s", self._endpoint.origin, action)

    def _report(self, answer: Answer) -> None:
        """Log each kind of failure once for as long as it lasts."""
        if self._reported != (answer.status,):
            self._reported = (answer.status,)
            log.warning("%s; trying again until it is accepted", answer.text, extra={"passing": True})
