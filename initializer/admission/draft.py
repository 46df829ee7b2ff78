"""A pod while the webhook edits it, and the edits that several kinds of container need.

The API server may send the webhook its own output again, so each edit leaves a pod that has it as it is.
"""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from initializer.admission.options import PodOptions, annotation_for, copies_an_annotation
from initializer.admission.resources import default_resources
from initializer.admission.settings import OBJECT_NAME, AdmissionSettings
from initializer.core.errors import BadConfig
from initializer.core.settings import OPTIONS, variable_for
from initializer.discovery.pod import Container, Metadata, Mount, Pod, Variable, Volume

_SECRETS_DIRECTORY = "/var/run/secrets"
_SECRET_DIRECTORY = f"{_SECRETS_DIRECTORY}/storage-initializer"
# The options that may name a file, which the server's container may have from a ConfigMap.
_FILE_OPTIONS = ("lock", "signature", "signature_key", "signature_ca")
# The server's own, so that our container reads and writes files as the server does.
_INHERITED_CONTEXT = ("runAsUser", "runAsGroup", "seLinuxOptions", "seccompProfile", "readOnlyRootFilesystem")
# The API server fills these in between two calls.
_DEFAULTED_FIELDS = ("imagePullPolicy", "terminationMessagePath")


def is_inside(path: str, directory: str) -> bool:
    """Whether a path is a directory or lies below it."""
    return f"{posixpath.normpath(path)}/".startswith(f"{posixpath.normpath(directory).rstrip('/')}/")


def mount_of(container: Container, path: str) -> Mount | None:
    """Return the mount in which a container finds a path."""
    above = (mount for mount in container.volume_mounts if is_inside(path, mount.mount_path))
    return max(above, key=lambda mount: len(mount.mount_path), default=None)


def add_mount(container: Container, mount: Mount) -> None:
    """Add a mount, unless the container has one at that path."""
    taken = (posixpath.normpath(other.mount_path) for other in container.volume_mounts)
    if posixpath.normpath(mount.mount_path) not in taken:
        container.volume_mounts.append(mount)


def share_mount(container: Container, mount: Mount, owner: Container, *, read_only: bool = True) -> None:
    """Let a container see what `owner` does through a mount, without its propagation and other privileges."""
    same = mount.model_dump(include={"name", "mount_path", "sub_path", "sub_path_expr"})
    add_mount(container, Mount(**same, read_only=read_only))
    # The kubelet expands a subPathExpr from the container's own variables.
    needed = {one.name: one for one in owner.env if f"$({one.name})" in mount.sub_path_expr}
    needed = {name: variable for name, variable in needed.items() if not name.startswith("STORAGE_")}
    container.env = [*needed.values(), *(one for one in container.env if one.name not in needed)]


def escaped(text: str) -> str:
    """Keep the kubelet from expanding `$(NAME)` in an argument or a variable."""
    return text.replace("$", "$$")


def value_of(container: Container, name: str) -> str:
    """Return a variable's value, or "" if the pod does not show it."""
    return next((one.value for one in reversed(container.env) if one.name == name), "").replace("$$", "$")


def set_variables(container: Container, values: Mapping[str, str], *, overwrite: bool = True) -> None:
    """Set variables. Each keeps its position, since a later one may refer to it."""
    present = {variable.name for variable in container.env}
    new = {name: Variable(name=name, value=escaped(value)) for name, value in values.items()}
    if overwrite:
        container.env = [new.get(variable.name, variable) for variable in container.env]
    container.env += [variable for name, variable in new.items() if name not in present]


@dataclass
class Draft:
    """The pod that will be admitted, with all that decides about it."""

    pod: Pod
    namespace: Metadata
    settings: AdmissionSettings
    options: PodOptions
    warnings: list[str] = field(default_factory=list)

    def init_container(self, name: str) -> Container | None:
        return next((one for one in self.pod.spec.init_containers if one.name == name), None)

    def volume(self, name: str) -> Volume | None:
        return next((volume for volume in self.pod.spec.volumes if volume.name == name), None)

    def add_volume(self, name: str, **source: dict[str, Any]) -> None:
        if not self.volume(name):
            self.pod.spec.volumes.append(Volume.model_validate({"name": name, **source}))

    def apply_options(self, container: Container, server: Container) -> None:
        """Give a container the options for a server's model, and the gate."""

        def variables(options: Mapping[str, str]) -> dict[str, str]:
            return {variable_for(name): value for name, value in options.items() if name in OPTIONS}

        container.env = [variable for variable in container.env if not copies_an_annotation(variable)]
        set_variables(container, variables(self.options.defaults), overwrite=False)
        set_variables(container, variables(self.options.annotated(server.name)) | self.settings.gate)

    def give_access(self, container: Container, server: Container) -> None:
        """Give a container the Secret that the pod names, and the server's files that its options name."""
        for name in _FILE_OPTIONS:
            path = value_of(container, variable_for(name)).strip().removeprefix("file://")
            if path.startswith("/") and not mount_of(container, path) and (mount := mount_of(server, path)):
                share_mount(container, mount, server)
        if secret := self.options.request("secret", server.name):
            if not re.fullmatch(OBJECT_NAME, secret):
                raise BadConfig(
                    f"{annotation_for('secret')} is not a Secret's name",
                    "give the name alone, of a Secret in the pod's namespace.",
                )
            if (reference := {"secretRef": {"name": secret}}) not in container.env_from:
                container.env_from.append(reference)
            # Some credentials, such as Google's key and a CA bundle, have to be files.
            volume = f"storage-initializer-secret-{self.pod.spec.containers.index(server)}"
            if not mount_of(container, _SECRET_DIRECTORY):
                self.add_volume(volume, secret={"secretName": secret})
                add_mount(container, Mount(name=volume, mount_path=_SECRET_DIRECTORY, read_only=True))

    def new_container(self, name: str, arguments: list[str], server: Container) -> Container:
        """Return a container with our image, which any namespace that admits the server admits too."""
        return Container(
            name=name,
            image=self.settings.image,
            args=arguments,
            resources=default_resources(server),
            security_context=self._security_context(server),
            termination_message_policy="FallbackToLogsOnError",
        )

    def _security_context(self, server: Container) -> dict[str, Any]:
        context = {key: value for key, value in server.security_context.items() if key in _INHERITED_CONTEXT}
        effective = self.pod.spec.security_context | context
        context["allowPrivilegeEscalation"] = False
        if effective.get("runAsUser") != 0:
            context |= {"runAsNonRoot": True, "capabilities": {"drop": ["ALL"]}}
        # OpenShift has set a profile by now if its constraint for this pod allows one.
        if "seccompProfile" not in effective and "openshift.io/scc" not in self.pod.metadata.annotations:
            context["seccompProfile"] = {"type": "RuntimeDefault"}
        return context

    def put(self, container: Container, *, before: Container | None = None) -> None:
        """Add an init container, before another or else last, in place of any with its name.

        The earlier one is not trusted, as the pod's author may have written it. It passes on only what other
        admission plugins add: an identity, resources and a security context.
        """
        if earlier := self.init_container(container.name):
            self.pod.spec.init_containers.remove(earlier)
            ours = {variable.name for variable in container.env}
            container.env += [
                v for v in earlier.env if v.name not in ours and not v.name.startswith("STORAGE_")
            ]
            for mount in earlier.volume_mounts:
                if is_inside(mount.mount_path, _SECRETS_DIRECTORY):
                    add_mount(container, mount)
            container.resources, container.security_context = earlier.resources, earlier.security_context
            extra = earlier.model_extra or {}
            container = container.model_copy(update={k: extra[k] for k in _DEFAULTED_FIELDS if k in extra})
        containers = self.pod.spec.init_containers
        containers.insert(containers.index(before) if before else len(containers), container)
