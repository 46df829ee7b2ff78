"""Two tasks of an installed webhook: posting its failures as events, and deleting the old policy."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime

from lightkube import AsyncClient
from lightkube.generic_resource import create_global_resource
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Event

from initializer.commands.cluster.client import reporting_api_errors
from initializer.commands.webhook.state import WebhookState
from initializer.core.errors import InitializerError, NotFound
from initializer.core.log import log

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 30.0
# Kubernetes deletes an event after an hour.
_REPEAT_SECONDS = 1800.0
_REASONS = {
    "settings": "InvalidSettings",
    "certificate": "CertificateFailed",
    "old_policy": "OldPolicyRemains",
}

_POLICY_NAME = "storage-initializer"
_POLICY_KINDS = {
    "MutatingAdmissionPolicyBinding": "mutatingadmissionpolicybindings",
    "MutatingAdmissionPolicy": "mutatingadmissionpolicies",
}


async def run(state: WebhookState, client: AsyncClient, pod: ObjectReference) -> None:
    await asyncio.gather(_post_events(state, client, pod), _delete_old_policy(state, client))


async def _post_events(state: WebhookState, client: AsyncClient, pod: ObjectReference) -> None:
    """Attach each failure that needs an operator to our pod, where `kubectl describe` shows it."""
    posted: dict[tuple[str, str], float] = {}
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        lasting = {(_REASONS[step], str(error)) for step, error in state.failures.items() if step in _REASONS}
        now = time.monotonic()
        posted = {one: at for one, at in posted.items() if one in lasting and now - at < _REPEAT_SECONDS}
        try:
            for reason, message in lasting - posted.keys():
                with reporting_api_errors("post an event"):
                    await client.create(_warning(pod, reason, message))
                posted[reason, message] = now
        except InitializerError as error:
            state.failed("event", error)
            await asyncio.sleep(_RETRY_SECONDS)


def _warning(pod: ObjectReference, reason: str, message: str) -> Event:
    now = datetime.now(UTC).replace(microsecond=0)
    return Event(
        metadata=ObjectMeta(generateName=f"{pod.name}-", namespace=pod.namespace),
        involvedObject=pod,
        type="Warning",
        reason=reason,
        message=message,
        source=EventSource(component="storage-initializer"),
        count=1,
        firstTimestamp=now,
        lastTimestamp=now,
    )


async def _delete_old_policy(state: WebhookState, client: AsyncClient) -> None:
    """Delete the admission policy of earlier releases once we can replace it, so that one mutator is left."""
    while not (state.is_trusted and state.settings):
        await asyncio.sleep(_POLL_SECONDS)
    while True:
        try:
            for kind, plural in _POLICY_KINDS.items():
                for version in ("v1", "v1beta1"):
                    resource = create_global_resource("admissionregistration.k8s.io", version, kind, plural)
                    with contextlib.suppress(NotFound), reporting_api_errors(f"delete the old {kind}"):
                        await client.delete(resource, _POLICY_NAME)
                        log.info("deleted the %s %s, which this webhook replaces", kind, _POLICY_NAME)
            return state.succeeded("old_policy")
        except InitializerError as error:
            state.failed("old_policy", error)
            await asyncio.sleep(_RETRY_SECONDS)
