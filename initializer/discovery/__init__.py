"""Finds which server will load the model, and fills in the settings that the user left unset."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from initializer import layout
from initializer.core.compat import PROFILES
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.layout import Discovered, DiscoveredSetting
from initializer.core.log import log
from initializer.core.paths import parents
from initializer.core.settings import DEFAULT_DESTINATION, Settings, variable_for
from initializer.discovery.container import PREDICTOR, Launch, ServerContainer, paths_in
from initializer.discovery.images import ImageEntry, ImageTable
from initializer.servers import canonical

# MERGED: Turns a server's container into settings, or says why the model must be left as it lies.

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


__all__ = ["discover"]


def discover(
    settings: Settings, env: Environment, pairs: Sequence[tuple[str, str]]
) -> tuple[Settings, Discovered | None]:
    """Never fails: what cannot be found is logged, and the model then gets a plain verified copy."""
    container, discovered = _find_container(settings, env, pairs), None
    # These two only say where to look. From here on, `discovered` holds the image.
    settings = replace(
        settings, server_image=None, server=None if settings.server == "auto" else settings.server
    )
    if container:
        table = ImageTable(settings.image_table)
        entry = table.find(container.image) or ImageEntry()
        roots, is_named = roots_of([dest for _, dest in pairs]), bool(settings.server)
        plain_because = reason_for_plain_copy(container, entry, roots)
        candidates = [] if plain_because else list(settings_for(container, entry, settings))
        replaced = table.find(env.get("STORAGE_SERVER_INITIALIZER", ""))
        if replaced and replaced.compat in PROFILES:
            evidence = "the initializer that was replaced"
            candidates.append(DiscoveredSetting(name="compat", value=replaced.compat, evidence=evidence))
        settings, applied = _apply(settings, env, candidates)
        plain_because = plain_because or "its server does not suit the other settings"
        # Whoever names the server, or asks for MLServer's settings file, says that it loads the destination.
        is_named |= (settings.server, settings.mlserver_runtime) == ("mlserver", "auto")
        is_guessed = settings.server and not is_named
        discovered = Discovered(
            read_from=container.read_from,
            image=container.image,
            role=container.role,
            settings=applied,
            plain_because=None if settings.server else plain_because,
            uncertain_because=reason_for_doubt(container, entry, roots) if is_guessed else None,
            text_only=may_be_text_only(container),
        )
        _log(discovered)
    # A cluster may ask for this everywhere, and only a server whose path is known says what is needed.
    if not settings.server or (discovered and discovered.uncertain_because):
        settings = replace(settings, only_needed=False)
    return settings, discovered


def _find_container(
    settings: Settings, env: Environment, pairs: Sequence[tuple[str, str]]
) -> ServerContainer | None:
    """With `auto`, the pod itself is asked for what the variables do not tell."""
    told = ServerContainer.from_environment(env) if "STORAGE_SERVER_IMAGE" in env else None
    if told and not (told.known == "pod" and settings.server == "auto"):
        return told
    from initializer.discovery.pod import read_own_pod

    try:
        own = read_own_pod(settings, env, pairs)
    except InitializerError as error:
        if told:
            log.warning("the server's arguments could not be read from the pod: %s", error)
        else:
            log.warning("no server was discovered, so the model gets a plain verified copy: %s", error)
        return told
    # An annotation may opt out, or name the stock image that an unknown one is built on.
    table = ImageTable(settings.image_table)
    if told and not (table.find(told.image) and table.find(own.image)):
        return replace(own, image=told.image)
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
            layout.check_settings(changed := replace(settings, **change))
        except BadConfig:
            log.warning("the %s from %s cannot be used here, and is ignored", _flag(name), candidate.evidence)
        else:
            settings = changed
            applied.append(candidate)
    return settings, tuple(applied)


def _log(discovered: Discovered) -> None:
    origin = "the Kubernetes API" if discovered.read_from == "pod" else "STORAGE_SERVER_IMAGE"
    log.info("the server's image is %s, according to %s", discovered.image, origin)
    for setting in discovered.settings:
        log.info("using %s %s, from %s", _flag(setting.name), setting.value, setting.evidence)
    if discovered.plain_because:
        log.info("the model gets a plain verified copy, because %s", discovered.plain_because)
    if discovered.uncertain_because:
        log.info("the model is checked but not arranged, because %s", discovered.uncertain_because)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
