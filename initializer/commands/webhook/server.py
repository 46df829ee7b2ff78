"""Starts the webhook's parts, serves until a signal comes, and then drains."""

import asyncio
import signal
import socket
from collections.abc import Coroutine
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from lightkube import AsyncClient
from lightkube.models.core_v1 import ObjectReference
from prometheus_client.exposition import choose_encoder

from initializer import admission
from initializer.commands.cluster.client import ClusterAccess, connect, service_account
from initializer.commands.webhook import chores, mounts
from initializer.commands.webhook.certificate import KeyPair
from initializer.commands.webhook.listener import TlsListener, bind
from initializer.commands.webhook.namespaces import NamespaceReader
from initializer.commands.webhook.reviews import MAX_REVIEW_BYTES, Reviewer
from initializer.commands.webhook.rotation import Rotation
from initializer.commands.webhook.state import WebhookState
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.settings import Settings

_NAME_VARIABLE = "STORAGE_WEBHOOK_NAME"
_METRICS_VARIABLE = "STORAGE_WEBHOOK_METRICS"
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
# A Service goes on sending to a pod for a moment after that pod is told to stop.
_ENDPOINT_DELAY_SECONDS = 5.0
_MAX_DRAIN_SECONDS = 10.0
_DRAIN_POLL_SECONDS = 0.02
# Longer than the API server's 90 s, so that it never sends on a connection that we are closing.
_KEEPALIVE_SECONDS = 120.0
_READ_BUFFER_BYTES = 2**16

_Task = Coroutine[Any, Any, None]


def serve(settings: Settings, env: Environment) -> None:
    """Run the webhook until SIGTERM or SIGINT. Raise InitializerError if it cannot start."""
    asyncio.run(_Server(settings, env).run())


def _cluster_access(env: Environment) -> ClusterAccess | None:
    """Return the cluster that we were given. A token that happens to be mounted does not give one."""
    if "KUBECONFIG" in env:
        from initializer.commands.cluster.kubeconfig import read_kubeconfig

        return read_kubeconfig(env["KUBECONFIG"], None, env)
    if _NAME_VARIABLE in env:
        return service_account(env)
    log.warning(
        "neither KUBECONFIG nor %s names a cluster, so the annotations of namespaces are not read",
        _NAME_VARIABLE,
    )
    return None


class _Server:
    def __init__(self, settings: Settings, env: Environment) -> None:
        if not settings.settings or not settings.listen:
            raise BadConfig(
                "webhook needs --settings and --listen", "see storage-initializer webhook --help."
            )
        if bool(settings.tls_cert) != bool(settings.tls_key):
            raise BadConfig("only one of --tls-cert and --tls-key is given", "give both or neither.")
        self._env = env
        self._name = env.get(_NAME_VARIABLE)
        self._files = (
            (settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None
        )
        # Probes need some certificate to get an answer while the shared one is not there yet.
        first = mounts.read_key_pair(*self._files) if self._files else KeyPair.generate(_LOCAL_HOSTS)
        self._state = state = WebhookState(first)
        self._settings = mounts.MountedSettings(state, settings.settings)
        try:
            self._settings.load()
        except admission.UnknownSetting as error:
            # The key may be a misspelt gate, which the API server cannot know to uphold while we are down.
            if not self._name:
                raise
            self._settings.report(error)
        self._access = _cluster_access(env)
        self._address = settings.listen
        self._listener = TlsListener(bind(settings.listen, "--listen"), lambda: state.key_pair.context)
        self._plain: socket.socket | None = None
        if _METRICS_VARIABLE in env:
            self._plain = bind(env[_METRICS_VARIABLE], _METRICS_VARIABLE)
        self._in_flight = 0

    async def run(self) -> None:
        client = connect(self._access) if self._access else None
        reviewer = Reviewer(self._state, NamespaceReader(client) if client else None)
        runner = await self._start_application(web.post("/mutate", reviewer.handle))
        assert runner.server
        jobs = [self._stop_on_signal(), self._listener.run(runner.server), *self._background(client)]
        tasks = [*map(asyncio.create_task, jobs)]
        if self._plain:
            await web.SockSite(await self._start_application(), self._plain).start()
        await asyncio.sleep(0)
        log.info("listening on %s", self._address)
        # A task ends early only by a bug, and a replica that has lost one must not go on.
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
        log.info("stopped")

    def _background(self, client: AsyncClient | None) -> list[_Task]:
        state, env = self._state, self._env
        jobs: list[_Task] = [self._settings.follow()]
        if self._files:
            jobs.append(mounts.follow_key_pair(state, *self._files))
        if client and self._name:
            namespace = env.get("POD_NAMESPACE", client.namespace)
            if not self._files:
                jobs.append(Rotation(state, client, self._name, namespace).run())
            name, uid = env.get("POD_NAME", self._name), env.get("POD_UID")
            pod = ObjectReference(apiVersion="v1", kind="Pod", namespace=namespace, name=name, uid=uid)
            jobs.append(chores.run(state, client, pod))
        return jobs

    async def _stop_on_signal(self) -> None:
        """Return once a signal has come and the requests under way are answered."""
        loop, signals = asyncio.get_running_loop(), asyncio.Queue[signal.Signals]()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, signals.put_nowait, number)
        received = await signals.get()
        log.info("stopping on %s", received.name)
        self._state.is_draining = True
        if self._name and received == signal.SIGTERM:
            await asyncio.sleep(_ENDPOINT_DELAY_SECONDS)
        deadline = loop.time() + _MAX_DRAIN_SECONDS
        # Two looks, as a response is written just after its handler has returned.
        idle_looks = 0
        while idle_looks < 2 and loop.time() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            idle_looks = 0 if self._in_flight or self._listener.is_accepting else idle_looks + 1

    async def _start_application(self, *routes: web.RouteDef) -> web.AppRunner:
        @web.middleware
        async def track(request: web.Request, handler: Handler) -> web.StreamResponse:
            self._in_flight += 1
            try:
                response = await handler(request)
            finally:
                self._in_flight -= 1
            if self._state.is_draining or self._listener.is_crowded:
                response.force_close()
            return response

        application = web.Application(client_max_size=MAX_REVIEW_BYTES, middlewares=[track])
        probes = {"/ready": self._ready, "/live": _live, "/metrics": self._metrics}
        application.add_routes([*routes, *(web.get(path, handler) for path, handler in probes.items())])
        runner = web.AppRunner(
            application,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=_KEEPALIVE_SECONDS,
            read_bufsize=_READ_BUFFER_BYTES,
        )
        await runner.setup()
        return runner

    async def _ready(self, _: web.Request) -> web.Response:
        reason = self._state.not_ready
        return web.Response(status=503 if reason else 200, text=f"{reason or 'ready'}\n")

    async def _metrics(self, request: web.Request) -> web.Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return web.Response(body=encode(self._state.registry), headers={"content-type": kind})


async def _live(_: web.Request) -> web.Response:
    return web.Response(text="live\n")
