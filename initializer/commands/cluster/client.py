"""Makes a client for one API server, and turns its failures into our errors."""

import contextlib
import re
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import httpx2
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.config.models import Cluster, User

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Unavailable
from initializer.core.urls import Url

NAMESPACE_NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")

_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_TIMEOUT = httpx2.Timeout(60.0, connect=10.0)
# Connections outlast a quiet minute, so that an admission seldom waits for a handshake.
_LIMITS = httpx2.Limits(max_connections=16, keepalive_expiry=60.0)
_MAX_MESSAGE_CHARACTERS = 400


@dataclass(frozen=True, kw_only=True)
class ClusterAccess:
    """Where an API server is, and how to log in to it."""

    server: str
    # The default namespace of the context, or the pod's own.
    namespace: str
    tls: ssl.SSLContext
    user: User = field(repr=False)
    # The name in the server's certificate, if it is not the host's.
    server_name: str | None = None
    proxy: httpx2.Proxy | None = field(default=None, repr=False)
    headers: tuple[tuple[str, str], ...] = ()


def service_account(env: Environment) -> ClusterAccess:
    """Return this pod's own access. Its token is read again whenever the kubelet has replaced it."""
    try:
        if "KUBERNETES_SERVICE_HOST" not in env or "KUBERNETES_SERVICE_PORT" not in env:
            raise ConfigError("KUBERNETES_SERVICE_HOST or KUBERNETES_SERVICE_PORT is not set")
        config = KubeConfig.from_service_account(_SERVICE_ACCOUNT).get()
        assert config and config.user
        tls = ssl.create_default_context(cafile=config.cluster.certificate_auth)
    except (ConfigError, OSError) as error:
        raise BadConfig(
            f"cannot use the pod's service account: {error}",
            "set automountServiceAccountToken to true, or set KUBECONFIG outside a cluster.",
        ) from None
    return ClusterAccess(server=config.cluster.server, namespace=config.namespace, tls=tls, user=config.user)


class _Transport(httpx2.AsyncHTTPTransport):
    """Applies what a kubeconfig can say and lightkube does not read."""

    def __init__(self, access: ClusterAccess) -> None:
        super().__init__(verify=access.tls, proxy=access.proxy, limits=_LIMITS)
        self._access = access

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        request.headers.update(list(self._access.headers))
        if self._access.server_name:
            request.extensions = {**request.extensions, "sni_hostname": self._access.server_name}
        return await super().handle_async_request(request)


def connect(access: ClusterAccess) -> AsyncClient:
    config = KubeConfig.from_one(
        cluster=Cluster(server=access.server), user=access.user, namespace=access.namespace
    )
    return AsyncClient(
        config,
        timeout=_TIMEOUT,
        field_manager="storage-initializer",
        trust_env=False,
        transport=_Transport(access),
    )


class Forbidden(Denied):
    """The API server knows the user, who lacks a permission."""


class Conflict(Unavailable):
    """Somebody else has created or changed the object since it was read."""


_STATUS_ERRORS: Mapping[int, tuple[type[InitializerError], str]] = {
    401: (Denied, "log in to the cluster again."),
    403: (Forbidden, "grant that permission."),
    404: (NotFound, "check the name, and the server's address."),
    409: (Conflict, "try again."),
}


def _status_of(error: httpx2.HTTPStatusError) -> tuple[int, str]:
    """Return a refusal's code and message. lightkube reads no body when a watch is refused."""
    if not isinstance(error, ApiError):
        return error.response.status_code, error.response.reason_phrase
    code = error.response.status_code if error.response is not None else error.status.code
    return code or 0, error.status.message or ""


@contextlib.contextmanager
def reporting_api_errors(action: str) -> Iterator[None]:
    """Raise a failure in the block as an InitializerError. `action` completes "cannot ..."."""
    try:
        yield
    except httpx2.HTTPStatusError as error:
        status, message = _status_of(error)
        kind, fix = _STATUS_ERRORS.get(status, (Unavailable, "check the API server, and try again."))
        raise kind(f"cannot {action}: HTTP {status}: {message[:_MAX_MESSAGE_CHARACTERS]}", fix) from None
    except httpx2.RequestError as error:
        server = Url(str(error.request.url.copy_with(raw_path=b"/")))
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise Denied(
                f"cannot {action}: the certificate of {server} is not trusted ({error})",
                "check the cluster's certificate authority and address.",
            ) from None
        raise Unavailable(
            f"cannot {action}: no response from {server} ({str(error) or type(error).__name__})",
            "check that the API server can be reached from here.",
        ) from None
    except TimeoutError:
        raise Unavailable(f"cannot {action}: no response in time", "check the API server.") from None
    except ConfigError as error:
        raise BadConfig(f"cannot {action}: {error}", "check the credential's file.") from None
    except ValueError:
        raise Unavailable(
            f"cannot {action}: the response is not that of a Kubernetes API server",
            "check the server's address, and any proxy on the way.",
        ) from None
