"""Arranges a model for one server with the fewest changes, and finds the files that it never opens."""

from dataclasses import replace
from typing import BinaryIO

from initializer.core.settings import Settings
from initializer.layout.arrange import repair_text, split_at_backslashes
from initializer.layout.editor import CannotArrange, LayoutEditor
from initializer.layout.names import WEIGHT_SUFFIXES, is_clutter
from initializer.layout.report import BAD_BYTES, LoadReport, check_server
from initializer.layout.view import Tree
from initializer.servers import registry
from initializer.servers.base import Server

_MAX_REPAIR_PASSES = 3
_MAX_SMALL_FILE_BYTES = 2**20


def fit(editor: LayoutEditor, server: Server) -> tuple[LayoutEditor, LoadReport]:
    """Return the files as they would be published for a server, and the server's report on them.

    `editor` itself is not changed. A model that already loads is not moved, and neither is one that could be
    arranged in several ways.
    """
    report = check_server(editor, server.check)
    arranged = editor.without_changes()
    try:
        # Moving cannot repair a damaged file, and could put another model in its place.
        if any(error.code not in BAD_BYTES for error in report.errors):
            _arrange(arranged, server)
        server.apply_options(arranged)
    except CannotArrange as error:
        return editor, LoadReport([error.finding], report.models)
    if not arranged.is_changed:
        return editor, report
    return arranged, check_server(arranged, server.check)


def _arrange(editor: LayoutEditor, server: Server) -> None:
    """Make the smallest changes first, and stop as soon as the model loads."""
    split_at_backslashes(editor)
    editor.drop(filter(is_clutter, editor.files), "left by macOS or Jupyter")
    if _loads_after_repair(editor, server):
        return
    server.arrange(editor)
    # The first pass may have moved or repaired a configuration file that says where other files belong.
    if not _loads_after_repair(editor, server):
        server.arrange(editor)


def _loads_after_repair(editor: LayoutEditor, server: Server) -> bool:
    # A repaired file may name another that needs repair, as a configuration names a shard index.
    for _ in range(_MAX_REPAIR_PASSES):
        errors = check_server(editor, server.check).errors
        if not repair_text(editor, errors):
            return not errors
    return False


def unneeded(tree: Tree, settings: Settings) -> frozenset[str]:
    """Return the source paths that --only-needed skips, because the named server is known not to open them.

    Small files at the top are kept, and so is whatever the server's rules do not mention. Nothing is skipped
    from a model that would not load, or if skipping would make the loader choose other files.
    """
    if not settings.server or tree.auxiliary:
        return frozenset()
    server, tree = registry.load(settings.server), _with_weights_unreadable(tree)
    editor, report = fit(LayoutEditor(tree, settings), server)
    if report.errors or not report.ignored:
        return frozenset()
    skipped = frozenset(
        editor.origin(path)
        for path, size in editor.files.items()
        if ("/" in path or size > _MAX_SMALL_FILE_BYTES) and editor.may_move(path) and report.is_ignored(path)
    ).intersection(tree.files)
    kept = {path: size for path, size in tree.files.items() if path not in skipped}
    pruned, pruned_report = fit(LayoutEditor(replace(tree, files=kept), settings), server)
    loads_the_same = not pruned_report.errors and _opened(pruned, pruned_report) == _opened(editor, report)
    return skipped if loads_the_same else frozenset()


def _with_weights_unreadable(tree: Tree) -> Tree:
    """Allow only small files to be read, so that the result is the same before and after the download."""

    def open_small(path: str) -> BinaryIO:
        is_large = tree.files[path] > _MAX_SMALL_FILE_BYTES and not path.endswith(".index.json")
        if is_large or path.endswith(WEIGHT_SUFFIXES):
            raise OSError(f"{path} is not read to decide what to fetch")
        return tree.open(path)

    return replace(tree, open=open_small)


def _opened(editor: LayoutEditor, report: LoadReport) -> dict[str, str]:
    return {path: editor.origin(path) for path in report.opened}
