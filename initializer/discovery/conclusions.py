"""Decides from a server's container whether it loads the destination, and which options it suggests.

The webhook runs this at admission and hands the initializer only the result, as arguments may hold keys.
"""

import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from initializer.core import documents
from initializer.core.environment import Environment
from initializer.core.log import log
from initializer.core.manifest import DiscoveredSetting
from initializer.core.paths import parents
from initializer.core.settings import DEFAULT_DESTINATION, OPTIONS
from initializer.discovery.container import CONCLUSIONS_VARIABLE, PREDICTOR, Launch, ServerContainer, paths_in
from initializer.discovery.images import ImageEntry
from initializer.servers import registry

# No option that discovery fills in has a longer value, and a variable's size is limited.
_MAX_VALUE_CHARACTERS = 1024


@dataclass(frozen=True, kw_only=True)
class Conclusions:
    """What a server's container means for its model. It quotes no argument but the values of our options."""

    # A hash of the image and of its entry in the table, as the conclusions hold for no others.
    basis: str
    # These three are explained in `Discovered`.
    plain_because: str | None = None
    uncertain_because: str | None = None
    text_only: bool = False
    # Values for our options, the most trusted first.
    settings: tuple[DiscoveredSetting, ...] = ()
    # The variables for a model's name that the container may have set.
    name_variables: tuple[str, ...] = ()

    @classmethod
    def from_environment(cls, env: Environment, image: str, entry: ImageEntry | None) -> "Conclusions | None":
        """Return the webhook's conclusions, if it has left any and they are about this image and entry."""
        if CONCLUSIONS_VARIABLE not in env:
            return None
        try:
            given: Conclusions = documents.adapter_for(cls).validate_json(env[CONCLUSIONS_VARIABLE])
        except ValueError:
            log.warning("%s cannot be read, and is ignored", CONCLUSIONS_VARIABLE)
            return None
        is_usable = all(setting.name in OPTIONS for setting in given.settings)
        return given if is_usable and given.basis == _basis(image, entry or ImageEntry()) else None

    def to_json(self) -> str:
        return documents.adapter_for(Conclusions).dump_json(self, exclude_defaults=True).decode()


def conclude(container: ServerContainer, entry: ImageEntry, destinations: Sequence[str]) -> Conclusions:
    """Judge a container, whose image has this entry in the table, against a run's destinations."""
    targets = _targets_of(destinations)
    plain_because = _reason_for_plain_copy(container, entry, targets)
    names = (spec.launch.name_variable for spec in registry.SERVERS if spec.launch.name_variable)
    settings = [] if plain_because else list(_suggested_settings(container))
    if not plain_because and (file := _model_file(Launch(container, entry.server), targets[0])):
        evidence = "the server's model path"
        settings.append(
            DiscoveredSetting(name="model_file", value=posixpath.relpath(file, targets[0]), evidence=evidence)
        )
    return Conclusions(
        basis=_basis(container.image, entry),
        plain_because=plain_because,
        uncertain_because=None if plain_because else _reason_for_uncertainty(container, entry, targets),
        text_only=_may_be_text_only(container),
        settings=tuple(settings),
        name_variables=tuple(filter(container.may_set, dict.fromkeys(names))),
    )


def _basis(image: str, entry: ImageEntry) -> str:
    rules = (image, entry.server, entry.needs_path, list(entry.opens), list(entry.plain_with))
    return hashlib.sha256(ascii(rules).encode()).hexdigest()[:16]


def _targets_of(destinations: Sequence[str]) -> list[str]:
    """Return the destinations that are inside no other. The server's rules apply to the first."""
    directories = list(dict.fromkeys(map(posixpath.abspath, destinations)))
    targets = (directory for directory in directories if set(directories).isdisjoint(parents(directory)))
    return sorted(targets, key=lambda target: target != DEFAULT_DESTINATION)


def _reason_for_plain_copy(
    container: ServerContainer, entry: ImageEntry, targets: Sequence[str]
) -> str | None:
    """Say why the server's rules do not apply, or return None if it loads each target as a whole.

    The reason quotes no argument, since arguments may hold keys.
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
    launch = Launch(container, entry.server)
    given = [(posixpath.normpath(path), expected) for path, expected in launch.paths() if _is_literal(path)]
    named = container.paths() | {path for path, _ in given}
    if launch.spec.opens_file:
        if not (file := _model_file(launch, targets[0])):
            return f"the server is not told to load one file in {targets[0]}"
        given, named = [(targets[0], "")], named - {file}
    for target in targets:
        inside = [posixpath.relpath(path, target) for path in named if path.startswith(f"{target}/")]
        if not all(any(fnmatchcase(path, usual) for usual in entry.opens) for path in inside):
            return f"the server is given a path inside {target}, which arranging could move"
    if {*targets} <= container.paths() - container.paths(with_adapters=False):
        return "only adapters are fetched, and the server's model comes from elsewhere"
    for target in targets:
        if launch.spec.takes_several_paths and given:
            is_loaded = (target, "") in given
        elif target != targets[0]:
            is_loaded = target in named
        elif given:
            is_loaded = all(path == posixpath.join(target, expected).rstrip("/") for path, expected in given)
        else:
            is_loaded = bool(launch.paths()) or _is_default(target, targets, container, entry, launch)
        if not is_loaded:
            return f"the server is not told to load {target}"
    return None


def _reason_for_uncertainty(
    container: ServerContainer, entry: ImageEntry, targets: Sequence[str]
) -> str | None:
    """Say why a server that seems to load each target may still open another path, or return None."""
    if container.known == "pod":
        return "the server's arguments and variables are not known here"
    if container.is_too_long:
        return "the server's arguments or variables are too long to be read whole"
    launch = Launch(container, entry.server)
    if not launch.is_recognised:
        return "the container runs a command of its own"
    if not paths_in(launch.preamble).isdisjoint((*targets, _model_file(launch, targets[0]))):
        return "a script uses the destination before it starts the server"
    if name := launch.unknown_variable():
        return f"the value of the server's variable {name} is not known"
    if not all(_is_literal(path) for path, _ in launch.paths()):
        return "the server's path is relative, or comes from a variable whose value is not known"
    if launch.has_unknown_arguments():
        return "some of the server's arguments come from a variable whose value is not known"
    return None


def _model_file(launch: Launch, target: str) -> str | None:
    """Return the path that a server of single files is given, if there is one and it lies inside `target`."""
    paths = {posixpath.normpath(path) for path, _ in launch.paths()} if launch.spec.opens_file else set()
    path = paths.pop() if len(paths) == 1 else ""
    is_pattern = any(character in path for character in "*?[{")
    return path if _is_literal(path) and not is_pattern and path.startswith(f"{target}/") else None


def _may_be_text_only(container: ServerContainer) -> bool:
    return any(container.has_flag(flag) for spec in registry.SERVERS for flag in spec.launch.text_only_flags)


def _is_literal(path: str) -> bool:
    """Whether a path is known from its text alone. A model's name on a hub counts, and is not in DEST."""
    return not path.startswith(".") and "$" not in path and "`" not in path


def _is_default(
    target: str, targets: Sequence[str], container: ServerContainer, entry: ImageEntry, launch: Launch
) -> bool:
    """Whether the server loads `target` although none of its own flags or variables names a path."""
    if entry.needs_path and container.known == "container":
        return not launch.is_recognised and target in container.paths()
    if target == DEFAULT_DESTINATION or target in container.paths():
        return True
    return len(targets) == 1 and DEFAULT_DESTINATION not in container.paths()


def _suggested_settings(container: ServerContainer) -> Iterator[DiscoveredSetting]:
    launches = [spec.launch for spec in registry.SERVERS]

    def from_flag(option: str, flag: str) -> tuple[str, str | None, str]:
        return option, container.flag_value(flag), f"the argument {flag}"

    def from_variable(option: str, name: str) -> tuple[str, str | None, str]:
        return option, container.values.get(name), name

    candidates = (
        # This argument is KServe's convention, which any server may follow.
        from_flag("model_name", "--model_name"),
        *(from_variable("model_name", launch.name_variable) for launch in launches),
        ("model_name", container.service, "the service's name"),
        *(from_flag(*item) for launch in launches for item in launch.option_flags.items()),
        *(from_variable(*item) for launch in launches for item in launch.option_variables.items()),
    )
    for name, value, evidence in dict.fromkeys(candidates):
        # Kubernetes or a shell replaces `$(NAME)` and `$NAME` with something that we cannot see.
        if value and "$" not in value and len(value) <= _MAX_VALUE_CHARACTERS:
            yield DiscoveredSetting(name=name, value=value, evidence=evidence)
