"""Says what one pod runs, or why it does not."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from initializer.admission import is_model_pod
from initializer.admission.names import STATUS
from initializer.commands.status.containers import Container, Object, model_containers
from initializer.commands.status.results import Result, last_error, shown_address
from initializer.core.log import redact
from initializer.discovery.container import PREDICTOR
from initializer.discovery.pod import Metadata

State = Literal["ready", "checked", "watching", "running", "pending", "failed", "unhandled"]

_SOURCE_ANNOTATIONS = (
    "storage-initializer/uri",
    "internal.serving.kserve.io/storage-initializer-sourceuri",
    "internal.serving.kubeflow.org/storage-initializer-sourceuri",
)
# The labels that name a service, each with the label that names a pod's part in it.
_SERVICE_LABELS = {
    "serving.kserve.io/inferenceservice": "component",
    "serving.kubeflow.org/inferenceservice": "component",
    "seldon-app": "seldon-deployment-id",
    "seldon-deployment-id": "seldon-app",
    "app.kubernetes.io/name": "app.kubernetes.io/component",
}
# Why a container waits when nothing is wrong.
_STARTING = ("PodInitializing", "ContainerCreating", "")


@dataclass(frozen=True, kw_only=True)
class ModelStatus(Result):
    """One container's model. A pod with no initializer has one of these with no container."""

    container: str | None
    state: State
    # Why it has failed, is pending or is not ours.
    cause: str | None = None
    exit_code: int | None = None
    restarts: int = 0


@dataclass(frozen=True, kw_only=True)
class PodStatus:
    """A pod that serves a model."""

    namespace: str
    name: str
    # What its replicas have in common: its controller, such as "Deployment/iris", and its service's labels.
    workload: str | None
    service: str | None
    # It has ended or is being deleted, so it is no longer a replica.
    ended: bool
    handled: bool
    replicas_differ: bool = False
    models: tuple[ModelStatus, ...]


def describe_pod(pod: Object) -> PodStatus | None:
    """Return None for a pod that has no model. A running `watch` has no result yet, as that is in its log."""
    metadata, containers = pod["metadata"], list(model_containers(pod))
    if not containers and not (is_model_pod(pod) and _needs_model(pod)):
        return None
    for container in containers:
        container.hide_secrets()
    models = [_describe(pod, one) for one in containers if not _is_superseded(one, containers)]
    if not models:
        cause = _reason_for_skipping(pod) or "the pod has no initializer"
        models = [ModelStatus(container=None, state="unhandled", source=_annotated_source(pod), cause=cause)]
    phase = (pod.get("status") or {}).get("phase")
    return PodStatus(
        namespace=metadata["namespace"],
        name=metadata["name"],
        workload=_workload(metadata),
        service=_service(metadata) if is_model_pod(pod) else None,
        ended=phase in ("Succeeded", "Failed") or bool(metadata.get("deletionTimestamp")),
        handled=all(model.state != "unhandled" for model in models),
        models=tuple(models),
    )


def _needs_model(pod: Object) -> bool:
    """Return False for a controller's pod that only passes requests on, such as a transformer or a router."""
    return bool(_annotated_source(pod)) or Metadata.model_validate(pod["metadata"]).role == PREDICTOR


def _is_superseded(container: Container, containers: list[Container]) -> bool:
    """Return whether a later container says more: a sidecar that took over, or a check of another's files."""
    ended = container.state("terminated")
    has_succeeded = bool(ended and not ended.get("exitCode"))
    if container.is_for_prefetch:
        # The download says the rest, and finishes the job of a sidecar that has been restarted.
        return not (container.state("waiting") and _failure(container)[0])
    for later in containers[containers.index(container) + 1 :]:
        if later.command == "watch" and later.destination == container.destination:
            return has_succeeded
        if later.command == "verify" and later.is_ours and not container.is_ours:
            return not _failure(container)[0]
    # A sidecar that waits for the first download has nothing to add to it.
    return (
        container.command == "watch"
        and not (container.state("running") or ended or _failure(container)[0])
        and any(
            one.destination == container.destination and not _is_superseded(one, containers)
            for one in containers[: containers.index(container)]
        )
    )


def _describe(pod: Object, container: Container) -> ModelStatus:
    result = container.result or Result()
    source = result.source or container.source or _annotated_source(pod)
    cause, exit_code = _failure(container)
    state = _state(container, has_failed=bool(cause))
    if state == "unhandled":
        cause = "; ".join(filter(None, (_reason_for_not_ours(pod, container), cause)))
    elif state == "pending":
        cause = _reason_for_pending(pod)
    return ModelStatus(
        **asdict(replace(result, source=source)),
        container=container.name,
        state=state,
        cause=cause,
        exit_code=exit_code,
        restarts=container.status.get("restartCount", 0),
    )


def _state(container: Container, *, has_failed: bool) -> State:
    has_ended = container.state("terminated") is not None and not has_failed
    if not container.is_ours and (container.is_stock or has_ended):
        return "unhandled"
    if has_failed:
        return "failed"
    if has_ended:
        return "checked" if container.command == "verify" else "ready"
    if container.state("running") is not None:
        return "watching" if container.command == "watch" else "running"
    return "pending"


def _failure(container: Container) -> tuple[str | None, int | None]:
    """Return the cause and the exit code of a failure that no success has followed."""
    waiting = container.state("waiting") or {}
    if (reason := waiting.get("reason", "")) not in (*_STARTING, "CrashLoopBackOff"):
        return redact(f"{reason}: {waiting.get('message', '')}".rstrip(": ")), None
    if container.command == "watch" and container.state("running") is not None:
        return None, None
    ended = container.state("terminated") or container.state("terminated", of="lastState") or {}
    if not (exit_code := ended.get("exitCode")):
        return (reason if reason == "CrashLoopBackOff" else None), None
    if ended.get("reason") == "OOMKilled":
        return "it ran out of memory. Fix: raise its memory limit.", exit_code
    # Another program's message is often the end of its log, whose secrets we cannot know.
    cause = last_error(ended.get("message", "")) if container.is_ours else ""
    return cause or f"it exited with {exit_code}, and `kubectl logs` says why", exit_code


def _reason_for_not_ours(pod: Object, container: Container) -> str:
    image = redact(container.image)
    if container.is_stock:
        return f"it runs the stock {image}: {_reason_for_skipping(pod) or 'the webhook has not swapped it'}"
    return _reason_for_skipping(pod) or f"{image} left no result, so it is another program or release 0.1"


def _reason_for_skipping(pod: Object) -> str | None:
    word, _, sentence = str((pod["metadata"].get("annotations") or {}).get(STATUS, "")).partition(": ")
    return redact(sentence) if word in ("skipped", "pending") else None


def _reason_for_pending(pod: Object) -> str | None:
    for condition in (pod.get("status") or {}).get("conditions") or ():
        if condition.get("type") == "PodScheduled" and condition.get("status") == "False":
            return redact(condition.get("message") or "the pod is not scheduled")
    return None


def _annotated_source(pod: Object) -> str | None:
    annotations = pod["metadata"].get("annotations") or {}
    return next(
        (shown_address(annotations[key]) for key in _SOURCE_ANNOTATIONS if annotations.get(key)), None
    )


def _workload(metadata: Object) -> str | None:
    """Name the pod's controller. All ReplicaSets of a Deployment count as one."""
    owners = sorted(metadata.get("ownerReferences") or (), key=lambda owner: not owner.get("controller"))
    if not owners:
        return None
    kind, name = owners[0]["kind"], owners[0]["name"]
    suffix = f"-{(metadata.get('labels') or {}).get('pod-template-hash')}"
    if kind == "ReplicaSet" and name.endswith(suffix):
        kind, name = "Deployment", name.removesuffix(suffix)
    return redact(f"{kind}/{name}")


def _service(metadata: Object) -> str | None:
    labels = metadata.get("labels") or {}
    for label, part in _SERVICE_LABELS.items():
        if label in labels:
            return redact("/".join(filter(None, (labels[label], labels.get(part)))))
    return None
