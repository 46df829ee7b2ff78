"""Loads botocore's data files in a third of the time that its own loader takes."""

import contextlib
import functools
import gzip
import json
from typing import Any

from botocore.loaders import JSONFileLoader, Loader


class _PlainDicts(JSONFileLoader):  # type: ignore[misc]
    """botocore's builds an OrderedDict for each object, which a dict has made needless."""

    def load_file(self, file_path: str) -> Any:
        for suffix, opener in ((".json", open), (".json.gz", gzip.open)):
            with contextlib.suppress(FileNotFoundError), opener(file_path + suffix, "rb") as file:
                return json.load(file)
        return None


class _FewServices(Loader):  # type: ignore[misc]
    """botocore's looks into the directories of 400 services before it loads one."""

    def list_available_services(self, type_name: str) -> list[str]:
        return ["ecr", "ecr-public", "s3", "signin", "sso", "sso-oidc", "sts"]


@functools.cache
def shared_loader() -> Any:
    """One for the process, so that a second bucket or a renewed session loads nothing again."""
    return _FewServices([Loader.BUILTIN_DATA_PATH], _PlainDicts(), include_default_search_paths=False)
