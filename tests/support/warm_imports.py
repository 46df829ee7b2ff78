"""Imported once by the process that tests.support.warm forks, so that no fork pays for it."""

import importlib
import pkgutil
import sys

import initializer
from initializer.core import documents
from initializer.policy.lockfile import Lockfile

# Google's SDK reads the metadata service's address when it is imported, so each run imports it for itself.
_LEFT_OUT = ("__main__", "sources.gcs")

for _module in pkgutil.walk_packages(initializer.__path__, "initializer."):
    if not _module.name.removeprefix("initializer.").startswith(_LEFT_OUT):
        importlib.import_module(_module.name)
for _name in ("boto3.s3.inject", "ctypes", "zlib_ng.zlib_ng"):
    importlib.import_module(_name)
for _kind in (initializer.Manifest, Lockfile):
    documents.adapter_for(_kind)
assert "google.auth" not in sys.modules
