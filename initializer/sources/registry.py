"""The table of sources. A new source is one module and one row here.

A source's module is imported only when a URI needs it, so a run loads only its own store's SDK.
"""

import contextlib
import importlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from urllib.parse import quote

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied, NotFound, Unavailable, UnknownSource
from initializer.core.urls import Url
from initializer.sources.base import Context, Source
from initializer.sources.pins import VERSION_ID, split_pin


@dataclass(frozen=True)
class SourceSpec:
    """One kind of source: the URIs that it takes, and the module that reads them."""

    # It defines `create(url, context)`, which returns a Source, or None to pass the URI to a later row.
    # A row for a model registry's names may have only a `resolver`.
    module: str = ""
    # In lower case, as `create` gets them. "" stands for a path. With none, `matches` alone decides.
    schemes: tuple[str, ...] = ()
    # The forms of URI that --help shows.
    examples: tuple[str, ...] = ()
    # A further test, for a source that shares its schemes with another.
    matches: Callable[[Url, Context], bool] | None = None
    # Whether a model registry's entry may point here. Never set it for a source that can read the pod's
    # own files.
    remote: bool = False
    # For a model registry's names: the module whose `resolve(url, context)` finds their location.
    resolver: str = ""

    def accepts(self, url: Url, context: Context) -> bool:
        has_scheme = not self.schemes or url.scheme in self.schemes
        return has_scheme and (not self.matches or self.matches(url, context))


_HTTP = ("http", "https")
_HADOOP = ("s3a", "s3n", "wasb", "wasbs", "abfs", "abfss")
_AZURE_HOST = r"https?://[^/]+\.{}\.(core\.[^/:?]+|storage\.azure\.net)(:\d+)?(/|\?|$)"
_AZURE = re.compile(_AZURE_HOST.format("(blob|file)"), re.I)
# A version belongs to one blob, whereas a share's snapshot holds all its files.
_BLOB_VERSION = re.compile(rf"(amp;)?(snapshot|{VERSION_ID})=", re.I)
# Anything that could be `remote:path` or `remote,option=value:path` without being a plain URL.
_RCLONE_FORM = re.compile(r"(:\w+|[\w.+@ -]+)(,|:(?!//))")


def _starts_with(pattern: str) -> Callable[[Url, Context], bool]:
    return lambda url, _: bool(re.match(pattern, url.reveal(), re.I))


def _is_mlflow_proxy(url: Url, _: Context) -> bool:
    return "/api/2.0/mlflow-artifacts/artifacts" in url.reveal().partition("?")[0]


def _may_be_rclone(url: Url, context: Context) -> bool:
    """A cheap first test. Only rclone's configuration can say whether the remote exists."""
    if url.reveal().startswith(("/", ".")):
        return False
    return (
        bool(_RCLONE_FORM.match(url.reveal()))
        or not any(spec.module and url.scheme in spec.schemes for spec in SOURCES)
        or context.profile.schemes_are_remotes
        or any(name.startswith("RCLONE_") for name in context.env)
    )


# The first row that accepts a URI reads it. rclone is first, as a remote may have a scheme's name.
SOURCES = [
    SourceSpec("initializer.sources.rclone.source", (), ("remote:bucket/path",), _may_be_rclone),
    SourceSpec("initializer.sources.s3.uri", ("s3",), ("s3://bucket/path",), remote=True),
    SourceSpec("initializer.sources.gcs.source", ("gs",), ("gs://bucket/path",), remote=True),
    SourceSpec(
        "initializer.sources.azure.blob",
        _HTTP,
        ("https://ACCOUNT.blob.core.windows.net/c/path",),
        _starts_with(_AZURE_HOST.format("blob")),
    ),
    SourceSpec(
        "initializer.sources.azure.file",
        _HTTP,
        ("https://ACCOUNT.file.core.windows.net/s/path",),
        _starts_with(_AZURE_HOST.format("file")),
    ),
    SourceSpec("initializer.sources.registries.mlflow_artifacts", _HTTP, (), _is_mlflow_proxy),
    SourceSpec(
        "initializer.sources.git.source",
        _HTTP,
        ("https://host/repo.git[#rev]",),
        _starts_with(r"https?://[^/?#]+/[^?#]*\.git/?([?#].*)?$"),
    ),
    SourceSpec("initializer.sources.http.source", _HTTP, ("https://host/file",), remote=True),
    SourceSpec("initializer.sources.hubs.huggingface", ("hf",), ("hf://owner/name[:rev]",), remote=True),
    SourceSpec(
        "initializer.sources.hubs.modelscope", ("modelscope",), ("modelscope://owner/name",), remote=True
    ),
    SourceSpec("initializer.sources.oci.source", ("oci",), ("oci://registry/repo[:tag]",), remote=True),
    SourceSpec("initializer.sources.oci.source", ("oci+fetch",)),
    SourceSpec("initializer.sources.hdfs.source", ("hdfs", "webhdfs"), ("hdfs://path",), remote=True),
    SourceSpec("initializer.sources.registries.mlflow_artifacts", ("mlflow-artifacts",)),
    SourceSpec(
        schemes=("models", "mlflow"),
        examples=("models:/name@alias",),
        resolver="initializer.sources.registries.mlflow",
    ),
    SourceSpec(
        "initializer.sources.registries.mlflow_run",
        ("runs",),
        ("runs:/ID/path",),
        resolver="initializer.sources.registries.mlflow",
    ),
    SourceSpec(
        schemes=("model-registry",),
        examples=("model-registry://name/version",),
        resolver="initializer.sources.registries.kubeflow",
    ),
    SourceSpec(
        "initializer.sources.local", ("pvc", "file", ""), ("pvc://claim/path", "file:///path", "/path")
    ),
]


def standard_form(url: Url, env: Environment) -> Url:
    """Return a URI in Hadoop's form as the address that is fetched, and any other as it is.

    Call it before the address is judged. An rclone remote of the same name as the scheme comes first.
    """
    if url.scheme not in _HADOOP or _is_rclone_remote(url, env):
        return url
    from initializer.sources.hadoop import from_hadoop

    return from_hadoop(url) or url


@contextlib.contextmanager
def explaining_address(url: Url) -> Iterator[None]:
    """Wrap an address's first use. If that fails for a console's page or a slip, say what to write."""
    try:
        yield
    except (BadConfig, NotFound, Denied, Unavailable) as error:
        from initializer.sources.addresses import explain

        explain(error, url)
        raise


def open_source(url: Url, context: Context) -> Source:
    """Return the source that reads `url`. A model registry's name must be resolved first."""
    with explaining_address(url):
        return _open_source(url, context)


def _open_source(url: Url, context: Context) -> Source:
    if not url.reveal():
        raise BadConfig("the source is empty", "give a URI such as s3://bucket/model.")
    lowered = Url(url.scheme + url.reveal()[len(url.scheme) :])
    for spec in SOURCES:
        if spec.module and spec.accepts(url, context):
            create = importlib.import_module(spec.module).create
            source: Source | None = create(lowered if spec.schemes else url, context)
            if source is not None:
                return source
    known = ", ".join(dict.fromkeys(f"{name}://" for spec in SOURCES for name in spec.schemes if name))
    raise UnknownSource(
        f"{url.scheme}:// is not a known kind of source",
        f"use a path or one of {known}, or define a remote in RCLONE_CONFIG_{url.scheme.upper()}_TYPE.",
    )


def examples() -> list[str]:
    """Return every form of URI, for --help."""
    return [example for spec in SOURCES for example in spec.examples]


def remote_schemes() -> list[str]:
    """Return the schemes of the stores that a model registry's entry may point to."""
    return [scheme for spec in SOURCES if spec.remote for scheme in spec.schemes]


def resolver_for(url: Url) -> str | None:
    """Return the module that resolves `url`, if it has the form of a model registry's name."""
    return next((spec.resolver for spec in SOURCES if spec.resolver and url.scheme in spec.schemes), None)


def is_model_name(url: Url, context: Context) -> bool:
    """Whether a model registry must say where this is. An rclone remote of the same name comes first."""
    return bool(resolver_for(url)) and not _is_rclone_remote(url, context.env)


def _is_rclone_remote(url: Url, env: Environment) -> bool:
    from initializer.sources.rclone.config import defined_remotes, read_config_file

    return url.scheme in map(str.lower, defined_remotes(env, read_config_file(env)))


def url_beside(url: Url, name: str) -> Url:
    """Return the URL of `name` in the directory that holds the file at `url`, without that file's version."""
    address, mark, query = url.reveal(), "", ""
    if url.scheme in _HTTP:
        # `#` is legal in the name of a blob, and elsewhere begins a fragment that is about the file alone.
        address = address if _AZURE.match(address) else address.partition("#")[0]
        (address, mark, query), name = address.partition("?"), quote(name)
        if _AZURE.match(address):
            query = "&".join(pair for pair in query.split("&") if not _BLOB_VERSION.match(pair))
    elif url.scheme == "s3":
        address = split_pin(address, VERSION_ID)[0]
    return Url(re.sub(r"[^/]*$" if "/" in address else r"[^:]*$", "", address, count=1) + name + mark + query)
