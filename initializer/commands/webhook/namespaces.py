"""Reads the labels and annotations of a pod's namespace.

There is no cache, as a watch may lag behind an annotation that was set just before the pod was created.
Reviews that arrive together share one request instead.
"""

import asyncio
import contextlib
from typing import Any

from lightkube import AsyncClient
from lightkube.resources.core_v1 import Namespace

from initializer.commands.cluster.client import reporting_api_errors
from initializer.core.errors import Unavailable

# The API server waits ten seconds for us. The first attempt is short, as its connection may be dead.
_ATTEMPT_SECONDS = (1.0, 2.0, 4.0)
_RETRY_SECONDS = 0.2
_MAX_QUEUE_SECONDS = 0.2


class NamespaceReader:
    """Gives each caller a namespace as it was at some time after the call."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        # By namespace: the lookup that has not sent its request yet, and the newest one that has not ended.
        self._waiting: dict[str, asyncio.Task[dict[str, Any]]] = {}
        self._newest: dict[str, asyncio.Task[dict[str, Any]]] = {}

    async def read(self, name: str) -> dict[str, Any]:
        """Return the namespace as an object, or raise InitializerError."""
        if name not in self._waiting:
            lookup = asyncio.create_task(self._look_up(name, after=self._newest.get(name)))
            self._waiting[name] = self._newest[name] = lookup
        return await asyncio.shield(self._waiting[name])

    async def _look_up(self, name: str, after: asyncio.Task[dict[str, Any]] | None) -> dict[str, Any]:
        if after:
            await asyncio.wait([after], timeout=_MAX_QUEUE_SECONDS)
        del self._waiting[name]
        try:
            for seconds in _ATTEMPT_SECONDS[:-1]:
                with contextlib.suppress(Unavailable):
                    return await self._get(name, seconds)
                await asyncio.sleep(_RETRY_SECONDS)
            return await self._get(name, _ATTEMPT_SECONDS[-1])
        finally:
            if self._newest.get(name) is asyncio.current_task():
                del self._newest[name]

    async def _get(self, name: str, seconds: float) -> dict[str, Any]:
        with reporting_api_errors(f"read the namespace {name}"):
            async with asyncio.timeout(seconds):
                metadata = (await self._client.get(Namespace, name)).metadata
            if not metadata or metadata.name != name:
                raise ValueError("not a namespace")
        labels, annotations = metadata.labels or {}, metadata.annotations or {}
        return {"metadata": {"name": name, "labels": labels, "annotations": annotations}}
