"""Opens a URI in rclone's form, `remote:bucket/path`, with one of our own sources. rclone is never run."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from initializer.core.errors import BadConfig, UnknownSource
from initializer.core.log import log
from initializer.core.settings import boolean, parse_setting
from initializer.core.urls import Url
from initializer.http.tls import Tls
from initializer.sources.base import Context, Source
from initializer.sources.rclone import backends
from initializer.sources.rclone.config import Remote, defined_remotes, parse_target, read_config_file


class Backend(NamedTuple):
    """One type of remote."""

    # Its name in variables, such as S3 in RCLONE_S3_ENDPOINT.
    prefix: str
    create: Callable[[Remote, Context, Tls], Source]
    # Options that would change what is read, or as whom. The rest tune uploads or speed, and are ignored.
    unsupported: tuple[str, ...]


_AZURE_UNSUPPORTED = ("client_certificate_password", "username", "password", "msi_object_id", "use_az")
_S3 = Backend(
    "s3",
    backends.s3,
    (
        *("sse_customer_algorithm", "sse_customer_key", "sse_customer_key_base64", "sse_customer_key_md5"),
        *("role_arn", "sts_endpoint", "ibm_api_key", "download_url"),
        *("versions", "version_at", "version_deleted", "decompress"),
    ),
)
_GCS = Backend("gcs", backends.gcs, ("token", "client_credentials"))
BACKENDS = {
    "s3": _S3,
    "google cloud storage": _GCS,
    "googlecloudstorage": _GCS,
    "gcs": _GCS,
    "azureblob": Backend("azureblob", backends.azure_blob, _AZURE_UNSUPPORTED),
    "azurefiles": Backend("azurefiles", backends.azure_files, _AZURE_UNSUPPORTED),
    "http": Backend("http", backends.http, ("no_escape",)),
}

# rclone's own flags that would change which files are fetched, or how. They are errors, not ignored.
_FILTERS = (
    *("include", "include_from", "exclude", "exclude_from", "exclude_if_present", "filter", "filter_from"),
    *(
        "files_from",
        "files_from_raw",
        "hash_filter",
        "max_depth",
        "min_size",
        "max_size",
        "min_age",
        "max_age",
    ),
    *(f"metadata_{rule}{end}" for rule in ("include", "exclude", "filter") for end in ("", "_from")),
)
_OTHER_FLAGS = (
    "dry_run",
    "links",
    "name_transform",
    "compare_dest",
    "header",
    "header_download",
    "http_proxy",
)
_UNSET = ("", "false", "0", "off", "-1")


def create(url: Url, context: Context) -> Source | None:
    """Return the source for a remote, or None if the URI names none."""
    uri = url.reveal()
    if os.path.exists(uri) or not (target := parse_target(uri)):
        return None
    remote = Remote(target, context.env, read_config_file(context.env))
    if not (kind := _type_of(remote)):
        return None
    if kind not in BACKENDS:
        instead = "a webhdfs:// URI" if kind == "hdfs" else "s3, gcs, azureblob, azurefiles or http"
        raise BadConfig(
            f"the rclone remote {target.name} is of type {kind}, which is not supported", f"use {instead}."
        )
    backend = BACKENDS[kind]
    remote.backend = backend.prefix
    _refuse_unsupported(remote, backend)
    source = backend.create(remote, context, _tls(remote))
    source.uri = f"{target.name}:{target.path}"
    source.compat = "rclone"
    return source


def _type_of(remote: Remote) -> str | None:
    """Return the remote's type, or None for a URI such as s3://bucket that no remote takes over."""
    name, parameters, path = remote.target
    if kind := name[1:] if name.startswith(":") else remote.get("type"):
        return kind
    only_rclone_reads_it = bool(parameters) or not path.startswith("/") or remote.has_variables()
    if name == "gs" and (only_rclone_reads_it or any(key.startswith("RCLONE_GCS_") for key in remote.env)):
        return "gcs"  # Seldon's image defines this one.
    defined = defined_remotes(remote.env, remote.sections)
    others = f" (the remotes are {', '.join(defined)})" if defined else ""
    if only_rclone_reads_it and name in remote.sections:
        raise BadConfig(
            f"the rclone remote {name} has no type",
            "add a line such as type = s3, with every name in lower case.",
        )
    if only_rclone_reads_it:
        raise UnknownSource(
            f"no rclone remote is named {name}{others}",
            f"set {remote.variable('type')} and the remote's other options, or name a file in RCLONE_CONFIG.",
        )
    if defined and name not in ("gs", "http", "https", "file", "pvc"):
        log.warning("%s is not set%s, so no remote is used", remote.variable("type"), others)
    return None


def _refuse_unsupported(remote: Remote, backend: Backend) -> None:
    for option in (*backend.unsupported, "encoding"):
        if remote.get(option).lower() not in _UNSET:
            raise BadConfig(
                f"{remote.describe(option)} is not supported", "remove it, or keep rclone for this model."
            )
    for option in (*_FILTERS, *_OTHER_FLAGS):
        if remote.global_option(option).lower() not in _UNSET:
            patterns = "choose files with STORAGE_ALLOW_PATTERNS and STORAGE_IGNORE_PATTERNS instead."
            raise BadConfig(
                f"RCLONE_{option.upper()} is not supported", patterns if option in _FILTERS else "remove it."
            )


def _tls(remote: Remote) -> Tls:
    """Apply rclone's TLS flags on top of the pod's CA variables."""
    tls = Tls.from_environment(remote.env)
    unchecked = remote.global_option("no_check_certificate") or "false"
    return replace(
        tls,
        verify=not parse_setting("RCLONE_NO_CHECK_CERTIFICATE", unchecked, boolean),
        extra_ca_files=(*tls.extra_ca_files, *filter(None, remote.global_option("ca_cert").split(","))),
        client_cert=remote.global_option("client_cert") or None,
        client_key=remote.global_option("client_key") or None,
    )
