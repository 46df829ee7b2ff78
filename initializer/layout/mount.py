"""Finds the files that a configuration names by an absolute path in the server's container."""

import posixpath

from initializer.layout.view import LayoutView

_MOUNT = "/mnt/models/"


def path_in_mount(view: LayoutView, named: object) -> str | None:
    """Return the path in the tree that `named` stands for, whether or not it exists.

    Return None if it lies outside /mnt/models, or if something other than this tree may provide it.
    """
    if not isinstance(named, str) or not (path := posixpath.normpath(named)).startswith(_MOUNT):
        return None
    path, tree = path.removeprefix(_MOUNT), view.tree
    top = path.partition("/")[0]
    is_whole_mount = tree.mount_name in ("models", "") and not tree.one_of_several
    is_foreign = top in tree.foreign or f"{top}/" in tree.foreign
    return path if view.exists(path) or (is_whole_mount and not is_foreign) else None
