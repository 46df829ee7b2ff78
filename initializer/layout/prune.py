"""Finds the files that --only-needed leaves in the store."""

from dataclasses import replace
from typing import BinaryIO

from initializer import servers
from initializer.core.settings import Settings
from initializer.layout.api import Tree
from initializer.layout.editor import LayoutEditor
from initializer.layout.fitting import fit
from initializer.layout.names import WEIGHT_SUFFIXES
from initializer.layout.report import LoadReport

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
