"""rclone's remotes for S3 and HTTP. Each function imports only its own source."""

import csv
import os

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log, register_secret
from initializer.http.tls import Tls
from initializer.sources.base import Context, Source
from initializer.sources.endpoints import checked_endpoint
from initializer.sources.rclone.config import Remote

# rclone puts the bucket in the host name for many providers; these take no other form.
_VIRTUAL_HOST_PROVIDERS = ("Alibaba", "HuaweiOBS", "Netease", "TencentCOS", "RackCorp")
_KEY_OPTIONS = ("access_key_id", "secret_access_key", "session_token")
_NO_AWS_FILES = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}


def s3(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.s3.config import S3Config, checked_region, endpoint_named, sdk_variables
    from initializer.sources.s3.source import S3Source
    from initializer.sources.s3.uri import bucket_and_path

    access_key, secret_key = remote.get("access_key_id"), remote.get("secret_access_key")
    if bool(access_key) != bool(secret_key):
        raise remote.missing("secret_access_key" if access_key else "access_key_id")
    ambient = remote.flag("env_auth") and not access_key
    sign_in = remote.how_to_sign_in("access_key_id", "env_auth")
    if not (access_key or ambient):
        log.info("the remote %s is anonymous and ignores AWS variables", remote.target.name)

    inherited = context.env if ambient else Environment({})
    variables = sdk_variables(inherited) if ambient else _NO_AWS_FILES
    # rclone keeps the quotes around a region, which works wherever the region is not checked.
    region = remote.get("region").strip("'\"") or inherited.get("AWS_REGION")
    own = {
        "AWS_DEFAULT_REGION": region and checked_region(region, remote.describe("region")),
        "AWS_USE_DUALSTACK_ENDPOINT": "true" if remote.flag("use_dual_stack") else "",
    }
    if ambient:
        own["AWS_PROFILE"] = remote.get("profile")
        own["AWS_SHARED_CREDENTIALS_FILE"] = remote.file("shared_credentials_file")
    else:
        own |= {f"AWS_{option.upper()}": remote.get(option) for option in _KEY_OPTIONS}
    endpoints = {remote.describe("endpoint"): remote.get("endpoint")}
    endpoints |= {name: inherited.get(name, "") for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")}
    config = S3Config(
        variables=variables | {name: value for name, value in own.items() if value},
        endpoint=next((endpoint_named(text, setting) for setting, text in endpoints.items() if text), None),
        anonymous=not (access_key or ambient),
        virtual_host=not remote.flag("force_path_style", True)
        or remote.get("provider") in _VIRTUAL_HOST_PROVIDERS,
        accelerate=remote.flag("use_accelerate_endpoint"),
        requester_pays=remote.flag("requester_pays"),
        signature_version="s3" if remote.flag("v2_auth") else None,
        tls=tls,
        keys_from="AWS_ACCESS_KEY_ID" if ambient else f"the rclone remote {remote.target.name}",
        how_to_sign_in=S3Config.how_to_sign_in if ambient else sign_in,
        how_to_be_anonymous="turn off env_auth.",
    )
    location = bucket_and_path(remote.target.path.lstrip("/")) or remote.bucket_and_path()
    return S3Source(context, config, *location)


def http(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.rclone.http import IndexSource

    if not (url := remote.get("url")):
        raise remote.missing("url")
    try:
        words = next(csv.reader(remote.get("headers").splitlines()[:1]), [])
    except csv.Error:
        words = [""]
    if len(words) % 2:
        raise BadConfig(f"{remote.describe('headers')} is not in pairs", "write it as Name,value,Name,value.")
    for value in words[1::2]:
        register_secret(value)
    headers = dict(zip(words[::2], words[1::2], strict=True))
    base = checked_endpoint(url, remote.describe("url"))
    return IndexSource(context, base, remote.target.path, headers, tls, no_slash=remote.flag("no_slash"))
