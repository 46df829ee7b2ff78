"""Which S3, as whom: the variables of three generations of initializers, in one order of precedence."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.redaction import hide
from initializer.net.tls import Tls, mounted_bundle
from initializer.net.transport import origin_of

# Keys of KServe's storage secret, and the variables that they override.
_STORAGE_CONFIG = {
    "endpoint_url": "AWS_ENDPOINT_URL_S3",
    "access_key_id": "AWS_ACCESS_KEY_ID",
    "secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
    "region": "AWS_DEFAULT_REGION",
    "ca_bundle": "AWS_CA_BUNDLE",
    "verify_ssl": "S3_VERIFY_SSL",
    "anonymous": "awsAnonymousCredential",
}


@dataclass(frozen=True, kw_only=True)
class S3Config:
    # None is AWS itself.
    endpoint: str | None = None
    region: str | None = None
    # With no keys, the SDK's chain is asked.
    access_key: str | None = None
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    profile: str | None = None
    anonymous: bool = False
    virtual_host: bool = False
    accelerate: bool = False
    requester_pays: bool = False
    tls: Tls = field(default_factory=Tls)

    def __post_init__(self) -> None:
        hide(self.secret_key)
        hide(self.session_token)
        if not self.anonymous and bool(self.access_key) != bool(self.secret_key):
            missing = "AWS_SECRET_ACCESS_KEY" if self.access_key else "AWS_ACCESS_KEY_ID"
            raise BadConfig(f"S3 has half of a key pair: {missing} is not set", "set both, or neither.")

    @classmethod
    def from_environment(cls, env: Environment, endpoint_in_uri: str | None = None) -> "S3Config":
        secret = env.storage_config("s3")
        overrides = {name: secret[key] for key, name in _STORAGE_CONFIG.items() if key in secret}
        if "access_key_id" in secret:
            # A token belongs to the keys that it came with.
            overrides = {"AWS_SESSION_TOKEN": "", "AWS_SECURITY_TOKEN": ""} | overrides
        env = Environment({**env, **overrides})
        payer = env.get("AWS_REQUEST_PAYER", "").lower() == "requester"
        return cls(
            endpoint=_endpoint(env, endpoint_in_uri),
            region=env.first("AWS_DEFAULT_REGION", "AWS_REGION"),
            access_key=env.get("AWS_ACCESS_KEY_ID"),
            secret_key=env.get("AWS_SECRET_ACCESS_KEY"),
            session_token=env.first("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"),
            profile=env.first("AWS_PROFILE", "AWS_DEFAULT_PROFILE"),
            anonymous=bool(env.flag("awsAnonymousCredential")),
            virtual_host=bool(env.flag("S3_USER_VIRTUAL_BUCKET")),
            accelerate=bool(env.flag("S3_USE_ACCELERATE")),
            requester_pays=payer or bool(env.flag("S3_REQUESTER_PAYS")),
            tls=_tls(env),
        )


def _endpoint(env: Environment, in_uri: str | None) -> str | None:
    configured = env.first("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT")
    if (endpoint := in_uri or configured) is None:
        return None
    if "://" not in endpoint:
        secure = env.flag("USE_SSL" if "USE_SSL" in env else "S3_USE_HTTPS")
        if secure is None and in_uri:
            # To Triton, whose form this is, a bare host:port means plain HTTP.
            secure = (configured or "").lower().rstrip("/") == f"https://{in_uri.lower()}"
        endpoint = f"{'http' if secure is False else 'https'}://{endpoint}"
    origin_of(endpoint)
    parts = urlsplit(endpoint)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path.rstrip('/')}"


def _tls(env: Environment) -> Tls:
    if env.flag("S3_VERIFY_SSL") is False:
        return Tls(verify=False)
    bundle = env.get("AWS_CA_BUNDLE") or mounted_bundle(env)
    return Tls(ca_file=bundle) if bundle else Tls.from_environment(env)
