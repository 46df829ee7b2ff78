"""Shows a model to the layout rules, from staging or from where it is stored."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO

from initializer.core.paths import without_archive_suffix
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
