"""Finds which server will load the model, and fills in the settings that the user left unset."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from initializer import layouts
from initializer.core.discovered import Discovered, DiscoveredSetting
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, InitializerError
from initializer.core.log import log
from initializer.core.profiles import PROFILES
from initializer.core.settings import Settings, variable_for
from initializer.discovery import inference
from initializer.discovery.container import ServerContainer
from initializer.discovery.images import ImageEntry, ImageTable

__all__ = ["discover"]


def discover(
    settings: Settings, env: Environment, pairs: Sequence[tuple[str, str]]
) -> tuple[Settings, Discovered | None]:
    """Never fails: what cannot be found is logged, and the model then gets a plain verified copy."""
    if settings.server == "auto":
        settings = replace(settings, server=None)
    container, discovered = _find_container(settings, env, pairs), None
    if container:
        table = ImageTable(settings.image_table)
        entry = table.find(container.image) or ImageEntry()
        plain_because = inference.reason_for_plain_copy(container, entry, [dest for _, dest in pairs])
        candidates = [] if plain_because else list(inference.settings_for(container, entry))
        replaced = table.find(env.get("STORAGE_SERVER_INITIALIZER", ""))
        if replaced and replaced.compat in PROFILES:
            evidence = "the initializer that was replaced"
            candidates.append(DiscoveredSetting(name="compat", value=replaced.compat, evidence=evidence))
        settings, applied = _apply(settings, env, candidates)
        plain_because = plain_because or "its server does not suit the other settings"
        discovered = Discovered(
            read_from=container.read_from,
            image=container.image,
            role=container.role,
            settings=applied,
            plain_because=None if settings.server else plain_because,
        )
        _log(discovered)
    # A cluster may ask for this everywhere, and only a known server says what is needed.
    return (settings if settings.server else replace(settings, only_needed=False)), discovered


def _find_container(
    settings: Settings, env: Environment, pairs: Sequence[tuple[str, str]]
) -> ServerContainer | None:
    if "STORAGE_SERVER_IMAGE" in env:
        return ServerContainer.from_environment(env)
    from initializer.discovery.pod import read_own_pod

    try:
        return read_own_pod(settings, env, pairs)
    except InitializerError as error:
        log.warning("no server was discovered, so the model gets a plain verified copy: %s", error)
        return None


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
            layouts.check_settings(changed := replace(settings, **change))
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


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
