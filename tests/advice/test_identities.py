"""Advice about the pod's identity on AWS and Azure works when it is followed."""

import json
from pathlib import Path

import pytest

from tests.advice.scenes import MODEL, Row, Scene, fault, row
from tests.support import amazon, azure_files, azurite
from tests.support import registry as oci
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit
from tests.support.hubs import json_reply
from tests.support.proxy import ALWAYS, Call, FaultProxy, Reply, Request, Status
from tests.support.rclone import remote
from tests.support.stand_ins import s3_error
from tests.support.token_services import CLIENT_ID, CLIENT_SECRET, TENANT

CONFIG, DENIED = Exit.BAD_CONFIG, Exit.DENIED
STS = "AWS_ENDPOINT_URL_STS"
WEB_IDENTITY = {
    "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/models",
    "AWS_WEB_IDENTITY_TOKEN_FILE": "$tmp/token",
}
TOKEN = {"$tmp/token": amazon.WEB_TOKEN}
KEYS = amazon.credentials_document(amazon.ROLE)
PROVIDED = json.dumps(KEYS | {"Version": 1})
BY_PROCESS = {
    "AWS_CONFIG_FILE": "$tmp/config",
    "$tmp/config": "[default]\ncredential_process = /bin/cat $tmp/keys",
}
STALE = {"$tmp/keys": PROVIDED.replace(amazon.ROLE.token, "token-of-yesterday")}
EXPIRY = fault(
    s3_error(400, "ExpiredToken"), lambda r: r.headers.get("x-amz-security-token") == "token-of-yesterday"
)
# A store that answers every POST with a page of its own.
OWN_STORE = fault(Status(200, body=b"ok"), lambda r: r.method == "POST" and "sts" not in r.headers["host"])
AWS = [
    row(CONFIG, "the token file", WEB_IDENTITY, TOKEN),
    row(DENIED, "check the provider that it names", BY_PROCESS, {"$tmp/keys": PROVIDED}),
    row(
        Exit.UNAVAILABLE,
        "check the provider that should renew them",
        BY_PROCESS | STALE | EXPIRY,
        {"$tmp/keys": PROVIDED},
    ),
    *(
        row(
            DENIED,
            f"name another in {STS}",
            WEB_IDENTITY | TOKEN | {"AWS_ENDPOINT_URL": "https://s3.us-east-2.store.test"} | store,
            {STS: "https://sts.us-east-2.amazonaws.com"},
        )
        for store in ({}, OWN_STORE)
    ),
]


@pytest.mark.parametrize("case", AWS)
def test_advice_on_an_aws_identity(case: Row, tmp_path: Path, front: FaultProxy) -> None:
    front.upstream = amazon.Amazon({f"m/{path}": content for path, content in MODEL.items()})
    with CloudProxy({"*.amazonaws.com": front.url, "*.store.test": front.url}) as cloud:
        env = cloud.env() | {"AWS_REGION": "us-east-2"}
        Scene(tmp_path, "s3://models/m", env, lambda _: None, front=front).follow(case)


ECR = "123456789012.dkr.ecr.us-east-2.amazonaws.com"
ECR_API = "AWS_ENDPOINT_URL_ECR"
LOGINS = [
    row(DENIED, "give the pod an AWS identity", dict.fromkeys(amazon.KEYS)),
    row(DENIED, f"check {ECR_API}", {ECR_API: "https://other.test"}),
]


@pytest.mark.parametrize("case", LOGINS)
def test_advice_on_a_login_to_ecr(
    case: Row, tmp_path: Path, registry: oci.Registry, front: FaultProxy
) -> None:
    def logins(request: Request) -> Reply:
        issued = [{"authorizationToken": oci.AUTH}] if request.headers["host"].startswith("api.ecr.") else []
        return json_reply({"authorizationData": issued})

    def as_ecr(request: Request) -> Reply | None:
        if request.headers.get("authorization") != f"Basic {oci.AUTH}":
            return Reply(401, {"www-authenticate": f'Basic realm="https://{ECR}/"'})
        request.headers["authorization"] = f"Bearer {registry.token(repository.name, ['pull'])}"
        return None

    repository, front.upstream = registry.repository(), registry.url
    front.add(Call(as_ecr), times=ALWAYS)
    with FaultProxy(logins) as api, CloudProxy({ECR: front.url, "*": api.url}) as cloud:
        Scene(tmp_path, repository.uri(address=ECR), cloud.env() | amazon.KEYS, repository.model_pack).follow(
            case
        )


PRINCIPAL = {"AZURE_TENANT_ID": TENANT, "AZURE_CLIENT_ID": CLIENT_ID, "AZURE_CLIENT_SECRET": CLIENT_SECRET}
REMOTE = {"SRC": "az:$container/m"} | remote("az", type="azureblob", account=azurite.ACCOUNT)
BY_SECRET = REMOTE | remote("az", tenant=TENANT, client_id=CLIENT_ID, client_secret=CLIENT_SECRET)
BY_FILE = REMOTE | remote("az", service_principal_file="$tmp/principal")
AS_JSON = json.dumps({"appId": CLIENT_ID, "tenant": TENANT, "password": CLIENT_SECRET})
AUTHORITY = "AZURE_AUTHORITY_HOST"


def sas_url_of(container: str) -> dict:
    return REMOTE | remote("az", sas_url=f"https://{azurite.HOST}/{container}?$sas")


AZURE = [
    row(
        CONFIG,
        "write it as https://host",
        PRINCIPAL | {AUTHORITY: "http://login.test"},
        {AUTHORITY: "https://login.test"},
    ),
    row(DENIED, "its secret", PRINCIPAL | {"AZURE_CLIENT_SECRET": "secret-of-last-year"}, PRINCIPAL),
    row(
        DENIED,
        "set AZURE_TENANT_ID and AZURE_CLIENT_ID",
        PRINCIPAL | {"AZURE_TENANT_ID": None} | fault(Status(400), lambda r: r.path.startswith("/metadata/")),
        PRINCIPAL,
    ),
    row(
        CONFIG,
        "set use_msi to true",
        REMOTE | remote("az", msi_client_id=CLIENT_ID),
        remote("az", use_msi="true"),
    ),
    row(
        CONFIG,
        "use an https:// endpoint",
        BY_SECRET | remote("az", endpoint=f"http://{azurite.HOST}"),
        remote("az", endpoint=f"https://{azurite.HOST}"),
    ),
    row(
        CONFIG,
        "give JSON with appId, tenant and password",
        BY_FILE | {"$tmp/principal": f"appId: {CLIENT_ID}"},
        {"$tmp/principal": AS_JSON},
    ),
    row(CONFIG, "give a SAS URL for $container", sas_url_of("other"), sas_url_of("$container")),
]


@pytest.mark.parametrize("case", AZURE)
def test_advice_on_an_azure_identity(case: Row, tmp_path: Path, tls_azurite, entra_proxy: FaultProxy) -> None:
    container = tls_azurite.container()
    names = {"container": container.name, "sas": container.sas()}
    with (
        FaultProxy(tls_azurite.url) as blobs,
        CloudProxy({azurite.HOST: blobs.url, "login.*": entra_proxy.url}) as cloud,
    ):
        # The node's identity service is the stand-in too.
        env = cloud.env() | {"AZURE_POD_IDENTITY_AUTHORITY_HOST": entra_proxy.url}
        Scene(tmp_path, container.uri("m"), env, lambda f: container.put(f, "m"), names, entra_proxy).follow(
            case
        )


def test_a_share_is_given_credentials(
    tmp_path: Path, share: azure_files.Share, share_proxy: FaultProxy
) -> None:
    signed = {"SRC": f"{share.uri()}?{azure_files.SAS}"}
    with CloudProxy({azure_files.HOST: share_proxy.url}) as cloud:
        scene = Scene(tmp_path, share.uri(), cloud.env(), share.replace)
        scene.follow(Row(DENIED, "add a SAS token to the URI", {}, signed, None))
