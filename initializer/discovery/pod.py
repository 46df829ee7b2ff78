"""Reads this pod from the Kubernetes API, for `--server auto` without the admission policy.

The server's container and the pod's role are chosen by the same rules as in k8s/auto/policy.yaml.
"""

import base64
import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, Field, ValidationError

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, NotFound
from initializer.core.log import register_secret
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.discovery.container import ANY_NAME, PREDICTOR, ServerContainer
from initializer.http.client import HttpClient
from initializer.http.status import error_for_response
from initializer.http.tls import Tls

_ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"
_CONTAINER_NAMES = ("kserve-container", "worker-container", "kfserving-container", "main")
_SERVICE_LABELS = ("serving.kserve.io/inferenceservice", "serving.kubeflow.org/inferenceservice")
_SELDON_SUFFIX = "-model-initializer"
# Discovery is optional, so an API server that does not respond must not delay the download for long.
_TIMEOUT_SECONDS = 3.0
_NAME_SERVER_FIX = "name the server with --server (STORAGE_SERVER)."


class _Variable(BaseModel):
    name: str
    value: str = ""
    value_from: dict[str, Any] | None = Field(None, alias="valueFrom")


class _ContainerSpec(BaseModel):
    name: str
    image: str = ""
    command: list[str] = []
    args: list[str] = []
    env: list[_Variable] = []
    env_from: list[dict[str, Any]] = Field([], alias="envFrom")
    mounts: list[dict[str, Any]] = Field([], alias="volumeMounts")


class _PodSpec(BaseModel):
    containers: list[_ContainerSpec]
    init_containers: list[_ContainerSpec] = Field([], alias="initContainers")


class _PodMetadata(BaseModel):
    labels: dict[str, str] = {}


class _Pod(BaseModel):
    metadata: _PodMetadata
    spec: _PodSpec


def read_own_pod(settings: Settings, env: Environment, pairs: Sequence[tuple[str, str]]) -> ServerContainer:
    """Return the server's container. Raise InitializerError if the pod cannot be read or does not show it."""
    pod = _fetch(settings, env)
    labels, (own, server) = pod.metadata.labels, _server_of(pod.spec, pairs)
    withheld = {variable.name for variable in server.env if variable.value_from}
    service = next((labels[label] for label in _SERVICE_LABELS if label in labels), "")
    return ServerContainer(
        read_from="pod",
        image=server.image,
        role=_role(labels),
        service=server.name if "seldon-deployment-id" in labels else service,
        arguments="\n".join(server.command + server.args),
        variables="\n".join(f"{v.name}={v.value}" for v in server.env if v.name not in withheld),
        withheld=frozenset({*withheld, ANY_NAME} if server.env_from else withheld),
        volume=_volume_use(pod.spec, own, server),
    )


def _fetch(settings: Settings, env: Environment) -> _Pod:
    if not (host := env.get("KUBERNETES_SERVICE_HOST")):
        raise BadConfig("this is not a pod, as KUBERNETES_SERVICE_HOST is not set", _NAME_SERVER_FIX)
    account = Path(env.get("STORAGE_SERVER_ACCOUNT_DIR", _ACCOUNT_DIR))
    token, namespace, name = _read_token(account)
    authority = f"{f'[{host}]' if ':' in host else host}:{env.get('KUBERNETES_SERVICE_PORT', '443')}"
    url = f"https://{authority}/api/v1/namespaces/{quote(namespace)}/pods/{quote(name)}"
    limits = dict.fromkeys(("retry_seconds", "connect_timeout", "read_timeout"), _TIMEOUT_SECONDS)
    short_timeouts = replace(settings, **limits)  # type: ignore[arg-type]
    # No variables are passed on: a proxy that is set for the store must not carry the pod's token.
    client = HttpClient(Environment({}), short_timeouts, Tls(ca_file=str(account / "ca.crt")))

    def get() -> bytes:
        response = client.request("GET", url, {"authorization": f"Bearer {token}"}, follow_redirects=False)
        if response.status != 200:
            fix = "apply k8s/self-discovery in this namespace, which lets a pod read itself."
            raise error_for_response(response, f"the pod {namespace}/{name}", denied_fix=fix)
        return response.read()

    try:
        with contextlib.closing(client):
            return _Pod.model_validate_json(Retry(short_timeouts)(get))
    except ValidationError:
        raise BadConfig(f"{authority} did not respond with a pod", _NAME_SERVER_FIX) from None


def _read_token(account: Path) -> tuple[str, str, str]:
    """Return the token, and the namespace and pod in its claims. The host name may differ from the pod's."""
    try:
        token = (account / "token").read_text().strip()
        register_secret(token)
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["kubernetes.io"]
        return token, str(claims["namespace"]), str(claims["pod"]["name"])
    except (OSError, ValueError, LookupError, TypeError):
        raise NotFound(
            f"{account} holds no token that names a pod",
            "set automountServiceAccountToken to true on the pod or its service account.",
        ) from None


def _server_of(spec: _PodSpec, pairs: Sequence[tuple[str, str]]) -> tuple[_ContainerSpec, _ContainerSpec]:
    """Return our own container, and the one that shares a volume with it. Among several, its name decides."""
    sources = {source for source, _ in pairs}
    # Each node of a Seldon graph has an initializer, and only their URIs tell them apart.
    initializers = [own for own in spec.init_containers if sources <= {*own.command, *own.args}]
    servers: list[tuple[_ContainerSpec, _ContainerSpec]] = []
    for own in initializers or spec.init_containers:
        volumes = {mount.get("name") for mount in own.mounts if not mount.get("readOnly")}
        sharing = [c for c in spec.containers if any(mount.get("name") in volumes for mount in c.mounts)]
        named = [c for c in sharing if c.name in (*_CONTAINER_NAMES, own.name.removesuffix(_SELDON_SUFFIX))]
        servers += ((own, server) for server in named[:1] or sharing)
    if len({server.name for _, server in servers}) != 1:
        raise NotFound("the pod does not show which of its containers loads this model", _NAME_SERVER_FIX)
    return servers[0]


def _volume_use(spec: _PodSpec, own: _ContainerSpec, server: _ContainerSpec) -> str:
    """Return the value for ServerContainer.volume, from the volumes that we share with the server."""

    def volumes(container: _ContainerSpec) -> list[object]:
        return [mount.get("name") for mount in container.mounts]

    def place(mount: dict[str, Any]) -> list[object]:
        return [mount.get(key) for key in ("name", "mountPath", "subPath", "subPathExpr")]

    mounts = [m for m in own.mounts if not m.get("readOnly") and m.get("name") in volumes(server)]
    if any(place(mount) not in map(place, server.mounts) for mount in mounts):
        return "remounted"
    later = spec.init_containers[spec.init_containers.index(own) + 1 :]
    return "reused" if any(m.get("name") in volumes(other) for m in mounts for other in later) else ""


def _role(labels: dict[str, str]) -> str:
    if labels.get("app.kubernetes.io/part-of") == "llminferenceservice":
        is_workload = labels.get("app.kubernetes.io/component", "").startswith("llminferenceservice-workload")
        return PREDICTOR if is_workload else "tokenizer"
    if any(label in labels for label in _SERVICE_LABELS):
        return labels.get("component", PREDICTOR)
    # Seldon also puts the explainer's label on a model's pod that has a sidecar.
    if "seldon.io/model" in labels:
        return PREDICTOR
    if "seldon.io/explainer" in labels:
        return "explainer"
    return (
        "transformer" if {"seldon.io/transformer", "seldon.io/output-transformer"} & {*labels} else PREDICTOR
    )
