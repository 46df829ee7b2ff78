"""Finds where a server has model files that our download does not vouch for, and where they came from."""

import posixpath
import re
from dataclasses import dataclass

from initializer.admission.draft import Draft, is_inside, mount_of
from initializer.admission.initializers import is_ours, pairs_of
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.discovery.container import PREDICTOR
from initializer.discovery.pod import Container, Mount, Pod

_INTERNAL = "internal.serving.kserve.io"
# KServe's and KFServing's webhooks act on these annotations.
_SOURCE_ANNOTATIONS = tuple(
    f"internal.{group}/storage-initializer-sourceuri"
    for group in ("serving.kserve.io", "serving.kubeflow.org")
)
_AGENT_ANNOTATIONS = (f"{_INTERNAL}/agent", "internal.serving.kubeflow.org/agent")
_MODELCAR = re.compile(r"modelcar(-\d+)?")
# Where an LLMInferenceService mounts its adapters.
_ADAPTERS = "/mnt/lora"


@dataclass(frozen=True)
class Place:
    """A directory of a server's that holds a model."""

    directory: str
    mount: Mount
    # The team's own init containers that may write to it.
    writers: tuple[Container, ...]
    # What the pod says of its origin. None stands for one that it does not show.
    sources: tuple[str | None, ...]
    # Our download has filled it, and `writers` come after that.
    is_downloaded: bool = False


def storage_uri(pod: Pod) -> str | None:
    """Return the URI that KServe's or KFServing's webhook is asked to provide, if there is one."""
    annotations = pod.metadata.annotations
    if pod.metadata.inference_service is None or not annotations.keys().isdisjoint(_AGENT_ANNOTATIONS):
        return None
    return next(filter(None, map(annotations.get, _SOURCE_ANNOTATIONS)), None)


def awaits_controller(pod: Pod, servers: list[Container]) -> bool:
    """Whether the controller's webhook has yet to add the model's init container, mount or modelcar."""
    mounts = (posixpath.normpath(mount.mount_path) for one in servers for mount in one.volume_mounts)
    has_initializer = any(pod.is_named_for(own, one) for own in pod.spec.init_containers for one in servers)
    return bool(storage_uri(pod)) and not (has_initializer or DEFAULT_DESTINATION in mounts or modelcars(pod))


def modelcars(pod: Pod) -> list[Container]:
    return [container for container in pod.spec.containers if _MODELCAR.fullmatch(container.name)]


def find_places(draft: Draft, server: Container) -> list[Place]:
    """Return each model directory that somebody else fills or may change. /mnt/models comes first."""
    places = (_place(draft, directory, mount) for directory, mount in _directories(draft, server).items())
    return sorted(filter(None, places), key=lambda one: (one.directory != DEFAULT_DESTINATION, one.directory))


def _directories(draft: Draft, server: Container) -> dict[str, Mount]:
    """Return the directories in which a server may look for a model, each with its mount."""
    pod, usual = draft.pod, mount_of(server, DEFAULT_DESTINATION)
    found: dict[str, Mount] = {}
    for mount in server.volume_mounts:
        path, writers = posixpath.normpath(mount.mount_path), _writers(pod, mount)
        # KServe names the volume for one of several `storageUris` after its path.
        is_kserves = is_inside(path, "/mnt") and mount.name == path.strip("/").replace("/", "-")
        if (
            is_inside(path, DEFAULT_DESTINATION)
            or is_inside(path, _ADAPTERS)
            or (is_kserves and pod.metadata.has_controller)
            or (writers and mount is usual)
            or any(is_ours(draft, one) or pod.is_named_for(one, server) for one in writers)
        ):
            # A mount such as /mnt is a place for models, and not a model.
            named = [posixpath.normpath(dest) for one in writers for _, dest in pairs_of(one)]
            named = [dest for dest in named if dest.startswith("/") and mount_of(server, dest) is mount]
            if not named or path == DEFAULT_DESTINATION:
                named = [DEFAULT_DESTINATION if mount is usual else path]
            found |= dict.fromkeys(named, mount)
    # A volume at /mnt may be there for something else, so it counts only where a model has to be.
    if usual and not found and pod.metadata.role == PREDICTOR:
        found[DEFAULT_DESTINATION] = usual
    return found


def _writers(pod: Pod, mount: Mount) -> list[Container]:
    """Return the init containers that may write to a mount's volume, in the order in which they start."""
    return [
        container
        for container in pod.spec.init_containers
        if any(own.name == mount.name and not own.read_only for own in container.volume_mounts)
    ]


def _place(draft: Draft, directory: str, mount: Mount) -> Place | None:
    volume, writers = draft.volume(mount.name), _writers(draft.pod, mount)
    starts_empty = bool(volume and volume.kind == "emptyDir")
    ours = [one for one in writers if is_ours(draft, one)]
    download = next((one for one in ours if starts_empty or _fills(one, directory, mount)), None)
    if download:
        # The download deals with what it finds in its way, such as the files of an earlier init container.
        writers = writers[writers.index(download) :]
    writers = [one for one in writers if one not in ours]
    if not writers and (download or starts_empty):
        return None
    own = _source_of_volume(draft, mount, directory)
    sources = [source or own for one in writers for source in _declared_sources(one, mount.name)]
    return Place(directory, mount, tuple(writers), tuple(dict.fromkeys(sources or [own])), bool(download))


def _fills(download: Container, directory: str, mount: Mount) -> bool:
    """Whether a download writes to the part of a volume that the server has at `directory`."""
    seen = _path_in_volume(mount, directory)
    for _, dest in pairs_of(download):
        if (own := mount_of(download, dest)) and own.name == mount.name:
            written = _path_in_volume(own, dest)
            if is_inside(seen, written) or is_inside(written, seen):
                return True
    return False


def _path_in_volume(mount: Mount, path: str) -> str:
    below = posixpath.relpath(path, mount.mount_path)
    return posixpath.normpath(posixpath.join("/", mount.sub_path or mount.sub_path_expr, below))


def _declared_sources(initializer: Container, volume: str) -> list[str | None]:
    """Return the sources that a team's initializer is given for a volume, in a controller's SRC DEST form."""
    operands = [word for word in initializer.args if not word.startswith("-")]
    sources: list[str | None] = [
        source
        for source, dest in zip(operands[::2], operands[1::2], strict=False)
        if ":" in source or is_inside(source, Settings.pvc_mount)
        if (mount := mount_of(initializer, dest)) and mount.name == volume
    ]
    # With a command of its own, the container may fetch anything, whatever its arguments say.
    return sources if sources and not initializer.command else [None]


def _source_of_volume(draft: Draft, mount: Mount, directory: str) -> str | None:
    """Return the URI for what a volume holds, as a `storageUri` would name it."""
    volume, annotations = draft.volume(mount.name), draft.pod.metadata.annotations
    if volume and volume.image:
        return f"oci://{volume.image.get('reference')}"
    if not volume or not volume.persistent_volume_claim:
        return None
    claim = volume.persistent_volume_claim.get("claimName")
    # KServe sets this annotation when a LocalModelCache has the service's model.
    is_cache = claim == annotations.get(f"{_INTERNAL}/localmodel-pvc-name") and mount.sub_path.startswith(
        "models/"
    )
    if is_cache and draft.pod.metadata.has_controller:
        return storage_uri(draft.pod) or annotations.get(f"{_INTERNAL}/localmodel-sourceuri")
    return f"pvc://{claim}{_path_in_volume(mount, directory)}".rstrip("/")
