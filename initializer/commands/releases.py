"""`releases`: lists what `push` has released under a name."""

from initializer.commands.push.targets import open_target
from initializer.core.environment import Environment
from initializer.core.settings import Settings
from initializer.sources.target import Release


def list_releases(uri: str, settings: Settings, env: Environment) -> list[Release]:
    """Return the whole releases, the oldest first."""
    with open_target(uri, settings, env, writes=False) as target:
        return target.releases()
