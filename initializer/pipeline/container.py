"""Identifies the pod and the container that this process runs in, from the kubelet's mounts."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from initializer.fs.directory import Directory

_MOUNT_TABLE = "/proc/self/mountinfo"
# The paths on the node from which the kubelet mounts /etc/hosts and the termination log.
_KUBELET_FILE = re.compile(r"/pods/([0-9a-f-]{32,36})/(?:etc-hosts|containers/([a-z0-9-]+)/[^/]+)$")


class ContainerId(NamedTuple):
    """One container of one pod. A manifest stores it as POD/NAME."""

    # The pod's UID or, where the mounts do not show it, its host name.
    pod: str
    # Empty if it is unknown.
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> "ContainerId":
        pod, _, name = text.partition("/")
        return cls(pod, name)

    def __str__(self) -> str:
        return f"{self.pod}/{self.name}"


def identify(env: Mapping[str, str]) -> ContainerId | None:
    """Return this container. Outside Kubernetes return None, as host names there identify no pod."""
    matches = filter(None, (_KUBELET_FILE.search(source) for source, _ in _mounts()))
    if found := [ContainerId(match[1], match[2] or "") for match in matches]:
        return max(found, key=lambda container: container.name)
    if env.get("KUBERNETES_SERVICE_HOST"):
        return ContainerId(env.get("HOSTNAME") or os.uname().nodename)
    return None


def is_empty_dir(directory: Directory) -> bool:
    """Return whether a directory is on an emptyDir on the node's disk, which no earlier pod has used."""
    location = location_of(directory)
    above = [(point, source) for source, point in _mounts() if f"{location}/".startswith(f"{point}/")]
    return bool(above) and "/volumes/kubernetes.io~empty-dir/" in max(above)[1]


def location_of(directory: Directory) -> str:
    """Return the absolute path of an open directory."""
    return os.path.realpath(f"/proc/self/fd/{directory.descriptor}")


def _mounts() -> list[tuple[str, str]]:
    """Return each mount's path on its own volume, and its mount point."""
    try:
        with open(_MOUNT_TABLE, errors="replace") as table:
            return [(fields[3], fields[4]) for fields in map(str.split, table) if len(fields) > 4]
    except OSError:
        return []
