"""Azure credentials and endpoints. The tunnel plays the real host names on loopback, and refuses others."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import parse_qs, unquote

import pytest
import trustme
from cryptography import x509

from initializer.http.client import HttpClient
from initializer.http.origin import origin_of
from tests.support.azurite import ACCOUNT, HOST, KEY, Azurite, Container, is_download
from tests.support.command import Exit, Result, manifest, run, tree
from tests.support.proxy import ALWAYS, FaultProxy, Status
from tests.support.quick import quick
from tests.support.rclone import remote
from tests.support.token_services import (
    CLIENT_ID,
    CLIENT_SECRET,
    FEDERATED_TOKEN,
    TENANT,
    Entra,
    entra_token,
    is_token_request,
)
from tests.support.tunnel import Tunnel

MODEL = {"a": b"1", "b": b"2"}
WRONG_KEY = {"AZURE_STORAGE_ACCESS_KEY": "d3Jvbmcta2V5"}
PRINCIPAL = {"AZURE_TENANT_ID": TENANT, "AZURE_CLIENT_ID": CLIENT_ID, "AZURE_CLIENT_SECRET": CLIENT_SECRET}

Fetch = Callable[..., Result]


@pytest.fixture
def fetch(
    container: Container, azure_proxy: FaultProxy, entra_proxy: FaultProxy, tunnel: Tunnel, dest: Path
) -> Fetch:
    container.put(MODEL, "m")
    tunnel.routes = {HOST: azure_proxy.url, "login.microsoftonline.com": entra_proxy.url}
    base = {"AZURE_POD_IDENTITY_AUTHORITY_HOST": entra_proxy.url, "STORAGE_LOG_LEVEL": "debug"}
    return lambda env, uri=None: run(uri or container.uri("m"), dest, env=tunnel.env() | base | env)


@pytest.fixture
def guarded(tls_azurite: Azurite) -> Iterator[tuple[Container, FaultProxy]]:
    """A private container on the Azurite that takes tokens, and a proxy before it."""
    made = tls_azurite.container()
    made.put(MODEL, "m")
    with FaultProxy(tls_azurite.url) as proxy:
        yield made, proxy


@pytest.fixture
def fetch_by_token(fetch: Fetch, guarded: tuple[Container, FaultProxy], tunnel: Tunnel) -> Fetch:
    made, proxy = guarded
    tunnel.routes[HOST] = proxy.url
    return lambda env, uri=None: fetch(env, uri or made.uri("m"))


@pytest.mark.parametrize(
    "kind", ["key", "sas-as-key", "sas", "unescaped-sas", "string", "string-with-sas", "url-with-sas"]
)
def test_each_secret_reads_and_is_never_shown(
    fetch: Fetch, container: Container, azure_proxy: FaultProxy, dest: Path, kind: str
) -> None:
    sas = next(token for minute in range(60, 999) if "%2B" in (token := container.sas(hours=minute / 60)))
    endpoint = f"{azure_proxy.url}/{ACCOUNT}"
    string = f"AccountName={ACCOUNT};AccountKey={KEY};EndpointSuffix=core.windows.net"
    env, query = {
        "key": ({"AZURE_STORAGE_ACCESS_KEY": KEY + "\n"}, ""),
        "sas-as-key": ({"AZURE_STORAGE_ACCESS_KEY": f"?{sas}"}, ""),
        "sas": ({}, f"?restype=container&comp=list&{sas}"),
        "unescaped-sas": ({}, f"?{unquote(sas)}"),
        "string": ({"AZURE_STORAGE_CONNECTION_STRING": string}, ""),
        "string-with-sas": (
            {"AZURE_STORAGE_CONNECTION_STRING": f"BlobEndpoint={endpoint}/;SharedAccessSignature={sas};"},
            "",
        ),
        "url-with-sas": ({"AZURE_SERVICE_URL": f"{container.uri()}?{sas}"}, ""),
    }[kind]

    result = fetch(env, container.uri("m") + query).ok()

    assert tree(dest) == MODEL
    shown = unquote(result.output + str(manifest(dest)))
    assert KEY not in shown
    assert parse_qs(sas)["sig"][0][:20] not in shown


@pytest.mark.parametrize("variable", ["AZURE_SERVICE_URL", "AZURE_STORAGE_CONNECTION_STRING"])
@pytest.mark.parametrize(
    "address", ["https://https://canary", "ftp://canary", "https://canary:port", "can ary"]
)
def test_a_malformed_endpoint_names_its_variable(
    container: Container, azure_proxy: FaultProxy, tunnel: Tunnel, dest: Path, variable: str, address: str
) -> None:
    tunnel.routes = {HOST: azure_proxy.url}
    string = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={address}"
    env = tunnel.env() | {variable: address if variable == "AZURE_SERVICE_URL" else string}

    assert "canary" not in quick(container.uri("m"), dest, env).fails(Exit.BAD_CONFIG, variable).output


@pytest.mark.parametrize("authority", ["http://login.test", "https://https://login.test"])
def test_a_malformed_authority_names_its_variable(fetch_by_token: Fetch, authority: str) -> None:
    fetch_by_token(PRINCIPAL | {"AZURE_AUTHORITY_HOST": authority}).fails(
        Exit.BAD_CONFIG, "AZURE_AUTHORITY_HOST"
    )


def test_a_sas_for_one_blob_reads_it_but_cannot_list(fetch: Fetch, container: Container, dest: Path) -> None:
    sas = container.sas("m/a")

    fetch({}, f"{container.uri('m')}?{sas}").fails(Exit.DENIED, "name the one file")
    fetch({}, f"{container.uri('m/a')}?{sas}").ok()

    assert tree(dest) == {"a": b"1"}


def test_each_refusal_names_its_fix(fetch: Fetch, container: Container, azure_proxy: FaultProxy) -> None:
    fetch(WRONG_KEY).fails(Exit.DENIED, "the account key", "this account's")
    fetch({"AZURE_STORAGE_ACCESS_KEY": "not base64!"}).fails(Exit.BAD_CONFIG, "not base64")
    fetch({"AZURE_STORAGE_CONNECTION_STRING": "canary"}).fails(Exit.BAD_CONFIG, "not a connection string")
    fetch({}, f"{container.uri('m')}?{container.sas(hours=-1)}").fails(Exit.DENIED, "expired at")
    # What Azure, unlike Azurite, tells a stranger about a private container.
    azure_proxy.add(Status(404, {"x-ms-error-code": "ResourceNotFound"}), times=ALWAYS)
    fetch({}).fails(Exit.DENIED, "anonymous", "AZURE_STORAGE_ACCESS_KEY")


def test_public_containers_need_no_credentials_and_survive_bad_ones(
    fetch: Fetch, azurite: Azurite, azure_proxy: FaultProxy, dest: Path
) -> None:
    listable, readable = azurite.container(public="container"), azurite.container(public="blob")
    listable.put(MODEL, "m")
    readable.put({"m/c": b"3"})
    # Azure refuses a bad signature even on a public container; Azurite lets it through.
    azure_proxy.add(Status(403), lambda request: "authorization" in request.headers, times=ALWAYS)

    assert fetch(WRONG_KEY, listable.uri("m")).ok().output.count("reading anonymously instead") == 1
    assert tree(dest) == MODEL
    fetch({}, readable.uri("m")).fails(Exit.DENIED)
    fetch({}, readable.uri("m/c")).ok()
    assert tree(dest) == {"c": b"3"}


def test_settings_for_another_account_are_not_used(fetch: Fetch, azure_proxy: FaultProxy) -> None:
    env = {
        "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=other;AccountKey={KEY}",
        "AZURE_SERVICE_URL": "https://other.blob.core.windows.net",
    }

    fetch(env).fails(Exit.DENIED, "is for the account other")

    assert azure_proxy.seen(lambda request: "authorization" in request.headers) == []


@pytest.mark.parametrize(
    "host", [f"{ACCOUNT}.z12.blob.storage.azure.net", f"{ACCOUNT}.blob.core.chinacloudapi.cn"]
)
def test_zonal_and_sovereign_hosts_get_the_key(
    fetch: Fetch, container: Container, azure_proxy: FaultProxy, tunnel: Tunnel, dest: Path, host: str
) -> None:
    tunnel.routes = {host: azure_proxy.url}

    fetch({"AZURE_STORAGE_ACCESS_KEY": KEY}, container.uri("m").replace(HOST, host)).ok()

    assert tree(dest) == MODEL


def test_no_credentials_go_to_a_look_alike_host_and_no_token_goes_in_the_clear(
    fetch: Fetch, container: Container, azure_proxy: FaultProxy, entra: Entra, tunnel: Tunnel
) -> None:
    look_alike = f"{ACCOUNT}.blob.core.example.test"
    tunnel.routes[look_alike] = azure_proxy.url
    everything = PRINCIPAL | {"AZURE_STORAGE_ACCESS_KEY": KEY}

    fetch(everything, container.uri("m").replace(HOST, look_alike)).fails(Exit.DENIED)
    fetch(PRINCIPAL | {"AZURE_SERVICE_URL": f"{azure_proxy.url}/{ACCOUNT}"}).fails(Exit.DENIED, "not https")

    assert azure_proxy.seen(lambda request: "authorization" in request.headers) == []
    assert entra.issued == []


@pytest.mark.parametrize(
    "kind", ["secret", "kfserving", "certificate", "workload", "managed", "rclone", "rclone-managed"]
)
def test_each_principal_reads_with_one_token_that_is_never_shown(
    fetch_by_token: Fetch,
    guarded: tuple[Container, FaultProxy],
    entra: Entra,
    entra_proxy: FaultProxy,
    tmp_path: Path,
    dest: Path,
    kind: str,
) -> None:
    uri, who = guarded[0].uri("m"), {"AZURE_TENANT_ID": TENANT, "AZURE_CLIENT_ID": CLIENT_ID}
    file = tmp_path / "credential"
    if kind == "secret":
        env = PRINCIPAL
    elif kind == "kfserving":
        env = {name.replace("AZURE", "AZ"): value for name, value in PRINCIPAL.items()}
        env["AZURE_CLIENT_SECRET"] = "outranked"
    elif kind == "certificate":
        issued = trustme.CA().issue_cert("principal", key_type=trustme.KeyType.RSA)
        entra.public_key = x509.load_pem_x509_certificate(issued.cert_chain_pems[0].bytes()).public_key()
        file.write_bytes(issued.private_key_and_cert_chain_pem.bytes())
        env = who | {"AZURE_CLIENT_CERTIFICATE_PATH": file}
    elif kind == "workload":
        file.write_text(FEDERATED_TOKEN + "\n")
        env = who | {"AZURE_FEDERATED_TOKEN_FILE": file, "AZURE_AUTHORITY_HOST": entra_proxy.tls_url + "/"}
    elif kind == "managed":
        # The node's service must be reached directly, so here NO_PROXY does not cover it.
        env = {"AZURE_CLIENT_ID": CLIENT_ID, "NO_PROXY": None}
    elif kind == "rclone-managed":
        # The pod's own principal is not the remote's.
        env = remote("az", type="azureblob", account=ACCOUNT, use_msi="true", msi_client_id=CLIENT_ID)
        env |= PRINCIPAL | {"AZURE_CLIENT_SECRET": "outranked"}
        uri = f"az:{guarded[0].name}/m"
    else:
        file.write_text(json.dumps({"appId": CLIENT_ID, "tenant": TENANT, "password": CLIENT_SECRET}))
        env = remote("az", type="azureblob", account=ACCOUNT, service_principal_file=file)
        uri = f"az:{guarded[0].name}/m"
    outage = entra_proxy.add(Status(503), is_token_request)

    result = fetch_by_token(env, uri).ok()

    assert tree(dest) == MODEL
    assert (outage.hits, len(entra.issued)) == (1, 1)
    shown = result.output + str(manifest(dest))
    assert [secret for secret in (*entra.issued, CLIENT_SECRET, FEDERATED_TOKEN) if secret in shown] == []


@pytest.mark.parametrize("kind", ["managed", "password", "chosen-workload"])
def test_a_call_that_is_given_variables_uses_their_principal_and_not_the_processs(
    guarded: tuple[Container, FaultProxy],
    entra_proxy: FaultProxy,
    tunnel: Tunnel,
    tmp_path: Path,
    dest: Path,
    monkeypatch: pytest.MonkeyPatch,
    kind: str,
) -> None:
    request = HttpClient.request

    def never_to_a_real_node(client: HttpClient, method: str, url: str, *more: object, **options: object):
        assert not origin_of(url).host.startswith("169.254.")
        return request(client, method, url, *more, **options)

    monkeypatch.setattr(HttpClient, "request", never_to_a_real_node)
    (tmp_path / "token").write_text(FEDERATED_TOKEN)
    for name, value in (PRINCIPAL | {"AZURE_CLIENT_SECRET": "of-the-process"}).items():
        monkeypatch.setenv(name, value)
    tunnel.routes = {HOST: guarded[1].url, "login.microsoftonline.com": entra_proxy.url}
    env = {"AZURE_CLIENT_ID": CLIENT_ID, "AZURE_POD_IDENTITY_AUTHORITY_HOST": entra_proxy.url}
    if kind == "password":
        env |= {"AZURE_TENANT_ID": TENANT, "AZURE_USERNAME": "a@b.test", "AZURE_PASSWORD": CLIENT_SECRET}
    elif kind == "chosen-workload":
        env |= PRINCIPAL | {
            "AZURE_CLIENT_SECRET": "left-over",
            "AZURE_FEDERATED_TOKEN_FILE": tmp_path / "token",
        }
        env["AZURE_TOKEN_CREDENTIALS"] = "WorkloadIdentityCredential"

    quick(guarded[0].uri("m"), dest, tunnel.env() | env).ok()

    assert tree(dest) == MODEL


def test_a_token_that_runs_out_during_the_download_is_replaced(
    fetch_by_token: Fetch, guarded: tuple[Container, FaultProxy], entra: Entra, dest: Path
) -> None:
    expired = Status(401, {"x-ms-error-code": "InvalidAuthenticationInfo"})
    guarded[1].add(expired, lambda r: is_download(r) and entra.issued[0] in str(r.headers), times=ALWAYS)

    fetch_by_token(PRINCIPAL).ok()

    assert tree(dest) == MODEL
    assert len(entra.issued) == 2


def test_a_given_token_is_used_until_it_runs_out(
    fetch_by_token: Fetch, guarded: tuple[Container, FaultProxy], dest: Path
) -> None:
    env = {"AZURE_ACCESS_TOKEN": entra_token()}
    rule = guarded[1].add(Status(401), is_download, times=ALWAYS)
    fetch_by_token(env).fails(Exit.DENIED, "AZURE_ACCESS_TOKEN", "current token")

    guarded[1].remove(rule)
    fetch_by_token(env).ok()

    assert tree(dest) == MODEL


def test_a_broken_principal_is_named_and_the_key_takes_over(fetch_by_token: Fetch, dest: Path) -> None:
    wrong = PRINCIPAL | {"AZURE_CLIENT_SECRET": "canary-secret"}

    assert "canary" not in fetch_by_token(wrong).fails(Exit.DENIED, CLIENT_ID, "AADSTS7000215").output
    # With no tenant the SDK asks the node, which does not know this client either.
    incomplete = PRINCIPAL | {"AZURE_TENANT_ID": None, "AZURE_CLIENT_ID": "unassigned"}
    fetch_by_token(incomplete).fails(Exit.DENIED, "AZURE_TENANT_ID")
    fetch_by_token(wrong | {"AZURE_STORAGE_ACCESS_KEY": KEY}).ok("reading with the account key instead")

    assert tree(dest) == MODEL
