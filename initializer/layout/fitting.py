"""Fits a model to the server that was named, changing as little as will make it load."""

from initializer import servers
from initializer.layout import normalize
from initializer.layout.editor import CannotArrange, LayoutEditor
from initializer.layout.names import is_clutter
from initializer.layout.report import BAD_BYTES, LoadReport, check_server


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
    normalize.split_at_backslashes(editor)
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
        if not normalize.mend_text(editor, errors):
            return not errors
    return False
