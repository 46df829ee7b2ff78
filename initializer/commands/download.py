"""The download, for programs."""

import os
from collections.abc import Mapping

from initializer.core.environment import Environment
from initializer.core.manifest import Manifest
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.run import pipeline


def download(
    src: str | os.PathLike[str],
    dest: str | os.PathLike[str] = DEFAULT_DESTINATION,
    settings: Settings | None = None,
    env: Mapping[str, str] | None = None,
) -> Manifest:
    """Put one verified version of `src` in the folder `dest`, or raise an InitializerError.

    `env` holds endpoints and credentials, and defaults to the process's variables. `settings`
    defaults to the STORAGE_* variables in `env`.
    """
    variables = Environment(env)
    pair = (os.fspath(src), os.fspath(dest))
    return pipeline.deliver([pair], settings or Settings.from_environment(variables), variables)[0]
