"""Tells which container of which pod this process runs in, from the files that the kubelet has mounted."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from initializer.fs.directory import Directory

_MOUNT_TABLE = "/proc/self/mountinfo"
# The sources of /etc/hosts and of the termination log.
_KUBELET_FILE = re.compile(r"/pods/([0-9a-f-]{32,36})/(?:etc-hosts|containers/([a-z0-9-]+)/[^/]+)$")


class Container(NamedTuple):
    # The pod's UID or, where the mounts do not show it, its host name.
    pod: str
    # Empty if it is unknown.
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> "Container":
        pod, _, name = text.partition("/")
        return cls(pod, name)

    def __str__(self) -> str:
        return f"{self.pod}/{self.name}"


def identify(env: Mapping[str, str]) -> Container | None:
    """Return None outside Kubernetes, where containers that share a volume have different host names."""
    matches = filter(None, (_KUBELET_FILE.search(source) for source, _ in _mounts()))
    if found := [Container(match[1], match[2] or "") for match in matches]:
        return max(found, key=lambda container: container.name)
    if env.get("KUBERNETES_SERVICE_HOST"):
        return Container(env.get("HOSTNAME") or os.uname().nodename)
    return None


def is_empty_dir(directory: Directory) -> bool:
    """Whether a directory is on an emptyDir on the node's disk, which no earlier pod has written to."""
    location = location_of(directory)
    above = [(point, source) for source, point in _mounts() if f"{location}/".startswith(f"{point}/")]
    return bool(above) and "/volumes/kubernetes.io~empty-dir/" in max(above)[1]


def location_of(directory: Directory) -> str:
    return os.path.realpath(f"/proc/self/fd/{directory.descriptor}")


def _mounts() -> list[tuple[str, str]]:
    """Return each mount's path on its own volume, and its mount point."""
    try:
        with open(_MOUNT_TABLE, errors="replace") as table:
            return [(fields[3], fields[4]) for fields in map(str.split, table) if len(fields) > 4]
    except OSError:
        return []
