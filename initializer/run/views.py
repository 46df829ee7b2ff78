"""Shows a model to the layout rules, from staging or from where it is stored."""

from collections.abc import Iterable
from typing import BinaryIO

from initializer import layouts
from initializer.core.archive_names import without_archive_suffix
from initializer.run.setup import Root, Run
from initializer.sources.base import Item
from initializer.transfer.remote_file import open_remote
from initializer.volume.staged import StagedTree


def examine_staged(run: Run, root: Root, tree: StagedTree) -> layouts.Arrangement:
    replaced = {path.partition("/")[0] for path in tree.files}
    view = layouts.Tree(
        files=tree.sizes(),
        open=tree.open,
        folders=tree.folders,
        foreign=[name for name in root.destination.foreign if name.rstrip("/") not in replaced],
        name_hint=_name_hint(root),
        unpacked=any(item.packed for item in root.items),
    )
    return layouts.examine(view, run.settings)


def examine_in_store(run: Run, root: Root, readable: Iterable[Item]) -> layouts.Arrangement:
    by_path = {item.path: item for item in readable if item.entry.encoding == "plain"}

    def open_file(path: str) -> BinaryIO:
        if not (item := by_path.get(path)):
            raise OSError(f"{path} is not fetched for a plan")
        return open_remote(item.source, item.entry, run.retry)

    view = layouts.Tree(
        files={item.path: item.entry.size or 0 for item in root.items},
        open=open_file,
        folders={folder for selection in root.selections for folder in selection.folders()},
        name_hint=_name_hint(root),
    )
    return layouts.examine(view, run.settings)


def _name_hint(root: Root) -> str:
    uri = root.selections[0].source.uri
    return without_archive_suffix(uri.partition("?")[0].rstrip("/").rpartition("/")[2])
