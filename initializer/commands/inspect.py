"""`inspect`: says what a model is, and whether a server could load it."""

from collections.abc import Callable

from initializer.core.layout import Layout
from initializer.pipeline import steps, views
from initializer.pipeline.job import Job
from initializer.pipeline.setup import open_run
from initializer.sources.base import Item


def inspect(job: Job) -> Layout:
    """Read file headers in place. Only a model that must be unpacked, decoded or hashed is fetched whole."""
    with open_run(job, "scratch") as run:

        def all_if_plain(items: list[Item]) -> Callable[[Item], bool] | None:
            plain = all(map(views.is_plain, items))
            return (lambda _: True) if plain and not run.requirements.encrypted else None

        return steps.prepare(run, run.roots[0], all_if_plain).arrangement.layout
