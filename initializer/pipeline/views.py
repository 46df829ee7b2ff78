"""Shows a model to the layout rules, from staging or from where it is stored."""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import BinaryIO

from initializer import layout
from initializer.core.log import log
from initializer.core.paths import without_archive_suffix
from initializer.core.text import abbreviate_list, human_size
from initializer.fs.staging import StagedTree
from initializer.layout import Tree
from initializer.pipeline.setup import Run, Target
from initializer.servers import canonical
from initializer.sources.base import Item
from initializer.transfer.remote_file import open_remote

_CONFIG_SUFFIXES = (".pbtxt", ".json", ".py", ".properties", ".yaml", ".yml", "MLmodel", "requirements.txt")
_MAX_CONFIG = 2**20
_MAX_INDEX = 64 * 2**20


def is_config(item: Item) -> bool:
    """Whether it is one of the small text files that decide a layout, and so is never weights."""
    largest = _MAX_INDEX if item.path.endswith(".index.json") else _MAX_CONFIG
    small = item.entry.size is not None and item.entry.size <= largest
    return small and not item.packed and item.path.endswith(_CONFIG_SUFFIXES)


def is_plain(item: Item) -> bool:
    """Whether it can be read where it is stored, with nothing to unpack or decode."""
    return item.entry.encoding == "plain" and item.entry.size is not None and not item.packed


def staged(run: Run, root: Target, tree: StagedTree) -> Tree:
    replaced = {path.partition("/")[0] for path in tree.files}
    return replace(
        _placed(run, root, Tree(tree.sizes(), tree.open, tree.directories)),
        foreign=[name for name in root.destination.foreign if name.rstrip("/") not in replaced],
        unpacked=any(item.packed for item in root.items),
    )


def in_store(run: Run, root: Target, readable: Iterable[Item]) -> Tree:
    by_path = {item.path: item for item in readable}

    def open_file(path: str) -> BinaryIO:
        if path not in by_path:
            raise OSError(f"{path} is not fetched for a plan")
        return open_in_store(run, by_path[path])

    sizes = {item.path: item.entry.size or 0 for item in root.items}
    directories = {directory for selection in root.selections for directory in selection.directories()}
    return _placed(run, root, Tree(sizes, open_file, directories))


def open_in_store(run: Run, item: Item) -> BinaryIO:
    if item.entry.encoding != "plain":
        raise OSError(f"{item.path} is stored encoded")
    return open_remote(item.source, item.entry, run.retry)


def _placed(run: Run, root: Target, tree: Tree) -> Tree:
    first = root.selections[0]
    last_part = first.source.uri.partition("?")[0].rstrip("/").rpartition("/")[2]
    return replace(
        tree,
        name_hint=without_archive_suffix(last_part),
        pairs=tuple(selection.directory for selection in root.selections),
        discovered=run.job.discovered,
        mount_name=os.path.basename(root.mount),
        one_of_several=len(run.job.sources) > 1,
        auxiliary=root is not run.roots[0] or _holds_live_adapters(run, tree),
    )


def _holds_live_adapters(run: Run, tree: Tree) -> bool:
    """A running vLLM is handed adapters, and has its base model from somewhere else."""
    if not run.live or canonical(run.settings.server or "") != "vllm" or "config.json" in tree.files:
        return False
    return any(path.rpartition("/")[2] == "adapter_config.json" for path in tree.files)


# MERGED: Fits what is fetched to what the loader opens: skips what it does not, and adds what a file refers to.


def skip_unneeded(run: Run, root: Target) -> None:
    """Decide from the listing and from configuration files. What an archive holds is not known yet."""
    if not run.settings.only_needed or any(item.packed for item in root.items):
        return
    for selection in root.selections:
        selection.skip(())
    unneeded = layout.unneeded(in_store(run, root, filter(is_config, root.items)), run.settings)
    for selection in root.selections:
        selection.skip(item.path for item in selection.items if item.path in unneeded)


def log_saving(run: Run, root: Target, tree: StagedTree) -> None:
    if run.settings.only_needed:
        sizes = {i.path: i.entry.size or 0 for s in root.selections for i in s.items if i.path in s.skipped}
        message = "skipped %s that %s will not open: %s"
    elif run.settings.server and not any(item.packed for item in root.items):
        unneeded = layout.unneeded(staged(run, root, tree), run.settings)
        sizes = {path: tree.files[path].size for path in sorted(unneeded)}
        message = "--only-needed would skip %s that %s will not open: %s"
    else:
        return
    if sizes:
        log.info(message, human_size(sum(sizes.values())), run.settings.server, abbreviate_list(sizes, 5))


def follow_references(run: Run, root: Target, open_item: Callable[[Item], BinaryIO]) -> bool:
    """Add the files that a single one refers to, such as ONNX external data. Return whether any changed."""
    changed = False
    for selection in root.selections:
        # A lock names its own files.
        if selection.snapshot.single and not selection.pin and not (item := selection.items[0]).packed:
            changed |= selection.follow(_named_by(item, open_item), run.waiter)
    return changed


def _named_by(item: Item, open_item: Callable[[Item], BinaryIO]) -> Collection[str]:
    if item.entry.encoding != "plain":
        return ()
    return layout.companions(item.entry.path, lambda _: open_item(item))
