"""Turns a server's container into settings, or says why the model must be left as it lies."""

import posixpath
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from initializer.core.discovered import DiscoveredSetting
from initializer.core.paths import parents
from initializer.core.settings import DEFAULT_DESTINATION
from initializer.discovery.container import PREDICTOR, ServerContainer
from initializer.discovery.images import ImageEntry


def reason_for_plain_copy(
    container: ServerContainer, entry: ImageEntry, destinations: Collection[str]
) -> str | None:
    """A server's rules hold only if it loads each destination whole. The reason quotes no argument."""
    if container.role != PREDICTOR:
        return f"the pod is its service's {container.role}"
    if not entry.server:
        return "the image table names no server for the image"
    if flag := next(filter(container.has_flag, entry.plain_with), None):
        return f"the server runs with {flag}"
    folders = {posixpath.abspath(destination) for destination in destinations}
    roots = sorted(folder for folder in folders if folders.isdisjoint(parents(folder)))
    named = container.paths()
    for root in roots:
        inside = [posixpath.relpath(path, root) for path in named if path.startswith(f"{root}/")]
        if not all(any(fnmatchcase(path, usual) for usual in entry.opens) for path in inside):
            return f"the server is given a path inside {root}, which arranging could move"
        if not (root in named or inside or _is_default(root, len(roots), container, entry)):
            return f"the server is not told to load {root}"
    if {*roots} <= named - container.paths(with_adapters=False):
        return "only adapters are fetched, and the server's model comes from elsewhere"
    return None


def _is_default(root: str, root_count: int, container: ServerContainer, entry: ImageEntry) -> bool:
    """Whether the server reads `root` without being told to."""
    if entry.needs_path and container.arguments:
        return False
    return root == DEFAULT_DESTINATION or (root_count == 1 and DEFAULT_DESTINATION not in container.paths())


def settings_for(container: ServerContainer, entry: ImageEntry) -> Iterator[DiscoveredSetting]:
    """Candidates, of which the first usable one for each setting counts."""
    variable = container.variable
    candidates = [
        ("server", entry.server, "the image"),
        ("runtime", entry.libraries_of(container.image), "the image's version"),
        ("model_name", container.flag_value("--model_name"), "the argument --model_name"),
        ("model_name", variable("MLSERVER_MODEL_NAME"), "MLSERVER_MODEL_NAME"),
        ("model_name", container.service, "the service's name"),
        ("model_class", container.flag_value("--model_class_name"), "the argument --model_class_name"),
        ("mlserver_runtime", variable("MLSERVER_MODEL_IMPLEMENTATION"), "MLSERVER_MODEL_IMPLEMENTATION"),
    ]
    for name, value, evidence in candidates:
        # Kubernetes or a shell replaces `$(NAME)` and `$NAME` with something that we cannot see.
        if value and "$" not in value:
            yield DiscoveredSetting(name=name, value=value, evidence=evidence)
