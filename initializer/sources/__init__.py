"""Chooses the source for a URI, and imports only that one."""

import importlib
import re

from initializer.core.errors import BadConfig
from initializer.core.urls import Url
from initializer.sources.base import Context, Source

_AZURE = re.compile(r"https?://[^/]+\.(blob|file)\.(core\.[^/:?]+|storage\.azure\.net)(:\d+)?(/|\?|$)", re.I)
_GIT = re.compile(r"https?://[^/?#]+/[^?#]*\.git/?([?#].*)?$", re.I)
# Anything that could be `remote:path` or `remote,option=value:path` without being a plain URL.
_RCLONE_FORM = re.compile(r"(:\w+|[\w.+@ -]+)(,|:(?!//))")

_MODULES = {
    "s3": "s3.source",
    "gs": "gcs.source",
    "hf": "hubs.huggingface",
    "modelscope": "hubs.modelscope",
    "oci": "oci.source",
    "oci+fetch": "oci.source",
    "hdfs": "hdfs.source",
    "webhdfs": "hdfs.source",
    "http": "http.source",
    "https": "http.source",
    "file": "local",
    "pvc": "local",
}


def open_source(url: Url, context: Context) -> Source:
    """Each module's `create(url, context)` gets the URL with its scheme in lower case."""
    uri, scheme = url.reveal(), url.scheme
    if not uri:
        raise BadConfig("the source is empty", "give a URI such as s3://bucket/model.")
    if _may_be_rclone(uri, scheme, context):
        from initializer.sources.rclone import source as rclone

        if remote := rclone.create(url, context):
            return remote
    module = importlib.import_module(f"{__name__}.{_module_for(uri, scheme, context)}")
    source: Source = module.create(Url(scheme + uri[len(scheme) :]), context)
    return source


def _may_be_rclone(uri: str, scheme: str, context: Context) -> bool:
    if uri.startswith(("/", ".")):
        return False
    return (
        bool(_RCLONE_FORM.match(uri))
        or (bool(scheme) and scheme not in _MODULES)
        or context.profile.schemes_are_remotes
        or any(name.startswith("RCLONE_") for name in context.env)
    )


def _module_for(uri: str, scheme: str, context: Context) -> str:
    if not scheme:
        return "local"
    if scheme not in _MODULES:
        known = ", ".join(f"{name}://" for name in _MODULES)
        raise BadConfig(
            f"{scheme}:// is not a known kind of source",
            f"use a path or one of {known}, or define a remote in RCLONE_CONFIG_{scheme.upper()}_TYPE.",
        )
    if azure := _AZURE.match(uri):
        return f"azure.{azure[1].lower()}"
    return "git.source" if _GIT.match(uri) else _MODULES[scheme]
