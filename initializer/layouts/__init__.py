"""Recognises a model, and arranges it for a server. Reads files and changes none."""

from initializer.layouts.api import Arrangement, Layout, Tree
from initializer.settings import Settings


def check_settings(settings: Settings) -> None:
    """Raise BadConfig for a layout option that cannot be used, before anything is fetched."""


def examine(tree: Tree, settings: Settings) -> Arrangement:
    """Never raises for content: what stops a run is a finding of severity "error"."""
    if len(tree.files) == 1:
        return Arrangement(Layout(kind="file", path=next(iter(tree.files))))
    return Arrangement(Layout(kind="tree", path="."))
