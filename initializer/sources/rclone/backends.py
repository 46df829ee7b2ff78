"""rclone's remotes for S3 and HTTP. Each function imports only its own source."""

import csv

from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.redaction import hide
from initializer.net.tls import Tls
from initializer.sources.base import Context, Source
from initializer.sources.rclone.config import Remote, with_scheme

# rclone puts the bucket in the host name for many providers; these take no other form.
_VIRTUAL_HOST_PROVIDERS = ("Alibaba", "HuaweiOBS", "Netease", "TencentCOS", "RackCorp")


def s3(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.s3.config import S3Config
    from initializer.sources.s3.source import S3Source

    access_key, secret_key = remote.get("access_key_id"), remote.get("secret_access_key")
    if bool(access_key) != bool(secret_key):
        raise remote.missing("secret_access_key" if access_key else "access_key_id")
    ambient = remote.flag("env_auth") and not access_key
    if not (access_key or ambient):
        fix = remote.how_to_sign_in("access_key_id", "env_auth")
        log.info(
            "the remote %s is anonymous and ignores AWS variables; if it is refused, %s",
            remote.target.name,
            fix,
        )
    inherited = context.env if ambient else {}
    endpoint = (
        remote.get("endpoint") or inherited.get("AWS_ENDPOINT_URL_S3") or inherited.get("AWS_ENDPOINT_URL")
    )
    config = S3Config(
        endpoint=with_scheme(endpoint) if endpoint else None,
        region=remote.get("region") or inherited.get("AWS_REGION") or inherited.get("AWS_DEFAULT_REGION"),
        access_key=access_key or inherited.get("AWS_ACCESS_KEY_ID"),
        secret_key=secret_key or inherited.get("AWS_SECRET_ACCESS_KEY"),
        session_token=inherited.get("AWS_SESSION_TOKEN") if ambient else remote.get("session_token") or None,
        profile=(remote.get("profile") or inherited.get("AWS_PROFILE")) if ambient else None,
        anonymous=not (access_key or ambient),
        virtual_host=not remote.flag("force_path_style", True)
        or remote.get("provider") in _VIRTUAL_HOST_PROVIDERS,
        accelerate=remote.flag("use_accelerate_endpoint"),
        requester_pays=remote.flag("requester_pays"),
        tls=tls,
    )
    return S3Source(context, config, *remote.bucket_and_path())


def http(remote: Remote, context: Context, tls: Tls) -> Source:
    from initializer.sources.rclone.http import IndexSource

    if not (url := remote.get("url")):
        raise remote.missing("url")
    words = next(csv.reader(remote.get("headers").splitlines()[:1]), [])
    if len(words) % 2:
        raise BadConfig(f"{remote.describe('headers')} is not in pairs", "write it as Name,value,Name,value.")
    for value in words[1::2]:
        hide(value)
    headers = dict(zip(words[::2], words[1::2], strict=True))
    return IndexSource(context, url, remote.target.path, headers, tls, no_slash=remote.flag("no_slash"))
