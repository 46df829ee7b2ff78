"""`download` and `verify`, for programs. docs/api.md describes the whole public interface."""

import os
from collections.abc import Mapping

from initializer.commands.download import download_all
from initializer.commands.verify import Verification, compare
from initializer.core.environment import Environment
from initializer.core.manifest import Manifest, read_manifest
from initializer.core.settings import DEFAULT_DESTINATION, Settings
from initializer.pipeline.setup import Job


def download(
    src: str | os.PathLike[str],
    dest: str | os.PathLike[str] = DEFAULT_DESTINATION,
    settings: Settings | None = None,
    env: Mapping[str, str] | None = None,
) -> Manifest:
    """Put one verified version of `src` in the directory `dest`, or raise an InitializerError.

    `env` holds endpoints and credentials, and defaults to the process's variables. `settings`
    defaults to the STORAGE_* variables in `env`.
    """
    variables = Environment(env)
    pair = (os.fspath(src), os.fspath(dest))
    job = Job.of([pair], settings or Settings.from_environment(variables), variables)
    (manifest,) = download_all(job).manifests.values()
    return manifest


def verify(dest: str | os.PathLike[str]) -> Verification:
    """Hash every file that the manifest in `dest` names. A difference is reported, not raised."""
    return compare(dest, read_manifest(dest))
