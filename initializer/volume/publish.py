"""Works out the steps from the model in a destination to a staged one, and refuses those that do harm."""

import os
import stat
from collections.abc import Collection

from initializer.core import documents, paths
from initializer.core.errors import BadDestination
from initializer.core.log import log
from initializer.core.manifest import Manifest
from initializer.volume import journal
from initializer.volume.files import remove_file
from initializer.volume.mounts import mount_points
from initializer.volume.published import Published
from initializer.volume.staged import MadeFiles, StagedFile, StagedTree, create_file
from initializer.volume.workspace import Workspace


def prepare(
    workspace: Workspace, made: MadeFiles, tree: StagedTree, manifest: Manifest, old: Published
) -> journal.Steps:
    """Changes nothing visible. `tree.folders` holds only the empty folders to create."""
    root = workspace.root
    owned = {file.path for file in old.files} | _links_of_an_earlier_image(root, tree)
    folders = _with_parents({path.rpartition("/")[0] for path in tree.files} | tree.folders)
    remove = sorted(owned - tree.files.keys())
    prune = _with_parents({path.rpartition("/")[0] for path in remove} | set(old.made_folders())) - folders
    _refuse_names_that_fold_together(root, tree.files.keys())
    refuse_obstacles(root, tree.files.keys(), folders, owned, prune)
    moves = []
    for path, file in tree.files.items():
        if not _is_in_place(f"{root}/{path}", file, owned=path in owned):
            location = file.location
            if file.link or not location.startswith(f"{workspace.work}/"):
                location = _second_name(file, made)
            moves.append((location[len(workspace.work) + 1 :], path))
    remove_file(f"{root}/{journal.NEW_MANIFEST}")
    with open(create_file(f"{root}/{journal.NEW_MANIFEST}"), "w") as output:
        output.writelines(documents.encode(manifest))
    return journal.Steps(remove, sorted(prune), sorted(folders), moves)


def foreign_names(root: str, old: Published) -> list[str]:
    """What lies at the top of the destination and is not ours. A folder's name ends in "/"."""
    ours = {file.path.partition("/")[0] for file in old.files} | {paths.MANIFEST, paths.MUTEX, paths.WORK}
    ours |= {folder.partition("/")[0] for folder in old.made_folders()}
    with os.scandir(root) as found:
        return sorted(item.name + "/" * item.is_dir() for item in found if item.name not in ours)


def refuse_obstacles(
    root: str, files: Collection[str], folders: set[str], owned: set[str], pruned: set[str]
) -> None:
    existing = {""}
    for folder in sorted(folders):
        mode = _mode(f"{root}/{folder}") if folder.rpartition("/")[0] in existing else None
        if mode is not None and stat.S_ISDIR(mode):
            existing.add(folder)
        elif mode is not None and folder not in owned:
            kind = "a link" if stat.S_ISLNK(mode) else "a file"
            raise _in_the_way(root, folder, f"is {kind}, and the model needs a folder there")
    for folder in existing - {""}:
        if not os.access(f"{root}/{folder}", os.W_OK | os.X_OK, effective_ids=True):
            raise _in_the_way(root, folder, f"cannot be written by UID {os.getuid()}")
    if len(existing) > 1 and (mounted := mount_points() & {f"{root}/{folder}" for folder in existing - {""}}):
        raise BadDestination(
            f"{min(mounted)} is another volume, and the model has files for it",
            "give that folder a SRC DEST pair of its own, or mount it elsewhere.",
        )
    for path in files:
        mode = _mode(f"{root}/{path}") if path.rpartition("/")[0] in existing else None
        if mode is not None and stat.S_ISDIR(mode):
            if not _empties(root, path, owned, pruned):
                raise _in_the_way(root, path, "is a folder, and the model has a file of that name")
        elif mode is not None and path not in owned:
            log.warning("replacing %s, which an earlier run did not put in %s", path, root)


def _refuse_names_that_fold_together(root: str, files: Collection[str]) -> None:
    """On SMB and macOS volumes, the second of `a` and `A` would replace the first."""
    if os.path.exists(f"{root}/{paths.MUTEX.upper()}"):
        seen: dict[str, str] = {}
        for path in files:
            if (other := seen.setdefault(path.casefold(), path)) != path:
                raise _in_the_way(root, path, f"and {other} are one file on this volume, which ignores case")


def _links_of_an_earlier_image(root: str, tree: StagedTree) -> set[str]:
    """KServe links each top-level name to the claim. Ours lead to the same files, so may replace them."""
    found: dict[str, bool] = {}
    for path, file in tree.files.items():
        if file.link and (top := path.partition("/")[0]) not in found:
            is_link = os.path.islink(f"{root}/{top}")
            found[top] = is_link and os.path.realpath(f"{root}/{path}") == os.path.realpath(file.link)
    return {top for top, replaceable in found.items() if replaceable}


def _empties(root: str, folder: str, owned: set[str], pruned: set[str]) -> bool:
    if folder not in pruned:
        return False
    with os.scandir(f"{root}/{folder}") as found:
        inside = {f"{folder}/{item.name}": item.is_dir(follow_symlinks=False) for item in found}
    return all(
        _empties(root, path, owned, pruned) if is_folder else path in owned
        for path, is_folder in inside.items()
    )


def _is_in_place(target: str, file: StagedFile, *, owned: bool) -> bool:
    if file.link:
        return owned and os.path.islink(target) and os.readlink(target) == file.link
    return file.location == target


def _second_name(file: StagedFile, made: MadeFiles) -> str:
    """A name in staging, so that the old model stays whole until the journal is written."""
    if not file.link:
        return made.second_name(file.location)
    location = made.new_location()
    os.symlink(file.link, location)
    return location


def _with_parents(folders: set[str]) -> set[str]:
    return {above for folder in folders if folder for above in (folder, *paths.parents(folder))}


def _mode(location: str) -> int | None:
    try:
        return os.lstat(location).st_mode
    except FileNotFoundError:
        return None


def _in_the_way(root: str, path: str, problem: str) -> BadDestination:
    return BadDestination(f"{root}/{path} {problem}", "move it away, or use another destination.")
