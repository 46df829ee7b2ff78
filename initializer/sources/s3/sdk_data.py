"""A faster loader for botocore's data files, built on its two loader classes.

The default loader adds 30 to 40 ms and 4 MiB to every run, nearly a tenth of a small model's time.
"""

import contextlib
import functools
import gzip
import json
from typing import Any

from botocore.loaders import JSONFileLoader, Loader


class _PlainDicts(JSONFileLoader):  # type: ignore[misc]
    """Parses JSON into dicts. The default builds OrderedDicts, which are slower and no more ordered."""

    def load_file(self, file_path: str) -> Any:
        for suffix, opener in ((".json", open), (".json.gz", gzip.open)):
            with contextlib.suppress(FileNotFoundError), opener(file_path + suffix, "rb") as file:
                return json.load(file)
        return None


class _FewServices(Loader):  # type: ignore[misc]
    """Lists only the services that a run can call. The default scans 400 directories to load one."""

    def list_available_services(self, type_name: str) -> list[str]:
        return ["ecr", "ecr-public", "s3", "signin", "sso", "sso-oidc", "sts"]


@functools.cache
def shared_loader() -> Any:
    """Return the process's one loader, so that a second bucket or a renewed session loads nothing again."""
    return _FewServices([Loader.BUILTIN_DATA_PATH], _PlainDicts(), include_default_search_paths=False)
