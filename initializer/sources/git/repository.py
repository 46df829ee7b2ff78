"""Fetches one commit of a repository, and those of its submodules that belong to the model.

KServe's clone leaves every submodule empty, so a repository may name one that the pod cannot reach and
never needed. A submodule that cannot be fetched is therefore an error only if the model needs it.
"""

import contextlib
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import urlsplit

from initializer.core.errors import BadConfig, InitializerError, NotFound, Unavailable, UnsafeContent
from initializer.core.log import log, parse_user_url
from initializer.core.paths import path_filter
from initializer.core.retry import Retry
from initializer.core.settings import Settings
from initializer.core.urls import Url
from initializer.http.origin import Origin, origin_of
from initializer.sources.base import Context
from initializer.sources.git import model_files
from initializer.sources.git.lfs import LfsStore
from initializer.sources.git.pack import PackReader, ScratchObjects
from initializer.sources.git.remote import GitRemote
from initializer.sources.git.tree import Checkout, Node, parse_config

# Smaller blobs come with the listing. Each larger one is worth a request of its own, which runs in
# parallel, and is not made at all for a file that is filtered out or already on disk.
_MAX_LISTED_BLOB_BYTES = 2**20
Nodes = dict[str, Node | None]

_MAX_SUBMODULES = 100
_MAX_GITMODULES_BYTES = 2**20
# For a submodule on another host that nothing is known to need. An egress policy may block it for good.
_OPTIONAL_RETRY_SECONDS = 3.0
_SSH = re.compile(
    r"(?:(?:git\+)?ssh|git)://(?:[^/@]*@)?([\w.-]+)(?::\d+)?/(.+)|(?:[\w.-]+@)?([\w.-]+):(?!//)(.+)"
)


@dataclass
class Repository:
    """One fetched commit of the URI's own repository, or of a submodule."""

    remote: GitRemote
    checkout: Checkout
    lfs: LfsStore

    @classmethod
    def fetch(cls, context: Context, remote: GitRemote, tip: str) -> "Repository":
        """Fetch `tip`, the id of a commit or of a tag, in one attempt."""
        with contextlib.ExitStack() as on_failure:
            objects = on_failure.enter_context(contextlib.closing(ScratchObjects(context, len(tip) // 2)))
            with contextlib.closing(remote.pack(tip, _MAX_LISTED_BLOB_BYTES)) as pieces:
                objects.load(PackReader(pieces, len(tip) // 2))
            checkout = Checkout(objects, context.settings, bytes.fromhex(tip))
            on_failure.pop_all()
        return cls(remote, checkout, LfsStore(remote, None, {}))

    def read(self, name: str, limit: int) -> bytes:
        """Return a small file at the top of the commit, or no bytes if there is none."""
        node = self.checkout.top().get(name)
        return node.content(limit) if node else b""

    def close(self) -> None:
        self.checkout.objects.close()


@dataclass
class _Submodule:
    parent: Repository
    commit: str
    # Where it is in the model, and the links that lead into it.
    paths: list[str] = field(default_factory=list)
    # Why the model needs it, if the model says so.
    reason: str | None = None
    # Where it is in its parent.
    own_paths: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return next((path for path in self.paths if path.endswith(tuple(self.own_paths))), self.paths[0])


def add_submodules(context: Context, repositories: list[Repository], nodes: Nodes) -> Nodes:
    """Fetch the submodules that belong to the model, and append them to `repositories`.

    Return the first repository's nodes, with theirs added. Those with only code or documents are left out.
    """
    fetcher = _SubmoduleFetcher(context, repositories[0].remote)
    seen: set[Node] = set()
    errors: list[tuple[_Submodule, InitializerError]] = []
    while waiting := _new_submodules(nodes, repositories, seen):
        has_model = _has_model(_files(nodes))
        for node, submodule in waiting.items():
            if all(
                _is_filtered_out(p, context.settings, is_link=p != submodule.name) for p in submodule.paths
            ):
                continue
            needed = bool(submodule.reason) or not (
                has_model or model_files.is_named_for_code(submodule.name)
            )
            try:
                found, paths = fetcher.fetch(submodule, needed=needed)
            except InitializerError as error:
                # An outage of the repository's own server must not change which files land.
                if submodule.reason or (isinstance(error, Unavailable) and fetcher.at_own_server):
                    raise _submodule_error(submodule, error) from None
                errors.append((submodule, error))
                continue
            if submodule.reason or _belongs(paths, has_model=has_model):
                log.info("taking the submodule %s from %s", submodule.name, found.remote.url)
                repositories.append(found)
                node.owner.submodules[node.object_id] = found.checkout
            else:
                log.info("leaving out the submodule %s, which is no part of the model", submodule.name)
                found.close()
        nodes = dict(repositories[0].checkout.files())
    files = _files(nodes)
    has_model, has_weights = _has_model(files), any(map(model_files.is_weights, files))
    for submodule, skipped in errors:
        model_is_missing = (
            not has_weights if model_files.is_named_for_weights(submodule.name) else not has_model
        )
        if model_is_missing and not model_files.is_named_for_code(submodule.name):
            submodule.reason = "the repository has no weights outside it"
            raise _submodule_error(submodule, skipped)
        log.warning(
            "leaving out the submodule %s, which the model does not name: %s", submodule.name, skipped.cause
        )
    return nodes


def _files(nodes: Nodes) -> dict[str, Node]:
    return {path: node for path, node in nodes.items() if node and not node.is_submodule}


def _has_model(files: Mapping[str, Node]) -> bool:
    return model_files.may_hold_model(files) or model_files.is_code_model(files)


def _belongs(nodes: Mapping[str, Node], *, has_model: bool) -> bool:
    """Whether a fetched submodule, which no config names, is a part of the model."""
    if model_files.is_model_directory(nodes):
        return True
    return not has_model and (
        model_files.may_hold_model(nodes) or any(n.is_submodule for n in nodes.values())
    )


def _new_submodules(nodes: Nodes, repositories: list[Repository], seen: set[Node]) -> dict[Node, _Submodule]:
    """Return the submodules among `nodes` that are not in `seen`, and add them to it."""
    found: dict[Node, _Submodule] = {}
    parents = {repository.checkout: repository for repository in repositories}
    for path, node in sorted(nodes.items()):
        if node and node.is_submodule and node not in seen:
            found.setdefault(node, _Submodule(parents[node.owner], node.object_id.hex())).paths.append(path)
    seen.update(found)
    if len(seen) > _MAX_SUBMODULES:
        raise UnsafeContent(
            f"the repository has over {_MAX_SUBMODULES} submodules",
            "keep the model in a repository of its own.",
        )
    for owner in {node.owner for node in found}:
        for path, node in owner.as_committed().items():
            if node in found:
                found[node].own_paths.append(path)
    references = model_files.ConfigReferences(_files(nodes))
    for submodule in found.values():
        reasons = (references.reason_to_need(p, is_link=p != submodule.name) for p in submodule.paths)
        submodule.reason = next(filter(None, reasons), None)
    return found


def _is_filtered_out(path: str, settings: Settings, *, is_link: bool) -> bool:
    """Whether the patterns exclude `path` and whatever lies below it."""
    is_kept = path_filter(replace(settings, allow_patterns=()))
    if not is_kept(f"{path}/\0") or (is_link and not is_kept(path)):
        return True
    starts = [re.split(r"[*?[]|(?<=/)$", pattern, maxsplit=1) for pattern in settings.allow_patterns]
    return bool(starts) and not any(
        start == path or start.startswith(f"{path}/") or (rest and f"{path}/".startswith(start))
        for start, *rest in starts
    )


class _SubmoduleFetcher:
    """Fetches submodules, and spends little time on an unreachable host that the model may not need."""

    def __init__(self, context: Context, top: GitRemote) -> None:
        self._context, self._own_origin = context, origin_of(top.url)
        seconds = min(context.settings.retry_seconds, _OPTIONAL_RETRY_SECONDS)
        self._brief_retry = Retry(replace(context.settings, retry_seconds=seconds))
        self._unavailable: dict[Origin, Unavailable] = {}
        # Whether the last submodule was asked of the server that the URI names.
        self.at_own_server = False

    def fetch(self, submodule: _Submodule, *, needed: bool) -> tuple[Repository, dict[str, Node]]:
        self.at_own_server = False
        remote = GitRemote(self._context, _address(submodule), submodule.parent.remote)
        origin = origin_of(remote.url)
        self.at_own_server = origin == self._own_origin
        if origin in self._unavailable and not submodule.reason:
            raise self._unavailable[origin]
        retry = self._context.retry if needed or self.at_own_server else self._brief_retry
        try:
            found = retry(partial(Repository.fetch, self._context, remote, submodule.commit))
        except Unavailable as error:
            self._unavailable[origin] = error
            raise
        try:
            return found, found.checkout.as_committed()
        except InitializerError:
            found.close()
            raise


def _address(submodule: _Submodule) -> Url:
    """Return the HTTP address for a .gitmodules entry. The commit's id fixes the content on any protocol."""
    config = parse_config(submodule.parent.read(".gitmodules", _MAX_GITMODULES_BYTES))
    given = ""
    for section in config.sections():
        values = {
            name.lower(): value.decode(errors="surrogateescape") for name, value in config.items(section)
        }
        if section[0].lower() == b"submodule" and values.get(b"path", "").strip("/") in submodule.own_paths:
            given = values.get(b"url", "")
    if not given:
        raise NotFound(
            ".gitmodules gives no address for it", "add it with `git submodule add`, or commit its files."
        )
    parts = urlsplit(submodule.parent.remote.url)
    if given.startswith(("./", "../")):
        return Url(f"{parts.scheme}://{parts.netloc}{posixpath.normpath(f'{parts.path}/{given}')}")
    if given.lower().startswith(("http://", "https://")):
        return parse_user_url(given)
    if ssh := _SSH.fullmatch(given):
        host, path = filter(None, ssh.groups())
        root = f"{parts.scheme}://{parts.netloc}" if host.lower() == parts.hostname else f"https://{host}"
        if not path.startswith(":"):  # Such as ext::COMMAND.
            return Url(f"{root}/{path.lstrip('/')}")
    raise BadConfig(".gitmodules gives it no address on a server", "give it an https:// address there.")


def _submodule_error(submodule: _Submodule, error: InitializerError) -> InitializerError:
    reason = f" ({submodule.reason})" if submodule.reason else ""
    unneeded = f"If the model does not need it, add {submodule.name}/ to STORAGE_IGNORE_PATTERNS."
    return type(error)(
        f"cannot fetch the submodule {submodule.name}{reason}: {error.cause}",
        f"{error.fix} {unneeded}".lstrip(),
    )
