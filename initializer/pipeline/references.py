"""Fits what is fetched to what the loader opens: skips what it does not, and adds what a file refers to."""

from collections.abc import Callable, Collection
from typing import BinaryIO

from initializer import layout
from initializer.core.log import log
from initializer.core.text import abbreviate_list, human_size
from initializer.fs.staging import StagedTree
from initializer.pipeline import views
from initializer.pipeline.setup import Run, Target
from initializer.sources.base import Item


def skip_unneeded(run: Run, root: Target) -> None:
    """Decide from the listing and from configuration files. What an archive holds is not known yet."""
    if not run.settings.only_needed or any(item.packed for item in root.items):
        return
    for selection in root.selections:
        selection.skip(())
    unneeded = layout.unneeded(views.in_store(run, root, filter(views.is_config, root.items)), run.settings)
    for selection in root.selections:
        selection.skip(item.path for item in selection.items if item.path in unneeded)


def log_saving(run: Run, root: Target, tree: StagedTree) -> None:
    if run.settings.only_needed:
        sizes = {i.path: i.entry.size or 0 for s in root.selections for i in s.items if i.path in s.skipped}
        message = "skipped %s that %s will not open: %s"
    elif run.settings.server and not any(item.packed for item in root.items):
        unneeded = layout.unneeded(views.staged(run, root, tree), run.settings)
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
