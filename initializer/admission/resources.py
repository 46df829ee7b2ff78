"""The CPU and memory of our containers."""

from decimal import Decimal

from lightkube.utils.quantity import parse_quantity

from initializer.core.errors import BadConfig
from initializer.discovery.pod import Container, Resources

# KServe's defaults for its own initializer.
_REQUESTS: dict[str, str | int | float] = {"cpu": "100m", "memory": "100Mi"}
_LIMITS: dict[str, str | int | float] = {"cpu": "1", "memory": "1Gi"}
_IDLE_REQUESTS: dict[str, str | int | float] = {"cpu": "10m", "memory": "16Mi"}


def default_resources(server: Container) -> Resources:
    """Return the resources for a container that we add. A quota refuses a container that states none."""
    return Resources(requests=_LIMITS if _is_guaranteed(server) else _REQUESTS, limits=_LIMITS)


def prefetch_resources(download: Container, server: Container) -> Resources:
    """Return the resources for the prefetch sidecar, whose requests stay reserved while it is idle.

    Small requests do not slow its download, since it can use all that the pod's server has reserved.
    """
    if _is_guaranteed(download) and _is_guaranteed(server):
        return default_resources(server)
    limits = {name: limit for name, limit in download.resources.limits.items() if name in _LIMITS}
    return Resources(requests=_IDLE_REQUESTS, limits=limits)


def _is_guaranteed(container: Container) -> bool:
    """Whether its requests are its limits. One container with less costs the pod its class of Guaranteed."""
    requests, limits = container.resources.requests, container.resources.limits
    return all(name in limits and requests.get(name, limits[name]) == limits[name] for name in _LIMITS)


def raise_to_servers(container: Container, server: Container) -> None:
    """Raise an init container's CPU and memory to its server's, and remove a limit that the server lacks.

    A pod reserves the larger of the two anyway, and a GPU pod should not download on one core.
    """
    own, other = container.resources, server.resources
    for name in _LIMITS:
        if name in own.requests and name in other.requests:
            own.requests[name] = max(own.requests[name], other.requests[name], key=_amount)
        if name in own.limits and name in other.limits:
            own.limits[name] = max(own.limits[name], other.limits[name], key=_amount)
        else:
            own.limits.pop(name, None)


def _amount(quantity: object) -> Decimal:
    try:
        return parse_quantity(str(quantity)) or Decimal(0)
    except ValueError:
        raise BadConfig(
            f"{quantity!r:.40} is not a quantity", "write the pod's resources as in 500m or 2Gi."
        ) from None
