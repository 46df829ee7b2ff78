"""Finds the containers of a pod that may load a model."""

import posixpath

from initializer.admission.draft import Draft
from initializer.admission.initializers import entry_for
from initializer.admission.options import annotation_for
from initializer.core.errors import BadConfig
from initializer.core.settings import DEFAULT_DESTINATION
from initializer.discovery.pod import SERVER_CONTAINERS, Container

# A service mesh may put its proxy first, and Seldon adds its executor to a graph's nodes.
_NOT_SERVERS = ("istio-proxy", "linkerd-proxy", "seldon-container-engine")


def find_servers(draft: Draft) -> list[Container]:
    """Return each node of a Seldon graph, or the one server of any other pod."""
    metadata, containers = draft.pod.metadata, draft.pod.spec.containers
    by_name = {container.name: container for container in containers}
    if metadata.is_seldon:
        return [container for container in containers if container.name not in _NOT_SERVERS]
    if metadata.has_controller and (name := next(filter(by_name.get, SERVER_CONTAINERS), None)):
        return [by_name[name]]
    return [choose_server(draft, containers)]


def choose_server(draft: Draft, containers: list[Container]) -> Container:
    """Return the container that the annotation names, or else the likeliest one."""
    if name := draft.options.request("container"):
        for container in containers:
            if container.name == name:
                return container
        raise BadConfig(
            f"{annotation_for('container')} names no container of this pod that may load a model",
            f"set it to one of {', '.join(container.name for container in containers)}.",
        )

    def likelihood(container: Container) -> tuple[bool, ...]:
        words = (*container.command, *container.args, *(variable.value for variable in container.env))
        # The first term also keeps the choice the same when the pod comes back with its volume.
        return (
            any(
                posixpath.normpath(mount.mount_path) == DEFAULT_DESTINATION
                for mount in container.volume_mounts
            ),
            bool(entry_for(container.image).server),
            any(DEFAULT_DESTINATION in word for word in words),
            container.name not in _NOT_SERVERS,
        )

    return max(containers, key=likelihood)
