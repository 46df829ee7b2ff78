"""The ways to give KServe's initializer S3 credentials, an endpoint, a CA and a proxy.

They come from KServe's manual, from the variables that its controller injects, and from what its source
leaves to boto3. Every one runs behind a proxy with a private CA. In values, DIR is the directory that holds
`files`, CA is that CA's file, and AGENT, STORE and SOCKS are addresses on loopback.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from tests.support.amazon import KEYS, USER
from tests.support.minio import ADMIN

PRIVATE = "minio.corp.example"
REGION = {"AWS_DEFAULT_REGION": "us-east-2"}
TRUST = {"AWS_CA_BUNDLE": "CA"}
AMAZON = KEYS | REGION | TRUST
MINIO = ADMIN.env() | TRUST | {"AWS_ENDPOINT_URL": f"https://{PRIVATE}"}
IRSA = {"AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/s3access", "AWS_WEB_IDENTITY_TOKEN_FILE": "DIR/token"}
MOUNTED = {"CA_BUNDLE_CONFIGMAP_NAME": "global-ca", "CA_BUNDLE_VOLUME_MOUNT_POINT": "DIR"}
USER_LINES = f"aws_access_key_id = {USER.access_key}\naws_secret_access_key = {USER.secret_key}\n"
REGIONAL, STS = "models.s3.us-east-2.amazonaws.com", "sts.us-east-2.amazonaws.com"
GLOBAL = "models.s3.amazonaws.com"
ACCESS_POINT = "arn:aws:s3:us-east-2:123456789012:accesspoint:models"


@dataclass(frozen=True)
class Setup:
    env: Mapping[str, str | None]
    # The hosts that we ask the proxy for.
    hosts: set[str]
    files: Mapping[str, str] = field(default_factory=dict)
    bucket: str = "models"
    # Options of the stand-in for Amazon.
    amazon: Mapping[str, object] = field(default_factory=dict)
    # Where KServe differs: its hosts, or that it fails.
    their_hosts: set[str] | None = None
    they_fail: bool = False
    proxy_credentials: str | None = None


def annotated(endpoint: str, https: str = "1") -> dict[str, str]:
    """What the controller injects for the annotations s3-endpoint and s3-usehttps."""
    url = f"{'http' if https == '0' else 'https'}://{endpoint}"
    return {"S3_ENDPOINT": endpoint, "S3_USE_HTTPS": https, "AWS_ENDPOINT_URL": url}


def in_config(text: str) -> dict[str, str]:
    return {".aws/config": text}


STORAGE_CONFIG = {
    "type": "s3",
    "access_key_id": ADMIN.access_key,
    "secret_access_key": ADMIN.secret_key,
    "endpoint_url": f"https://{PRIVATE}",
    "bucket": "models",
    "region": "us-west-1",
    "anonymous": "False",
    "ca_bundle": "CA",
}

CREDENTIALS = {
    "the-manuals-secret": Setup(
        AMAZON | annotated("s3.amazonaws.com") | {"awsAnonymousCredential": "false"}, {GLOBAL}
    ),
    "keys-and-a-region": Setup(AMAZON, {REGIONAL}),
    "anonymous": Setup(AMAZON | {"awsAnonymousCredential": "true"}, {REGIONAL}, amazon={"public": True}),
    "anonymous-by-a-word-that-kserve-ignores": Setup(AMAZON | {"awsAnonymousCredential": "1"}, {REGIONAL}),
    "irsa": Setup(IRSA | REGION | TRUST, {STS, REGIONAL}),
    "irsa-with-a-profile": Setup(
        IRSA | REGION | TRUST | {"AWS_PROFILE": "team"},
        {STS, REGIONAL},
        in_config("[profile team]\noutput = json"),
    ),
    "irsa-with-the-manuals-endpoint": Setup(
        IRSA | REGION | TRUST | annotated("s3.amazonaws.com"),
        {STS, GLOBAL},
        their_hosts={"s3.amazonaws.com"},
        they_fail=True,
    ),
    "irsa-with-its-own-sts": Setup(
        IRSA | REGION | TRUST | {"AWS_ENDPOINT_URL_STS": "https://vpce-1.sts.us-east-2.vpce.amazonaws.com"},
        {"vpce-1.sts.us-east-2.vpce.amazonaws.com", REGIONAL},
    ),
    "irsa-with-the-global-sts": Setup(
        IRSA | REGION | TRUST | {"AWS_STS_REGIONAL_ENDPOINTS": "legacy"}, {"sts.amazonaws.com", REGIONAL}
    ),
    "pod-identity": Setup(
        REGION
        | TRUST
        | {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": "AGENT",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "DIR/token",
        },
        {REGIONAL},
    ),
    "a-secret-key-alone-beside-a-role": Setup(
        IRSA | REGION | TRUST | {"AWS_SECRET_ACCESS_KEY": "left-over"}, {STS, REGIONAL}
    ),
    "a-credentials-file": Setup(
        REGION | TRUST | {"AWS_SHARED_CREDENTIALS_FILE": "DIR/keys", "AWS_PROFILE": "team"},
        {REGIONAL},
        {"keys": f"[team]\n{USER_LINES}"},
    ),
    "a-role-in-a-profile": Setup(
        REGION | TRUST,
        {STS, REGIONAL},
        in_config(
            f"[default]\nrole_arn = {IRSA['AWS_ROLE_ARN']}\nsource_profile = me\n[profile me]\n{USER_LINES}"
        ),
    ),
    "a-credential-process": Setup(
        REGION | TRUST,
        {REGIONAL},
        in_config("[default]\ncredential_process = cat DIR/keys")
        | {
            "keys": json.dumps(
                {"Version": 1, "AccessKeyId": USER.access_key, "SecretAccessKey": USER.secret_key}
            )
        },
    ),
    "the-storage-config-secret": Setup(KEYS | {"STORAGE_CONFIG": json.dumps(STORAGE_CONFIG)}, {PRIVATE}),
    "an-override-of-the-storage-config": Setup(
        {
            "STORAGE_CONFIG": json.dumps(STORAGE_CONFIG | {"endpoint_url": "https://old.corp.example"}),
            "STORAGE_OVERRIDE_CONFIG": json.dumps({"endpoint_url": f"https://{PRIVATE}"}),
        },
        {PRIVATE},
    ),
}

ENDPOINTS = {
    "no-region": Setup(KEYS | TRUST, {GLOBAL, REGIONAL}),
    "the-wrong-region": Setup(
        AMAZON | {"AWS_DEFAULT_REGION": "eu-west-1"}, {"models.s3.eu-west-1.amazonaws.com", REGIONAL}
    ),
    "aws-region-alone": Setup(
        KEYS | TRUST | {"AWS_REGION": "us-east-2"}, {REGIONAL}, their_hosts={GLOBAL, REGIONAL}
    ),
    "the-global-endpoint-for-us-east-1": Setup(
        KEYS | TRUST | annotated("s3.amazonaws.com"), {"s3.amazonaws.com"}, amazon={"region": "us-east-1"}
    ),
    "the-global-endpoint-with-no-region": Setup(
        KEYS | TRUST | annotated("s3.amazonaws.com"),
        {"s3.amazonaws.com", REGIONAL},
        their_hosts={"s3.amazonaws.com"},
        they_fail=True,
    ),
    "a-regional-endpoint": Setup(
        AMAZON | annotated("s3.us-east-2.amazonaws.com"), {"s3.us-east-2.amazonaws.com"}
    ),
    "a-vpc-endpoint": Setup(
        AMAZON | annotated("bucket.vpce-1.s3.us-east-2.vpce.amazonaws.com"),
        {"bucket.vpce-1.s3.us-east-2.vpce.amazonaws.com"},
    ),
    "a-virtual-bucket": Setup(
        AMAZON | annotated("s3.us-east-2.amazonaws.com") | {"S3_USER_VIRTUAL_BUCKET": "True"}, {REGIONAL}
    ),
    "a-virtual-bucket-by-1-on-minio": Setup(
        MINIO | {"S3_USER_VIRTUAL_BUCKET": "1"}, {f"models.{PRIVATE}", PRIVATE}, their_hosts={PRIVATE}
    ),
    "acceleration": Setup(
        AMAZON | {"S3_USE_ACCELERATE": "true"},
        {"models.s3-accelerate.amazonaws.com"},
        amazon={"accelerated": True},
    ),
    "acceleration-by-1-on-an-ordinary-bucket": Setup(
        AMAZON | {"S3_USE_ACCELERATE": "1"},
        {"models.s3-accelerate.amazonaws.com", REGIONAL},
        their_hosts={REGIONAL},
    ),
    "fips": Setup(AMAZON | {"AWS_USE_FIPS_ENDPOINT": "true"}, {"models.s3-fips.us-east-2.amazonaws.com"}),
    "dual-stack": Setup(
        AMAZON | {"AWS_USE_DUALSTACK_ENDPOINT": "true"}, {"models.s3.dualstack.us-east-2.amazonaws.com"}
    ),
    "a-bucket-with-dots": Setup(AMAZON, {"s3.us-east-2.amazonaws.com"}, bucket="my.models"),
    "china": Setup(
        AMAZON | {"AWS_DEFAULT_REGION": "cn-north-1"},
        {"models.s3.cn-north-1.amazonaws.com.cn"},
        amazon={"region": "cn-north-1"},
    ),
    "a-directory-bucket": Setup(
        AMAZON,
        {"models--use2-az1--x-s3.s3express-use2-az1.us-east-2.amazonaws.com"},
        bucket="models--use2-az1--x-s3",
    ),
    "an-access-point": Setup(
        KEYS | TRUST | {"AWS_DEFAULT_REGION": "eu-west-1"},
        {"models-123456789012.s3-accesspoint.us-east-2.amazonaws.com"},
        bucket=ACCESS_POINT,
    ),
    "minio-over-plain-http": Setup(ADMIN.env() | annotated(PRIVATE, "0"), {PRIVATE}),
    "path-style-in-the-config-file": Setup(
        KEYS | TRUST,
        {"s3.us-east-2.amazonaws.com"},
        in_config("[default]\nregion = us-east-2\ns3 =\n  addressing_style = path"),
    ),
    "an-endpoint-in-the-config-file": Setup(
        ADMIN.env() | TRUST, {PRIVATE}, in_config(f"[default]\nendpoint_url = https://{PRIVATE}")
    ),
    "a-services-section": Setup(
        ADMIN.env() | TRUST | {"AWS_CONFIG_FILE": "DIR/config"},
        {PRIVATE},
        {"config": f"[default]\nservices = own\n[services own]\ns3 =\n  endpoint_url = https://{PRIVATE}"},
    ),
    "signature-version-2": Setup(MINIO, {PRIVATE}, in_config("[default]\ns3 =\n  signature_version = s3")),
    "timeouts-and-no-retries": Setup(
        MINIO | {"S3_CONNECT_TIMEOUT": "20", "S3_READ_TIMEOUT": "40", "S3_MAX_ATTEMPTS": "0"}, {PRIVATE}
    ),
}

NO_TRUST = {"AWS_CA_BUNDLE": None}

CERTIFICATES_AND_PROXIES = {
    "the-clusters-bundle": Setup(MINIO | NO_TRUST | MOUNTED, {PRIVATE}),
    "irsa-with-the-clusters-bundle": Setup(IRSA | REGION | MOUNTED, {STS, REGIONAL}),
    "requests-ca-bundle": Setup(AMAZON | NO_TRUST | {"REQUESTS_CA_BUNDLE": "CA"}, {REGIONAL}),
    "a-bundle-in-the-config-file": Setup(
        AMAZON | NO_TRUST, {REGIONAL}, in_config("[default]\nca_bundle = CA")
    ),
    "a-good-bundle-beside-a-damaged-one": Setup(
        MINIO | MOUNTED, {PRIVATE}, {"cabundle.crt": "no certificate"}
    ),
    "no-verification": Setup(MINIO | NO_TRUST | {"S3_VERIFY_SSL": "0"}, {PRIVATE}),
    "verification-by-any-other-word": Setup(MINIO | {"S3_VERIFY_SSL": "enabled"}, {PRIVATE}),
    "a-proxy-with-a-password": Setup(
        IRSA | REGION | TRUST, {STS, REGIONAL}, proxy_credentials="pod:p4ssword"
    ),
    "a-store-that-bypasses-the-proxy": Setup(MINIO | {"AWS_ENDPOINT_URL": "STORE"}, set()),
    "a-socks-proxy-in-all-proxy": Setup(
        ADMIN.env()
        | {"AWS_ENDPOINT_URL": "STORE", "ALL_PROXY": "SOCKS"}
        | dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")),
        set(),
    ),
}

SETUPS = CREDENTIALS | ENDPOINTS | CERTIFICATES_AND_PROXIES
