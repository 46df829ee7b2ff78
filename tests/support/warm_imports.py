"""Imported once by the process that tests.support.warm forks, so that no fork pays for it."""

import importlib
import pkgutil

import initializer
from initializer.core import documents
from initializer.policy.lockfile import Lockfile

_USED = (
    "cli",
    "commands",
    "layouts",
    "net",
    "run",
    "sources.local",
    "sources.s3",
    "transfer",
    "trust",
    "unpack",
)

for _module in pkgutil.walk_packages(initializer.__path__, "initializer."):
    if _module.name.removeprefix("initializer.").startswith(_USED):
        importlib.import_module(_module.name)
for _name in ("botocore.session", "ctypes", "tenacity", "zlib_ng.gzip_ng", "initializer.fs.records"):
    importlib.import_module(_name)
for _kind in (initializer.Manifest, Lockfile):
    documents.adapter_for(_kind)
