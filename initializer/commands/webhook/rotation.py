"""Shares one certificate between the replicas, and keeps the API server trusting it.

A Secret holds the certificate that every replica should serve. Any replica replaces it when it is missing
or due, and a conflict decides a race. No admission fails on the way, because of three rules:

1. A replica puts the Secret's certificate and the one that it serves in the configuration's caBundle.
2. It changes over only once the new one has been there long enough for every API server to have seen it.
3. It takes any other certificate out only after ten minutes, by when every replica has changed over.
"""

import asyncio
import base64
import contextlib
import time
from collections.abc import AsyncIterable, Callable
from urllib.parse import urlsplit

from cryptography.x509 import Certificate
from lightkube import AsyncClient
from lightkube.models.admissionregistration_v1 import MutatingWebhook
from lightkube.models.meta_v1 import ObjectMeta, OwnerReference
from lightkube.resources.admissionregistration_v1 import MutatingWebhookConfiguration
from lightkube.resources.core_v1 import Secret

from initializer.commands.cluster.client import Conflict, reporting_api_errors
from initializer.commands.webhook.certificate import KeyPair, join_bundle, split_bundle
from initializer.commands.webhook.state import WebhookState
from initializer.core.errors import InitializerError, NotFound
from initializer.core.log import log

# How long a certificate is in the bundle before a new replica is ready, and before a serving one takes it.
READY_SECONDS = 2.0
CHANGE_OVER_SECONDS = 5.0
OVERLAP_SECONDS = 600.0
# Watches report changes at once. The poll is for expiry, and for a watch that has silently died.
_POLL_SECONDS = 30.0
_RETRY_SECONDS = 1.0
_WATCH_SECONDS = 300
# Another writer of the bundle must not draw us into a tight loop.
_MIN_ROUND_SECONDS = 0.05


class Rotation:
    """One replica's part in it. `name` is the MutatingWebhookConfiguration's."""

    def __init__(self, state: WebhookState, client: AsyncClient, name: str, namespace: str) -> None:
        self._state = state
        self._client = client
        self._name = name
        self._namespace = namespace
        self._secret_name = f"{name}-tls"
        self._changed = asyncio.Event()
        # Since when each certificate has been in every entry's bundle, and since when it has been of no use.
        self._trusted_since: dict[Certificate, float] = {}
        self._spare_since: dict[Certificate, float] = {}
        state.is_trusted = False

    async def run(self) -> None:
        client, name, secret = self._client, self._name, self._secret_name
        await asyncio.gather(
            self._reconcile_forever(),
            self._watch(lambda: client.watch(MutatingWebhookConfiguration, fields={"metadata.name": name})),
            self._watch(
                lambda: client.watch(Secret, namespace=self._namespace, fields={"metadata.name": secret})
            ),
        )

    async def _watch(self, start: Callable[[], AsyncIterable[object]]) -> None:
        while True:
            try:
                with reporting_api_errors("watch the certificate"), contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_WATCH_SECONDS):
                        async for _ in start():
                            self._changed.set()
            except InitializerError as error:
                self._state.failed("watch", error)
            await asyncio.sleep(_RETRY_SECONDS)
            self._changed.set()

    async def _reconcile_forever(self) -> None:
        while True:
            self._changed.clear()
            try:
                seconds = await self._reconcile()
                self._state.succeeded("certificate")
            except Conflict:
                seconds = 0
            except InitializerError as error:
                self._state.failed("certificate", error)
                seconds = _RETRY_SECONDS
            await asyncio.sleep(_MIN_ROUND_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), seconds)

    async def _reconcile(self) -> float:
        """Take the steps that are due, and return the seconds until the next."""
        with reporting_api_errors(f"read the MutatingWebhookConfiguration {self._name}"):
            configuration = await self._client.get(MutatingWebhookConfiguration, self._name)
        metadata, entries = configuration.metadata or ObjectMeta(), configuration.webhooks or []
        if not entries:
            raise NotFound(
                f"the MutatingWebhookConfiguration {self._name} has no webhooks", "install it again."
            )
        try:
            shared = await self._shared_key_pair({_host(entry) for entry in entries}, owner=metadata)
        except Conflict:
            raise
        except InitializerError:
            # A wiped bundle must be restored even while the Secret cannot be read or written.
            if self._state.is_trusted:
                await self._publish(self._state.key_pair, entries, metadata)
            raise
        await self._publish(shared, entries, metadata)

        state = self._state
        wait = CHANGE_OVER_SECONDS if state.is_trusted else READY_SECONDS
        left = self._trusted_since[shared.leaf] + wait - time.monotonic()
        if left <= 0 or not state.is_trusted:
            state.serve_with(shared)
        if left > 0:
            return left
        state.is_trusted = True
        return min(_POLL_SECONDS, OVERLAP_SECONDS)

    async def _shared_key_pair(self, hosts: set[str], owner: ObjectMeta) -> KeyPair:
        """Return what the Secret holds, after replacing it if it is missing, damaged or due."""
        subject, stored = f"the Secret {self._namespace}/{self._secret_name}", None
        with contextlib.suppress(NotFound), reporting_api_errors(f"read {subject}"):
            stored = await self._client.get(Secret, self._secret_name, namespace=self._namespace)
        data = (stored.data if stored else None) or {}
        with contextlib.suppress(KeyError, ValueError):
            key_pair = KeyPair.load(base64.b64decode(data["tls.crt"]), base64.b64decode(data["tls.key"]))
            if not key_pair.needs_renewal(hosts):
                return key_pair
        key_pair = KeyPair.generate(hosts)
        data = data | {"tls.crt": _base64(key_pair.certificate), "tls.key": _base64(key_pair.key)}
        with reporting_api_errors(f"write {subject}"):
            if stored:
                stored.data = data
                await self._client.replace(stored)
            else:
                await self._client.create(Secret(metadata=self._owned_by(owner), data=data))
        log.info("wrote a new certificate to %s", subject)
        return key_pair

    def _owned_by(self, configuration: ObjectMeta) -> ObjectMeta:
        """Return the metadata of a new Secret, which Kubernetes then deletes with the configuration."""
        owner = OwnerReference(
            apiVersion="admissionregistration.k8s.io/v1",
            kind="MutatingWebhookConfiguration",
            name=self._name,
            uid=configuration.uid or "",
        )
        return ObjectMeta(name=self._secret_name, namespace=self._namespace, ownerReferences=[owner])

    async def _publish(self, shared: KeyPair, entries: list[MutatingWebhook], metadata: ObjectMeta) -> None:
        """Give every entry the bundle that the rules call for."""
        bundles = [split_bundle(base64.b64decode(entry.clientConfig.caBundle or "")) for entry in entries]
        needed = {shared.leaf, self._state.key_pair.leaf} if self._state.is_trusted else {shared.leaf}
        now = time.monotonic()
        self._spare_since = {one: self._spare_since.get(one, now) for one in set.union(*bundles) - needed}
        wanted = needed | {one for one, since in self._spare_since.items() if now - since < OVERLAP_SECONDS}
        if any(bundle != wanted for bundle in bundles):
            trust = {"caBundle": _base64(join_bundle(wanted))}
            patch = {
                "metadata": {"resourceVersion": metadata.resourceVersion},
                "webhooks": [{"name": entry.name, "clientConfig": trust} for entry in entries],
            }
            with reporting_api_errors(f"write the caBundle of {self._name}"):
                await self._client.patch(MutatingWebhookConfiguration, self._name, patch)
            log.info("wrote the caBundle of %s", self._name)
        before = set.intersection(*bundles) & self._trusted_since.keys()
        now = time.monotonic()
        self._trusted_since = {one: self._trusted_since[one] if one in before else now for one in wanted}


def _host(entry: MutatingWebhook) -> str:
    """Return the name that the API server expects in the certificate."""
    if service := entry.clientConfig.service:
        return f"{service.name}.{service.namespace}.svc"
    return urlsplit(entry.clientConfig.url or "").hostname or ""


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
