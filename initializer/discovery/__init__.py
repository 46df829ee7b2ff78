"""Finds which server will load the model, and fills in the settings that the user left unset.

Moving a file breaks a server that was given its path. So a model is arranged only if the server is known to
load the target itself.
"""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from initializer.core.compat import PROFILES
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import log
from initializer.core.manifest import Discovered, DiscoveredSetting
from initializer.core.paths import parents
from initializer.core.settings import DEFAULT_DESTINATION, OPTIONS, Settings, variable_for
from initializer.discovery.container import PREDICTOR, Launch, ServerContainer, paths_in
from initializer.discovery.images import ImageEntry, ImageTable
from initializer.servers import registry
from initializer.servers.check import check_settings

# The admission policy truncates the arguments and the variables at 30,000 characters.
_MAX_UNTRUNCATED_CHARACTERS = 29_000


def discover(
    settings: Settings, env: Environment, pairs: Sequence[tuple[str, str]]
) -> tuple[Settings, Discovered | None]:
    """Return the completed settings, and what was discovered. `pairs` are the run's SRC DEST arguments.

    This never fails. What cannot be found is logged, and the model then gets a plain verified copy.
    """
    container, discovered = _find_container(settings, env, pairs), None
    # --server-image and --server auto only say where to search. From here on, `discovered` holds the image.
    settings = replace(
        settings, server_image=None, server=None if settings.server == "auto" else settings.server
    )
    if container:
        table = ImageTable(settings.image_table)
        entry = table.find(container.image) or ImageEntry()
        targets, is_named = _targets_of([dest for _, dest in pairs]), bool(settings.server)
        plain_because = _reason_for_plain_copy(container, entry, targets)
        candidates = [] if plain_because else list(_candidates(container, entry, settings))
        replaced = table.find(env.get("STORAGE_SERVER_INITIALIZER", ""))
        if replaced and replaced.compat in PROFILES:
            evidence = "the initializer that was replaced"
            candidates.append(DiscoveredSetting(name="compat", value=replaced.compat, evidence=evidence))
        settings, applied = _apply(settings, env, candidates)
        plain_because = plain_because or "its server does not suit the other settings"
        # A user who names the server, or asks us to write its configuration, says that it loads the target.
        is_named |= registry.load(settings.server).is_configured_by_us(settings)
        is_guessed = settings.server and not is_named
        discovered = Discovered(
            read_from=container.read_from,
            image=container.image,
            role=container.role,
            settings=applied,
            plain_because=None if settings.server else plain_because,
            uncertain_because=_reason_for_uncertainty(container, entry, targets) if is_guessed else None,
            text_only=_may_be_text_only(container),
        )
        _log(discovered)
    # A cluster may set --only-needed everywhere, but it is safe only for a server whose path is known.
    if not settings.server or (discovered and discovered.uncertain_because):
        settings = replace(settings, only_needed=False)
    return settings, discovered


def _find_container(
    settings: Settings, env: Environment, pairs: Sequence[tuple[str, str]]
) -> ServerContainer | None:
    """Read the server's container from the variables. With --server auto, ask the API for what they lack."""
    from_variables = ServerContainer.from_environment(env) if "STORAGE_SERVER_IMAGE" in env else None
    if from_variables and not (from_variables.known == "pod" and settings.server == "auto"):
        return from_variables
    from initializer.discovery.pod import read_own_pod

    try:
        own = read_own_pod(settings, env, pairs)
    except InitializerError as error:
        if from_variables:
            log.warning("the server's arguments could not be read from the pod: %s", error)
        else:
            log.warning("no server was discovered, so the model gets a plain verified copy: %s", error)
        return from_variables
    # An annotation may opt out, or name the stock image that an unknown one is built on.
    table = ImageTable(settings.image_table)
    if from_variables and not (table.find(from_variables.image) and table.find(own.image)):
        return replace(own, image=from_variables.image)
    return own


def _apply(
    settings: Settings, env: Environment, candidates: Iterable[DiscoveredSetting]
) -> tuple[Settings, tuple[DiscoveredSetting, ...]]:
    """Take each value that the user has not set, unless the run would refuse it as a bad setting."""
    defaults, applied = Settings(), []
    for candidate in candidates:
        name = candidate.name
        is_in_environment = env.get(variable_for(name), "auto").lower() != "auto"
        if is_in_environment or getattr(settings, name) != getattr(defaults, name):
            continue
        if not (settings.server or name in ("server", "compat")):
            continue
        try:
            change: dict[str, Any] = {name: candidate.value}
            check_settings(changed := replace(settings, **change))
        except BadConfig:
            flag = OPTIONS[name].flag
            log.warning("the %s from %s cannot be used here, and is ignored", flag, candidate.evidence)
        else:
            settings = changed
            applied.append(candidate)
    return settings, tuple(applied)


def _log(discovered: Discovered) -> None:
    origin = "the Kubernetes API" if discovered.read_from == "pod" else "STORAGE_SERVER_IMAGE"
    log.info("the server's image is %s, according to %s", discovered.image, origin)
    for setting in discovered.settings:
        log.info("using %s %s, from %s", OPTIONS[setting.name].flag, setting.value, setting.evidence)
    if discovered.plain_because:
        log.info("the model gets a plain verified copy, because %s", discovered.plain_because)
    if discovered.uncertain_because:
        log.info("the model is checked but not arranged, because %s", discovered.uncertain_because)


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
    if max(len(container.arguments), len(container.variables)) > _MAX_UNTRUNCATED_CHARACTERS:
        return "the server's arguments or variables are too long to be read whole"
    launch = Launch(container, entry.server)
    if not launch.is_recognised:
        return "the container runs a command of its own"
    if not paths_in(launch.preamble).isdisjoint(targets):
        return "a script uses the destination before it starts the server"
    if name := launch.unknown_variable():
        return f"the value of the server's variable {name} is not known"
    if not all(_is_literal(path) for path, _ in launch.paths()):
        return "the server's path is relative, or comes from a variable whose value is not known"
    if launch.has_unknown_arguments():
        return "some of the server's arguments come from a variable whose value is not known"
    return None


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


def _candidates(
    container: ServerContainer, entry: ImageEntry, settings: Settings
) -> Iterator[DiscoveredSetting]:
    """Yield the values that the container suggests for our options. The first usable one for each counts."""
    launches = [spec.launch for spec in registry.SERVERS]

    def from_flag(option: str, flag: str) -> tuple[str, str | None, str]:
        return option, container.flag_value(flag), f"the argument {flag}"

    def from_variable(option: str, name: str) -> tuple[str, str | None, str]:
        return option, container.values.get(name), name

    candidates = [
        ("server", entry.server, "the image"),
        ("runtime", entry.libraries_of(container.image), "the image's version"),
    ]
    if not _keeps_own_model_name(container, settings.server or entry.server, settings):
        # This argument is KServe's convention, which any server may follow.
        candidates.append(from_flag("model_name", "--model_name"))
        candidates += (from_variable("model_name", launch.name_variable) for launch in launches)
        candidates.append(("model_name", container.service, "the service's name"))
    candidates += (from_flag(*item) for launch in launches for item in launch.option_flags.items())
    candidates += (from_variable(*item) for launch in launches for item in launch.option_variables.items())
    for name, value, evidence in candidates:
        # Kubernetes or a shell replaces `$(NAME)` and `$NAME` with something that we cannot see.
        if value and "$" not in value:
            yield DiscoveredSetting(name=name, value=value, evidence=evidence)


def _keeps_own_model_name(container: ServerContainer, server: str, settings: Settings) -> bool:
    """Whether the server takes its model's name from a variable, which a name that we wrote would override.

    Such a server gets a name from us only if we configure it and the variable is known to be unset.
    """
    spec = registry.find(server)
    if not spec or not (name := spec.launch.name_variable):
        return False
    may_be_set = container.known != "container" or name in container.values or container.is_withheld(name)
    return may_be_set or not spec.load().is_configured_by_us(settings)
