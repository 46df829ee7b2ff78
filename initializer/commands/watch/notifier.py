"""`--notify`: tells the server of each change, and keeps trying until it has accepted."""

import contextlib
import json
import math
import os
import time
from dataclasses import replace
from urllib.parse import unquote, urlsplit

from initializer.commands.watch.calls import Call, plain_call, server_calls
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.core.redaction import entered, scrub
from initializer.core.urls import Url
from initializer.layouts.servers import canonical
from initializer.net.tls import Tls
from initializer.net.transport import Transport, basic_auth, origin_of
from initializer.run.job import Job

_RELOADING_SERVERS = ("mlserver", "triton", "vllm")
# A server answers only once it has loaded the model.
_LONGEST_LOAD = 900.0
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 15.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Notifier:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._dest = os.path.abspath(job.destinations[0].strip())
        # By model name. A later change to a model replaces the call that is still waiting.
        self._calls: dict[str, Call] = {}
        self._due = 0.0
        self._pause = _FIRST_PAUSE
        self._reported: str | None = None
        self._url = entered(job.settings.notify or "")
        self._headers = {"content-type": "application/json"}
        self._server: str | None = None
        if job.settings.notify:
            self._read_address()

    def _read_address(self) -> None:
        try:
            origin_of(self._url)
        except BadConfig as error:
            raise BadConfig(f"STORAGE_NOTIFY: {error.cause}", error.fix) from None
        parts, server = urlsplit(self._url.reveal()), canonical(self._job.settings.server or "")
        if server in _RELOADING_SERVERS and not parts.path.strip("/") and not parts.query:
            self._server = server
        if parts.password:
            user, password = unquote(parts.username or ""), unquote(parts.password)
            self._headers["authorization"] = basic_auth(user, password) if user else f"Bearer {password}"

    def announce(self, new: Manifest, old: Manifest | None) -> None:
        if self._server:
            calls = server_calls(self._server, new, old, self._dest, self._job.settings.model_name)
            if not calls and self._server == "vllm":
                log.warning("no adapter has changed, and vLLM reloads nothing else without a restart")
            self._calls |= calls
        elif self._job.settings.notify:
            self._calls[""] = plain_call(new, old, self._dest)
        self._due, self._pause, self._reported = 0.0, _FIRST_PAUSE, None

    def waiting(self) -> int:
        return len(self._calls)

    def seconds_until_due(self) -> float:
        return max(0.0, self._due - time.monotonic()) if self._calls else math.inf

    def send_due(self) -> None:
        if self.seconds_until_due():
            return
        refusals = []
        for name, call in list(self._calls.items()):
            url = Url(self._url.reveal().rstrip("/") + call.path) if call.path else self._url
            if refusal := self._post(url, call):
                refusals.append(refusal)
            else:
                del self._calls[name]
                log.info("notified %s", url)
        if refusals and refusals[0] != self._reported:
            self._reported = refusals[0]
            log.warning("%s; trying again until it is accepted", refusals[0], extra={"passing": True})
        self._due, self._pause = time.monotonic() + self._pause, min(2 * self._pause, _LONGEST_PAUSE)

    def _post(self, url: Url, call: Call) -> str | None:
        """Return why it was not accepted."""
        settings = replace(self._job.settings, read_timeout=_LONGEST_LOAD)
        # The server is usually in this pod, which the store's proxy cannot reach.
        proxies = Environment({}) if origin_of(url).host in _LOOPBACK else self._job.env
        try:
            with contextlib.closing(
                Transport(proxies, settings, Tls.from_environment(self._job.env))
            ) as transport:
                body = json.dumps(call.body).encode()
                response = transport.request("POST", url, self._headers, body, follow_redirects=False)
                detail = scrub(response.error_text())[:300]
        except InitializerError as error:
            return error.cause
        if 200 <= response.status < 300 or (call.unloads and response.status in (400, 404)):
            return None
        return f"{url} answered HTTP {response.status}: {detail}"
