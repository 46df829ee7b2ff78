"""Turns a server's container into settings, or says why the model must be left as it lies."""

import posixpath
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from initializer.core.layout import DiscoveredSetting
from initializer.core.paths import parents
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.discovery.container import PREDICTOR, ServerContainer, paths_in
from initializer.discovery.images import ImageEntry
from initializer.discovery.launch import Launch
from initializer.servers import canonical

# The policy cuts the arguments and the variables at 30,000 characters.
_MAY_BE_CUT = 29_000
_TEXT_ONLY_FLAGS = ("--language-model-only", "--limit-mm-per-prompt")


def roots_of(destinations: Sequence[str]) -> list[str]:
    """The destinations that lie in no other. The first is the one that a run holds to the server's rules."""
    directories = list(dict.fromkeys(map(posixpath.abspath, destinations)))
    roots = (directory for directory in directories if set(directories).isdisjoint(parents(directory)))
    return sorted(roots, key=lambda root: root != DEFAULT_DESTINATION)


def reason_for_plain_copy(container: ServerContainer, entry: ImageEntry, roots: Sequence[str]) -> str | None:
    """Why the server's rules do not hold: they do only if it loads each destination whole.

    The reason quotes no argument.
    """
    if container.role != PREDICTOR:
        return f"the pod is its service's {container.role}"
    if not entry.server:
        return "the image table names no server for the image"
    if flag := next(filter(container.has_flag, entry.plain_with), None):
        return f"the server runs with {flag}"
    if container.volume == "remounted":
        return "the server mounts the model's volume at another path"
    if container.volume == "reused":
        return "a later init container mounts the model's volume, and may add to it or read from it"
    launch = Launch(container, canonical(entry.server))
    given = [(posixpath.normpath(path), place) for path, place in launch.paths() if _is_literal(path)]
    named = container.paths() | {path for path, _ in given}
    for root in roots:
        inside = [posixpath.relpath(path, root) for path in named if path.startswith(f"{root}/")]
        if not all(any(fnmatchcase(path, usual) for usual in entry.opens) for path in inside):
            return f"the server is given a path inside {root}, which arranging could move"
    if {*roots} <= container.paths() - container.paths(with_adapters=False):
        return "only adapters are fetched, and the server's model comes from elsewhere"
    for root in roots:
        if launch.interface.takes_several and given:
            is_loaded = (root, "") in given
        elif root != roots[0]:
            is_loaded = root in named
        elif given:
            is_loaded = all(path == posixpath.join(root, place).rstrip("/") for path, place in given)
        else:
            is_loaded = bool(launch.paths()) or _is_default(root, roots, container, entry, launch)
        if not is_loaded:
            return f"the server is not told to load {root}"
    return None


def reason_for_doubt(container: ServerContainer, entry: ImageEntry, roots: Sequence[str]) -> str | None:
    """Why the server, which seems to load each destination whole, may yet open some other path."""
    if container.known == "pod":
        return "the server's arguments and variables are not known here"
    if max(len(container.arguments), len(container.variables)) > _MAY_BE_CUT:
        return "the server's arguments or variables are too long to be read whole"
    launch = Launch(container, canonical(entry.server))
    if not launch.is_recognised:
        return "the container runs a command of its own"
    if not paths_in(launch.preamble).isdisjoint(roots):
        return "a script uses the destination before it starts the server"
    if name := launch.unknown_variable():
        return f"the value of the server's variable {name} is not known"
    if not all(_is_literal(path) for path, _ in launch.paths()):
        return "the server's path is relative, or comes from a variable whose value is not known"
    if launch.has_unknown_arguments():
        return "some of the server's arguments come from a variable whose value is not known"
    return None


def may_be_text_only(container: ServerContainer) -> bool:
    return any(map(container.has_flag, _TEXT_ONLY_FLAGS))


def _is_literal(path: str) -> bool:
    """Whether it says by itself where it leads. A model's name on a hub does, and leads elsewhere."""
    return not path.startswith(".") and "$" not in path and "`" not in path


def _is_default(
    root: str, roots: Sequence[str], container: ServerContainer, entry: ImageEntry, launch: Launch
) -> bool:
    """Whether the server reads `root` with no flag or variable of its own to say so."""
    if entry.needs_path and container.known == "container":
        return not launch.is_recognised and root in container.paths()
    if root == DEFAULT_DESTINATION or root in container.paths():
        return True
    return len(roots) == 1 and DEFAULT_DESTINATION not in container.paths()


def settings_for(
    container: ServerContainer, entry: ImageEntry, settings: Settings
) -> Iterator[DiscoveredSetting]:
    """Candidates, of which the first usable one for each setting counts."""
    variable = container.values.get
    runtime = variable("MLSERVER_MODEL_IMPLEMENTATION")
    candidates = [
        ("server", entry.server, "the image"),
        ("runtime", entry.libraries_of(container.image), "the image's version"),
        ("model_name", container.flag_value("--model_name"), "the argument --model_name"),
        ("model_name", variable("MLSERVER_MODEL_NAME"), "MLSERVER_MODEL_NAME"),
        ("model_name", container.service, "the service's name"),
        ("model_class", container.flag_value("--model_class_name"), "the argument --model_class_name"),
        ("mlserver_runtime", runtime, "MLSERVER_MODEL_IMPLEMENTATION"),
    ]
    # For MLServer a name is written to a settings file, where it would override the server's own variable.
    if canonical(settings.server or entry.server) == "mlserver" and _may_name_itself(container, settings):
        candidates = [candidate for candidate in candidates if candidate[0] != "model_name"]
    for name, value, evidence in candidates:
        # Kubernetes or a shell replaces `$(NAME)` and `$NAME` with something that we cannot see.
        if value and "$" not in value:
            yield DiscoveredSetting(name=name, value=value, evidence=evidence)


def _may_name_itself(container: ServerContainer, settings: Settings) -> bool:
    """False only where the user asked for a settings file, and MLServer is known to be given no name."""
    name = "MLSERVER_MODEL_NAME"
    may_have_name = container.known != "container" or name in container.values or container.is_withheld(name)
    return may_have_name or settings.mlserver_runtime != "auto"
