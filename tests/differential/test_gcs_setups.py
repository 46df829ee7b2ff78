"""The ways to give KServe's initializer Google credentials, an endpoint, a CA and a proxy.

They come from KServe's manual, from the variables that its controller injects, and from what its source
leaves to Google's SDKs.
"""

import json
from pathlib import Path

import pytest

from tests.differential.cloud_setups import MODEL, MOUNTED, NO_TRUST, Setup, cases, compare
from tests.support import gcs
from tests.support.command import Exit
from tests.support.gcs import HOST
from tests.support.proxy import ALWAYS, FaultProxy, Reply, Request, Rewrite
from tests.support.token_services import EMAIL, FEDERATED_TOKEN, Google

OAUTH, STS, IAM = (f"{name}.googleapis.com" for name in ("oauth2", "sts", "iamcredentials"))
PRIVATE = "storage-models.p.googleapis.com"
# Both addresses of the metadata service are on loopback.
ON_GKE = {"NO_GCE_CHECK": None, "GCE_METADATA_HOST": "{metadata}", "GCE_METADATA_IP": "{metadata}"}


def from_file(name: str) -> dict[str, str]:
    return {"GOOGLE_APPLICATION_CREDENTIALS": f"{{home}}/{name}.json"}


KEY = from_file("key")
PROJECT = {"GOOGLE_CLOUD_PROJECT": "project"}

CREDENTIALS = {
    "a-public-bucket": Setup({}, {HOST}, "{public}"),
    "the-manuals-secret": Setup(KEY, {OAUTH, HOST}),
    "a-key-that-is-not-mounted": Setup(from_file("absent"), {HOST}, "{public}"),
    "a-key-that-is-not-json": Setup({"GOOGLE_APPLICATION_CREDENTIALS": "{ca}"}, {HOST}, "{public}"),
    "workload-identity": Setup(ON_GKE, {HOST}),
    "federation": Setup(from_file("federation") | PROJECT, {STS, IAM, HOST}),
    "federation-with-no-project": Setup(
        from_file("federation"), {STS, IAM, HOST}, they_fail=True, their_hosts=set()
    ),
    "impersonation": Setup(from_file("impersonation") | PROJECT, {OAUTH, IAM, HOST}),
    "a-gcloud-login": Setup({"CLOUDSDK_CONFIG": "{home}/.config/gcloud"} | PROJECT, {OAUTH, HOST}),
    "a-gcloud-login-at-home": Setup({"HOME": "{home}"} | PROJECT, {OAUTH, HOST}),
    "a-quota-project": Setup(KEY | {"GOOGLE_CLOUD_QUOTA_PROJECT": "payer"}, {OAUTH, HOST}, "{billed}"),
    "a-quota-project-in-the-file": Setup(from_file("billed") | PROJECT, {OAUTH, HOST}, "{billed}"),
}
ENDPOINTS = {
    "an-emulator": Setup({"STORAGE_EMULATOR_HOST": "{front}"}, set(), "{public}"),
    "an-emulator-behind-the-proxy": Setup(
        {"STORAGE_EMULATOR_HOST": f"http://{PRIVATE}"}, {PRIVATE}, "{public}"
    ),
    "private-service-connect": Setup(KEY | {"API_ENDPOINT_OVERRIDE": f"https://{PRIVATE}"}, {OAUTH, PRIVATE}),
    "a-token-in-the-clear": Setup(
        KEY | {"API_ENDPOINT_OVERRIDE": f"http://{PRIVATE}"},
        {PRIVATE},
        their_hosts={OAUTH, PRIVATE},
        our_exit=Exit.DENIED,
    ),
}
CERTIFICATES_AND_PROXIES = {
    "the-clusters-bundle": Setup(KEY | MOUNTED, {OAUTH, HOST}),
    "federation-with-the-clusters-bundle": Setup(
        from_file("federation") | PROJECT | MOUNTED, {STS, IAM, HOST}
    ),
    "requests-ca-bundle-alone": Setup(KEY | NO_TRUST | {"REQUESTS_CA_BUNDLE": "{ca}"}, {OAUTH, HOST}),
    "curl-ca-bundle-alone": Setup(KEY | NO_TRUST | {"CURL_CA_BUNDLE": "{ca}"}, {OAUTH, HOST}),
    "a-proxy-with-a-password": Setup(KEY, {OAUTH, HOST}, proxy_credentials="pod:p4ssword"),
}
SETUPS = CREDENTIALS | ENDPOINTS | CERTIFICATES_AND_PROXIES
IN_EVERY_RUN = ("workload-identity", "the-clusters-bundle")


def credential_files(google: Google, folder: Path) -> dict[str, bytes]:
    key = google.service_account(f"https://{OAUTH}")
    user = {"type": "authorized_user", "client_id": "id", "client_secret": "user-secret"}
    user["refresh_token"] = FEDERATED_TOKEN
    address = f"https://{IAM}/v1/projects/-/serviceAccounts/{EMAIL}:generateAccessToken"
    other_account = {"service_account_impersonation_url": address}
    documents = {
        "key": key,
        "federation": google.external_account(f"https://{STS}", folder) | other_account,
        "impersonation": {"type": "impersonated_service_account", "source_credentials": user} | other_account,
        "billed": user | {"quota_project_id": "payer"},
        ".config/gcloud/application_default_credentials": user,
    }
    return {f"{name}.json": json.dumps(document).encode() for name, document in documents.items()}


def keep_links_secure(request: Request, reply: Reply) -> None:
    """The proxy ends TLS, so the front cannot tell that an object's link must be https."""
    if not gcs.is_download(request):
        reply.body = reply.body.replace(b"http://storage", b"https://storage")


@pytest.mark.parametrize("setup", list(cases(SETUPS, IN_EVERY_RUN)))
def test_kserve_reaches_the_same(
    gcs_bucket: gcs.Bucket,
    gcs_front: gcs.Front,
    gcs_proxy: FaultProxy,
    google: Google,
    google_proxy: FaultProxy,
    tmp_path: Path,
    setup: Setup,
) -> None:
    def allows(request: Request) -> bool:
        billed = setup.uri != "{billed}" or request.headers.get("x-goog-user-project") == "payer"
        return setup.uri == "{public}" or (google.accepts(request) and billed)

    gcs_bucket.put(MODEL, "m")
    gcs_front.allows = allows
    if not any(str(value).startswith("http://") for value in setup.env.values()):
        gcs_proxy.add(Rewrite(keep_links_secure), times=ALWAYS)
    values = dict.fromkeys(("uri", "public", "billed"), gcs_bucket.uri("m"))
    values |= {"metadata": google_proxy.address, "front": gcs_proxy.url}
    routes = {HOST: gcs_proxy.url, PRIVATE: gcs_proxy.url, "*.googleapis.com": google_proxy.url}

    compare(setup, routes, values, credential_files(google, tmp_path), tmp_path)
