"""Chooses the source for a URI, and imports only that one."""

import importlib
import re
from urllib.parse import quote

from initializer.core.errors import BadConfig
from initializer.core.urls import Url
from initializer.sources import registries
from initializer.sources.base import Context, Source
from initializer.sources.pins import VERSION_ID, split_pin

_AZURE = re.compile(r"https?://[^/]+\.(blob|file)\.(core\.[^/:?]+|storage\.azure\.net)(:\d+)?(/|\?|$)", re.I)
# A version belongs to one blob, whereas a share's snapshot holds all its files.
_BLOB_VERSION = re.compile(rf"(amp;)?(snapshot|{VERSION_ID})=", re.I)
_GIT = re.compile(r"https?://[^/?#]+/[^?#]*\.git/?([?#].*)?$", re.I)
_MLFLOW_PROXY = "/api/2.0/mlflow-artifacts/artifacts"
# Anything that could be `remote:path` or `remote,option=value:path` without being a plain URL.
_RCLONE_FORM = re.compile(r"(:\w+|[\w.+@ -]+)(,|:(?!//))")

_MODULES = {
    "s3": "s3.uri",
    "gs": "gcs.source",
    "hf": "hubs.huggingface",
    "modelscope": "hubs.modelscope",
    "oci": "oci.source",
    "oci+fetch": "oci.source",
    "hdfs": "hdfs.source",
    "webhdfs": "hdfs.source",
    "mlflow-artifacts": "registries.mlflow_artifacts",
    "runs": "registries.mlflow_run",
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


def is_model_name(url: Url, context: Context) -> bool:
    """Whether a model registry must say where this is. An rclone remote of the same name comes first."""
    if not registries.is_registry_name(url):
        return False
    from initializer.sources.rclone.config import defined_remotes, read_config_file

    return url.scheme not in map(str.lower, defined_remotes(context.env, read_config_file(context.env)))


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
        known = ", ".join(f"{name}://" for name in dict.fromkeys((*_MODULES, *registries.SCHEMES)))
        raise BadConfig(
            f"{scheme}:// is not a known kind of source",
            f"use a path or one of {known}, or define a remote in RCLONE_CONFIG_{scheme.upper()}_TYPE.",
        )
    if azure := _AZURE.match(uri):
        return f"azure.{azure[1].lower()}"
    if scheme in ("http", "https") and _MLFLOW_PROXY in uri.partition("?")[0]:
        return _MODULES["mlflow-artifacts"]
    return "git.source" if _GIT.match(uri) else _MODULES[scheme]


def url_beside(url: Url, name: str) -> Url:
    """The address of a relative name in the directory that holds the file at `url`."""
    address, mark, query = url.reveal(), "", ""
    if url.scheme in ("http", "https"):
        # `#` is legal in the name of a blob, and elsewhere begins a fragment that is about the file alone.
        address = address if _AZURE.match(address) else address.partition("#")[0]
        (address, mark, query), name = address.partition("?"), quote(name)
        if _AZURE.match(address):
            query = "&".join(pair for pair in query.split("&") if not _BLOB_VERSION.match(pair))
    elif url.scheme == "s3":
        address = split_pin(address, VERSION_ID)[0]
    return Url(re.sub(r"[^/]*$" if "/" in address else r"[^:]*$", "", address, count=1) + name + mark + query)
