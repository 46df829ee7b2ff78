"""`inspect`: says what a model is, and whether a server could load it."""

from dataclasses import replace

from initializer.core.environment import Environment
from initializer.core.layout import Layout
from initializer.core.settings import Settings
from initializer.run import pipeline
from initializer.run.setup import open_run, scratch_path
from initializer.sources.base import Item


def inspect(uri: str, settings: Settings, env: Environment) -> Layout:
    """Read file headers in place. Only a model that must be unpacked or decoded is fetched whole."""
    with open_run([(uri, scratch_path(env))], replace(settings, cache=None), env, lasting=False) as run:

        def all_if_plain(items: list[Item]) -> list[Item] | None:
            plain = all(
                i.entry.encoding == "plain" and i.entry.size is not None and not i.packed for i in items
            )
            return items if plain and not run.requirements.encrypted else None

        return pipeline.prepare(run, run.roots[0], all_if_plain).arrangement.layout
