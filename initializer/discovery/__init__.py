"""Finds which server will load the model, and fills in the settings that the user left unset."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from initializer import layout
from initializer.core.compat import PROFILES
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.layout import Discovered, DiscoveredSetting
from initializer.core.log import log
from initializer.core.settings import Settings, variable_for
from initializer.discovery import inference
from initializer.discovery.container import ServerContainer
from initializer.discovery.images import ImageEntry, ImageTable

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
        roots, is_named = inference.roots_of([dest for _, dest in pairs]), bool(settings.server)
        plain_because = inference.reason_for_plain_copy(container, entry, roots)
        candidates = [] if plain_because else list(inference.settings_for(container, entry, settings))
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
            uncertain_because=inference.reason_for_doubt(container, entry, roots) if is_guessed else None,
            text_only=inference.may_be_text_only(container),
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
