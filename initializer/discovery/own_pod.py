"""Reads this pod from the Kubernetes API, for `--server auto` where there is no webhook."""

import base64
import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from pydantic import ValidationError

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, NotFound
from initializer.core.log import register_secret
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.discovery.container import ServerContainer
from initializer.discovery.pod import Container, Pod
from initializer.http.client import HttpClient
from initializer.http.status import error_for_response
from initializer.http.tls import Tls

_ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"
# Discovery is optional, so an API server that does not respond must not delay the download for long.
_TIMEOUT_SECONDS = 3.0
_NAME_SERVER_FIX = "name the server with --server (STORAGE_SERVER)."


def read_own_pod(settings: Settings, env: Environment, pairs: Sequence[tuple[str, str]]) -> ServerContainer:
    """Return the server's container. Raise InitializerError if the pod cannot be read or does not show it."""
    pod = _fetch(settings, env)
    return pod.describe_server(*_own_and_server(pod, pairs))


def _fetch(settings: Settings, env: Environment) -> Pod:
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
            return Pod.model_validate_json(Retry(short_timeouts)(get))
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


def _own_and_server(pod: Pod, pairs: Sequence[tuple[str, str]]) -> tuple[Container, Container]:
    """Return our own container, and the one that shares a volume with it. Among several, its name decides."""
    sources, init_containers = {source for source, _ in pairs}, pod.spec.init_containers
    # Each node of a Seldon graph has an initializer, and only their URIs tell them apart.
    initializers = [own for own in init_containers if sources <= {*own.command, *own.args}]
    found: list[tuple[Container, Container]] = []
    for own in initializers or init_containers:
        sharing = [server for server in pod.spec.containers if own.written_mounts_shared_with(server)]
        named = [server for server in sharing if pod.is_named_for(own, server)]
        found += ((own, server) for server in named[:1] or sharing)
    if len({server.name for _, server in found}) != 1:
        raise NotFound("the pod does not show which of its containers loads this model", _NAME_SERVER_FIX)
    return found[0]
