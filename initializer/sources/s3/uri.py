"""Parses an s3:// URI, in any of its forms, and opens the source."""

import re
from urllib.parse import unquote

from initializer.core.errors import BadConfig
from initializer.core.urls import Url
from initializer.sources.base import Context, Source
from initializer.sources.pins import VERSION_ID, split_pin
from initializer.sources.s3.config import S3Config
from initializer.sources.s3.source import S3Source

# An access point's ARN, which may hold slashes; or a bucket's name, which on Ceph may follow a tenant's.
_BUCKET = (
    r"arn:[\w-]+:[\w-]+:[\w-]*:\d*:(?:outpost[:/][\w-]+[:/])?accesspoint[:/][\w.-]+|(?:[\w.-]*:)?[\w.-]+"
)
_BUCKET_AND_PATH = re.compile(rf"({_BUCKET})(?:/(.*))?", re.DOTALL | re.ASCII)
_URI = re.compile(
    r"s3:/+(?:(?P<endpoint>https?://[^/]+|[^/@:]+:\d+|\[[^/]+\]:\d+)/+(?=.))?(?P<rest>.*)",
    re.DOTALL | re.ASCII,
)
# These resemble Ceph's `tenant:bucket`: a host and port with no bucket, and `key:secret@`.
_NOT_A_TENANT = re.compile(r"(?!arn:)[^/:]*:(\d+/*$|.*@)", re.DOTALL)
# The path before a query or fragment. It may not end at `/#`: a directory named `#2` that does not exist
# yet must not be taken for its parent.
_BEFORE_QUERY = re.compile(r"/*([^?#]*[^?#/])(/?\?|#)")


def bucket_and_path(text: str) -> tuple[str, str] | None:
    """Split `bucket/path`, or return None if the text does not begin with a bucket."""
    match = _BUCKET_AND_PATH.fullmatch(text)
    return (match[1], match[2] or "") if match and not _NOT_A_TENANT.match(text) else None


def create(url: Url, context: Context) -> Source:
    address, version = split_pin(url.reveal(), VERSION_ID)
    match = _URI.fullmatch(address)
    if not match or not (location := bucket_and_path(match["rest"])):
        raise BadConfig(
            f"{url} names no bucket", "write s3://bucket/path, and give credentials in variables."
        )
    config = S3Config.from_environment(
        context.env,
        match["endpoint"],
        anonymous_by_default=context.settings.compat == "kfserving",
        unused_remotes=_s3_remotes(context),
    )
    source = S3Source(context, config, *location, unquote(version or ""))
    if before_query := _BEFORE_QUERY.match(source.path):
        source.path_as_url = before_query[1]
    if match["endpoint"]:
        source.uri = f"s3://{Url(match['endpoint'])}/{source.uri.removeprefix('s3://')}"
    return source


def _s3_remotes(context: Context) -> tuple[str, ...]:
    """Return the names of the rclone remotes of type s3, if the pod is set up for rclone."""
    env = context.env
    if not (context.profile.schemes_are_remotes or any(name.startswith("RCLONE_") for name in env)):
        return ()
    from initializer.sources.rclone.config import Remote, RemotePath, defined_remotes, read_config_file

    sections = read_config_file(env)
    names = defined_remotes(env, sections)
    return tuple(
        name for name in names if Remote(RemotePath(name, {}, ""), env, sections).get("type") == "s3"
    )
