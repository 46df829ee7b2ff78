"""Lists a cluster's model pods, and compares their replicas."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from lightkube import ALL_NS, AsyncClient
from lightkube.generic_resource import create_namespaced_resource

from initializer.commands.cluster.client import (
    NAMESPACE_NAME,
    ClusterAccess,
    Forbidden,
    connect,
    reporting_api_errors,
)
from initializer.commands.cluster.kubeconfig import read_kubeconfig
from initializer.commands.status.pods import ModelStatus, PodStatus, describe_pod
from initializer.commands.status.results import parse_log
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import log
from initializer.core.settings import Settings

# Pods as plain dictionaries, which is how `admission` takes them.
_PODS = create_namespaced_resource("", "v1", "PlainPod", "pods")
PAGE_PODS = 500
_LOG_LINES = 2000
_LOG_SECONDS = 10.0
_PARALLEL_LOGS = 16


@dataclass(frozen=True)
class Fleet:
    """What `status` found."""

    # The one namespace that was listed, or None if all were.
    namespace: str | None
    pods: tuple[PodStatus, ...]


def read_fleet(settings: Settings, env: Environment) -> Fleet:
    if settings.namespace and not NAMESPACE_NAME.fullmatch(settings.namespace):
        raise BadConfig(f"--namespace is {settings.namespace!r:.200}", "set it to a namespace's name.")
    paths = settings.kubeconfig or env.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    given_as = "--kubeconfig (STORAGE_KUBECONFIG)" if settings.kubeconfig else "KUBECONFIG"
    return asyncio.run(_read(read_kubeconfig(paths, settings.context, env, given_as), settings.namespace))


async def _read(access: ClusterAccess, namespace: str | None) -> Fleet:
    async with connect(access) as client:
        try:
            pods = await _list(client, namespace)
        except Forbidden:
            if namespace:
                raise
            namespace = access.namespace
            pods = await _list(client, namespace)
            log.warning("you may not list pods in all namespaces, so this shows only %s", namespace)
        slots = asyncio.Semaphore(_PARALLEL_LOGS)
        pods = await asyncio.gather(*(_with_logs(client, slots, pod) for pod in pods))
    return Fleet(namespace, tuple(sorted(flag_replicas(pods), key=lambda pod: (pod.namespace, pod.name))))


async def _list(client: AsyncClient, namespace: str | None) -> list[PodStatus]:
    """Read the pods a page at a time. Any pod may ask for a model, so no label can select them."""
    try:
        with reporting_api_errors(f"list the pods in {namespace or 'all namespaces'}"):
            listing = client.list(_PODS, namespace=namespace or ALL_NS, chunk_size=PAGE_PODS)
            return [described async for pod in listing if (described := describe_pod(pod))]
    except Forbidden as error:
        raise Forbidden(error.cause, "name a namespace whose pods you may list, with --namespace.") from None


async def _with_logs(client: AsyncClient, slots: asyncio.Semaphore, pod: PodStatus) -> PodStatus:
    """Fill in what each running `watch` has published last."""

    async def complete(model: ModelStatus) -> ModelStatus:
        if model.state != "watching":
            return model
        try:
            with reporting_api_errors(f"read the log of {model.container}"):
                async with slots, asyncio.timeout(_LOG_SECONDS):
                    lines = client.log(
                        pod.name, namespace=pod.namespace, container=model.container, tail_lines=_LOG_LINES
                    )
                    result = parse_log([line async for line in lines])
            unknown = None if result.digest else f"the log of {model.container} names none"
        except InitializerError as error:
            return replace(model, warnings=(f"the digest is not known: {error.cause}",))
        warnings = (*result.warnings, f"the digest is not known: {unknown}") if unknown else result.warnings
        return replace(
            model, **asdict(replace(result, source=result.source or model.source, warnings=warnings))
        )

    return replace(pod, models=tuple([await complete(model) for model in pod.models]))


def flag_replicas(pods: Sequence[PodStatus]) -> list[PodStatus]:
    """Mark each pod that has a replica whose same container holds another model."""
    seen: dict[object, set[object]] = defaultdict(set)
    for pod in pods:
        for group, digests in _groups(pod):
            seen[group].add(digests)
    return [
        replace(pod, replicas_differ=any(len(seen[group]) > 1 for group, _ in _groups(pod))) for pod in pods
    ]


def _groups(pod: PodStatus) -> Iterator[tuple[object, object]]:
    """Yield each group in which one of the pod's models should be the only one, with that model's digests."""
    for position, model in enumerate(pod.models):
        if model.digest and not pod.ended:
            digests = (model.digest, model.other_digests)
            if pod.workload:
                yield (pod.namespace, pod.workload, position), digests
            # A canary is another workload of the same service, and has a source of its own.
            if pod.service:
                yield (pod.namespace, pod.service, position, model.source), digests
