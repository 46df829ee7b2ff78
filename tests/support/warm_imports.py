"""Imported once by the process that tests.support.warm forks, so that no fork pays for it."""

import importlib
import pkgutil

import initializer
from initializer.core import documents
from initializer.policy.lockfile import Lockfile

_UNUSED_SOURCES = ("azure", "gcs", "git", "hdfs", "http", "hubs", "oci", "rclone", "registries")
_UNUSED = ("__main__", *(f"sources.{name}" for name in _UNUSED_SOURCES))

for _module in pkgutil.walk_packages(initializer.__path__, "initializer."):
    if not _module.name.removeprefix("initializer.").startswith(_UNUSED):
        importlib.import_module(_module.name)
for _name in ("boto3.s3.inject", "ctypes", "zlib_ng.zlib_ng"):
    importlib.import_module(_name)
for _kind in (initializer.Manifest, Lockfile):
    documents.adapter_for(_kind)
