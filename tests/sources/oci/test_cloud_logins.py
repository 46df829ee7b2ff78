"""oci:// with the pod's cloud identity: a real registry under the clouds' host names, behind their logins."""

import base64
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from tests.support.amazon import ROLE, WEB_TOKEN, Amazon
from tests.support.cloud_proxy import CloudProxy
from tests.support.command import Exit, manifest, run, tree
from tests.support.hubs import json_reply
from tests.support.proxy import ALWAYS, Call, FaultProxy, Reply, Request, Rewrite, Status
from tests.support.quick import quick
from tests.support.registry import AUTH, Registry, docker_config
from tests.support.token_services import CLIENT_ID, EMAIL, FEDERATED_TOKEN, TENANT, Entra, Google

ECR = "123456789012.dkr.ecr.us-east-2.amazonaws.com"
ARTIFACT_REGISTRY = "europe-west4-docker.pkg.dev"
ACR = "models.azurecr.io"
ECR_API, STS = "api.ecr.us-east-2.amazonaws.com", "sts.us-east-2.amazonaws.com"
LOGIN = "login.microsoftonline.com"
ECR_PASSWORD, ACR_PASSWORD = "ecr-password-5d1c", "acr-refresh-token-77e0"
MODEL = {"weights.bin": b"weights"}
CLOUDS = pytest.mark.parametrize("host", [ECR, ARTIFACT_REGISTRY, ACR])


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


@dataclass
class Logins:
    """Plays each cloud's login before the registry, which itself checks the token that results."""

    registry: Registry
    google: Google
    entra: Entra
    # The host that challenges name for tokens, if it is not the registry's own.
    realm: str = ""
    grants_pull: bool = True

    def answer(self, request: Request) -> Reply | None:
        host, offered = request.headers["host"], request.headers.get("authorization")
        if host == ECR_API:
            assert f"Credential={ROLE.access_key}/" in offered
            token = basic("AWS", ECR_PASSWORD).removeprefix("Basic ")
            return json_reply({"authorizationData": [{"authorizationToken": token}]})
        if request.path == "/oauth2/exchange":
            form = dict(parse_qsl(request.body.decode()))
            genuine = (form["grant_type"], form["service"]) == ("access_token", host)
            assert genuine and form["access_token"] in self.entra.issued
            return json_reply({"refresh_token": ACR_PASSWORD})
        if request.path == "/token":
            return self._token(request.query["scope"].split(":")[1], offered)
        if host != ECR:
            return None
        if offered != basic("AWS", ECR_PASSWORD):
            return Reply(
                401, {"www-authenticate": f'Basic realm="https://{ECR}/",service="ecr.amazonaws.com"'}
            )
        if not self.grants_pull:
            return json_reply({"errors": [{"code": "DENIED"}]}, 403)
        name = "/".join(request.path.split("/")[2:4])
        request.headers["authorization"] = f"Bearer {self.registry.token(name, ['pull'])}"
        return None

    def _token(self, name: str, offered: str | None) -> Reply:
        logins = [basic("00000000-0000-0000-0000-000000000000", ACR_PASSWORD), f"Basic {AUTH}"]
        logins += [basic("oauth2accesstoken", token) for token in self.google.valid]
        if name.startswith("public/") or (offered in logins and self.grants_pull):
            return json_reply({"token": self.registry.token(name, ["pull"])})
        return json_reply({"errors": [{"code": "DENIED"}]}, 403 if offered else 401)

    def move_realm(self, request: Request, reply: Reply) -> None:
        if challenge := reply.headers.get("www-authenticate"):
            realm = f"https://{self.realm or request.headers['host']}"
            reply.headers["www-authenticate"] = challenge.replace(self.registry.tokens.tls_url, realm)


@dataclass
class Pod:
    """It has an identity in all three clouds."""

    env: dict[str, object]
    cloud: CloudProxy
    front: FaultProxy
    logins: Logins
    image: Callable[..., str]


@pytest.fixture
def pod(
    registry: Registry,
    google: Google,
    google_proxy: FaultProxy,
    entra: Entra,
    entra_proxy: FaultProxy,
    tmp_path: Path,
) -> Iterator[Pod]:
    def image(host: str, namespace: str = "team") -> str:
        repository = registry.repository(namespace)
        repository.model_pack(MODEL)
        return repository.uri(address=host)

    entra.resource = "https://containerregistry.azure.net"
    logins = Logins(registry, google, entra)
    (tmp_path / "aws").write_text(WEB_TOKEN)
    (tmp_path / "azure").write_text(FEDERATED_TOKEN)
    identities = {
        "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/models",
        "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "aws",
        "AWS_REGION": "us-east-2",
        "GCE_METADATA_HOST": google_proxy.address,
        "AZURE_TENANT_ID": TENANT,
        "AZURE_CLIENT_ID": CLIENT_ID,
        "AZURE_FEDERATED_TOKEN_FILE": tmp_path / "azure",
        "AZURE_POD_IDENTITY_AUTHORITY_HOST": entra_proxy.url,
    }
    with (
        FaultProxy(registry.url) as front,
        FaultProxy(Amazon({})) as sts,
        CloudProxy({STS: sts.url, LOGIN: entra_proxy.url, "*": front.url}) as cloud,
    ):
        front.add(Call(logins.answer), times=ALWAYS)
        front.add(Rewrite(logins.move_realm), times=ALWAYS)
        yield Pod(cloud.env() | identities, cloud, front, logins, image)


@pytest.mark.parametrize(
    ("host", "others"), [(ECR, {STS, ECR_API}), (ARTIFACT_REGISTRY, set()), (ACR, {LOGIN})]
)
def test_a_private_image_is_pulled_with_that_clouds_identity_alone(
    pod: Pod, google: Google, entra: Entra, dest: Path, host: str, others: set[str]
) -> None:
    result = run(pod.image(host), dest, env=pod.env | {"STORAGE_LOG_LEVEL": "debug"}).ok()

    assert tree(dest) == MODEL
    assert pod.cloud.take_hosts() == {host, *others}
    assert (len(google.issued), len(entra.issued)) == (host == ARTIFACT_REGISTRY, host == ACR)
    shown = result.output + json.dumps(manifest(dest))
    secrets = (ECR_PASSWORD, ACR_PASSWORD, WEB_TOKEN, FEDERATED_TOKEN, *google.issued, *entra.issued)
    assert [secret for secret in secrets if secret in shown] == []


@pytest.mark.parametrize(
    "host",
    [
        "registry.corp.example",
        f"{ACR}.corp.example",
        "models-azurecr.io",
        "notgcr.io",
        "docker-pkg.dev",
        f"{ACR}:8443",
        f"{ECR}.corp.example",
        "123456789012.dkr.ecr.s3-us-east-2.amazonaws.com",
    ],
)
def test_a_host_that_only_looks_like_a_clouds_gets_no_token(
    pod: Pod, google: Google, entra: Entra, dest: Path, host: str
) -> None:
    quick(pod.image(host), dest, pod.env).fails(Exit.DENIED, "KSERVE_OCI_DOCKER_CONFIG")

    assert pod.cloud.take_hosts() == {host.partition(":")[0]}
    assert google.issued + entra.issued == []


@pytest.mark.parametrize("host", [ARTIFACT_REGISTRY, ACR])
def test_a_token_service_on_another_host_gets_no_login(pod: Pod, dest: Path, host: str) -> None:
    pod.logins.realm = "tokens.corp.example"

    quick(pod.image(host), dest, pod.env).fails(Exit.DENIED)

    asked = pod.front.seen(lambda request: request.headers["host"] == pod.logins.realm)
    assert {request.headers.get("authorization") for request in asked} == {None}


def test_no_token_goes_to_a_registry_whose_certificate_is_not_checked(
    pod: Pod, google: Google, dest: Path
) -> None:
    quick(pod.image(ARTIFACT_REGISTRY), dest, pod.env | {"KSERVE_OCI_INSECURE_REGISTRY": "true"}).fails(
        Exit.DENIED
    )

    assert google.issued == []


def test_a_public_image_does_not_depend_on_the_identity_service(
    pod: Pod, google_proxy: FaultProxy, dest: Path
) -> None:
    google_proxy.add(Status(503), times=ALWAYS)

    quick(pod.image("gcr.io", "public"), dest, pod.env).ok()

    assert tree(dest) == MODEL


def test_a_pull_secret_comes_before_the_pods_identity(
    pod: Pod, entra: Entra, tmp_path: Path, dest: Path
) -> None:
    secret = docker_config(tmp_path / "config.json", {ACR: {"auth": AUTH}})

    quick(pod.image(ACR), dest, pod.env | {"KSERVE_OCI_DOCKER_CONFIG": secret}).ok()

    assert (tree(dest), entra.issued) == (MODEL, [])


def test_an_outage_of_the_identity_service_is_waited_out(
    pod: Pod, entra_proxy: FaultProxy, dest: Path
) -> None:
    outage = entra_proxy.add(Status(503), times=2)

    quick(pod.image(ACR), dest, pod.env).ok()

    assert (tree(dest), outage.hits) == (MODEL, 2)


@pytest.mark.parametrize(
    ("host", "phrases"),
    [
        (ECR, ["ecr:BatchGetImage"]),
        (ARTIFACT_REGISTRY, ["artifactregistry.reader", EMAIL, "metadata service"]),
        (ACR, ["AcrPull", CLIENT_ID, "AZURE_CLIENT_ID"]),
    ],
)
def test_a_refusal_names_the_identity_and_the_permission(
    pod: Pod, dest: Path, host: str, phrases: list[str]
) -> None:
    pod.logins.grants_pull = False

    quick(pod.image(host), dest, pod.env).fails(Exit.DENIED, *phrases)


@CLOUDS
def test_a_pod_with_no_identity_is_told_both_ways_to_log_in(pod: Pod, dest: Path, host: str) -> None:
    quick(pod.image(host), dest, pod.cloud.env()).fails(Exit.DENIED, "or give a pull secret")


def test_a_login_that_fails_says_why(pod: Pod, tmp_path: Path, dest: Path) -> None:
    (tmp_path / "azure").write_text("another-pods-token")

    quick(pod.image(ACR), dest, pod.env).fails(Exit.DENIED, "could not log in", "AADSTS7000215")
