"""Fits a model to the server that was named, changing as little as will make it load."""

from dataclasses import replace
from typing import BinaryIO

from initializer import servers
from initializer.core.settings import Settings
from initializer.layout import arrange
from initializer.layout.editor import CannotArrange, LayoutEditor
from initializer.layout.names import WEIGHT_SUFFIXES, is_clutter
from initializer.layout.report import BAD_BYTES, LoadReport, check_server
from initializer.layout.view import Tree


def fit(editor: LayoutEditor, name: str) -> tuple[LayoutEditor, LoadReport]:
    """The files as they will be published, and the server's report on them.

    A model that loads as it lies is not arranged. If there is no one way to arrange it, nothing is changed.
    """
    server = servers.load(name)
    report = check_server(editor, server.check)
    arranged = editor.fresh()
    try:
        # Moving cannot repair a file, and could put another model in its place.
        if any(error.code not in BAD_BYTES for error in report.errors):
            _arrange(arranged, server)
        if isinstance(server, servers.Completing):
            server.complete(arranged)
    except CannotArrange as refusal:
        return editor, LoadReport([refusal.finding], report.models)
    if not arranged.is_changed:
        return editor, report
    return arranged, check_server(arranged, server.check)


def _arrange(editor: LayoutEditor, server: servers.Server) -> None:
    """Take the steps in order of how little they change, and stop as soon as the model loads."""
    arrange.split_at_backslashes(editor)
    editor.drop(filter(is_clutter, editor.files), "left by macOS or Jupyter")
    if _loads_once_mended(editor, server):
        return
    server.arrange(editor)
    # Settings that came within the loader's reach only now may say where else the files belong.
    if not _loads_once_mended(editor, server):
        server.arrange(editor)


def _loads_once_mended(editor: LayoutEditor, server: servers.Server) -> bool:
    # A mended file may name another that needs mending, as a configuration names a shard index.
    for _ in range(3):
        errors = check_server(editor, server.check).errors
        if not arrange.mend_text(editor, errors):
            return not errors
    return False


# MERGED: Finds the files that --only-needed leaves in the store.

_SMALL = 2**20


def unneeded(tree: Tree, settings: Settings) -> frozenset[str]:
    """The source paths that the named server is known not to open, judged by sizes and small files.

    Small files at the top are kept, and so is whatever the server's rules do not mention. Nothing is
    skipped from a model that would not load, or if the loader would choose other files without them.
    """
    if not settings.server or tree.auxiliary:
        return frozenset()
    name, tree = servers.canonical(settings.server), _without_weights(tree)
    editor, report = fit(LayoutEditor(tree, settings), name)
    if report.errors or not report.passed_over:
        return frozenset()
    skipped = frozenset(
        editor.origin(path)
        for path, size in editor.files.items()
        if ("/" in path or size > _SMALL) and editor.may_move(path) and report.is_passed_over(path)
    ).intersection(tree.files)
    kept = {path: size for path, size in tree.files.items() if path not in skipped}
    trimmed, again = fit(LayoutEditor(replace(tree, files=kept), settings), name)
    return skipped if not again.errors and _opened(trimmed, again) == _opened(editor, report) else frozenset()


def _without_weights(tree: Tree) -> Tree:
    """The tree as it is before the download, so that the answer is the same, and as quick, after it."""

    def open_small(path: str) -> BinaryIO:
        if path.endswith(WEIGHT_SUFFIXES) or (tree.files[path] > _SMALL and not path.endswith(".index.json")):
            raise OSError(f"{path} is not read to decide what to fetch")
        return tree.open(path)

    return replace(tree, open=open_small)


def _opened(editor: LayoutEditor, report: LoadReport) -> dict[str, str]:
    return {path: editor.origin(path) for path in report.opened}
