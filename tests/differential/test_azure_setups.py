"""The ways to give KServe's initializer Azure credentials, an endpoint, a CA and a proxy.

They come from KServe's manual, from the variables that its controller injects, and from what its source
leaves to Azure's SDKs.
"""

import gzip
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest
import trustme
from azure.storage.blob import ContentSettings
from cryptography import x509

from tests.differential.cloud_setups import MODEL, MOUNTED, NO_TRUST, Setup, cases, compare
from tests.support import azure_files
from tests.support.azurite import ACCOUNT, HOST, KEY, Azurite, Container
from tests.support.command import Exit
from tests.support.proxy import ALWAYS, Call, FaultProxy
from tests.support.token_services import CLIENT_ID, CLIENT_SECRET, FEDERATED_TOKEN, TENANT, Entra

LOGIN, US_LOGIN, FILES = "login.microsoftonline.com", "login.microsoftonline.us", azure_files.HOST
ZONAL, DUAL_STACK = f"{ACCOUNT}.z12.blob.storage.azure.net", f"{ACCOUNT}-dualstack.blob.core.windows.net"
WITH_KEY = {"AZURE_STORAGE_ACCESS_KEY": KEY}
WITH_SAS = {"AZURE_STORAGE_ACCESS_KEY": "{sas}"}
WHO = {"AZURE_TENANT_ID": TENANT, "AZURE_CLIENT_ID": CLIENT_ID}
PRINCIPAL = WHO | {"AZURE_CLIENT_SECRET": CLIENT_SECRET}
WORKLOAD = WHO | {"AZURE_FEDERATED_TOKEN_FILE": "{home}/token", "AZURE_AUTHORITY_HOST": f"https://{LOGIN}/"}
MANUALS = {name.replace("AZURE", "AZ"): value for name, value in PRINCIPAL.items()} | {
    "AZ_SUBSCRIPTION_ID": "1"
}
IN_SHARE = {f"m/{path}": content for path, content in MODEL.items()}
SHARE = f"https://{FILES}/share"
TEXT = b"stored gzip-encoded"
GZIPPED = gzip.compress(TEXT, mtime=0)

CREDENTIALS = {
    "a-public-container": Setup({}, {HOST}, "{public}"),
    "the-manuals-principal": Setup(MANUALS, {LOGIN, HOST}),
    "the-manuals-sas": Setup(WITH_SAS, {HOST}),
    "a-sas-with-its-question-mark": Setup({"AZURE_STORAGE_ACCESS_KEY": "?{sas}"}, {HOST}),
    "an-account-sas": Setup({"AZURE_STORAGE_ACCESS_KEY": "{account_sas}"}, {HOST}),
    "a-sas-in-the-uri": Setup({}, {HOST}, "{uri}?{sas}"),
    "a-key": Setup(WITH_KEY, {HOST}),
    "a-key-in-quotes-on-two-lines": Setup({"AZURE_STORAGE_ACCESS_KEY": f'"{KEY[:20]}\n{KEY[20:]}"'}, {HOST}),
    "a-principal": Setup(PRINCIPAL, {LOGIN, HOST}),
    "a-principal-beside-a-placeholder-key": Setup(
        PRINCIPAL | {"AZURE_STORAGE_ACCESS_KEY": "x"}, {LOGIN, HOST}
    ),
    "a-certificate": Setup(WHO | {"AZURE_CLIENT_CERTIFICATE_PATH": "{home}/principal.pem"}, {LOGIN, HOST}),
    "a-users-password": Setup(
        WHO | {"AZURE_USERNAME": "a@b.test", "AZURE_PASSWORD": CLIENT_SECRET}, {LOGIN, HOST}
    ),
    "workload-identity": Setup(WORKLOAD, {LOGIN, HOST}),
    "workload-identity-chosen-over-a-secret": Setup(
        WORKLOAD
        | {"AZURE_CLIENT_SECRET": "left-over", "AZURE_TOKEN_CREDENTIALS": "WorkloadIdentityCredential"},
        {LOGIN, HOST},
    ),
    "a-managed-identity": Setup({"AZURE_CLIENT_ID": CLIENT_ID}, {HOST}),
    "a-managed-identity-beside-half-a-principal": Setup(PRINCIPAL | {"AZURE_TENANT_ID": None}, {HOST}),
    "a-key-beside-a-string-that-kserve-ignores": Setup(
        WITH_KEY | {"AZURE_STORAGE_CONNECTION_STRING": "left-over"}, {HOST}
    ),
    "a-token-that-kserve-ignores": Setup(WITH_KEY | {"AZURE_ACCESS_TOKEN": "expired"}, {HOST}),
    "files-with-a-key": Setup(WITH_KEY, {FILES}, f"{SHARE}/m", tree=IN_SHARE),
    "files-with-a-sas": Setup(
        {"AZURE_STORAGE_ACCESS_KEY": azure_files.SAS}, {FILES}, f"{SHARE}/m", tree=IN_SHARE
    ),
    "files-with-a-sas-in-the-uri": Setup({}, {FILES}, f"{SHARE}/m?{azure_files.SAS}", tree=IN_SHARE),
    "files-with-a-key-beside-a-principal": Setup(WITH_KEY | PRINCIPAL, {FILES}, f"{SHARE}/m", tree=IN_SHARE),
}
ENDPOINTS = {
    "another-clouds-authority": Setup(PRINCIPAL | {"AZURE_AUTHORITY_HOST": US_LOGIN}, {US_LOGIN, HOST}),
    "a-zonal-host-with-a-sas": Setup(WITH_SAS, {ZONAL}, f"https://{ZONAL}/{{container}}/m"),
    "a-zonal-host-with-a-principal": Setup(PRINCIPAL, {LOGIN, ZONAL}, f"https://{ZONAL}/{{container}}/m"),
    "a-zonal-host-with-a-key": Setup(
        WITH_KEY, {ZONAL}, f"https://{ZONAL}/{{container}}/m", they_fail=True, their_hosts=set()
    ),
    "a-dual-stack-host": Setup(WITH_KEY, {DUAL_STACK}, f"https://{DUAL_STACK}/{{container}}/m"),
    "the-controllers-service-url": Setup(
        WITH_KEY | {"AZURE_SERVICE_URL": f"https://{HOST}", "AZURE_ACCOUNT_NAME": ACCOUNT}, {HOST}
    ),
    "a-service-url-that-kserve-ignores": Setup(
        WITH_KEY | {"AZURE_SERVICE_URL": f"https://{ZONAL}"}, {ZONAL}, their_hosts={HOST}
    ),
    "a-malformed-service-url": Setup(
        WITH_KEY | {"AZURE_SERVICE_URL": "<your url>"}, set(), their_hosts={HOST}, our_exit=Exit.BAD_CONFIG
    ),
    "an-nfs-share": Setup(WITH_KEY, {FILES}, f"{SHARE}/m", tree=IN_SHARE),
}
CERTIFICATES_AND_PROXIES = {
    "the-clusters-bundle": Setup(WITH_KEY | MOUNTED, {HOST}),
    "workload-identity-with-the-clusters-bundle": Setup(WORKLOAD | MOUNTED, {LOGIN, HOST}),
    "files-with-the-clusters-bundle": Setup(WITH_KEY | MOUNTED, {FILES}, f"{SHARE}/m", tree=IN_SHARE),
    "ssl-cert-file-alone": Setup(WITH_KEY | NO_TRUST | {"SSL_CERT_FILE": "{ca}"}, {HOST}),
    "a-proxy-with-a-password": Setup(PRINCIPAL, {LOGIN, HOST}, proxy_credentials="pod:p4ssword"),
}
PROPERTIES = {
    "a-stale-md5": Setup(WITH_KEY, {HOST}, f"https://{HOST}/{{container}}/stale"),
    "a-gzip-encoded-file": Setup(
        WITH_KEY, {FILES}, f"{SHARE}/encoded", tree={"encoded/a": GZIPPED}, their_tree={"encoded/a": TEXT}
    ),
}
SETUPS = CREDENTIALS | ENDPOINTS | CERTIFICATES_AND_PROXIES | PROPERTIES
IN_EVERY_RUN = ("the-manuals-sas", "workload-identity-with-the-clusters-bundle", "an-nfs-share")


@pytest.fixture(scope="module")
def containers(tls_azurite: Azurite) -> Iterator[tuple[Container, Container]]:
    private, public = tls_azurite.container(), tls_azurite.container(public="container")
    public.put(MODEL, "m")
    for folder in ("m", "stale"):
        private.put(MODEL, folder)
    stale = ContentSettings(content_md5=bytearray(16))
    private.client.get_blob_client("stale/weights.bin").set_http_headers(stale)
    yield private, public
    private.client.delete_container()
    public.client.delete_container()


@pytest.mark.parametrize("setup", list(cases(SETUPS, IN_EVERY_RUN)))
def test_kserve_reaches_the_same(
    containers: tuple[Container, Container],
    entra: Entra,
    entra_proxy: FaultProxy,
    tmp_path: Path,
    setup: Setup,
) -> None:
    private, public = containers
    share = azure_files.Share()
    share.replace(IN_SHARE | {"encoded/a": GZIPPED})
    share.properties = {"encoded/a": {"content-encoding": "gzip"}}
    share.nfs = setup is SETUPS["an-nfs-share"]
    files = {"token": FEDERATED_TOKEN.encode()}
    if "AZURE_CLIENT_CERTIFICATE_PATH" in setup.env:
        issued = trustme.CA().issue_cert("principal", key_type=trustme.KeyType.RSA)
        entra.public_key = x509.load_pem_x509_certificate(issued.cert_chain_pems[0].bytes()).public_key()
        files["principal.pem"] = issued.private_key_and_cert_chain_pem.bytes()
    values = {"uri": private.uri("m"), "public": public.uri("m"), "container": private.name}
    values |= {"sas": private.sas(), "account_sas": private.azurite.account_sas()}
    # Neither program may look for a real node's identity service.
    node = {"AZURE_POD_IDENTITY_AUTHORITY_HOST": entra_proxy.url}

    with FaultProxy(private.azurite.url) as blobs, FaultProxy(share) as shares:
        # Azurite reads the account from the host, and does not know the dual-stack form.
        blobs.add(Call(lambda request: request.headers.update(host=HOST)), times=ALWAYS)
        routes = {"*.blob.*": blobs.url, FILES: shares.url, "login.microsoftonline.*": entra_proxy.url}
        compare(replace(setup, env=node | dict(setup.env)), routes, values, files, tmp_path)
