"""The annotation `prefetch`, which downloads a model while the kubelet pulls its server's image.

The kubelet pulls an image only when it is that container's turn. So two containers go before the download: a
sidecar that starts the same download, and an init container with the server's image that does nothing. The
download itself then waits for the sidecar, and it alone decides whether the server starts.
"""

from initializer.admission.draft import Draft, add_mount, set_variables
from initializer.admission.initializers import Download, has_current_image
from initializer.admission.options import annotation_for
from initializer.admission.resources import prefetch_resources
from initializer.core.settings import variable_for
from initializer.discovery.pod import PREFETCH_CONTAINER, PULL_CONTAINER, Container, Mount, Variable

_DIRECTORY = "/storage-initializer-prefetch"
# The server's image may have no shell and no libraries, so the program that does nothing comes from ours.
# glibc's loader needs no other file.
_LOADER = "/usr/bin/ld.so"
_NO_OP = f"{_DIRECTORY}/no-op"


def add_prefetch(draft: Draft, downloads: list[Download]) -> None:
    """Add the two containers before each download whose server asks for them."""
    asking = [one for one in downloads if draft.options.is_on("prefetch", one.server.name)]
    for number, (own, server, _) in enumerate(asking, 1):
        if own.restart_policy or "watch" in own.args:
            draft.warnings.append(f"{annotation_for('prefetch')} is ignored, as {own.name} is a sidecar")
        elif not has_current_image(draft, own):
            # An earlier release would not wait for the sidecar.
            draft.warnings.append(f"{annotation_for('prefetch')} is ignored, as {own.name} has another tag")
        else:
            suffix = f"-{number}" * (number > 1)
            mount = Mount(name=PREFETCH_CONTAINER + suffix, mount_path=_DIRECTORY)
            # In memory, as a hardened node may forbid programs on the kubelet's disk.
            draft.add_volume(mount.name, emptyDir={"medium": "Memory", "sizeLimit": "8Mi"})
            add_mount(own, mount)
            set_variables(own, {variable_for("prefetch_dir"): _DIRECTORY})
            draft.put(_sidecar(PREFETCH_CONTAINER + suffix, own, server), before=own)
            draft.put(_pull_container(PULL_CONTAINER + suffix, own, server, mount), before=own)


def _sidecar(name: str, download: Container, server: Container) -> Container:
    # The kubelet starts no later container until this hook has ended.
    hook = {"postStart": {"exec": {"command": ["/usr/bin/install", _LOADER, _NO_OP]}}}
    changes = {
        "name": name,
        "args": ["prefetch", *download.args],
        "restart_policy": "Always",
        "resources": prefetch_resources(download, server),
        "lifecycle": hook,
    }
    return download.model_copy(deep=True, update=changes)


def _pull_container(name: str, download: Container, server: Container, mount: Mount) -> Container:
    """Return a container that can start wherever the server can, and adds nothing to the pod's requests."""
    container = Container(
        name=name,
        image=server.image,
        command=[_NO_OP],
        args=["--version"],
        # NVIDIA's images would otherwise be given every GPU of the node.
        env=[Variable(name="NVIDIA_VISIBLE_DEVICES", value="void")],
        volume_mounts=[mount.model_copy(update={"read_only": True})],
        resources=download.resources,
        security_context=server.security_context,
    )
    return container.model_copy(update=server.model_dump(include={"imagePullPolicy"}))
