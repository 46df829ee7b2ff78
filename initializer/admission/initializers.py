"""Finds the init containers that fetch a pod's models, swaps the stock ones, and configures each."""

import functools
import posixpath
import re
from dataclasses import replace
from typing import NamedTuple, get_args

from initializer.admission.draft import Draft, add_mount, mount_of, set_variables, value_of
from initializer.admission.names import CACHE_CLAIM
from initializer.admission.options import copies_an_annotation
from initializer.admission.resources import raise_to_servers
from initializer.core.options import CommandName
from initializer.core.settings import DEFAULT_DESTINATION, OPTIONS, variable_for
from initializer.discovery.conclusions import conclude
from initializer.discovery.container import CONCLUSIONS_VARIABLE
from initializer.discovery.images import ImageEntry, ImageTable
from initializer.discovery.pod import Container, Mount

# Holds the image that was swapped, whose layout the download keeps.
REPLACED_VARIABLE = "STORAGE_SERVER_INITIALIZER"

# Upstream's, Open Data Hub's, OpenShift AI's and Charmed Kubeflow's. Some mirrors flatten `/` to `-` or `_`.
_STOCK_REPOSITORY = re.compile(
    r"(?:^|/)(?:(?:docker|gcr|quay)\.io[_-])?(?:(?:opendatahub|modh|rhoai)[_-])?(?:odh-)?"
    r"(?:kserve|kfserving|seldonio|charmedkubeflow)[/_-](?:rclone-)?storage-initializer(?:-rhel\d+)?$"
)
_STOCK_COMMANDS: tuple[list[str], ...] = ([], ["/storage-initializer/scripts/initializer-entrypoint"])
_OUR_COMMANDS = (*_STOCK_COMMANDS, ["storage-initializer"])
_SWITCHES = {"--json"} | {
    flag for one in OPTIONS.values() if one.type is bool for flag in (one.flag, f"--no-{one.flag[2:]}")
}
_FLAGS = {option.flag for option in OPTIONS.values()}
# A description of the server, which the conclusions make needless.
_SERVER_VARIABLES = {
    f"STORAGE_SERVER_{name}" for name in ("ARGS", "ENV", "WITHHELD_ENV", "VOLUME", "SERVICE")
}
_CACHE_VOLUME = _CHART_CLAIM = "storage-initializer-cache"
_CACHE_DIRECTORY = "/var/cache/storage-initializer"

_image_table = functools.lru_cache(maxsize=8)(ImageTable)


class Download(NamedTuple):
    """An init container that runs our initializer, and the container that loads what it fetches."""

    container: Container
    server: Container
    # Its SRC DEST arguments.
    pairs: list[tuple[str, str]]


def is_stock_image(image: str) -> bool:
    """Whether an image is one of the initializers that ours replaces, from any registry or mirror."""
    return bool(_STOCK_REPOSITORY.search(_repository(image)))


def _repository(image: str) -> str:
    registry, slash, name = image.partition("@")[0].rpartition("/")
    return registry + slash + name.partition(":")[0]


def entry_for(image: str, container: Container | None = None) -> ImageEntry:
    """Look up a server's image, with the table of one of our containers."""
    table = value_of(container, variable_for("image_table")) if container else ""
    # A path names a file in the pod. Only the initializer may open it.
    return _image_table(table if "=" in table else None).find(image) or ImageEntry()


def pairs_of(container: Container) -> list[tuple[str, str]]:
    """Return the SRC DEST pairs of a download, `prefetch` or `watch`, or nothing for other arguments."""
    operands, words = [], iter(container.args)
    for word in words:
        if not word.startswith("-"):
            operands.append(word)
        elif word not in _SWITCHES and word.partition("=")[0] not in _FLAGS:
            return []
        elif word not in _SWITCHES and "=" not in word:
            next(words, None)
    if operands[:1] in (["watch"], ["prefetch"]):
        del operands[0]
    elif operands and operands[0] in get_args(CommandName):
        return []
    if len(operands) == 1:
        operands.append(DEFAULT_DESTINATION)
    return [] if len(operands) % 2 else list(zip(operands[::2], operands[1::2], strict=True))


def has_our_image(draft: Draft, container: Container) -> bool:
    """Whether a container has our image, at any tag, or with our digest through a mirror."""
    is_our_repository = _repository(container.image) == _repository(draft.settings.image)
    return is_our_repository or has_current_image(draft, container)


def has_current_image(draft: Draft, container: Container) -> bool:
    """Whether a container has the very image of the settings, perhaps through a mirror."""
    digest = draft.settings.image.partition("@")[2]
    return container.image == draft.settings.image or bool(digest and container.image.endswith(f"@{digest}"))


def is_ours(draft: Draft, container: Container) -> bool:
    """Whether a container does nothing but download with our image."""
    return (
        has_our_image(draft, container) and container.command in _OUR_COMMANDS and bool(pairs_of(container))
    )


def is_stock(draft: Draft, container: Container) -> bool:
    """Whether a container runs a stock image as its controller does, with no command or flag of its own."""
    replaces = draft.settings.replaces
    if not (is_stock_image(container.image) or (replaces and replaces.search(container.image))):
        return False
    has_flags = any(word.startswith("-") for word in container.args)
    return container.command in _STOCK_COMMANDS and not has_flags and bool(pairs_of(container))


def find_downloads(draft: Draft, servers: list[Container]) -> list[Download]:
    """Return the download for each server that has one.

    A stock image counts only under the name that its controller gives it. Ours counts under any name.
    """
    candidates = [one for one in draft.pod.spec.init_containers if not one.is_auxiliary]
    downloads: dict[str, Download] = {}
    for server in servers:
        named = [one for one in candidates if draft.pod.is_named_for(one, server)]
        sharing = [one for one in candidates if one.written_mounts_shared_with(server)]
        usable = [one for one in named if is_stock(draft, one)]
        usable += [one for one in named or sharing if is_ours(draft, one)]
        if usable:
            downloads.setdefault(usable[0].name, Download(usable[0], server, pairs_of(usable[0])))
    return list(downloads.values())


def configure(draft: Draft, download: Download) -> None:
    """Give a download our image, its options, the gate, and the conclusions about its server."""
    container, server, _ = download
    if not is_ours(draft, container):
        set_variables(container, {REPLACED_VARIABLE: container.image})
        container.image = draft.settings.image
    container.env = [
        variable
        for variable in container.env
        if variable.name not in _SERVER_VARIABLES and not copies_an_annotation(variable)
    ]
    set_variables(container, {variable_for("server_image"): server.image}, overwrite=False)
    draft.apply_options(container, server)
    draft.give_access(container, server)
    _add_cache(draft, container)
    # A sidecar's resources are added to the server's, and an init container's are not.
    if draft.settings.server_limits and not container.restart_policy:
        raise_to_servers(container, server)
    set_variables(container, {"STORAGE_SERVER_ROLE": draft.pod.metadata.role})
    set_variables(container, {CONCLUSIONS_VARIABLE: conclusions_for(draft, download)})


def conclusions_for(draft: Draft, download: Download) -> str:
    container, server, pairs = download
    image = value_of(container, variable_for("server_image")).strip() or server.image
    described = replace(draft.pod.describe_server(container, server), image=image)
    destinations = [dest for _, dest in pairs]
    if not all(posixpath.isabs(dest) and "$" not in dest for dest in destinations):
        # Arguments say nothing about a destination that is not known.
        described = replace(described, known="pod", arguments="", variables=())
        destinations = [DEFAULT_DESTINATION]
    return conclude(described, entry_for(image, container), destinations).to_json()


def _add_cache(draft: Draft, container: Container) -> None:
    """Mount the namespace's claim. A pod would wait for ever on one that is missing, so none is guessed.

    The server does not get the mount, so that a model's code cannot reach other models in the cache.
    """
    in_chart = draft.namespace.name in draft.settings.cache_namespaces
    claim = draft.namespace.labels.get(CACHE_CLAIM) or (_CHART_CLAIM if in_chart else None)
    has_own = any(variable.name == variable_for("cache") for variable in container.env)
    if claim and not has_own and not mount_of(container, _CACHE_DIRECTORY):
        draft.add_volume(_CACHE_VOLUME, persistentVolumeClaim={"claimName": claim})
        add_mount(container, Mount(name=_CACHE_VOLUME, mount_path=_CACHE_DIRECTORY))
        set_variables(container, {variable_for("cache"): _CACHE_DIRECTORY})
