"""Keeps a registry entry from choosing where the pod's credentials go.

Most credentials are tied to a host: a pull secret, `HOST-headers`, a hub's or HDFS's endpoint, a cloud's own
domains. The others follow whatever host a URI names, which is safe only if the pod's owner wrote the URI.
"""

import os
import re
from dataclasses import replace
from urllib.parse import unquote

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, UnsafeContent
from initializer.core.log import log
from initializer.core.urls import Url
from initializer.http.origin import origin_of
from initializer.sources.base import Context
from initializer.sources.credentials import is_on
from initializer.sources.registries import Resolved
from initializer.sources.s3.config import S3Config, endpoint_named, is_amazon

_MLFLOW_ENDPOINT, _MLFLOW_NO_TLS = "MLFLOW_S3_ENDPOINT_URL", "MLFLOW_S3_IGNORE_TLS"
# Triton's forms: s3://HOST:PORT/bucket and s3://https://HOST/bucket.
_S3_HOST = re.compile(r"s3:/+(https?://[^/]+|[^/]+:\d+)/+(.+)", re.I | re.DOTALL)
# Kubeflow's client writes s3://bucket/path?endpoint=...&defaultRegion=...
_S3_SETTING = re.compile(r"(\w*endpoint\w*|defaultRegion)=(.*)", re.I | re.DOTALL)
_S3_CREDENTIALS = re.compile(
    r"AWS_(ACCESS_KEY_ID|ROLE_ARN|CONTAINER_\w+|PROFILE|SHARED_CREDENTIALS_FILE)|STORAGE_(OVERRIDE_)?CONFIG"
)
_AMAZON_S3 = re.compile(r"s3(\.[a-z]+(-[a-z]+)+-\d+)?\.amazonaws\.com")
_PLAIN_AZURE = re.compile(
    r"http://([\w.-]+\.(?:blob|file)\.(?:core\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)"
    r"|storage\.azure\.net))(?::\d+)?(?=[/?]|$)",
    re.I,
)


def confine(resolved: Resolved, context: Context, *, host_allowed: bool) -> tuple[Url, Context]:
    """See `registries.confine`, which imports this module only when it is needed."""
    location = resolved.location
    env = (
        _with_mlflow_settings(context.env) if resolved.by_mlflow and location.scheme == "s3" else context.env
    )
    if location.scheme == "s3":
        location = _without_settings(location, env)
        if not host_allowed:
            location, env = _at_own_endpoint(location, env)
    elif azure := _PLAIN_AZURE.match(location.reveal()):
        # The pod's SAS token would travel in the clear.
        location = Url(f"https://{azure[1]}{location.reveal()[azure.end() :]}")
    return location, replace(context, env=env, from_registry=not host_allowed)


def _with_mlflow_settings(env: Environment) -> Environment:
    """Map MLflow's S3 variables onto ours. As in MLflow's client, they win over the AWS SDK's."""
    variables = dict(env)
    if _MLFLOW_ENDPOINT in env:
        variables["AWS_ENDPOINT_URL_S3"] = endpoint_named(env[_MLFLOW_ENDPOINT], _MLFLOW_ENDPOINT)
    if is_on(_MLFLOW_NO_TLS, env.get(_MLFLOW_NO_TLS, "")):
        variables["S3_VERIFY_SSL"] = "false"
    if env.get("MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE") == "virtual":
        variables["S3_USER_VIRTUAL_BUCKET"] = "true"
    return Environment(variables)


def _without_settings(location: Url, env: Environment) -> Url:
    """Drop the endpoint and the region from the query, and keep the rest, which may pin a version."""
    address, _, query = location.reveal().partition("?")
    pairs = query.split("&")
    settings = [match for pair in pairs if (match := _S3_SETTING.fullmatch(pair))]
    if not settings:
        return location
    kept = "&".join(pair for pair in pairs if not _S3_SETTING.fullmatch(pair))
    cleaned = Url(f"{address}?{kept}" if kept else address)
    for name, value in (match.groups() for match in settings):
        if value and "endpoint" in name.lower():
            _refuse_amazon_in_place_of(value, cleaned, env)
            log.info(
                "ignoring the endpoint that the registry gives for %s; the pod's S3 settings apply", cleaned
            )
    return cleaned


def _refuse_amazon_in_place_of(endpoint: str, location: Url, env: Environment) -> None:
    """Raise if ignoring the registry's endpoint would send the request to Amazon.

    Amazon's bucket of the same name belongs to someone else.
    """
    try:
        given = endpoint_named(unquote(endpoint), "the registry's endpoint")
    except BadConfig:
        return
    config = S3Config.from_environment(env)
    # The SDK's config file or an rclone remote may name a store too.
    elsewhere = any(name.startswith("RCLONE_") for name in env) or os.path.exists(
        env.get("AWS_CONFIG_FILE") or os.path.join(env.get("HOME", "/"), ".aws/config")
    )
    if not (is_amazon(given) or config.endpoint or elsewhere):
        raise BadConfig(
            f"the registry puts {location} in the store at {given}, and the pod names no S3 endpoint",
            "set AWS_ENDPOINT_URL to that store, if the pod's credentials are for it.",
        )


def _at_own_endpoint(location: Url, env: Environment) -> tuple[Url, Environment]:
    """Accept a host in the location only if it is the pod's own store, or no credentials go there."""
    if not (match := _S3_HOST.fullmatch(location.reveal())):
        return location, env
    config = S3Config.from_environment(env)
    named = origin_of(S3Config.from_environment(env, match[1]).endpoint or "")
    own = origin_of(config.endpoint) if config.endpoint else None
    if own and own.shares_credentials_with(named):
        return location, env
    if named.shares_credentials_with(own) if own else _AMAZON_S3.fullmatch(named.host):
        # The entry must not turn TLS off. What follows the host must not be read as a second one.
        if not _S3_HOST.fullmatch(rest := f"s3://{match[2]}"):
            return Url(rest), env
        raise UnsafeContent(
            f"the registry's location {location} names two hosts", "register it as s3://BUCKET/PATH."
        )
    if config.anonymous or not any(map(_S3_CREDENTIALS.fullmatch, env)):
        log.info("reading %s anonymously, as a registry chose its host", location)
        # The node's role is a credential too, and no variable shows it.
        kept = {name: value for name, value in env.items() if not _S3_CREDENTIALS.fullmatch(name)}
        return location, Environment(kept | {"awsAnonymousCredential": "true"})
    raise UnsafeContent(
        f"the registry's location {location} would send the pod's S3 credentials to {named}",
        "register it as s3://BUCKET/PATH. If the credentials are for that host, name it in AWS_ENDPOINT_URL.",
    )
