"""Shows a model to the layout rules, from the work area or from its store.

The rules also decide what is fetched: they skip the files that a server will not open, and add those that
a single file refers to.
"""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import BinaryIO

from initializer.core.log import abbreviate_list, human_size, log
from initializer.fs.staging import StagedTree
from initializer.layout.view import Tree
from initializer.layout.weights import companions
from initializer.pipeline.setup import Run, Target
from initializer.servers import registry
from initializer.servers.fitting import unneeded
from initializer.sources.base import Item
from initializer.transfer.remote_file import open_remote

_CONFIG_SUFFIXES = (".pbtxt", ".json", ".py", ".properties", ".yaml", ".yml", "MLmodel", "requirements.txt")
_MAX_CONFIG_BYTES = 2**20
_MAX_INDEX_BYTES = 64 * 2**20


def is_config(item: Item) -> bool:
    """Return whether the item is one of the small text files that decide a layout."""
    max_bytes = _MAX_INDEX_BYTES if item.path.endswith(".index.json") else _MAX_CONFIG_BYTES
    small = item.entry.size is not None and item.entry.size <= max_bytes
    return small and not item.packed and item.path.endswith(_CONFIG_SUFFIXES)


def staged(run: Run, target: Target, tree: StagedTree) -> Tree:
    """Return a view of fetched files, beside the foreign files in DEST."""
    replaced = {path.partition("/")[0] for path in tree.files}
    has_adapters = any(path.endswith("adapter_config.json") for path in tree.files)
    return replace(
        _with_context(run, target, Tree(tree.sizes(), tree.open, tree.directories)),
        other_targets=_others_in_store(run, target) if has_adapters else (),
        foreign=[name for name in target.destination.foreign if name.rstrip("/") not in replaced],
        unpacked=any(item.packed for item in target.items),
    )


def _others_in_store(run: Run, target: Target) -> list[Tree]:
    """Return a view of each of the run's other targets that has been listed."""
    listed = (t for t in run.targets if t is not target and all(hasattr(m, "items") for m in t.mappings))
    return [in_store(run, other, (item for item in other.items if not item.packed)) for other in listed]


def in_store(run: Run, target: Target, readable: Iterable[Item]) -> Tree:
    """Return a view of the listing, in which only the `readable` items can be opened."""
    by_path = {item.path: item for item in readable}

    def open_file(path: str) -> BinaryIO:
        if path not in by_path:
            raise OSError(f"{path} is not fetched for a plan")
        return open_in_store(run, by_path[path])

    sizes = {item.path: item.entry.size or 0 for item in target.items}
    directories = {directory for mapping in target.mappings for directory in mapping.directories()}
    return _with_context(run, target, Tree(sizes, open_file, directories))


def open_in_store(run: Run, item: Item) -> BinaryIO:
    """Open an object where it is stored, to be read with ranged requests."""
    if item.entry.encoding != "plain":
        raise OSError(f"{item.path} is stored encoded")
    return open_remote(item.source, item.entry, run.retry)


def _with_context(run: Run, target: Target, tree: Tree) -> Tree:
    """Add what the layout rules need to know about the run, besides its files."""
    # A running server that is handed adapters has its base model from somewhere else.
    are_adapters = run.live and registry.load(run.settings.server).takes_as_adapters(tree.files)
    return replace(
        tree,
        name_hint=target.mappings[0].name,
        pairs=tuple(mapping.directory for mapping in target.mappings),
        discovered=run.job.discovered,
        mount_name=os.path.basename(target.path),
        one_of_several=len(run.job.sources) > 1,
        auxiliary=target is not run.targets[0] or are_adapters,
    )


def skip_unneeded(run: Run, target: Target) -> None:
    """Apply --only-needed, from the listing and the configuration files. Archives cannot be judged so."""
    if not run.settings.only_needed or any(item.packed for item in target.items):
        return
    for mapping in target.mappings:
        mapping.skip(())
    paths = unneeded(in_store(run, target, filter(is_config, target.items)), run.settings)
    for mapping in target.mappings:
        mapping.skip(item.path for item in mapping.items if item.path in paths)


def log_unneeded(run: Run, target: Target, tree: StagedTree) -> None:
    """Log how much --only-needed has saved, or would save."""
    if run.settings.only_needed:
        sizes = {i.path: i.entry.size or 0 for m in target.mappings for i in m.items if i.path in m.skipped}
        message = "skipped %s that %s will not open: %s"
    elif run.settings.server and not any(item.packed for item in target.items):
        paths = unneeded(staged(run, target, tree), run.settings)
        sizes = {path: tree.files[path].size for path in sorted(paths)}
        message = "--only-needed would skip %s that %s will not open: %s"
    else:
        return
    if sizes:
        log.info(message, human_size(sum(sizes.values())), run.settings.server, abbreviate_list(sizes, 5))


def follow_references(run: Run, target: Target, open_item: Callable[[Item], BinaryIO]) -> bool:
    """Add the files that a single one refers to, such as ONNX external data. Return whether any changed."""
    changed = False
    for mapping in target.mappings:
        # A lock file already names every file.
        if mapping.snapshot.single and not mapping.pin and not (item := mapping.items[0]).packed:
            changed |= mapping.set_companions(_references_of(item, open_item), run.waiter)
    return changed


def _references_of(item: Item, open_item: Callable[[Item], BinaryIO]) -> Collection[str]:
    if item.entry.encoding != "plain":
        return ()
    return companions(item.entry.path, lambda _: open_item(item))
