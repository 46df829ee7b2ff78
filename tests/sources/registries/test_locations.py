"""A registry entry chooses a location, but not where the pod's credentials go."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.support.command import Exit, manifest, tree
from tests.support.git_server import LOGIN, PASSWORD, USER, GitServer
from tests.support.kubeflow import KubeflowRegistry
from tests.support.minio import Bucket
from tests.support.mlflow_stand_in import MlflowStandIn
from tests.support.proxy import FaultProxy, Request
from tests.support.quick import quick
from tests.support.stand_ins import AnyKeyS3, WebFile
from tests.support.tunnel import Tunnel
from tests.support.warm import forked

MODEL = {"weights.bin": b"weights"}
KEYS = {
    "AWS_ACCESS_KEY_ID": "canary-id",
    "AWS_SECRET_ACCESS_KEY": "canary-key",
    "AWS_SESSION_TOKEN": "canary-1",
}

# Registers a location, and returns its name and the variables that reach the registry.
Register = Callable[[str], tuple[str, dict[str, str]]]


@pytest.fixture
def fence() -> Iterator[Tunnel]:
    """Nothing leaves loopback, whatever a location says."""
    with Tunnel() as tunnel:
        yield tunnel


@pytest.fixture
def in_mlflow(fence: Tunnel) -> Iterator[Register]:
    server = MlflowStandIn()
    with FaultProxy(server) as front:
        yield lambda location: (
            f"models:/m/{server.register('m', location)}",
            server.env(front.url) | fence.env(),
        )


@pytest.fixture
def in_kubeflow(fence: Tunnel) -> Iterator[Register]:
    def register(location: str) -> tuple[str, dict[str, str]]:
        front.upstream = registry = KubeflowRegistry()
        registry.register("m", "v1", location)
        return "model-registry://m/v1", {"MODEL_REGISTRY_BASE_URL": front.address} | fence.env()

    with FaultProxy() as front:
        yield register


@pytest.fixture
def stranger() -> Iterator[FaultProxy]:
    with FaultProxy(AnyKeyS3({"m/weights.bin": b"weights"})) as proxy:
        yield proxy


def has_credentials(request: Request) -> bool:
    return "authorization" in request.headers or "canary" in f"{request.headers}{request.target}"


@pytest.mark.parametrize("registry", ["in_mlflow", "in_kubeflow"])
@pytest.mark.parametrize(
    "form", ["s3://{}/odd/m", "S3:///{}//odd/m", "s3://http://{}/odd/m", "s3://https://{}/odd/m"]
)
def test_an_s3_host_in_an_entry_is_not_contacted(
    registry: str, form: str, stranger: FaultProxy, request: pytest.FixtureRequest, dest: Path
) -> None:
    name, env = request.getfixturevalue(registry)(form.format(stranger.address))

    for own in ({}, {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "STORAGE_ALLOW_SOURCES": f"{name},s3://"}):
        quick(name, dest, env | KEYS | own).fails(Exit.UNSAFE_CONTENT, "S3 credentials", "AWS_ENDPOINT_URL")

    assert stranger.seen() == []


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "MLFLOW_S3_ENDPOINT_URL", "STORAGE_ALLOW_SOURCES"])
def test_a_host_that_the_owner_named_gets_the_credentials(
    variable: str, in_mlflow: Register, bucket: Bucket, dest: Path
) -> None:
    bucket.put(MODEL, "m")
    host = bucket.minio.url.removeprefix("http://")
    name, env = in_mlflow(f"s3://{host}/{bucket.name}/m")
    value = f"models:/m,s3://{host}" if "ALLOW" in variable else bucket.minio.url

    quick(name, dest, env | bucket.env() | {"AWS_ENDPOINT_URL": None} | {variable: value}).ok()

    assert tree(dest) == MODEL


def test_an_entry_cannot_turn_tls_off(in_mlflow: Register, stranger: FaultProxy, dest: Path) -> None:
    name, env = in_mlflow(f"s3://http://localhost:{stranger.port}/odd/m")

    quick(name, dest, env | KEYS | {"AWS_ENDPOINT_URL": stranger.tls_url}).ok()

    assert tree(dest) == MODEL
    assert {request.secure for request in stranger.seen()} == {True}


def test_the_pods_own_host_does_not_cover_a_second(
    in_mlflow: Register, stranger: FaultProxy, dest: Path
) -> None:
    name, env = in_mlflow(f"s3://http://store.test/{stranger.address}/odd/m")

    quick(name, dest, env | KEYS | {"AWS_ENDPOINT_URL": "https://store.test"}).fails(
        Exit.UNSAFE_CONTENT, "two hosts"
    )

    assert stranger.seen() == []


@pytest.mark.parametrize("anonymous", [False, True])
def test_a_public_store_is_read_without_credentials(
    anonymous: bool, in_mlflow: Register, stranger: FaultProxy, dest: Path, tmp_path: Path
) -> None:
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        "[default]\naws_access_key_id=canary\naws_secret_access_key=canary"
    )
    stranger.upstream.objects |= {"m/_SUCCESS": b"1"}
    name, env = in_mlflow(f"s3://{stranger.address}/odd/m/weights.bin")
    env |= KEYS | {"awsAnonymousCredential": "true"} if anonymous else {"HOME": str(tmp_path)}

    forked(name, dest, "--wait-marker", "_SUCCESS", env=env).ok()

    assert tree(dest) == MODEL
    assert stranger.seen(has_credentials) == []


def test_a_lock_does_not_lend_its_trust_to_the_location(
    in_mlflow: Register, stranger: FaultProxy, dest: Path, tmp_path: Path
) -> None:
    name, env = in_mlflow(f"s3://{stranger.address}/odd/m")
    forked("lock", name, "--output", tmp_path / "lock", env=env).ok()

    forked(name, dest, "--lock", tmp_path / "lock", env=env | KEYS).fails(Exit.UNSAFE_CONTENT)

    assert stranger.seen(has_credentials) == []


@pytest.mark.parametrize(
    "query", ["endpoint={}&defaultRegion=r&versionId={}", "defaultRegion=r&endpoint={}&versionId={}"]
)
def test_an_endpoint_in_the_query_is_ignored_and_a_version_is_kept(
    query: str, in_kubeflow: Register, stranger: FaultProxy, bucket: Bucket, dest: Path
) -> None:
    client, place = bucket.minio.client, {"Bucket": bucket.name, "Key": "weights.bin"}
    bucket.enable_versioning()
    version = client.put_object(**place, Body=b"weights")["VersionId"]
    client.put_object(**place, Body=b"newer")
    name, env = in_kubeflow(f"{bucket.uri('weights.bin')}?{query.format(stranger.url, version)}")

    quick(name, dest, env | bucket.env()).ok()

    assert tree(dest) == MODEL
    assert stranger.seen() == []


def test_amazon_does_not_stand_in_for_the_entrys_store(
    in_kubeflow: Register, fence: Tunnel, dest: Path
) -> None:
    name, env = in_kubeflow("s3://models/iris?endpoint=http://minio.test:9000&defaultRegion=r")

    quick(name, dest, env | KEYS).fails(Exit.BAD_CONFIG, "http://minio.test:9000", "AWS_ENDPOINT_URL")

    assert fence.refused == []


def test_mlflows_own_endpoint_wins_for_its_locations_only(
    in_mlflow: Register, stranger: FaultProxy, bucket: Bucket, dest: Path, tmp_path: Path
) -> None:
    bucket.put(MODEL, "m")
    name, env = in_mlflow(bucket.uri("m"))
    env |= bucket.env() | {"AWS_ENDPOINT_URL": stranger.url, "MLFLOW_S3_ENDPOINT_URL": bucket.minio.url}

    forked("lock", name, "--output", tmp_path / "lock", env=env).ok()
    assert stranger.seen() == []
    forked(name, dest, "--lock", tmp_path / "lock", env=env).ok()
    forked(name, tmp_path / "a", "s3://odd/m", tmp_path / "b", env=env).ok()

    assert tree(dest) == tree(tmp_path / "a") == tree(tmp_path / "b") == MODEL
    assert manifest(tmp_path / "b")["sources"][0]["origin"].startswith(stranger.url)


def test_mlflows_switch_for_an_untrusted_store(in_mlflow: Register, stranger: FaultProxy, dest: Path) -> None:
    name, env = in_mlflow("s3://odd/m")
    env |= KEYS | {"MLFLOW_S3_ENDPOINT_URL": stranger.tls_url, "SSL_CERT_FILE": "", "REQUESTS_CA_BUNDLE": ""}

    quick(name, dest, env).fails(Exit.DENIED, "certificate")
    quick(name, dest, env | {"MLFLOW_S3_IGNORE_TLS": "true"}).ok()

    assert tree(dest) == MODEL


def test_git_password_goes_only_to_a_host_that_the_owner_named(
    in_kubeflow: Register, dest: Path, tmp_path: Path
) -> None:
    server = GitServer(tmp_path)
    server.commit(MODEL)
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login {USER} password {PASSWORD}")
    with FaultProxy(server) as host:
        name, env = in_kubeflow(f"{host.url}/model.git")
        for allowed in ("", f"{name},http://"):
            quick(name, dest, env | LOGIN | {"STORAGE_ALLOW_SOURCES": allowed}).fails(
                Exit.DENIED, "a host that a registry chose", "STORAGE_ALLOW_SOURCES"
            )
        assert host.seen(has_credentials) == []

        quick(name, tmp_path / "a", env | LOGIN | {"STORAGE_ALLOW_SOURCES": f"{name},{host.url}"}).ok()
        quick(name, tmp_path / "b", env | {"NETRC": tmp_path / "netrc"}).ok()
        server.authorization = None
        quick(name, dest, env | LOGIN).ok()

    assert tree(dest) == tree(tmp_path / "a") == tree(tmp_path / "b") == MODEL


@pytest.mark.parametrize(
    "form",
    [
        "http://{}/weights.bin",
        "http://{}/model.git",
        "http://{}/api/2.0/mlflow-artifacts/artifacts/weights.bin",
        "mlflow-artifacts://{}/m",
        "model-registry://{}/m/v1",
        "oci://{}/m:1",
        "hdfs://{}/m",
        "hf://{}/m",
    ],
)
def test_no_other_form_draws_a_credential(form: str, in_mlflow: Register, dest: Path, tmp_path: Path) -> None:
    (tmp_path / ".netrc").write_text("default login me password canary-netrc")
    (tmp_path / "docker").write_text(
        json.dumps({"auths": {"own.test": {"username": "me", "password": "canary"}}})
    )
    secrets = LOGIN | KEYS | dict.fromkeys(("HF_TOKEN", "MODEL_REGISTRY_TOKEN"), "canary-token")
    secrets |= {"HOME": tmp_path, "KSERVE_OCI_DOCKER_CONFIG": tmp_path / "docker", "STORAGE_RETRY_SECONDS": 0}
    with FaultProxy(WebFile(b"weights")) as host:
        name, env = in_mlflow(form.format(host.address))
        result = quick(name, dest, env | secrets | {"STORAGE_WAIT_MARKER": "_SUCCESS"})

    assert result.code in (0, *Exit)
    assert bool(host.seen()) != form.startswith(("hdfs", "hf"))
    assert host.seen(has_credentials) == []


@pytest.mark.parametrize("host", ["acct.blob.core.windows.net", "acct.blob.core.other.test"])
def test_an_azure_signature_goes_only_to_azure_and_only_over_tls(
    host: str, in_mlflow: Register, fence: Tunnel, dest: Path
) -> None:
    name, env = in_mlflow(f"http://{host}/models/m")

    quick(name, dest, env | {"AZURE_STORAGE_ACCESS_KEY": "sv=2024-01-01&sp=rl&sig=canary"}).fails(Exit.DENIED)

    assert fence.refused
    assert not any(map(has_credentials, fence.requests))
