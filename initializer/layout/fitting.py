"""Fits a model to the server that was named, changing as little as will make it load."""

from initializer import servers
from initializer.layout import normalize
from initializer.layout.editor import CannotArrange, Draft
from initializer.layout.names import is_clutter
from initializer.layout.report import BAD_BYTES, Verdict, judge


def fit(draft: Draft, name: str) -> tuple[Draft, Verdict]:
    """The files as they will be published, and the server's verdict on them.

    A model that loads as it lies is not arranged. If there is no one way to arrange it, nothing is changed.
    """
    server = servers.load(name)
    verdict = judge(draft, server.check)
    arranged = draft.fresh()
    try:
        # Moving cannot repair a file, and could put another model in its place.
        if any(error.code not in BAD_BYTES for error in verdict.errors):
            _arrange(arranged, server)
        if isinstance(server, servers.Completing):
            server.complete(arranged)
    except CannotArrange as refusal:
        return draft, Verdict([refusal.finding], verdict.models)
    if not arranged.is_changed:
        return draft, verdict
    return arranged, judge(arranged, server.check)


def _arrange(draft: Draft, server: servers.Server) -> None:
    """Take the steps in order of how little they change, and stop as soon as the model loads."""
    normalize.split_at_backslashes(draft)
    draft.drop(filter(is_clutter, draft.files), "left by macOS or Jupyter")
    if _loads_once_mended(draft, server):
        return
    server.arrange(draft)
    # Settings that came within the loader's reach only now may say where else the files belong.
    if not _loads_once_mended(draft, server):
        server.arrange(draft)


def _loads_once_mended(draft: Draft, server: servers.Server) -> bool:
    # A mended file may name another that needs mending, as a configuration names a shard index.
    for _ in range(3):
        errors = judge(draft, server.check).errors
        if not normalize.mend_text(draft, errors):
            return not errors
    return False
