"""The rules of OCI image layers: which paths belong to the model, and what a layer hides of those below it.

A modelcar image keeps its model in /models. A layer deletes a lower path with a whiteout, an empty file named
`.wh.NAME`, and empties a lower directory with an opaque whiteout.
"""

from collections.abc import Callable, Iterable

from initializer.core import paths

MODEL_DIRECTORY = "models"
_WHITEOUT_PREFIX = ".wh."
_OPAQUE_WHITEOUT = ".wh..wh..opq"


def affects_model(path: str) -> bool:
    """Whether a layer's path lies in /models, or is a whiteout that deletes all of it."""
    whiteouts = (_WHITEOUT_PREFIX + MODEL_DIRECTORY, _OPAQUE_WHITEOUT)
    return path.partition("/")[0] == MODEL_DIRECTORY or path in whiteouts


def path_in_model(path: str) -> str | None:
    """Return a layer's path relative to /models, or None if it lies elsewhere."""
    top, _, rest = path.partition("/")
    return rest if top == MODEL_DIRECTORY else None


def is_whiteout(path: str) -> bool:
    return path.rpartition("/")[2].startswith(_WHITEOUT_PREFIX)


def hidden_by(members: Iterable[tuple[str, bool]], directory: str) -> Callable[[str, bool], bool]:
    """Return a function that tells whether this layer hides a path of the layers below it.

    Each member, like the function's arguments, is a path and whether it is a directory. The layer's /models
    lands in `directory`.
    """
    trees, files = set[str](), set[str]()
    for member, is_directory in members:
        path = paths.join(directory, inside := path_in_model(member) or "")
        parent, _, name = path.rpartition("/")
        if not is_whiteout(member):
            # A file replaces a lower directory of its name, and a directory a lower file.
            (files if is_directory or not inside else trees).add(path)
            files.update(paths.parents(path))
        elif not inside:
            trees.add("")
        elif name == _OPAQUE_WHITEOUT:
            trees.add(parent)
        else:
            trees.add(paths.join(parent, name.removeprefix(_WHITEOUT_PREFIX)))

    def is_hidden(path: str, is_directory: bool) -> bool:
        return (path in files and not is_directory) or not trees.isdisjoint(("", path, *paths.parents(path)))

    return is_hidden
