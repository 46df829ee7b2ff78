"""The annotation `uri`, which gives any pod a download and a volume at /mnt/models."""

import posixpath
import re

from initializer.admission.draft import Draft, add_mount, escaped, mount_of, share_mount
from initializer.admission.initializers import Download, is_ours, is_stock
from initializer.admission.options import annotation_for
from initializer.admission.servers import choose_server
from initializer.admission.settings import OBJECT_NAME
from initializer.core.errors import BadConfig
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.core.urls import Url
from initializer.discovery.pod import INITIALIZER_CONTAINER, Container, Mount

_MODEL_VOLUME = "storage-initializer-model"
_CLAIM_VOLUME = "storage-initializer-source"
_READ_ONLY_KINDS = ("configMap", "secret", "projected", "downwardAPI", "image")
# A URI, an rclone remote or a path. Any other word could be taken for a flag or a command.
_SOURCE = re.compile(r"(?:\w[\w+.,=-]*:|/|:\w)[^\0\r\n]*")


def add_download(draft: Draft, uri: str, servers: list[Container], *, has_storage_uri: bool) -> Download:
    """Add an init container that fetches `uri` for one of the pod's servers."""
    uri = Url.typed(uri).reveal()
    if not _SOURCE.fullmatch(uri):
        raise BadConfig(f"{annotation_for('uri')} is not one URI", "write it as in s3://models/chat.")
    pod, server = draft.pod, choose_server(draft, servers or draft.pod.spec.containers)
    arguments, container = [escaped(uri), DEFAULT_DESTINATION], draft.init_container(INITIALIZER_CONTAINER)
    others = [one for one in pod.spec.init_containers if one is not container or one.args != arguments]
    if has_storage_uri or any(one is container or pod.is_named_for(one, server) for one in others):
        raise BadConfig(
            f"the pod has {annotation_for('uri')}, and also a model from its controller or an init container",
            "remove the annotation, or the other source.",
        )
    if not container:
        container = draft.new_container(INITIALIZER_CONTAINER, arguments, server)
        share_mount(container, _mount_model_volume(draft, server), server, read_only=False)
        _mount_local_source(draft, uri, container, server)
        pod.spec.init_containers.append(container)
    elif not is_ours(draft, container) and not is_stock(draft, container):
        container.image, container.command = draft.settings.image, []
    return Download(container, server, [(arguments[0], DEFAULT_DESTINATION)])


def _mount_model_volume(draft: Draft, server: Container) -> Mount:
    """Give the server the model's volume if it lacks it, and return its mount of that volume."""
    name, annotation = draft.options.request("volume", server.name), annotation_for("volume")
    mount = mount_of(server, DEFAULT_DESTINATION)
    if mount and mount.name != name and posixpath.normpath(mount.mount_path) != DEFAULT_DESTINATION:
        mount = None  # A volume at /mnt is there for something else.
    volume = draft.volume(name or (mount.name if mount else ""))
    if name and not volume:
        raise BadConfig(f"{annotation} names no volume of this pod", "give a name from the pod's `volumes`.")
    # A volume that outlives the pod is written to only on request.
    if mount and mount.name != name and (name or not volume or volume.kind != "emptyDir"):
        raise BadConfig(
            f"the container {server.name} already has the volume {mount.name} at {DEFAULT_DESTINATION}",
            f"to download into it, set {annotation} to {mount.name}; or mount it elsewhere.",
        )
    if volume and (volume.kind in _READ_ONLY_KINDS or (volume.persistent_volume_claim or {}).get("readOnly")):
        raise BadConfig(
            f"the volume {volume.name} is read-only, so no model can be downloaded into it",
            f"set {annotation} to an emptyDir or to a claim that can be written.",
        )
    if not volume:
        draft.add_volume(_MODEL_VOLUME, emptyDir={})
    if not mount:
        mount = Mount(name=name or _MODEL_VOLUME, mount_path=DEFAULT_DESTINATION, read_only=True)
        server.volume_mounts.append(mount)
    return mount


def _mount_local_source(draft: Draft, uri: str, container: Container, server: Container) -> None:
    """Mount the claim of a `pvc://` source, or the server's volume that holds a local one."""
    if uri.startswith("pvc://"):
        claim = uri.removeprefix("pvc://").partition("/")[0]
        if not re.fullmatch(OBJECT_NAME, claim):
            raise BadConfig(f"{annotation_for('uri')} names no claim", "write it as pvc://CLAIM/PATH.")
        draft.add_volume(_CLAIM_VOLUME, persistentVolumeClaim={"claimName": claim, "readOnly": True})
        # The download links to the claim's files, so the server needs it at the same path.
        for one in (container, server):
            add_mount(one, Mount(name=_CLAIM_VOLUME, mount_path=Settings.pvc_mount, read_only=True))
    elif (path := uri.removeprefix("file://")).startswith("/") and (mount := mount_of(server, path)):
        share_mount(container, mount, server)
