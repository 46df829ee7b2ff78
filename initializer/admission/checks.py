"""Enforces pins and the gate where our initializer does not fetch the model.

An init container that runs after all others checks the files in place. Where none can, the pod is refused.
"""

from collections.abc import Iterable

from initializer.admission.draft import (
    Draft,
    add_mount,
    escaped,
    is_inside,
    set_variables,
    share_mount,
    value_of,
)
from initializer.admission.initializers import Download, has_our_image
from initializer.admission.options import annotation_for, pins_among, pins_in
from initializer.admission.places import Place, find_places, modelcars
from initializer.admission.resources import raise_to_servers
from initializer.core.errors import BadConfig
from initializer.core.settings import (
    DEFAULT_DESTINATION,
    GATE_VARIABLES,
    Settings,
    parse_option,
    variable_for,
)
from initializer.core.urls import Url
from initializer.discovery.container import PREDICTOR
from initializer.discovery.pod import VERIFY_CONTAINER, Container
from initializer.policy.allowlist import require_allowed

# These describe one model, where the other pins are rules for any model.
_EXACT_PINS = {"expect_digest", "lock", "signature"}
_EXACT_VARIABLES = (*map(variable_for, sorted(_EXACT_PINS)), "VERIFICATION_DIGEST")
_GIVE_URI = f"give the model by a storageUri, a modelUri or {annotation_for('uri')}"
# Volumes whose content is configuration, such as a chat template that is laid over a model.
_CONFIGURATION_KINDS = ("configMap", "secret", "projected", "downwardAPI")


def add_checks(draft: Draft, servers: list[Container], downloads: list[Download]) -> list[str]:
    """Check each model that needs it and is not ours. Return what is checked, or raise to refuse the pod."""
    checked: list[str] = []
    checks: list[Container] = []
    unserved = []
    for server in servers:
        download = next((one for one in downloads if one.server is server), None)
        places = find_places(draft, server)
        rules = _rules_for(draft, server, download.container if download else None)
        if cars := modelcars(draft.pod):
            checked += _check_modelcars(rules, cars)
        elif not download and not places:
            unserved.append((server, rules))
        unchecked = list(places)
        while unchecked:
            place = unchecked.pop(0)
            is_main = place is places[0] and (not download or place.directory == DEFAULT_DESTINATION)
            name = VERIFY_CONTAINER + f"-{len(checks) + 1}" * bool(checks)
            inner = [one for one in unchecked if is_inside(one.directory, place.directory)]
            if check := _check_for(draft, name, server, download, [place, *inner], is_main=is_main):
                unchecked = [one for one in unchecked if not is_inside(one.directory, place.directory)]
                checks.append(check)
                checked.append(place.directory)
    for server, rules in unserved:
        _refuse_unseen_model(draft, server, rules, is_only_model=len(unserved) == len(servers))
    for check in checks:
        draft.put(check)
    return checked


def _rules_for(draft: Draft, server: Container, initializer: Container | None) -> Container:
    """Return a container with only the variables that a check for this server would have."""
    rules = Container(name="rules", env=list(initializer.env) if initializer else [])
    draft.apply_options(rules, server)
    return rules


def _check_for(
    draft: Draft,
    name: str,
    server: Container,
    download: Download | None,
    places: list[Place],
    *,
    is_main: bool,
) -> Container | None:
    """Return the check for a place and those inside it, or None if no rule applies there."""
    place = places[0]
    check = draft.new_container(name, ["verify", "--in-place"], server)
    # The initializer's variables may hold pins, and the credentials with which to read a lock file.
    lenders = [download.container] if download else place.writers
    check.env = list({variable.name: variable for one in lenders for variable in one.env}.values())
    if not download and all(has_our_image(draft, one) for one in lenders):
        # A script around our initializer has enforced its own pins, and may have arranged the files since.
        check.env = [variable for variable in check.env if not pins_in([variable])]
    check.env_from = [reference for one in lenders for reference in one.env_from]
    draft.apply_options(check, server)
    if not _narrow(draft, check, place, has_download=bool(download), is_main=is_main):
        return None
    for inner in places:
        _refuse_sidecars(inner)
        if inner is place or not _is_configuration(draft, inner):
            _check_sources(draft, check, inner)
    # Even an empty flag hides the variable, which an annotation could set.
    check.args += [escaped(f"--source={Url.typed(place.sources[0] or '')}"), escaped(place.directory)]
    # The check sees what the server does, including the claim that links may lead to.
    for mount in server.volume_mounts:
        is_linked = is_inside(mount.mount_path, Settings.pvc_mount)
        if mount is place.mount or is_linked or is_inside(mount.mount_path, place.directory):
            share_mount(check, mount, server)
    for mount in (mount for one in lenders for mount in one.volume_mounts if mount.read_only):
        if not is_inside(mount.mount_path, place.directory):
            add_mount(check, mount)
    draft.give_access(check, server)
    if draft.settings.server_limits:
        raise_to_servers(check, server)
    return check


def _narrow(draft: Draft, check: Container, place: Place, *, has_download: bool, is_main: bool) -> bool:
    """Take from a check the pins that are not about its place. Return whether any rule is left."""
    if not (pins := pins_in(check.env)):
        return False
    if place.is_downloaded:
        # The download has enforced the pod's own pins, and its author may convert what they describe.
        draft.warnings.append(f"{place.writers[0].name} may change the model after its download was checked")
        check.env, check.env_from = [], []
        set_variables(check, draft.settings.gate)
    elif not is_main and _is_configuration(draft, place):
        draft.warnings.append(
            f"{place.directory} comes from the volume {place.mount.name}, and is not checked"
        )
        return False
    elif not is_main:
        if pins & _EXACT_PINS:
            draft.warnings.append(
                f"the pod's digest, lock file or signature file does not cover {place.directory}"
            )
        set_variables(check, dict.fromkeys(_EXACT_VARIABLES, ""))
    elif has_download and pins & _EXACT_PINS:
        raise BadConfig(
            f"one digest, lock file or signature file cannot describe both {place.directory} and a download",
            "replace it with a signature key, and sign each model in its own directory; "
            "or give all of them by URIs that are downloaded, and pin them with one lock file.",
        )
    return bool(pins_in(check.env))


def _is_configuration(draft: Draft, place: Place) -> bool:
    return bool((volume := draft.volume(place.mount.name)) and volume.kind in _CONFIGURATION_KINDS)


def _refuse_sidecars(place: Place) -> None:
    for writer in place.writers:
        if writer.restart_policy:
            raise BadConfig(
                f"the sidecar {writer.name} may change {place.directory} at any time, "
                "so the pod's pins or the cluster's gate cannot be enforced",
                f"make it an ordinary init container; or remove it, {_GIVE_URI}, "
                f"and set {annotation_for('watch')} to true.",
            )


def _check_sources(draft: Draft, rules: Container, place: Place) -> None:
    """Refuse a source now, which tells the pod's author sooner than a failed check would."""
    if "allow_sources" not in pins_in(rules.env):
        return
    if None in place.sources:
        origin = f"the init container {place.writers[-1].name}" if place.writers else "its volume"
        obstacle = "container" if place.writers else "mount"
        raise BadConfig(
            f"only some sources are allowed, and the pod does not show from where {origin} "
            f"gets {place.directory}",
            f"remove that {obstacle}, and {_GIVE_URI}.",
        )
    _require_allowed(rules, filter(None, place.sources))
    draft.warnings += (
        f"the source of {writer.name} is allowed, but only its arguments show what it fetches"
        for writer in place.writers
    )


def _require_allowed(rules: Container, sources: Iterable[str]) -> None:
    for source in sources:
        for variable in (GATE_VARIABLES["allow_sources"], variable_for("allow_sources")):
            prefixes = parse_option("allow_sources", value_of(rules, variable).strip(), variable)
            require_allowed(Url.typed(source), prefixes, variable)


def _check_modelcars(rules: Container, cars: list[Container]) -> list[str]:
    """Check the images' names. A modelcar shows its files only while it runs, which is beside the server."""
    if not (pins := pins_in(rules.env)):
        return []
    if pins != {"allow_sources"} or any(one.value_from and pins_in([one]) for one in rules.env):
        raise BadConfig(
            "a modelcar's files cannot be read before its server starts, "
            "so the pod's pins or the cluster's gate cannot be enforced",
            "use oci+native://, an image volume that is checked in place, or oci+fetch://, a download.",
        )
    _require_allowed(rules, (f"oci://{car.image}" for car in cars))
    return [f"the image of {car.name}" for car in cars]


def _refuse_unseen_model(draft: Draft, server: Container, rules: Container, *, is_only_model: bool) -> None:
    """Refuse a pinned server with no model volume. Its model is in its image, or it fetches one itself.

    A transformer or a router needs no model, and has its service's annotations. Only its own pins count.
    """
    metadata = draft.pod.metadata
    own = draft.options.scoped(server.name) | (
        {} if metadata.role == PREDICTOR else draft.options.scoped(metadata.role)
    )
    needs_model = is_only_model and metadata.role == PREDICTOR
    if metadata.is_seldon:
        needs_model = needs_model and "seldon.io/model" in metadata.labels
    elif not metadata.has_controller:
        own, needs_model = draft.options.annotated(server.name), False
    if pins_among(own) or (needs_model and pins_in(rules.env)):
        raise BadConfig(
            f"the container {server.name} gets no model from an init container or a volume at "
            f"{DEFAULT_DESTINATION}, so the pod's pins or the cluster's gate cannot be enforced",
            f"{_GIVE_URI}.",
        )
