"""What an image layer means for the model under /models, and for the layers below it."""

from collections.abc import Callable, Iterable

from initializer.archives.members import Extracted
from initializer.core import paths

MODELCAR = "models"
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"


def is_about_the_model(path: str) -> bool:
    return path.partition("/")[0] == MODELCAR or path in (_WHITEOUT + MODELCAR, _OPAQUE)


def in_model(path: str) -> str | None:
    """Relative to /models, or None if it lies elsewhere."""
    top, _, rest = path.partition("/")
    return rest if top == MODELCAR else None


def is_whiteout(path: str) -> bool:
    return path.rpartition("/")[2].startswith(_WHITEOUT)


def hidden_by(members: Iterable[Extracted], directory: str) -> Callable[[str, bool], bool]:
    """A test for a lower layer's path, and whether that is a directory. The layer lands under `directory`."""
    trees, files = set[str](), set[str]()
    for member in members:
        path = paths.join(directory, inside := in_model(member.path) or "")
        parent, _, name = path.rpartition("/")
        if not is_whiteout(member.path):
            # A file replaces a lower directory of its name, and a directory a lower file.
            (files if member.kind == "directory" or not inside else trees).add(path)
            files.update(paths.parents(path))
        elif inside:
            trees.add(parent if name == _OPAQUE else paths.join(parent, name[len(_WHITEOUT) :]))
        else:
            trees.add("")

    def is_hidden(path: str, is_directory: bool) -> bool:
        return (path in files and not is_directory) or not trees.isdisjoint(("", path, *paths.parents(path)))

    return is_hidden
