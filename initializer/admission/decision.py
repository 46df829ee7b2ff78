"""Reviews one pod, from top to bottom: `review` gives the patch for it, or the reason to refuse it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from initializer.admission import names
from initializer.admission.checks import add_checks
from initializer.admission.draft import Draft, set_variables, value_of
from initializer.admission.initializers import (
    REPLACED_VARIABLE,
    Download,
    configure,
    find_downloads,
    is_ours,
)
from initializer.admission.options import PodOptions, by_scope, pins_among, pins_in
from initializer.admission.places import awaits_controller, find_places, modelcars, storage_uri
from initializer.admission.prefetch import add_prefetch
from initializer.admission.servers import find_servers
from initializer.admission.settings import AdmissionSettings
from initializer.admission.uri import add_download
from initializer.admission.watch import add_sidecars
from initializer.core import documents
from initializer.core.errors import InitializerError
from initializer.core.log import printable
from initializer.discovery.pod import Container, Metadata, Pod

Object = Mapping[str, Any]

# Mounts and containers are compared in pairs, and other pods wait for their admission meanwhile.
_MAX_CONTAINERS = 128
_MAX_MOUNTS = 512
_MAX_WARNINGS = 20


@dataclass(frozen=True)
class Decision:
    """What to answer the API server. A refused pod has no patch."""

    # The operations of a JSON patch.
    patch: list[dict[str, Any]] = field(default_factory=list)
    warnings: tuple[str, ...] = ()
    refusal: str | None = None


def is_model_pod(pod: Object) -> bool:
    """Whether a model server's controller made a pod, or its annotations ask something of us."""
    try:
        metadata = Metadata.model_validate(pod.get("metadata") or {})
    except ValidationError:
        return False
    scopes = by_scope(metadata.annotations)
    asks = "watch" in scopes[""] or bool(scopes[""].get("uri", "").strip())
    return metadata.has_controller or asks or any(map(pins_among, scopes.values()))


def is_pinned(pod: Object, namespace: Object | None, settings: AdmissionSettings) -> bool:
    """Whether a pod must not be admitted unreviewed, as it has a pin, a gate or the annotation `uri`."""
    try:
        parsed, space = _parse(pod, namespace)
    except ValidationError:
        return True
    options = [*by_scope(parsed.metadata.annotations).values(), PodOptions(parsed, space, settings).defaults]
    return is_model_pod(pod) and bool(
        settings.gate
        or any(pins_among(one) or one.get("uri") for one in options)
        or any(pins_in(container.env) for container in parsed.spec.init_containers)
    )


def review(pod: Object, namespace: Object | None, settings: AdmissionSettings) -> Decision:
    """Decide about a pod that is being created. A pod that has been patched gets no further patch."""
    try:
        parsed, space = _parse(pod, namespace)
    except ValidationError as error:
        return Decision(refusal=f"the pod cannot be read ({printable(documents.first_error(error))})")
    if not is_model_pod(pod):
        return Decision()
    containers = (*parsed.spec.init_containers, *parsed.spec.containers)
    if len(containers) > _MAX_CONTAINERS or sum(len(one.volume_mounts) for one in containers) > _MAX_MOUNTS:
        return Decision(refusal=f"the pod has over {_MAX_CONTAINERS} containers or {_MAX_MOUNTS} mounts")
    before = parsed.to_json_object()
    draft = Draft(parsed, space, settings, PodOptions(parsed, space, settings))
    try:
        word, sentence = _edit(draft)
    except InitializerError as error:
        return Decision(refusal=str(error))
    annotations = parsed.metadata.annotations
    annotations[names.STATUS] = f"{word}: {printable(sentence)}"
    annotations[names.ADMITTED] = settings.stamp
    if word == "pending":
        del annotations[names.ADMITTED]
    warnings = tuple(dict.fromkeys(map(printable, draft.warnings)))[:_MAX_WARNINGS]
    return Decision(list(_patch(before, parsed.to_json_object())), warnings)


def _parse(pod: Object, namespace: Object | None) -> tuple[Pod, Metadata]:
    parsed = Pod.model_validate(pod)
    space = Metadata.model_validate((namespace or {}).get("metadata") or {})
    space.name = space.name or parsed.metadata.namespace
    return parsed, space


def _edit(draft: Draft) -> tuple[str, str]:
    """Change the pod, and return the word and the sentence for its status. Raise to refuse it."""
    pod = draft.pod
    opted_out = _apply_opt_out(draft)
    draft.warnings += draft.options.mistakes()
    servers, uri = find_servers(draft), "" if opted_out else draft.options.request("uri")
    added = add_download(draft, uri, servers, has_storage_uri=bool(storage_uri(pod))) if uri else None
    if awaits_controller(pod, servers):
        return "pending", "its controller's webhook had not added the model"
    found = find_downloads(draft, servers)
    if opted_out:
        # A stock initializer stays, and what it fetches is checked in place. Ours is only handed the pins.
        found = [one for one in found if is_ours(draft, one.container)]
        found = [one for one in found if pins_among(draft.options.annotated(one.server.name))]
    downloads = [added, *(one for one in found if one.container is not added.container)] if added else found
    for download in downloads:
        configure(draft, download)
    for container in pod.spec.init_containers:
        if is_ours(draft, container):
            set_variables(container, draft.settings.gate)
    if not opted_out:
        add_prefetch(draft, downloads)
    checked = add_checks(draft, servers, downloads)
    if not opted_out:
        add_sidecars(draft, servers, downloads)
    if any(container.image == draft.settings.image for container in pod.spec.init_containers):
        wanted = ({"name": name} for name in draft.settings.image_pull_secrets)
        pod.spec.image_pull_secrets += [one for one in wanted if one not in pod.spec.image_pull_secrets]
    return _status(draft, servers, downloads, checked, opted_out)


def _apply_opt_out(draft: Draft) -> str | None:
    """Return who has opted out, if that counts. Defaults and the gate then lapse, but not the pod's pins."""
    if draft.namespace.labels.get(names.ENABLED) == "false":
        who = "its namespace"
    elif draft.options.request("enabled").lower() != "false":
        return None
    elif draft.settings.gate:
        draft.warnings.append(f"{names.ENABLED} is ignored, as the cluster has a gate")
        return None
    else:
        who = "the pod"
    kept = draft.settings.model_dump(include={"image", "image_pull_secrets"})
    draft.settings = AdmissionSettings.model_construct(**kept)
    draft.options = PodOptions(draft.pod, Metadata(), draft.settings)
    return who


def _status(
    draft: Draft,
    servers: list[Container],
    downloads: list[Download],
    checked: list[str],
    opted_out: str | None,
) -> tuple[str, str]:
    in_place = f"{', '.join(checked)} {'is' if len(checked) == 1 else 'are'} checked in place"
    also = f", and {in_place}" if checked else ""
    replaced = dict.fromkeys(filter(None, (value_of(one.container, REPLACED_VARIABLE) for one in downloads)))
    if replaced:
        return "replaced", f"our initializer runs in place of {', '.join(replaced)}{also}"
    if downloads and draft.options.request("uri"):
        return "added", f"our initializer fetches the model for {downloads[0].server.name}{also}"
    if downloads:
        return "configured", f"the pod already had our initializer{also}"
    if checked:
        return "checked", in_place
    if opted_out:
        return "skipped", f"{opted_out} has opted out"
    if modelcars(draft.pod):
        return "skipped", "the model is in a modelcar"
    for place in (place for server in servers for place in find_places(draft, server)):
        if place.writers:
            writer = place.writers[0]
            return (
                "skipped",
                f"{writer.name} is not a stock initializer as its controller runs it ({writer.image})",
            )
        return "skipped", f"the model is mounted from the volume {place.mount.name}"
    return "skipped", "no init container or volume gives the pod a model"


def _patch(before: Object, after: Object) -> Iterator[dict[str, Any]]:
    """Yield an operation for each part that we may change. `add` also replaces a member that exists."""

    def changes(path: str, old: Object, new: Object, *keys: str) -> Iterator[dict[str, Any]]:
        changed = (key for key in keys if key in new and new[key] != old.get(key))
        return ({"op": "add", "path": f"{path}/{key}", "value": new[key]} for key in changed)

    yield from changes("/metadata", before["metadata"], after["metadata"], "annotations")
    old, new = before["spec"], after["spec"]
    yield from changes("/spec", old, new, "initContainers", "volumes", "imagePullSecrets")
    for index, containers in enumerate(zip(old["containers"], new["containers"], strict=True)):
        yield from changes(f"/spec/containers/{index}", *containers, "volumeMounts")
