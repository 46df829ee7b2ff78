"""Finds which server will load the model, and fills in the settings that the user left unset.

Moving a file breaks a server that was given its path. So a model is arranged only if the server is known to
load the target itself.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from initializer.core.compat import PROFILES
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import log
from initializer.core.manifest import Discovered, DiscoveredSetting
from initializer.core.settings import OPTIONS, Settings, variable_for
from initializer.discovery.conclusions import Conclusions, conclude
from initializer.discovery.container import ServerContainer
from initializer.discovery.images import ImageEntry, ImageTable
from initializer.servers import registry
from initializer.servers.check import check_settings


def discover(
    settings: Settings, env: Environment, pairs: Sequence[tuple[str, str]]
) -> tuple[Settings, Discovered | None]:
    """Return the completed settings, and what was discovered. `pairs` are the run's SRC DEST arguments.

    This never fails. What cannot be found is logged, and the model then gets a plain verified copy.
    """
    table, discovered = ImageTable(settings.image_table), None
    container = ServerContainer.from_environment(env) if "STORAGE_SERVER_IMAGE" in env else None
    given = container and Conclusions.from_environment(env, container.image, table.find(container.image))
    if not given and (not container or (container.known == "pod" and settings.server == "auto")):
        container = _ask_the_api(settings, env, pairs, container, table)
    # --server-image and --server auto only say where to search. From here on, `discovered` holds the image.
    settings = replace(
        settings, server_image=None, server=None if settings.server == "auto" else settings.server
    )
    if container:
        entry, is_named = table.find(container.image) or ImageEntry(), bool(settings.server)
        found = given or conclude(container, entry, [dest for _, dest in pairs])
        candidates = [] if found.plain_because else list(_candidates(container.image, entry, found, settings))
        replaced = table.find(env.get("STORAGE_SERVER_INITIALIZER", ""))
        if replaced and replaced.compat in PROFILES:
            evidence = "the initializer that was replaced"
            candidates.append(DiscoveredSetting(name="compat", value=replaced.compat, evidence=evidence))
        settings, applied = _apply(settings, env, candidates)
        plain_because = found.plain_because or "its server does not suit the other settings"
        # A user who names the server, or asks us to write its configuration, says that it loads the target.
        is_named |= registry.load(settings.server).is_configured_by_us(settings)
        discovered = Discovered(
            read_from=container.read_from,
            image=container.image,
            role=container.role,
            settings=applied,
            plain_because=None if settings.server else plain_because,
            uncertain_because=found.uncertain_because if settings.server and not is_named else None,
            text_only=found.text_only,
        )
        _log(discovered)
    # A cluster may set --only-needed everywhere, but it is safe only for a server whose path is known.
    if not settings.server or (discovered and discovered.uncertain_because):
        settings = replace(settings, only_needed=False)
    return settings, discovered


def _ask_the_api(
    settings: Settings,
    env: Environment,
    pairs: Sequence[tuple[str, str]],
    from_variables: ServerContainer | None,
    table: ImageTable,
) -> ServerContainer | None:
    """Read the server's container from this pod, for --server auto. Fall back on what the variables say."""
    from initializer.discovery.own_pod import read_own_pod

    try:
        own = read_own_pod(settings, env, pairs)
    except InitializerError as error:
        if from_variables:
            log.warning("the server's arguments could not be read from the pod: %s", error)
        else:
            log.warning("no server was discovered, so the model gets a plain verified copy: %s", error)
        return from_variables
    # An annotation may opt out, or name the stock image that an unknown one is built on.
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


def _candidates(
    image: str, entry: ImageEntry, found: Conclusions, settings: Settings
) -> Iterator[DiscoveredSetting]:
    """Yield the values that the pod suggests for our options. The first usable one for each counts."""
    yield DiscoveredSetting(name="server", value=entry.server, evidence="the image")
    if libraries := entry.libraries_of(image):
        yield DiscoveredSetting(name="runtime", value=libraries, evidence="the image's version")
    keeps_name = _keeps_own_model_name(found, settings.server or entry.server, settings)
    yield from (one for one in found.settings if not (keeps_name and one.name == "model_name"))


def _keeps_own_model_name(found: Conclusions, server: str, settings: Settings) -> bool:
    """Whether the server takes its model's name from a variable, which a name that we wrote would override.

    Such a server gets a name from us only if we configure it and the variable is known to be unset.
    """
    spec = registry.find(server)
    if not spec or not (name := spec.launch.name_variable):
        return False
    return name in found.name_variables or not spec.load().is_configured_by_us(settings)
