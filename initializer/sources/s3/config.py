"""Reads the S3 settings from the variables of KServe, KFServing, Seldon and AWS. It imports no SDK."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import log
from initializer.core.urls import Url
from initializer.http.tls import Tls
from initializer.sources.endpoints import checked_endpoint

# Keys of KServe's storage secret, and the variables that they override.
_STORAGE_CONFIG = {
    "endpoint_url": "AWS_ENDPOINT_URL",
    "access_key_id": "AWS_ACCESS_KEY_ID",
    "secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
    "region": "AWS_DEFAULT_REGION",
    "ca_bundle": "AWS_CA_BUNDLE",
    "verify_ssl": "S3_VERIFY_SSL",
    "anonymous": "awsAnonymousCredential",
}
# KServe turns these on only for the word "true".
_STRICT_FLAGS = ("awsAnonymousCredential", "S3_USER_VIRTUAL_BUCKET", "S3_USE_ACCELERATE")
# These describe the pod's own role, so they are taken from the process even if `download` is given `env`.
_CHAIN_VARIABLES = re.compile(
    r"HOME|AWS_(ROLE_\w+|WEB_IDENTITY_\w+|CONTAINER_\w+|(EC2_)?METADATA_\w+|\w+_FILE|(DEFAULT_)?PROFILE)"
)
_NOT_ANONYMOUS = "give credentials in place of awsAnonymousCredential, or of anonymous in STORAGE_CONFIG."
_AMAZON_HOST = re.compile(r".*\.(amazonaws\.com(\.cn)?|api\.aws)")


@dataclass(frozen=True, kw_only=True)
class S3Config:
    """How to reach one S3 store, and with which credentials."""

    # The variables that the SDK is given.
    variables: Mapping[str, str] = field(repr=False)
    # With None, the SDK's config file may still name one. It holds no user, password or query.
    endpoint: str | None = None
    # Whether the bucket's regional host replaces Amazon's global one. It does if only S3_ENDPOINT names the
    # latter, because KServe does not read that variable.
    prefers_region: bool = False
    anonymous: bool = False
    # Whether Amazon is read anonymously when no credentials are found, as KFServing 0.4 read it.
    anonymous_by_default: bool = False
    # The rclone remotes for S3 that the pod defines and the URI does not use.
    unused_remotes: tuple[str, ...] = ()
    virtual_host: bool = False
    accelerate: bool = False
    requester_pays: bool = False
    signature_version: str | None = None
    tls: Tls = field(default_factory=Tls)
    # For messages: where the keys in `variables` came from, and how to give some.
    keys_from: str = "AWS_ACCESS_KEY_ID"
    how_to_sign_in: str = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or attach a role."
    how_to_be_anonymous: str = "set awsAnonymousCredential=true."
    # The flags that we take as on and KServe as off, such as S3_USE_ACCELERATE=1, for messages.
    ambiguous_flags: str = ""
    # If there are any: this config with those flags off.
    fallback: "S3Config | None" = None

    @classmethod
    def from_environment(
        cls,
        env: Environment,
        endpoint_in_uri: str | None = None,
        *,
        anonymous_by_default: bool = False,
        unused_remotes: tuple[str, ...] = (),
    ) -> "S3Config":
        """Read the settings. KServe's storage secret overrides the variables."""
        secret = env.storage_config("s3")
        overrides = {name: secret[key] for key, name in _STORAGE_CONFIG.items() if key in secret}
        if "access_key_id" in secret:
            # A token belongs to the keys that it came with.
            overrides = {"AWS_SESSION_TOKEN": "", "AWS_SECURITY_TOKEN": ""} | overrides
        if "endpoint_url" in secret:
            overrides["AWS_ENDPOINT_URL_S3"] = ""
        env = Environment({**env, **overrides})

        variables, tls = sdk_variables(env), _tls(env)
        source = "endpoint_url in STORAGE_CONFIG" if "endpoint_url" in secret else None
        endpoint = _endpoint(env, endpoint_in_uri, source)
        # The SDK sends web identity tokens to AWS_ENDPOINT_URL. That suits MinIO and Ceph, which are their
        # own token services, but Amazon's has other hosts. If the variable is malformed and `_endpoint`
        # has not failed, another setting names the store.
        with contextlib.suppress(BadConfig):
            general = endpoint_named(env.get("AWS_ENDPOINT_URL", ""), "AWS_ENDPOINT_URL", _scheme(env))
            variables |= {} if is_amazon(general) else {"AWS_ENDPOINT_URL": general}
        payer = env.get("AWS_REQUEST_PAYER", "").lower() == "requester" or _flag(env, "S3_REQUESTER_PAYS")

        def with_flags(on: list[str], fallback: S3Config | None = None) -> S3Config:
            return cls(
                variables=variables,
                endpoint=endpoint,
                prefers_region=not env.first("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
                anonymous="awsAnonymousCredential" in on,
                anonymous_by_default=anonymous_by_default,
                unused_remotes=unused_remotes,
                virtual_host="S3_USER_VIRTUAL_BUCKET" in on,
                accelerate="S3_USE_ACCELERATE" in on,
                requester_pays=bool(payer),
                tls=tls,
                keys_from="STORAGE_CONFIG" if "access_key_id" in secret else "AWS_ACCESS_KEY_ID",
                how_to_sign_in=_NOT_ANONYMOUS if "awsAnonymousCredential" in on else cls.how_to_sign_in,
                ambiguous_flags=" and ".join(
                    f"{name}={env[name]}" for name in on if name not in on_for_kserve
                ),
                fallback=fallback,
            )

        turned_on = [name for name in _STRICT_FLAGS if _flag(env, name)]
        on_for_kserve = [name for name in turned_on if env[name].lower() == "true"]
        return with_flags(turned_on, with_flags(on_for_kserve) if on_for_kserve != turned_on else None)


def sdk_variables(env: Environment) -> dict[str, str]:
    """Return the variables for the SDK, less AWS_ENDPOINT_URL, which must not apply to every service."""
    inherited = Environment(
        {name: os.environ[name] for name in os.environ if _CHAIN_VARIABLES.fullmatch(name)}
    )
    variables = {**inherited, **env}
    variables.pop("AWS_ENDPOINT_URL", None)
    if region := env.first("AWS_DEFAULT_REGION", "AWS_REGION"):
        variables["AWS_DEFAULT_REGION"] = checked_region(region, "AWS_DEFAULT_REGION or AWS_REGION")
    for name in variables.keys() & {"AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT"}:
        variables[name] = str(bool(_flag(env, name))).lower()
    if "AWS_ACCESS_KEY_ID" not in env and (sts := env.get("AWS_ENDPOINT_URL_STS")):
        variables["AWS_ENDPOINT_URL_STS"] = endpoint_named(sts, "AWS_ENDPOINT_URL_STS")
    return variables


def checked_region(region: str, setting: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", region, re.ASCII):
        raise BadConfig(f"{region!r} is not a region", f"correct {setting}.")
    return region


def endpoint_named(text: str, setting: str, default_scheme: str = "https") -> str:
    """Check an endpoint, and keep only its scheme, host and path, which become part of `Source.origin`."""
    parts = urlsplit(str(checked_endpoint(text, setting, default_scheme)))
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


def is_amazon(address: str | Url) -> bool:
    return bool(_AMAZON_HOST.fullmatch(urlsplit(str(address)).hostname or ""))


def _endpoint(env: Environment, in_uri: str | None, setting: str | None) -> str | None:
    """Return the endpoint from the URI, or else from the first variable that gives one."""
    name = next((n for n in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT") if n in env), "")
    configured = env.get(name, "")
    if in_uri:
        # To Triton, whose form this is, a bare host:port means plain HTTP.
        usual = "https" if configured.lower().rstrip("/") == f"https://{in_uri.lower()}" else "http"
        return endpoint_named(in_uri, "the endpoint in the URI", _scheme(env, usual))
    return endpoint_named(configured, setting or name, _scheme(env)) if name else None


def _scheme(env: Environment, usual: str = "https") -> str:
    secure = _flag(env, "USE_SSL" if "USE_SSL" in env else "S3_USE_HTTPS")
    return usual if secure is None else "https" if secure else "http"


def _tls(env: Environment) -> Tls:
    usual = Tls.from_environment(env)
    verify = _flag(env, "S3_VERIFY_SSL") is not False
    # As in KServe, a damaged AWS_CA_BUNDLE is an error, and any other damaged bundle is not.
    others = tuple(filter(None, (usual.ca_file, *usual.extra_ca_files)))
    return Tls(verify=verify, ca_file=env.get("AWS_CA_BUNDLE") if verify else None, extra_ca_files=others)


def _flag(env: Environment, name: str) -> bool | None:
    """Read a boolean variable. As in KServe, an unknown word means the default and is not an error."""
    try:
        return env.flag(name)
    except BadConfig as error:
        log.warning("%s, which is neither true nor false; ignoring it", error.cause)
        return None
